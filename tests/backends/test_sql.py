"""What holds for SQLite and PostgreSQL alike."""

import asyncio
import itertools
import json
import math
import pickle
from hashlib import sha256
from random import Random

import pytest

from distlimit_async import (
    AsyncLimiter,
    BackendMisconfigured,
    Concurrency,
    FixedWindow,
    SlidingWindowLog,
    Strategy,
    TokenBucket,
)
from distlimit_async.backends.sql.batch import Batch
from tests.backends.test_loops_and_processes import burst, in_children
from tests.faults.test_leases import renewed
from tests.support.stores import backend_on, on_sql, query
from tests.support.timeline import START, admitted

pytestmark = [on_sql, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]

NOW = START * 10**6


@pytest.fixture
def sql(request, store):
    return lambda text: query(request, store, text)


def stored(sql):
    rows = sql("SELECT id || ' ' || value FROM distlimit")
    return {row.rsplit(" ", 1)[0]: json.loads(row.rsplit(" ", 1)[1]) for row in rows}


async def test_schema_version_1(make, clock, sql):
    """A change to any of this needs a new version, and a way to read this one."""
    limiter = make({"user": TokenBucket(2, 60), "log": SlidingWindowLog(99, 60)}, name="a|b")
    for _ in range(18):
        await limiter.charge({"log": "é\0"}, cost=1)
        clock.advance(1)
    await limiter.block("k" * 201, 5)
    await limiter.block({"user": "u:1"}, 5)
    await limiter.charge({"user": "w"}, cost=2)
    waiter = asyncio.create_task(limiter.acquire("w", priority=3))
    await asyncio.sleep(0)
    await limiter.peek("w")
    rows, now = stored(sql), NOW + 18_000_000
    waiter.cancel()

    log, queued = rows.pop("a%7Cb|%C3%A9%00|count|log|sl-1m"), rows.pop("a%7Cb|w|count|user|tb-1m")
    page = rows.pop("a%7Cb|%C3%A9%00|count|log|sl-1m|0")
    assert rows.pop("a%7Cb|#|limiter")[:2] == [now, now + 90 * 86_400_000_000]
    assert rows == {
        "version": 1,
        f"a%7Cb|#{sha256(b'k' * 201).hexdigest()}|block": [now, now + 5_000_000],
        "a%7Cb|u:1|block|user": [now, now + 5_000_000],
    }
    generation, last_page = log[2], "AGtaliRlBgARAAAAAAAAAAAAAAAAAAAA"
    assert log[:3] == [now - 1_000_000, now + 59_000_000, generation]
    assert log[3:] == [18, 17_000_000, 18, 1, 18, 0, [0, 51, last_page]]
    assert (len(page), page[:32]) == (512, "AEdmlSRlBgABAAAAAAAAAAAAAAAAAAAA")
    [[claim, owner, *_]], generation = queued["claims"], queued["state"][2]
    due, expires = now + 30_000_000, now + 1_250_000
    assert queued == {
        "state": [now, now + 60_000_000, generation, 2, 0, 2],
        "booked": False,
        "claims": [[claim, owner, 3, [now, 0], 0, 1, 1, 1, 2, 0, now, due, False, now, expires]],
        "placeholders": [],
        "virtual_times": [[3, 0]],
    }


async def test_a_newer_schema_is_refused(make, backend, sql):
    await make("1/s").try_acquire("k")
    await backend.aclose()
    sql("UPDATE distlimit SET value = '2' WHERE id = 'version'")
    with pytest.raises(BackendMisconfigured, match=r"schema version 2.*only version 1"):
        await make("1/s", on_outage="allow").try_acquire("k")
    assert stored(sql)["version"] == 2


async def test_anothers_table_of_that_name_is_refused_and_kept(make, sql):
    sql("CREATE TABLE distlimit (mine integer)")
    with pytest.raises(BackendMisconfigured, match="this library's own"):
        await make("1/s").try_acquire("k")
    assert sql("SELECT count(mine) FROM distlimit") == ["0"]


DAMAGE = [
    *("[1]", "7", "", "not json", '{"state": []}', '["a", "b", 1, 1]', "[1, 9e99, 1, 1]"),
    f"[{NOW}, {2 * NOW}, 1, -5]",
    f"[{NOW}, {2 * NOW}, 1, 2, 1, 2, 1, 9, 0, null]",  # a log that lacks its entries
    f'[1, 2, 3, 4], "test|j|block": [{NOW}, {2 * NOW}]',  # as if it went on to another row
]


@pytest.mark.parametrize("strategy", [FixedWindow(5, 60), SlidingWindowLog(5, 60)], ids=repr)
async def test_a_damaged_count_fails_no_other_key_and_reset_clears_it(make, sql, strategy):
    limiter, row = make({"a": strategy}, on_outage="allow"), f"test|k|count|a|{strategy.shape}"
    await limiter.try_acquire("k")
    for value in DAMAGE:
        sql(f"UPDATE distlimit SET value = '{value}' WHERE id = '{row}'")
        error, other = await asyncio.gather(*map(limiter.peek, "kj"), return_exceptions=True)
        assert isinstance(error, BackendMisconfigured), value
        assert f"{row!r} is damaged" in str(error)
        assert (other.remaining, other.degraded) == (5, False), value
        _, decision = await asyncio.gather(limiter.reset("k"), limiter.try_acquire("k"))
        assert decision.remaining == 4, value


