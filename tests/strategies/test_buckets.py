from datetime import timedelta

from distlimit_async import LeakyBucket, TokenBucket
from tests.support.timeline import allowed, denied

YEAR = timedelta(days=366).total_seconds()


async def test_a_token_bucket_starts_full_and_refills_smoothly(play):
    await play(
        TokenBucket(10, 10),
        (0, "peek", 1, allowed(remaining=10, capacity=10, reset_after=0)),
        (0, "try", 10, allowed(remaining=0, reset_after=10)),
        (0.25, "try", 1, denied(retry_after=0.75, reset_after=9.75)),
        (2.5, "try", 2, allowed(remaining=0, reset_after=9.5)),
        (3, "try", 1, allowed(remaining=0)),
    )


async def test_burst_is_the_capacity_and_limit_the_rate(play):
    await play(
        TokenBucket(1, 15, burst=3),
        (0, "try", 3, allowed(capacity=3, reset_after=45)),
        (16, "try", 1, allowed(remaining=0)),
        (16, "try", 1, denied(retry_after=14)),
    )


async def test_a_burst_may_be_below_the_limit(play):
    await play(
        TokenBucket(100, 10, burst=2),
        (0, "try", 2, allowed(capacity=2, reset_after=0.2)),
        (9, "peek", 1, allowed(remaining=2)),
    )


async def test_idling_earns_no_extra_token(play):
    await play(
        TokenBucket(5, 1),
        (0, "try", 5, allowed()),
        *[(2, "try", 1, allowed(remaining=left)) for left in (4, 3, 2, 1, 0)],
        (2, "try", 1, denied(retry_after=0.2)),
    )


async def test_an_interval_under_a_millisecond_is_not_rounded(play):
    await play(
        TokenBucket(1500, 1, burst=20),
        (0, "try", 20, allowed()),
        (0.009999, "peek", 1, allowed(remaining=14)),
        (0.010, "try", 15, allowed(remaining=0)),
        (0.010, "try", 1, denied(retry_after=0.000667)),
    )


async def test_fractions_of_a_microsecond_are_carried(play):
    await play(
        TokenBucket(3, 1),
        (0, "try", 3, allowed()),
        (0.333333, "try", 1, denied(retry_after=0.000001)),
        (0.333334, "try", 1, allowed()),
        (0.666667, "try", 1, allowed()),
        (1, "try", 1, allowed(remaining=0, reset_after=1)),
    )


async def test_the_fastest_rate_is_exact(play):
    await play(
        TokenBucket(10**12, 0.001),
        (0, "try", 10**12 - 1, allowed(remaining=1)),
        (0.000001, "try", 10**9 + 2, denied(remaining=10**9 + 1, retry_after=0.000001)),
    )


async def test_the_largest_amount_over_the_longest_period_is_exact(play):
    await play(
        TokenBucket(10**12, YEAR),
        (0, "try", 10**12, allowed(reset_after=YEAR)),
        (0, "try", 1, denied(retry_after=0.000032)),
        (YEAR / 2 - 0.000001, "peek", 1, allowed(remaining=5 * 10**11 - 1)),
        (YEAR / 2, "peek", 1, allowed(remaining=5 * 10**11)),
    )


async def test_a_lagging_clock_refills_nothing(play):
    await play(
        TokenBucket(2, 1, burst=4),
        (100, "try", 4, allowed()),
        (90, "try", 1, denied(retry_after=10.5, reset_after=12)),
        (100, "try", 1, denied(retry_after=0.5)),
        (100.5, "try", 1, allowed(remaining=0)),
        (100.5, "try", 1, denied()),
    )


async def test_steps_are_counted_from_the_charge_that_found_the_bucket_full(play):
    await play(
        TokenBucket(2, 10, burst=5, stepwise=True),
        (3, "try", 4, allowed(remaining=1, reset_after=20)),
        (12, "try", 1, allowed(remaining=0, reset_after=21)),
        (12, "try", 3, denied(retry_after=11)),
        (12.999999, "try", 1, denied(retry_after=0.000001)),
        (13, "peek", 1, allowed(remaining=2)),
        (33, "peek", 1, allowed(remaining=5, reset_after=0)),
        (37, "try", 5, allowed()),
        (43, "try", 1, denied(retry_after=4)),
    )


async def test_a_leaky_bucket_allows_no_burst(play):
    await play(
        LeakyBucket(2, 10),
        (0, "peek", 1, allowed(remaining=2, capacity=2)),
        (0, "try", 1, allowed(remaining=0, reset_after=5)),
        (0, "try", 1, denied(retry_after=5)),
        (5, "try", 1, allowed()),
        (100, "try", 1, allowed()),
        (100, "try", 1, denied(retry_after=5)),
    )


async def test_a_heavy_call_goes_at_once_and_occupies_the_outlet_longer(play):
    await play(
        LeakyBucket(10, 10),
        (0, "try", 7, allowed(reset_after=7)),
        (1, "try", 0, denied(retry_after=6)),
        (1, "try", 10, denied(retry_after=6)),
        (7, "try", 10, allowed(reset_after=10)),
    )


async def test_the_outlet_is_occupied_for_whole_microseconds_rounded_up(play):
    await play(
        LeakyBucket(3, 1),
        (0, "try", 1, allowed(reset_after=0.333334)),
        (1, "try", 2, allowed(reset_after=0.666667)),
    )
