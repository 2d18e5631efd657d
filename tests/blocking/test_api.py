"""Where `Limiter` is not simply `AsyncLimiter`. The behaviour suite covers the rest."""

import copy
import inspect
import pickle

import pytest

from distlimit_async import (
    AdaptiveCost,
    AsyncLimiter,
    BackendUnavailable,
    BlockingPermit,
    Decision,
    Limiter,
    LocalFallback,
    Permit,
    RateLimitExceeded,
    RedisBackend,
)
from distlimit_async.events import OutageStarted
from distlimit_async.testing import isolated
from tests.support.servers import Server


@pytest.mark.parametrize(("twin", "original"), [(Limiter, AsyncLimiter), (BlockingPermit, Permit)])
def test_it_has_every_verb_with_the_same_arguments(twin, original):
    def arguments(method):
        return list(inspect.signature(method).parameters.values())[1:]

    for name in (name for name in dir(original) if not name.startswith("_")):
        ours, theirs = getattr(twin, name), getattr(original, name)
        assert not inspect.iscoroutinefunction(ours), name
        assert not callable(theirs) or arguments(ours) == arguments(theirs)


def test_blocks_and_decorators_charge(make):
    limiter = make("10/minute", max_wait=0)
    with limiter as permit:
        permit.settle(3)
    with limiter.throttle(cost=2) as permit:
        assert permit.remaining == 5

    @limiter
    def double(number):
        """Twice."""
        return 2 * number

    @limiter.throttle(lambda user, size: user, cost=lambda user, size: size)
    def upload(user, size):
        return user

    assert (double(4), double.__name__, double.__doc__) == (8, "double", "Twice.")
    assert upload("ann", size=10) == "ann"
    with pytest.raises(RateLimitExceeded):
        upload("ann", 1)
    assert limiter.peek().remaining == 4


def test_a_decorated_iterator_can_still_stop():
    items = iter([1, 2])
    assert list(iter(Limiter("9/s")(lambda: next(items)), None)) == [1, 2]


def test_the_wrong_kind_of_function_is_told_of_the_other_class():
    async def coroutine(): ...

    class Client:
        async def __call__(self): ...

    for function in coroutine, Client():
        for decorator in Limiter("1/s"), Limiter("1/s").throttle(cost=AdaptiveCost()):
            with pytest.raises(TypeError, match="use an AsyncLimiter"):
                decorator(function)
    with pytest.raises(TypeError, match="use a Limiter"):
        AsyncLimiter("1/s")(lambda: None)


def test_a_generator_is_told_which_limiter_it_needs():
    def rows():
        yield

    async def async_rows():
        yield

    with pytest.raises(TypeError, match="use a Limiter"):
        AsyncLimiter("1/s")(rows)
    with pytest.raises(TypeError, match="use an AsyncLimiter"):
        Limiter("1/s")(async_rows)


def test_a_decorator_without_its_parentheses_says_so():
    with pytest.raises(TypeError, match="with its parentheses"):
        Limiter("1/s").throttle(lambda user: None)("ann")


def test_an_adaptive_cost_times_what_succeeds(make, clock):
    limiter, cost = make("100/hour"), AdaptiveCost(1, smoothing=1, clock=clock)
    work = limiter.throttle("function", cost=cost.named("work"))(clock.advance)
    work(5)
    work(3)
    assert limiter.peek("function").remaining == 100 - 1 - 5
    throttle = limiter.throttle("block", cost=cost.named("block"))
    with throttle:
        clock.advance(7)
    with pytest.raises(KeyError), throttle:
        raise KeyError
    assert limiter.peek("block").remaining == 100 - 1 - 7
    assert cost.averages == {"work": 3, "block": 7}


def test_copies_and_pickles_share_the_counts_and_still_block(redis_url):
    limiter = Limiter("5/hour", RedisBackend(redis_url, timeout=30), name="test")
    for twin in copy.copy(limiter), copy.deepcopy(limiter), pickle.loads(pickle.dumps(limiter)):
        assert type(twin) is Limiter
        permit = twin.acquire()
        assert type(permit) is BlockingPermit
    assert limiter.peek().remaining == 2
    assert type(pickle.loads(pickle.dumps(permit))) is Decision
    assert repr(limiter).startswith("<Limiter 'test'")


async def test_isolated_moves_both_kinds_to_one_fresh_backend(redis_url):
    with RedisBackend(redis_url, timeout=30) as backend:
        limiter, twin = (kind("2/hour", backend, name="test") for kind in (Limiter, AsyncLimiter))
        limiter.acquire()
        with isolated(limiter, twin) as clock:
            limiter.acquire().settle(2)
            assert not await twin.try_acquire()
            clock.advance(3600)
            assert limiter.with_limits("2/hour").try_acquire().remaining == 1
        assert limiter.peek().remaining == 1


@pytest.fixture(scope="module")
def dead_url():
    with Server() as server:
        server.stop()
        yield server.url


def test_each_outage_policy_holds(dead_url):
    def limiter(on_outage):
        return Limiter("4/hour", RedisBackend(dead_url), name="test", on_outage=on_outage)

    with pytest.raises(BackendUnavailable):
        limiter("raise").try_acquire()
    assert limiter("allow").acquire().degraded
    assert not limiter("deny").try_acquire()
    local = limiter(LocalFallback(0.5))
    local.acquire().settle(2)
    with pytest.raises(RateLimitExceeded):
        local.acquire(max_wait=1)


def test_an_outage_observer_may_call_the_limiter(dead_url):
    seen = []

    def observer(event):
        if isinstance(event, OutageStarted):
            seen.append(limiter.peek().degraded)

    options = {"on_outage": "allow", "observers": [observer]}
    limiter = Limiter("1/s", RedisBackend(dead_url), name="test", **options)
    assert limiter.peek().degraded and seen == [True]


def test_a_call_may_span_the_shards_of_a_cluster(cluster):
    with RedisBackend(cluster.url, timeout=30) as backend:
        limiter = Limiter({"user": "5/hour", "org": "3/hour"}, backend, name="test")
        key = {"user": "ann", "org": "acme"}
        limiter.acquire(key).settle({"user": 3, "org": 3})
        assert not limiter.try_acquire(key)
        assert limiter.peek(key).limits["user"].remaining == 2
