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


def refused(error, *words):
    pattern = "".join(f"(?=.*{re.escape(word)})" for word in words)
    return pytest.raises(error, match=pattern or None)


def cases(*, wrong_type, wrong_value):
    """Each bad argument with the error that it must raise."""
    groups = (TypeError, wrong_type), (ValueError, wrong_value)
    return [pytest.param(bad, error, id=repr(bad)) for error, group in groups for bad in group]


@pytest.fixture
async def backend(tmp_path):
    """Any I/O on this backend would raise BackendUnavailable."""
    async with RedisBackend(f"unix://{tmp_path}/absent") as backend:
        yield backend


@pytest.mark.parametrize(
    ("cost", "error"),
    cases(wrong_type=[0.5, math.nan, math.inf, True, "1", None, [1]], wrong_value=[-1]),
)
async def test_a_bad_cost(make, cost, error):
    for verb in VERBS:
        with refused(error, "cost", repr(cost)):
            await getattr(make("5/s"), verb)("k", cost=cost)
        with refused(error, "cost", repr(cost)):
            await getattr(make(NAMED), verb)("k", cost={"user": cost})


@pytest.mark.parametrize("cost", [1.0, True])
async def test_a_cost_that_only_equals_one_is_refused_in_process_too(cost):
    limiter = AsyncLimiter("5/hour")
    for verb in VERBS:
        with refused(TypeError, "cost"):
            await getattr(limiter, verb)("k", cost=cost)
    assert await remaining(limiter) == {"1h": 5}


@pytest.mark.parametrize("verb", ["charge", "refund"])
async def test_an_amount_beyond_the_range(make, verb):
    with refused(ValueError, "cost"):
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
    with refused(ValueError, "mapping"):
        await getattr(make(NAMED), verb)("k", cost=2)


async def test_a_cost_too_large_for_one_of_several_limits(make):
    with pytest.raises(CostTooLarge, match="user") as caught:
        await make(NAMED).acquire("k", cost={"org": 50, "user": 50})
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, LimiterError)


@pytest.mark.parametrize(
    ("seconds", "error"),
    cases(wrong_type=["5", True], wrong_value=[-1, math.nan, timedelta(seconds=-1)]),
)
async def test_a_bad_duration(make, seconds, error):
    with refused(error, "max_wait"):
        make("5/s", max_wait=seconds)
    with refused(error, "max_wait"):
        await make("5/s").acquire(max_wait=seconds)
    with refused(error, "max_wait"):
        make("5/s").throttle(max_wait=seconds)
    with refused(error, repr(seconds)):
        await make("5/s").block("k", seconds)


@pytest.mark.parametrize(
    ("limits", "error"),
    cases(
        wrong_type=[None, 100, [5], {"a": 5}, {1: "5/s"}, TokenBucket, b"5/s"],
        wrong_value=[[], {}],
    ),
)
def test_bad_limits(limits, error):
    limiter = AsyncLimiter("5/s")
    before = dict(limiter.limits)
    for build in (AsyncLimiter, limiter.with_limits, limiter.update):
        if build == limiter.update and limits == {}:
            continue  # An update that names nothing changes nothing.
        with refused(error):
            build(limits)
    assert limiter.limits == before


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("name", 5, TypeError),
        ("name", "", ValueError),
        ("backend", "redis://localhost", TypeError),
        ("backend", 60, TypeError),
        ("strategy", "token_bucket", TypeError),
        ("strategy", lambda limit, period: None, TypeError),
        ("max_waiters", -1, ValueError),
        ("max_waiters", 1.5, TypeError),
        ("on_outage", "ignore", ValueError),
        ("shadow", "false", TypeError),
        ("observers", [5], TypeError),
    ],
)
def test_a_bad_option(option, value, error):
    with refused(error, option):
        AsyncLimiter("5/s", **{"name": "test", option: value})


def test_a_backend_needs_a_name():
    with refused(ValueError, "name"):
        AsyncLimiter("5/s", MemoryBackend())


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("max_keys", 0, ValueError),
        ("max_keys", "10", TypeError),
        ("clock", 1_800_000_000, TypeError),
    ],
)
def test_a_bad_option_of_the_memory_backend(option, value, error):
    with refused(error, option):
        MemoryBackend(**{option: value})


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("timeout", 0, ValueError),
        ("timeout", "1", TypeError),
        ("prefix", None, TypeError),
        ("clock", 5, TypeError),
    ],
)
def test_a_bad_option_of_the_redis_backend(tmp_path, option, value, error):
    with refused(error, option):
        RedisBackend(f"unix://{tmp_path}/absent", **{option: value})


@pytest.mark.parametrize(
    ("cost", "error"),
    cases(wrong_type=[0.5, None], wrong_value=[-1, 2, {"usr": 1}, {"org": 0, "user": -1}]),
)
async def test_a_bad_settlement_changes_nothing(cost, error):
    limiter = AsyncLimiter({"org": "100/day", "user": "10/day"})
    permit = await limiter.acquire("k")
    with refused(error):
        await permit.settle(cost)
    assert await remaining(limiter) == {"org": 99, "user": 9}


def test_a_clock_in_other_units():
    with refused(ValueError, "clock", "seconds"):
        MemoryBackend(clock=time.time_ns)


def test_throttle_without_its_parentheses():
    async def job(): ...

    with refused(TypeError, "@limiter.throttle()"):
        AsyncLimiter("5/s").throttle(job)


def test_the_arguments_of_aiolimiter():
    with refused(TypeError, "TokenBucket(100, 60)"):
        AsyncLimiter(100, 60)
