"""Values in stored format 1. Every later release must read them: never edit these, only add."""

import re
from datetime import datetime

import pytest

from distlimit_async import CalendarWindow, Concurrency, TokenBucket
from tests.support.timeline import STRATEGIES, denied, expect, move

HEAD = "dl:v1:{api:ann}:"
LONG_KEY_HASH = "84a0678c90937f5dcf9994d5866668da6b995109c8ad845410559b48a4ecafed"
# What `history` leaves; and then, at 62 s, `remaining`, `retry_after` for 9, and `reset_after`.
STORED = {
    "bucket": ({"tb-1m": "[1800057661500000,38000000,7,7,40000000,9]"}, 3, 31.5, 37.5),
    "stepwise": ({"tb-1m-step": "[1800057661500000,39500000,7,9,20500000,10]"}, 1, 39, 39),
    "leaky": ({"lb-1m": "[1800057661500000,38000000,7]"}, 0, 37.5, 37.5),
    "fixed": ({"fw-1m": "[1800057661500000,58500000,7,6]"}, 4, 58, 58),
    "first_call": ({"fw-1m-first": "[1800057661500000,39500000,7,9]"}, 1, 39, 39),
    "calendar": ({"cw-day-UTC": "[1800057661500000,86338500000,7,9]"}, 1, 86338, 86338),
    "log": (
        {
            "sl-1m": "[1800057661500000,60000000,7,9,20500000,10,1,3,1]",
            "sl-1m:log": ["1800057701000000 1 1", "1800057711500000 4"],
        },
        *(1, 59.5, 59.5),
    ),
    "segments": (
        {
            "sl-1m-6": "[1800057661500000,68500000,7,9,20000000,10,1,3,1]",
            "sl-1m-6:log": ["1800057710000000 1 1", "1800057720000000 4"],
        },
        *(1, 68, 68),
    ),
    "counter": ({"sc-1m": "[1800057661500000,118500000,7,6,3]"}, 1, 108, 118),
}


@pytest.fixture
def store(redis_url):
    return redis_url


async def history(limiter, clock):
    move(clock, 41)
    await limiter.charge("ann", cost=1)
    move(clock, 51.5)
    permit = await limiter.acquire("ann", cost=3, max_wait=0)
    move(clock, 61.5)
    await limiter.charge("ann", cost=6)
    await permit.settle(2)


@pytest.mark.parametrize("kind", STRATEGIES)
async def test_a_count_is_read(server, make, clock, kind):
    values, left, wait, lasts = STORED[kind]
    for tail, value in values.items():
        if tail.endswith(":log"):
            server.cli("RPUSH", HEAD + tail, *value)
        else:
            server.cli("SET", HEAD + tail, value)
    move(clock, 62)
    decision = await make(STRATEGIES[kind], name="api").try_acquire("ann", cost=9)
    expect(decision, denied(remaining=left, retry_after=wait, reset_after=lasts))


@pytest.mark.parametrize("kind", STRATEGIES)
async def test_a_count_is_written(server, make, clock, kind):
    def read(key):
        if key.endswith(":log"):
            return server.cli("LRANGE", key, 0, -1)
        return re.sub(
            r"^(\[\d+,\d+,)\d+", r"\g<1>7", server.cli("GET", key)
        )  # a generation is random

    await history(make(STRATEGIES[kind], name="api"), clock)
    assert {key.removeprefix(HEAD): read(key) for key in server.cli("KEYS", HEAD + "*")} == STORED[
        kind
    ][0]


@pytest.mark.parametrize("tail", ["block", "calls:block"])
async def test_a_block_is_read(server, make, tail):
    server.cli("SET", HEAD + tail, "1800057690000000")
    decision = await make({"calls": "5/s"}, name="api").try_acquire("ann")
    expect(decision, denied(blocked=True, retry_after=90))


async def test_a_booking_is_read_beside_a_claim_of_the_first_release(server, make):
    """Empty as of 0.05 s ahead. The claim for 4 is passed over."""
    value = "[1800057600050000,60000000,7,10,0,10,1,12345,4,1800057601000000,100000]"
    server.cli("SET", HEAD + "tb-1m", value)
    decision = await make(TokenBucket(10, 60), name="api").try_acquire("ann")
    expect(decision, denied(retry_after=6.05))


@pytest.mark.parametrize(
    ("name", "limit", "key", "stored"),
    [
        ("a:{b}%", "c:d", "é:{%}\n", "{a%3A%7Bb%7D%25:é:{%25%7D%0A}:c%3Ad"),
        ("api", "500ms", "ann", "{api:ann}"),
        ("api", "1s", "ann", "{api:ann}:1s"),
        ("api", "calls", "x" * 200, "{api:" + "x" * 200 + "}:calls"),
        ("api", "calls", "x" * 201, "{api:%#" + LONG_KEY_HASH + "}:calls"),
    ],
)
async def test_the_names_of_keys(server, make, name, limit, key, stored):
    await make({limit: "5/500ms"}, name=name).try_acquire(key)
    assert server.cli("KEYS", "*") == [f"dl:v1:{stored}:sl-500ms"]


