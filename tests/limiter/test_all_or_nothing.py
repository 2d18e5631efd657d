"""An adjustment that fails part of the way through changes nothing."""

import pytest

from distlimit_async import FixedWindow, SlidingWindowLog
from tests.support.stores import SQL
from tests.support.timeline import remaining

pytestmark = pytest.mark.parametrize("store", ["memory", *SQL], indirect=True)


class Superstitious(FixedWindow):
    def charge(self, state, now, cost):
        assert cost != 13, "unlucky"
        return super().charge(state, now, cost)

    def refund(self, state, now, cost):
        assert cost != 13, "unlucky"
        return super().refund(state, now, cost)


@pytest.mark.parametrize("verb", ["charge", "refund", "settle"])
async def test_when_the_second_limit_fails_the_first_is_as_it_was(make, clock, verb):
    limiter = make({"log": SlidingWindowLog(100, 60), "other": Superstitious(100, 3600)})
    permits = []
    for _ in range(20):
        clock.advance(1)
        permits.append(await limiter.acquire("k", cost={"log": 2}))
    with pytest.raises(AssertionError, match="unlucky"):
        if verb == "settle":
            await limiter.settle(permits[7].ticket, {"log": 0, "other": 14})
        else:
            await getattr(limiter, verb)("k", cost={"log": 13, "other": 13})
    for expired in range(20):  # Each entry of the log is still there, and as large.
        assert await remaining(limiter) == {"log": 60 + 2 * expired, "other": 80}
        clock.advance(1 if expired else 41)
