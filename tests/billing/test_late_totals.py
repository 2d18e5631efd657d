"""What a lower total could no longer give back is not charged again by a higher one."""

import pytest

from distlimit_async import CalendarWindow, SlidingWindowCounter, SlidingWindowLog, TokenBucket

DAY = 86_400


@pytest.fixture(params=["permit", "ticket"])
def settler(request):
    def for_call(limiter, permit):
        if request.param == "permit":
            return permit.settle
        return lambda total, ticket=permit.ticket: limiter.settle(ticket, total)

    return for_call


async def used_after(limiter, settle, totals):
    used = []
    for total in totals:
        assert await settle(total)
        used += [usage.used for usage in (await limiter.usage()).values()]
    return used


@pytest.mark.parametrize(
    "strategy",
    [CalendarWindow(1000, "day"), SlidingWindowLog(1000, DAY), SlidingWindowCounter(1000, DAY)],
    ids=repr,
)
async def test_in_the_next_cycle(make, clock, settler, strategy):
    limiter = make(strategy)
    settle = settler(limiter, await limiter.acquire(cost=100))
    clock.advance(3 * DAY)
    totals = [10, 100, 130, 0, 100, 101]
    assert await used_after(limiter, settle, totals) == [0, 0, 30, 0, 0, 1]


async def test_in_a_bucket_that_has_partly_refilled(make, clock, settler):
    limiter = make(TokenBucket(1, 1, burst=1000))
    settle = settler(limiter, await limiter.acquire(cost=100))
    clock.advance(60)
    assert await used_after(limiter, settle, [10, 100]) == [0, 40]


async def test_totals_that_keep_falling_keep_the_ticket_short(make, clock):
    permit = await make(CalendarWindow(1000, "day")).acquire(cost=100)
    clock.advance(DAY)
    for total in range(99, 50, -1):
        await permit.settle(total)
    assert len(permit.ticket) < 300
