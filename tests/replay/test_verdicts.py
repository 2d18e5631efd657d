"""A replay gives the verdicts of a live limiter, and its suggestions are true and the lowest."""

import random
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from distlimit_async import (
    AsyncLimiter,
    CalendarWindow,
    Concurrency,
    CostTooLarge,
    LearnedRate,
    Limiter,
    RedisBackend,
    TokenBucket,
)
from distlimit_async.cli.naming import STRATEGIES
from distlimit_async.cli.replay import verdicts
from distlimit_async.testing import ManualClock

MIDNIGHT = 1_772_496_000_000  # in milliseconds


def requests(seed, count=400):
    """(milliseconds, user, cost), in order, with bursts, ties and gaps of exactly a period."""
    rng, now, made = random.Random(seed), MIDNIGHT - 60_000, []
    for _ in range(count):
        now += rng.choice([0, 0, 1, 50, 250, 1000])
        user = f"user{int(rng.expovariate(0.4))}"
        made.append((now, user, rng.choice([0, 1, 1, 1, 2, 3, 9])))
    return made


def as_csv(rows):
    return "time,user,tokens\n" + "".join(f"{time},{user},{cost}\n" for time, user, cost in rows)


async def refused_live(redis_url, limits, rows, **options):
    clock, refused = ManualClock(rows[0][0] / 1000), Counter()
    async with RedisBackend(redis_url, clock=clock, timeout=30) as backend:
        limiter = AsyncLimiter(limits, backend, name="live", **options)
        for time, user, cost in rows:
            clock.advance((time * 1000 - clock.now()) / 1e6)
            try:
                refused[user] += not await limiter.try_acquire(user, cost=cost)
            except CostTooLarge:
                refused[user] += 1
    return +refused


@pytest.fixture
def as_option(monkeypatch):
    """Makes a limiter importable."""

    def option(limiter):
        monkeypatch.setattr(sys, "path", [*sys.path])
        monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(limiter=limiter))
        return "--limiter", "shop:limiter"

    return option


@pytest.mark.parametrize("kind", STRATEGIES)
@pytest.mark.parametrize("rate", ["4/s", "5/s; 40/minute", "0/s"])
async def test_rates_against_redis(replay, redis_url, monkeypatch, kind, rate):
    monkeypatch.setattr(verdicts, "_REQUESTS_PER_STORE", 100)
    rows = requests(kind + rate)
    live = await refused_live(redis_url, rate, rows, strategy=STRATEGIES[kind])
    args = "--rate", rate, "--strategy", kind, "--key", "user", "--cost", "tokens"
    assert live and replay.refused(as_csv(rows), *args) == live


async def test_a_limiter_against_redis(replay, redis_url, as_option):
    limits = {"calls": TokenBucket(2, 1, burst=3), "spend": CalendarWindow(60, "day")}
    rows = requests(1)
    live = await refused_live(redis_url, limits, [(*row, {"spend": n}) for *row, n in rows])
    args = *as_option(Limiter(limits)), "--key", "user"
    assert live and replay.refused(as_csv(rows), *args, "--cost", "spend=tokens") == live
    assert "was given the same key" in replay.warnings
    assert "--cost spend=FIELD" in replay.error(as_csv(rows), *args, "--cost", "tokens")


def test_a_limiters_store_is_not_touched(replay, server, redis_url, as_option):
    option = as_option(AsyncLimiter("2/hour", RedisBackend(redis_url), name="api"))
    assert replay.refused(as_csv([(MIDNIGHT, "ann", 1)] * 3), *option, "--key", "user") == {
        "ann": 1
    }
    assert server.cli("DBSIZE") == 0


def test_lines_and_files_may_be_in_any_order(replay, tmp_path):
    rows = requests(2)
    args = "--key", "user", "--rate", "2/s"
    in_order = replay(as_csv(rows), *args)
    random.Random(0).shuffle(rows)
    first, second = tmp_path / "1.csv", tmp_path / "2.csv"
    first.write_text(as_csv(rows[:150]))
    second.write_text(as_csv(rows[150:]))
    assert replay(first, second, *args) == replay(second, first, second, *args) == in_order


@pytest.mark.parametrize("kind", STRATEGIES)
@pytest.mark.parametrize("percent, cost", [(0, []), (20, []), (35, ["--cost", "tokens"])])
def test_suggestions_are_true_and_the_lowest(replay, kind, percent, cost):
    apart = [(time + n, user, cost) for n, (time, user, cost) in enumerate(requests(percent))]
    log, args = as_csv(apart), ["--key", "user", "--strategy", kind, *cost]
    result = replay(log, *args, "--suggest", f"{percent}%")
    allowed = result["clients"] * percent // 100
    assert [rate.split("/")[1] for rate in result["suggested"]] == ["second", "minute", "hour"]
    for rate in result["suggested"]:
        amount, period = rate.split("/")
        both = replay(log, *args, "--rate", rate, "--rate", f"{int(amount) - 1}/{period}")
        at, below = (each["clients_refused"] for each in both["candidates"])
        assert at <= allowed < below


def test_no_leaky_bucket_admits_two_requests_at_once(replay):
    log, args = as_csv([(MIDNIGHT, "ann", 1)] * 2), ["--key", "user", "--strategy", "leaky-bucket"]
    with pytest.raises(ValueError, match="give another --strategy"):
        replay(log, *args, "--suggest", "1%")


def test_slots_cannot_be_replayed(replay, as_option):
    for args in ("--slots", "3"), as_option(AsyncLimiter(["5/s", Concurrency(3)])):
        assert "slots cannot be replayed without durations" in replay.error("", *args)


def test_a_learned_rate_cannot_be_replayed(replay, as_option):
    option = as_option(AsyncLimiter(LearnedRate(2, 1)))
    assert "a LearnedRate cannot be replayed" in replay.error("", *option)
