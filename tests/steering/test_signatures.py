"""A ticket cannot be forged."""

import asyncio
import base64
import json

import pytest

from distlimit_async import AsyncLimiter, CalendarWindow, SQLiteBackend
from distlimit_async._core import ticket as tickets
from tests.waiting.crowd import Crowd

QUOTA, DAY = CalendarWindow(1000, "year"), 86_400


def rewritten(ticket, change=lambda fields: None, keep_signature=True):
    """With a checksum that is right."""
    body = base64.urlsafe_b64decode(ticket.removeprefix("dl1.") + "==")[:-4]
    change(fields := json.loads(body))
    signature = body[len(body.rstrip()) :] * keep_signature
    return tickets._encoded(json.dumps(fields, separators=(",", ":")).encode() + signature)


async def used(limiter, key="k"):
    (usage,) = (await limiter.usage(key)).values()
    return usage.used


CHANGES = {
    "id": lambda fields: fields.__setitem__(1, 7),
    "expiry": lambda fields: fields.__setitem__(2, fields[2] + 1),
    "flags": lambda fields: fields.__setitem__(3, 1),
    "key": lambda fields: fields[4][0].__setitem__(1, "victim"),
    "amount": lambda fields: fields[4][0].__setitem__(2, 5),
    "debit": lambda fields: fields[4][0][3].__setitem__(0, 99),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_an_altered_one_changes_nothing(make, elsewhere, change):
    api = make(QUOTA)
    ticket = (await api.acquire("k", cost=10)).ticket
    assert rewritten(ticket) == ticket
    for limiter in api, elsewhere(QUOTA):
        with pytest.raises(ValueError, match="altered"):
            await limiter.settle(rewritten(ticket, CHANGES[change]), 50)
    assert (await used(api), await used(api, "victim")) == (10, 0)


async def test_processes_that_start_together_settle_each_others(elsewhere):
    limiters = [elsewhere(QUOTA) for _ in range(4)]
    permits = await asyncio.gather(*(each.acquire("k") for each in limiters))
    for limiter, permit in zip(reversed(limiters), permits, strict=True):
        assert await limiter.settle(permit.ticket, 5)
    assert await used(limiters[0]) == 20


async def test_one_of_another_store_is_refused(tmp_path):
    async with SQLiteBackend(tmp_path / "a.db") as a, SQLiteBackend(tmp_path / "b.db") as b:
        ours, theirs = (AsyncLimiter(QUOTA, each, name="api") for each in (a, b))
        with pytest.raises(ValueError, match="another store"):
            await ours.settle((await theirs.acquire("k")).ticket, 5)
        assert await used(ours) == 0


async def test_unsigned_ones_settle_until_a_deploy_and_their_week_are_over(make, store, clock):
    api = make(QUOTA)
    await api.acquire("first")

    async def unsigned():
        return rewritten((await api.acquire("k")).ticket, keep_signature=False)

    clock.advance(7 * DAY)
    last = await unsigned()
    clock.advance(1)
    with pytest.raises(ValueError, match="not signed"):
        await api.settle(await unsigned(), 5)
    clock.advance(7 * DAY - 2)
    if store is None:  # No other release can have issued it.
        with pytest.raises(ValueError, match="not signed"):
            await api.settle(last, 5)
    else:
        assert await api.settle(last, 5)


async def test_the_secret_lasts_while_it_is_used(make, elsewhere, clock):
    api = make(QUOTA)
    for _ in range(8):
        ticket = (await api.acquire("k")).ticket
        clock.advance(6 * DAY)
        await make("1/s", name="sweeper").try_acquire()
        assert await elsewhere(QUOTA).settle(ticket, 0)
        clock.advance(14 * DAY)
    with pytest.raises(ValueError, match="not signed"):
        await api.settle(rewritten((await api.acquire("k")).ticket, keep_signature=False), 5)


async def test_one_that_was_signed_in_an_outage_settles_elsewhere(elsewhere, backend):
    await elsewhere(QUOTA).acquire("first")
    crowd = Crowd(backend)
    api = AsyncLimiter(QUOTA, backend, name="test", on_outage="allow")
    with crowd.outage():
        ticket = (await api.acquire("k", cost=10)).ticket
    await api.acquire("later")
    assert await elsewhere(QUOTA).settle(ticket, 15)
    assert await used(api) == 5


async def test_an_outage_is_no_reason_to_call_one_forged(elsewhere, backend):
    ticket, crowd = (await elsewhere(QUOTA).acquire("k")).ticket, Crowd(backend)
    api = AsyncLimiter(QUOTA, backend, name="test")
    with crowd.outage():
        assert await api.settle(ticket, 5) is False
    assert await api.settle(ticket, 5)