async def test_unblock_clears_a_damaged_block(make, sql):
    limiter = make("5/hour")
    await limiter.try_acquire("k")
    await limiter.block("k", 60)
    sql("UPDATE distlimit SET value = 'soon' WHERE id = 'test|k|block'")
    with pytest.raises(BackendMisconfigured, match=r"'test\|k\|block' is damaged"):
        await limiter.try_acquire("k")
    await limiter.unblock("k")
    assert (await limiter.try_acquire("k")).remaining == 3


async def test_a_damaged_record_of_a_ticket_is_named(make, sql):
    limiter = make(FixedWindow(50, 60))
    ticket = (await limiter.acquire("k")).ticket
    await limiter.settle(ticket, 9)
    for value in "[1]", f"[1, {2 * NOW}, 9, null, 1, 1, 1]":
        sql(f"UPDATE distlimit SET value = '{value}' WHERE id LIKE '%|ticket|%'")
        with pytest.raises(BackendMisconfigured, match=r"\|ticket\|.* is damaged"):
            await limiter.settle(ticket, 2)
    assert (await limiter.peek("k")).remaining == 41


async def test_a_damaged_page_fails_no_other_key_and_reset_clears_it(make, clock, sql):
    limiter = make(SlidingWindowLog(20, 60))
    for _ in range(2):
        for _ in range(20):
            clock.advance(1)
            assert await limiter.try_acquire("k")
        assert (await limiter.peek("k")).retry_after == 41
        sql("""UPDATE distlimit SET value = '"AAAA"' WHERE id LIKE '%|0'""")
        error, other = await asyncio.gather(*map(limiter.peek, "kj"), return_exceptions=True)
        assert (type(error), other.remaining) == (BackendMisconfigured, 20)
        await limiter.reset("k")


@pytest.mark.parametrize("amount", [math.inf, 0])
async def test_a_log_is_kept_by_a_tier_that_is_the_first_to_meet_it(store, amount):
    original = AsyncLimiter("50/hour", backend_on(store), name="test").with_amounts(amount)
    loaded = pickle.loads(pickle.dumps(original))
    async with original.backend, loaded.backend:
        for tier in [original, loaded] * 3:
            await tier.charge("k", cost=1)
            assert bool(await tier.try_acquire("k")) == bool(amount)
        assert (await loaded.usage("k"))["1h"].used == (12 if amount else 6)


async def test_a_table_that_is_dropped_is_made_again(make, sql):
    limiter = make("1/hour")
    assert await admitted(limiter, 2) == 1
    sql("DROP TABLE distlimit")
    assert await admitted(limiter, 2) == 1


async def test_any_texts_are_kept_apart(make):
    texts = ["", "\0", "%00", "a|b", "a%7Cb", "'; DROP TABLE distlimit; --", '"\\', "\ud800"]
    texts += ["😀" * 200, "😀" * 199, "x" * 200, "x" * 10**5, "version", "NULL", "{,}"]
    limiter = make({"😀" * 200: "1/hour"}, name="🙂" * 200)
    for expected in True, False:
        decisions = await asyncio.gather(*map(limiter.try_acquire, texts))
        assert list(map(bool, decisions)) == [expected] * len(texts)


def test_eight_processes_make_the_table_at_once(store):
    limiter = AsyncLimiter("50/hour", backend_on(store), name="test")
    results = in_children(8, lambda: burst(limiter, 10))
    assert sorted(left for each in results for left in each) == list(range(50))


def test_keys_that_overlap_in_any_order_never_deadlock(store):
    limits = dict.fromkeys("abc", FixedWindow(10**6, 3600, start="first_call"))
    limiter = AsyncLimiter(limits, backend_on(store), name="test")

    async def calls():
        dice = Random()
        for _ in range(40):
            keys = [dict(zip("abc", dice.sample("uvwxyz", 3), strict=True)) for _ in range(2)]
            assert all(await asyncio.gather(*map(limiter.try_acquire, keys)))

    async def used():
        async with limiter.backend:
            return sum([10**6 - (await limiter.peek(k)).limits["b"].remaining for k in "uvwxyz"])

    in_children(4, calls)
    assert asyncio.run(used()) == 4 * 40 * 2


async def test_the_table_stays_bounded_under_ever_new_keys(make, clock, sql):
    limiter = make("5/s")
    await make("1/day").try_acquire("kept")
    for second in range(20):
        await asyncio.gather(*(limiter.try_acquire(f"{second} {n}") for n in range(200)))
        clock.advance(1)
    assert len(stored(sql)) < 5 * 200
    assert not await make("1/day").try_acquire("kept")


