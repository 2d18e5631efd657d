"""What the release pickled, such as an error in a task queue, loads today, and the reverse."""

import math
import pickle

import pytest

from distlimit_async import AsyncLimiter, MemoryBackend, RedisBackend
from tests.release.application import STRATEGIES, build, by_name

EVERY_STRATEGY = by_name(STRATEGIES | {"slots": "Concurrency(limit)"})
# What a result of each kind must say, which shows that the writer really made that kind.
KINDS = {
    "allowed": {"allowed": True, "shadowed": False},
    "denied": {"allowed": False, "blocked": False},
    "blocked": {"allowed": False, "blocked": True},
    "shadowed": {"allowed": True, "shadowed": True},
    "unlimited": {"allowed": True, "capacity": 10**12},
    "unlimited but blocked": {"allowed": False, "blocked": True, "capacity": 10**12},
    "suspended": {"allowed": False, "retry_after": math.inf},
    "degraded": {"allowed": True, "degraded": True},
}


@pytest.fixture
def absent_url(tmp_path):
    return f"unix://{tmp_path}/absent"


@pytest.mark.parametrize("limiter_class", ["AsyncLimiter", "Limiter"])
@pytest.mark.parametrize(
    "source", ["'10/minute'", "Concurrency(2)", EVERY_STRATEGY], ids=["rate", "slots", "several"]
)
def test_every_result_loads_and_says_the_same(sides, absent_url, limiter_class, source):
    writer, reader = sides
    written = writer.pickles(limiter_class, source, absent_url)
    for kind, figures in KINDS.items():
        of_peek, of_acquire = written[f"{kind} decision"]["says"], written[kind]["says"]
        assert of_peek.items() >= figures.items(), kind
        assert of_acquire.items() >= figures.items(), kind
        assert bool(of_acquire["error"]) is not figures["allowed"], kind

    readers_own = reader.pickles(limiter_class, source, absent_url)
    for kind, result in written.items():
        for data in result["pickles"]:
            loaded = reader.unpickle(data)
            assert loaded["says"] == result["says"], kind
            assert loaded["strategies"] == readers_own[kind]["strategies"], kind


@pytest.mark.parametrize("kept_in", ["memory", "redis"])
async def test_a_loaded_strategy_limits_like_a_new_one(
    release, absent_url, clock, request, kept_in
):
    written = release.pickles("AsyncLimiter", by_name(STRATEGIES), absent_url)
    loaded = pickle.loads(bytes.fromhex(written["denied decision"]["pickles"][-1])).limits
    if kept_in == "redis":
        backend = RedisBackend(request.getfixturevalue("redis_url"), clock=clock, timeout=60)
    else:
        backend = MemoryBackend(clock=clock)
    async with backend:
        for kind, source in STRATEGIES.items():
            assert loaded[kind].strategy == build(source)
            old = AsyncLimiter(loaded[kind].strategy, backend, name=kind)
            new = AsyncLimiter(build(source), backend, name=kind)
            for cost in 4, 6, 10, 1, 10, 3:
                decision = await old.try_acquire("old", cost=cost)
                assert decision == await new.try_acquire("new", cost=cost), kind
                assert await new.peek("old") == await old.peek("new"), kind  # They share counts.
                clock.advance(decision.retry_after or 1.5)


@pytest.mark.parametrize("key", ["ada", {"user": "ada"}])
async def test_a_decision_keeps_its_key(key):
    decision = await AsyncLimiter({"user": "1/hour"}).try_acquire(key)
    assert pickle.loads(pickle.dumps(decision)).key == key
