"""Bad arguments raise before any I/O, with the value and the rule."""

import math
import re
import time
from datetime import timedelta

import pytest

from distlimit_async import (
    AsyncLimiter,
    CostTooLarge,
    LimiterError,
    MemoryBackend,
    RedisBackend,
    TokenBucket,
)
from tests.support.timeline import remaining

CALLS = ["acquire", "try_acquire", "peek"]
VERBS = [*CALLS, "charge", "refund"]
NAMED = {"org": "100/minute", "user": "10/minute"}


def refused(*words):
    pattern = "".join(f"(?=.*{re.escape(word)})" for word in words)
    return pytest.raises((TypeError, ValueError), match=pattern or None)


@pytest.fixture
async def backend(tmp_path):
    """Any I/O on this backend would raise BackendUnavailable."""
    async with RedisBackend(f"unix://{tmp_path}/absent") as backend:
        yield backend


@pytest.mark.parametrize("cost", [-1, 0.5, math.nan, math.inf, True, "1", None, [1]], ids=repr)
async def test_a_bad_cost(make, cost):
    for verb in VERBS:
        with refused("cost", repr(cost)):
            await getattr(make("5/s"), verb)("k", cost=cost)
        with refused("cost", repr(cost)):
            await getattr(make(NAMED), verb)("k", cost={"user": cost})


@pytest.mark.parametrize("cost", [1.0, True])
async def test_a_cost_that_only_equals_one_is_refused_in_process_too(cost):
    limiter = AsyncLimiter("5/hour")
    for verb in VERBS:
        with refused("cost"):
            await getattr(limiter, verb)("k", cost=cost)
    assert await remaining(limiter) == {"1h": 5}


@pytest.mark.parametrize("verb", ["charge", "refund"])
async def test_an_amount_beyond_the_range(make, verb):
    with refused("cost"):
        await getattr(make("5/s"), verb)("k", cost=10**30)


@pytest.mark.parametrize("key", [4000, None, b"k", ("a", "b"), ["k"]], ids=repr)
async def test_a_key_that_is_not_a_string(make, key):
    limiter = make("5/s")
    for call in [
        *[lambda verb=verb: getattr(limiter, verb)(key, cost=1) for verb in VERBS],
        lambda: limiter.reset(key),
        lambda: limiter.block(key, 1),
        lambda: limiter.unblock(key),
        lambda: make(NAMED).try_acquire({"org": "acme", "user": key}),
    ]:
        with pytest.raises(TypeError, match=re.escape(repr(key))):
            await call()


@pytest.mark.parametrize("verb", VERBS)
async def test_an_unknown_limit_name(make, verb):
    method = getattr(make(NAMED), verb)
    with pytest.raises(ValueError, match="usr"):
        await method("k", cost={"usr": 1})
    with pytest.raises(ValueError, match="usr"):
        await method({"org": "acme", "user": "42", "usr": "42"}, cost=1)


@pytest.mark.parametrize("verb", CALLS)
async def test_a_call_must_have_a_key_for_every_limit(make, verb):
    with pytest.raises(ValueError, match="user"):
        await getattr(make(NAMED), verb)({"org": "acme"})


@pytest.mark.parametrize("verb", VERBS)
async def test_a_plain_cost_above_one_is_unclear_among_named_limits(make, verb):
    with refused("mapping"):
        await getattr(make(NAMED), verb)("k", cost=2)


async def test_a_cost_too_large_for_one_of_several_limits(make):
    with pytest.raises(CostTooLarge, match="user") as caught:
        await make(NAMED).acquire("k", cost={"org": 50, "user": 50})
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, LimiterError)


@pytest.mark.parametrize("seconds", [-1, math.nan, "5", True, timedelta(seconds=-1)], ids=repr)
async def test_a_bad_duration(make, seconds):
    with refused("max_wait"):
        make("5/s", max_wait=seconds)
    with refused("max_wait"):
        await make("5/s").acquire(max_wait=seconds)
    with refused("max_wait"):
        make("5/s").throttle(max_wait=seconds)
    with refused(repr(seconds)):
        await make("5/s").block("k", seconds)


@pytest.mark.parametrize(
    "limits", [None, 100, [], {}, [5], {"a": None}, {1: "5/s"}, TokenBucket, b"5/s"], ids=repr
)
def test_bad_limits(limits):
    limiter = AsyncLimiter("5/s")
    before = dict(limiter.limits)
    for build in (AsyncLimiter, limiter.with_limits, limiter.update):
        with refused():
            build(limits)
    assert limiter.limits == before


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("name", 5),
        ("name", ""),
        ("backend", "redis://localhost"),
        ("backend", 60),
        ("strategy", "token_bucket"),
        ("strategy", lambda limit, period: None),
        ("max_waiters", -1),
        ("max_waiters", 1.5),
        ("on_outage", "ignore"),
        ("shadow", "false"),
        ("observers", [5]),
    ],
)
def test_a_bad_option(option, value):
    with refused(option):
        AsyncLimiter("5/s", **{"name": "test", option: value})


def test_a_backend_needs_a_name():
    with refused("name"):
        AsyncLimiter("5/s", MemoryBackend())


@pytest.mark.parametrize(
    ("option", "value"), [("max_keys", 0), ("max_keys", "10"), ("clock", 1_800_000_000)]
)
def test_a_bad_option_of_the_memory_backend(option, value):
    with refused(option):
        MemoryBackend(**{option: value})


@pytest.mark.parametrize(
    ("option", "value"), [("timeout", 0), ("timeout", "1"), ("prefix", None), ("clock", 5)]
)
def test_a_bad_option_of_the_redis_backend(tmp_path, option, value):
    with refused(option):
        RedisBackend(f"unix://{tmp_path}/absent", **{option: value})


@pytest.mark.parametrize("cost", [-1, 0.5, None, 2, {"usr": 1}, {"org": 0, "user": -1}], ids=repr)
async def test_a_bad_settlement_changes_nothing(cost):
    limiter = AsyncLimiter({"org": "100/day", "user": "10/day"})
    permit = await limiter.acquire("k")
    with refused():
        await permit.settle(cost)
    assert await remaining(limiter) == {"org": 99, "user": 9}


def test_a_clock_in_other_units():
    with refused("clock", "seconds"):
        MemoryBackend(clock=time.time_ns)


def test_throttle_without_its_parentheses():
    async def job(): ...

    with refused("@limiter.throttle()"):
        AsyncLimiter("5/s").throttle(job)


def test_the_arguments_of_aiolimiter():
    with refused("TokenBucket(100, 60)"):
        AsyncLimiter(100, 60)
