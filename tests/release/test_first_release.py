"""Today's code reads the counts and blocks that 1.0.0 left in Redis, its only shared store."""

import pytest

from tests.release.conftest import case
from tests.release.history import LIMIT, PERIOD, RULES, History

WRITES = 15 * [
    *("try_acquire", "try_acquire", "acquire", "acquire", "permit.settle"),
    *("charge", "refund", "block", "unblock"),
]
CASES = [
    case(name, wide=name not in ("log", "three named", "four named"))
    for name in RULES
    if name not in ("anchored", "with slots")  # which 1.0.0 lacks
]


@pytest.mark.parametrize("name", CASES)
def test_its_counts_and_blocks_on_redis(first_release, today, redis_url, name):
    history = History(RULES[name], seed=name)
    for side in first_release, today:
        side.open(redis_url, history.rule.source, LIMIT, PERIOD)
    verdicts = set()
    for verb in history.dice.sample(WRITES, len(WRITES)):
        if not (drawn := history.step("1.0.0", verb)):
            continue
        step, key = drawn
        print(step)  # A failure shows what led to it.
        result = first_release.play(**step)
        if verb == "acquire" and result.get("allowed"):
            history.admitted("1.0.0", step)
        seen = first_release.play("peek", key=history.whole_key(key))
        assert today.play("peek", key=history.whole_key(key)) == seen
        verdicts.add((seen["allowed"], seen["blocked"]))
        pause = history.pause(seen)
        for side in first_release, today:
            side.advance(pause)
    assert verdicts == {(True, False), (False, False), (False, True)}


def test_a_count_on_redis_that_had_a_waiter_when_it_stopped(first_release, today, redis_url):
    """1.0.0 keeps its claims inside the count, where they stay until that is next written."""
    for side in first_release, today:
        side.open(redis_url, "SlidingWindowLog(10, 3600)")
    first_release.play("charge", key="k", cost=6)
    first_release.start_waiter("k", cost=10)

    today.advance(600)  # The waiter's clock stands still, so it is never heard from again.
    assert today.play("usage", key="k")["1h"]["used"] == 6
    today.play("charge", key="k", cost=3)
    assert today.play("usage", key="k")["1h"]["used"] == 9
