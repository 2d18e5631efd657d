import math
from datetime import timedelta

import pytest

from distlimit_async import FixedWindow, RateLimitExceeded, SlidingWindowLog, TokenBucket
from tests.support.timeline import allowed, denied, expect


async def test_a_block_ends_to_the_microsecond(play):
    await play(
        "5/minute",
        (0, "block", timedelta(seconds=1.5)),
        (1.499999, "try", 1, denied(blocked=True, retry_after=0.000001)),
        (1.5, "try", 1, allowed(blocked=False, remaining=4)),
    )


async def test_a_shorter_block_never_shortens_a_longer_one(play):
    await play(
        "5/minute",
        (0, "block", 100),
        (10, "block", 5),
        (10, "block", 0),
        (20, "peek", 1, denied(retry_after=80)),
        (20, "block", 200),
        (20, "peek", 1, denied(retry_after=200)),
    )


async def test_a_call_waits_for_the_later_of_block_and_quota(play):
    await play(
        "5/minute",
        (0, "try", 5),
        (0, "block", 10),
        (5, "try", 1, denied(blocked=True, retry_after=55)),
        (10, "try", 1, denied(blocked=False, retry_after=50)),
    )


async def test_unblocking_keeps_the_usage(play):
    await play(
        "5/minute",
        (0, "try", 2),
        (0, "block", 100),
        (0, "charge", 1),
        (1, "unblock", None),
        (1, "peek", 1, allowed(remaining=2, reset_after=59)),
    )


async def test_reset_and_refund_keep_the_block(play):
    await play(
        "5/minute",
        (0, "try", 2),
        (0, "block", 100),
        (1, "refund", 2),
        (1, "reset", None),
        (1, "peek", 1, denied(blocked=True, retry_after=99)),
    )


@pytest.mark.parametrize(
    "changed", [SlidingWindowLog(50, 60), SlidingWindowLog(5, 1), TokenBucket(5, 60), "1/s; 9/d"]
)
async def test_a_block_outlasts_a_change_of_limits(play, changed):
    await play(
        SlidingWindowLog(5, 60),
        (0, "block", 100),
        (1, "update", changed),
        (1, "try", 1, denied(blocked=True, retry_after=99)),
        (2, "unblock", None),
        (2, "try", 1, allowed()),
    )


@pytest.mark.parametrize("seconds", [math.inf, 1e300, timedelta.max])
async def test_a_block_is_capped_at_a_century(make, seconds):
    limiter = make("5/minute")
    await limiter.block("k", seconds)
    assert (await limiter.peek("k")).retry_after == pytest.approx(36_525 * 86_400, rel=0.003)


async def test_a_block_holds_for_one_key_of_one_name(make):
    await make("5/minute").block("k", 100)
    with pytest.raises(RateLimitExceeded) as caught:
        await make("5/minute").acquire("k", max_wait=99)
    assert caught.value.decision.blocked
    assert await make("5/minute").try_acquire("other")
    assert await make("5/minute", name="other").try_acquire("k")


async def test_a_block_by_mapping_holds_for_those_limits_only(make):
    limiter = make({"org": FixedWindow(100, 60), "user": FixedWindow(10, 60)})
    await limiter.block({"user": "42"}, 100)
    expect(
        await limiter.try_acquire({"org": "acme", "user": "42"}),
        denied(blocked=True, limit_name="user", retry_after=100),
    )
    assert await limiter.try_acquire({"org": "42", "user": "7"})
    assert not await limiter.try_acquire("42")
    await limiter.unblock({"user": "42"})
    assert await limiter.try_acquire({"org": "acme", "user": "42"})


async def test_a_block_by_plain_key_holds_in_a_mapping(make):
    limiter = make({"org": FixedWindow(100, 60), "user": FixedWindow(10, 60)})
    await limiter.block("42", 100)
    expect(await limiter.try_acquire({"org": "acme", "user": "42"}), denied(blocked=True))
