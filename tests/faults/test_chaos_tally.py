"""The chaos script's checks can fail. CI runs the script itself."""

import asyncio
from collections import Counter

from distlimit_async import RedisBackend
from scripts.chaos.load import Report, limiter_on
from scripts.chaos.tally import Jobs, Result, Tally


def test_excess_double_charges_losses_and_recovery_are_noticed(redis_url):
    async def charge():
        async with RedisBackend(redis_url, timeout=30) as backend:
            for key, cost in ("twice", 7), ("unanswered", 6), ("lost", 2):
                await limiter_on(backend).charge(key, cost=cost)

    asyncio.run(charge())
    tally = Tally()
    tally.faults["here"] = [(100, 101, None), (200, 201, None)]
    for _ in range(2):
        tally.add(0, Report(admitted=Counter({("here", "log", 50): 77, ("here", "log", 300): 80})))
    meters = [("here", key, 5, 1) for key in ("twice", "unanswered", "lost")]
    tally.add(0, Report(meters=meters, resumed=[("here", 104), ("here", 202)]))
    assert tally.result("here", redis_url, failovers=[(299, 301)]) == Result(
        0, 0, faults=2, lost=3, excess_in_failovers=[10], excess=4, double_charges=1, recovery=3
    )


def test_jobs_beyond_the_slots_are_noticed():
    tally = Tally()
    for start, jobs in (10, 3), (11.5, 4), (300, 5):
        spells = [("here", start + n / 10, start + 1, n == 0) for n in range(jobs)]
        tally.add(0, Report(spells=spells))
    assert tally.jobs("here", [(299, 301)]) == Jobs(12, 3, excess_in_failovers=2, excess=1)