async def test_a_call_on_a_long_log_touches_few_rows(make, backend, clock, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: NOW + tick)
    limiter = make(SlidingWindowLog(600, 60))
    for tick in range(600):  # That is 38 pages.
        assert await limiter.try_acquire("k"), tick

    touched, run = set(), Batch.run

    def watched(batch, *arguments):
        if is_done := run(batch, *arguments):
            touched.update(batch.ids, batch.read, (row.id for row in batch.rows))
        return is_done

    monkeypatch.setattr(Batch, "run", watched)
    assert not await limiter.try_acquire("k")
    await limiter.refund("k", cost=3)
    tick = 60_000_010  # A few have expired.
    assert (await limiter.try_acquire("k")).remaining == 3 + 11 - 1
    assert 3 <= len(touched) <= 10


async def test_a_batch_that_walks_along_a_log_runs_only_a_few_times(store, clock, monkeypatch):
    monkeypatch.setattr(clock, "now", itertools.count(NOW).__next__)
    async with backend_on(store, clock=clock) as first, backend_on(store, clock=clock) as second:
        writer, limiter = (AsyncLimiter("9999/hour", each, name="test") for each in (first, second))
        for _ in range(1600):  # That is 100 pages.
            await writer.try_acquire("k")
        runs, run = [], Batch.run
        monkeypatch.setattr(Batch, "run", lambda *arguments: runs.append(1) or run(*arguments))
        refunds = [limiter.refund("k", cost=30) for _ in range(50)]
        assert (await asyncio.gather(limiter.try_acquire("other"), *refunds))[0]
        assert len(runs) <= 10
        assert (await writer.peek("k")).remaining == 9999 - 100


async def test_a_log_whose_pages_were_deleted_starts_afresh(make, clock, sql):
    limiter = make(SlidingWindowLog(40, 60))
    for _ in range(40):
        clock.advance(1)
        await limiter.try_acquire("k")
    sql("DELETE FROM distlimit WHERE id LIKE '%|0'")
    assert (await limiter.try_acquire("k")).remaining == 39


class Lifetime(Strategy):
    """It has no Lua twin, and fails on a cost of 2."""

    code, blank = "lifetime", (0, "a note")

    def check(self, state, now, cost, ahead):
        left = self.limit - state[3] - ahead
        return (0, left) if cost <= left else (state[1] - now, left)

    def charge(self, state, now, cost):
        if cost == 2:
            raise ZeroDivisionError
        return (now, now + self.span, state[2], state[3] + cost, state[4]), self.limit - state[
            3
        ] - cost

    def refund(self, state, now, cost):
        return state


async def test_a_users_strategy_needs_no_twin_and_fails_only_its_own_calls(make):
    limiter = make(Lifetime(3, 60))
    calls = (limiter.try_acquire("k", cost=cost) for cost in (1, 2, 1))
    first, failed, last = await asyncio.gather(*calls, return_exceptions=True)
    assert (first.remaining, type(failed), last.remaining) == (2, ZeroDivisionError, 1)
    assert await admitted(limiter, 3) == 1


async def test_a_call_that_is_cancelled_at_any_point_is_undone_once(make):
    limiter = make("10/hour")
    await limiter.charge("k", cost=5)
    kept = 0
    for turns in range(5):
        call = asyncio.create_task(limiter.try_acquire("k"))
        for _ in range(turns):
            await asyncio.sleep(0)
        kept += not call.cancel()
        await asyncio.wait([call])
        await limiter.peek("k")  # It may leave with the call, and so before the undoing.
        assert (await limiter.peek("k")).remaining == 5 - kept


def test_a_pickled_limiter_shares_the_counts(store):
    limiter = AsyncLimiter("3/hour", backend_on(store), name="test")
    copy = pickle.loads(pickle.dumps(limiter))
    assert [asyncio.run(admitted(each, 2)) for each in (limiter, copy)] == [2, 1]


def test_eight_processes_settle_one_ticket_once(store):
    limiter = AsyncLimiter("100/hour", backend_on(store), name="test")
    ticket = asyncio.run(limiter.acquire("k", cost=10)).ticket
    assert in_children(8, lambda: limiter.settle(ticket, 70)) == [True] * 8
    assert asyncio.run(limiter.peek("k", cost=0)).remaining == 30


async def test_a_slot_is_kept_while_the_event_loop_is_stalled(store, backend, make, clock):
    holder = make(Concurrency(1, lease=30))
    async with backend_on(store, clock=clock) as another, holder.throttle("k") as permit:
        busy = asyncio.create_task(holder.peek("k"))
        for _ in range(2):  # That call is now on its way, and must not hold up the renewals.
            await asyncio.sleep(0)
        for _ in range(4):
            renewed(permit, clock)
        assert not await busy
        assert not await AsyncLimiter(holder.limits["concurrent"], another, name="test").peek("k")
        assert not permit.lost
