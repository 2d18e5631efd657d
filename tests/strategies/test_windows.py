from distlimit_async import FixedWindow, SlidingWindowCounter, SlidingWindowLog
from tests.support.timeline import admitted, allowed, denied, move


async def test_a_fixed_window_starts_afresh_on_the_clock(play):
    await play(
        FixedWindow(5, 60),
        (45, "try", 3, allowed(remaining=2, reset_after=15)),
        (50, "try", 3, denied(remaining=2, retry_after=10)),
        (59.999999, "try", 2, allowed(remaining=0, reset_after=0.000001)),
        (60, "try", 5, allowed(remaining=0, reset_after=60)),
    )


async def test_retry_after_is_not_rounded(play):
    await play(
        FixedWindow(1, 10),
        (0, "try", 1, allowed()),
        (9.6, "try", 1, denied(retry_after=0.4)),
    )


async def test_windows_are_aligned_to_the_epoch(play):
    # The epoch was a Thursday, and the timeline starts on a Saturday.
    await play(FixedWindow(1, 7 * 86_400), (0, "try", 1, allowed(reset_after=5 * 86_400)))


async def test_a_window_may_open_at_the_first_charge(play):
    await play(
        FixedWindow(2, 60, start="first_call"),
        (10, "peek", 1, allowed(reset_after=0)),
        (20, "try", 0, allowed(reset_after=0)),
        (45, "try", 1, allowed(reset_after=60)),
        (100, "try", 1, allowed(remaining=0, reset_after=5)),
        (104, "try", 1, denied(retry_after=1)),
        (130, "try", 2, allowed(reset_after=60)),
    )


async def test_a_logged_call_stops_counting_after_exactly_one_period(play):
    await play(
        SlidingWindowLog(1, 1),
        (0.000999, "try", 1, allowed()),
        (1.000998, "try", 1, denied(retry_after=0.000001)),
        (1.000999, "try", 1, allowed()),
    )


async def test_a_log_waits_for_as_many_entries_as_the_cost_needs(play):
    await play(
        SlidingWindowLog(10, 60),
        *[(second, "try", 1, allowed()) for second in range(0, 20, 2)],
        (20, "try", 1, denied(retry_after=40, reset_after=58)),
        (20, "try", 3, denied(retry_after=44)),
        (20, "try", 10, denied(retry_after=58)),
    )


async def test_a_log_weighs_its_entries(play):
    await play(
        SlidingWindowLog(10**12, 60),
        (0, "try", 10**12 - 5, allowed(remaining=5)),
        (10, "try", 4, allowed(remaining=1)),
        (20, "try", 10**12 - 4, denied(retry_after=40)),
        (20, "try", 10**12 - 3, denied(retry_after=50)),
    )


async def test_calls_at_one_instant_from_two_limiters_all_count(make):
    one, other = make(SlidingWindowLog(5, 60)), make(SlidingWindowLog(5, 60))
    assert [await admitted(limiter, 1) for limiter in [one, other] * 5] == [1] * 5 + [0] * 5


async def test_segments_round_a_charge_up(play):
    await play(
        SlidingWindowLog(3, 60, segments=6),
        (0, "try", 1, allowed(reset_after=60)),
        (0.000001, "try", 1, allowed(reset_after=69.999999)),
        (10, "try", 1, allowed(remaining=0, reset_after=60)),
        (60, "try", 2, denied(remaining=1, retry_after=10)),
        (70, "peek", 1, allowed(remaining=3)),
    )


async def test_segments_need_not_be_whole_microseconds(play):
    await play(
        SlidingWindowLog(2, 1, segments=3),
        (0.333333, "try", 1, allowed(reset_after=1.000001)),
        (0.9, "try", 1, allowed(reset_after=1.1)),
    )


async def test_segments_stop_the_double_burst_of_a_fixed_window(make, clock):
    fixed, sliding = make(FixedWindow(10, 60)), make(SlidingWindowLog(10, 60, segments=10))
    move(clock, 59)
    assert (await admitted(fixed, 11), await admitted(sliding, 11)) == (10, 10)
    move(clock, 61)
    assert (await admitted(fixed, 11), await admitted(sliding, 11)) == (10, 0)


async def test_a_counter_weighs_the_previous_window_by_what_is_still_to_run(play):
    await play(
        SlidingWindowCounter(10, 60),
        (30, "try", 10, allowed(remaining=0, reset_after=90)),
        (30, "try", 1, denied(retry_after=36)),
        (75, "peek", 1, allowed(remaining=2, reset_after=45)),
        (75, "try", 3, denied(retry_after=3)),  # 7.5 + 3 is not rounded down to 10.
        (78, "try", 3, allowed(remaining=0, reset_after=102)),
        (78, "try", 10, denied(retry_after=102)),
    )


async def test_a_counter_forgets_a_window_before_the_previous_one(play):
    await play(
        SlidingWindowCounter(10, 60),
        (59, "try", 10, allowed()),
        (119.999999, "peek", 1, allowed(remaining=9)),
        (120, "peek", 1, allowed(remaining=10, reset_after=0)),
    )