# Empty, with a claim for 4. Inline are the marker, a claim of 1.0.0's for 2, and the queue's turn.
QUEUED = (
    "[1800057600000000,60000000,7,10,0,10,0,2000000000000,0,1800057605000000,1000000000,"
    "12345,2,1800057601000000,100000,2000000000001,4,1800057601250000,100000]"
)
QUEUE = [
    "[1800057605000000,1800057605000000,4,2,0,0.5,1,1]\n",
    "#0063@004d002",
    "[77,0,0.5,1,4,1800057605000000,99,1800057600000000,0.5,4,10,100000,"
    "1800057600000000,1800057636000000,0,1800057600000000]",
]


async def test_a_queue_is_read_beside_the_claims_of_the_first_release(server, make, clock):
    server.cli("SET", HEAD + "tb-1m", QUEUED)
    server.cli("RPUSH", HEAD + "tb-1m:queue", *QUEUE)
    limiter = make(TokenBucket(10, 60), name="api")
    expect(await limiter.try_acquire("ann"), denied(retry_after=(4 + 1) * 6))
    expect(await limiter.try_acquire("ann", priority=1), denied(retry_after=6))
    move(clock, 5)
    expect(await limiter.try_acquire("ann"), denied(retry_after=1))


# Leases of 30 s for 1 and 2 slots, taken at 41 s and 43 s.
LEASES = "[1800057643000000,30000000,7,3,2000000,3,1,2,0]", ["1800057671000000 1"]


async def test_leases_are_read(server, make, clock):
    server.cli("SET", HEAD + "cc-30s", LEASES[0])
    server.cli("RPUSH", HEAD + "cc-30s:log", *LEASES[1])
    for second, free in (70, 2), (71, 3), (73, 5):
        move(clock, second)
        assert (await make(Concurrency(5), name="api").peek("ann")).remaining == free


async def test_leases_are_written(server, make, clock):
    limiter = make(Concurrency(5), name="api")
    move(clock, 41)
    async with limiter.throttle("ann"):
        move(clock, 43)
        async with limiter.throttle("ann", cost=3):  # two more
            count = re.sub(r"^(\[\d+,\d+,)\d+", r"\g<1>7", server.cli("GET", HEAD + "cc-30s"))
            assert (count, server.cli("LRANGE", HEAD + "cc-30s:log", 0, -1)) == LEASES


# For 4 of the 6 in STORED["fixed"].
TICKET = (
    "dl1.WyJiMzVhODVlZjU0OGQiLDI1NSwxODAwNjYyNDYxNTAwMDAwLDAsW1siY2I0NTg2YjJjY2UwIiwiYW5uIiwx"
    "MCxbNCwxODAwMDU3NjYxNTAwMDAwLDE4MDAwNTc3MjAwMDAwMDAsNyw2XV1dXULdcWM"
)
RECORD = HEAD + "fw-1m:ticket:ff"


async def test_a_ticket_is_read_and_its_record_written(server, make, clock):
    server.cli("SET", HEAD + "fw-1m", STORED["fixed"][0]["fw-1m"])
    move(clock, 62)
    assert await make(STRATEGIES["fixed"], name="api").settle(TICKET, 7)
    assert server.cli("GET", RECORD) == (
        "[1800662461500000,4,1800057661500000,1800057720000000,7,6,"
        "3,1800057662000000,1800057720000000,7,9]"
    )


async def test_a_tickets_record_is_read(server, make, clock):
    server.cli("SET", HEAD + "fw-1m", STORED["fixed"][0]["fw-1m"])
    server.cli("SET", RECORD, "[1800662461500000,2,1800057661500000,1800057720000000,7,6]")
    move(clock, 62)
    limiter = make(STRATEGIES["fixed"], name="api")
    assert await limiter.settle(TICKET, 1)
    assert (await limiter.usage("ann"))["1m"].used == 5


@pytest.mark.parametrize(
    ("unit", "anchor", "shape"),
    [
        ("day", "2024-02-29 09:30", "cw-day-UTC@T093000"),
        ("week", "2024-02-29 09:30", "cw-week-UTC@4T093000"),
        ("month", "2024-02-09 09:30:00.25", "cw-month-UTC@09T093000.250000"),
        ("year", "2024-02-29", "cw-year-UTC@0229T000000"),
        ("year", "2024-01-01", "cw-year-UTC"),
    ],
)
async def test_the_names_of_cycles(server, make, unit, anchor, shape):
    cycle = CalendarWindow(5, unit, anchor=datetime.fromisoformat(anchor))
    await make(cycle, name="api").try_acquire("ann")
    assert server.cli("KEYS", "*") == [HEAD + shape]
