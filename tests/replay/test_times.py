"""The many ways to write a time."""

import json

import pytest


def log(*times):
    return "".join(json.dumps({"time": time, "ip": "192.0.2.1"}) + "\n" for time in times)


@pytest.mark.parametrize(
    "time",
    [
        1774015230,
        "1774015230.000",
        1774015230000,
        1774015230000000,
        1774015230000000999,
        "2026-03-20T14:00:30Z",
        "2026-03-20 14:00:30",
        "2026-03-20T19:30:30.000000000+05:30",
        "2026-03-20 14:00:30 UTC",
        "2026/03/20 14:00:30",
        "20260320T140030Z",
        "20/Mar/2026:10:30:30 -0330",
        "[20/Mar/2026:14:00:30 +0000]",
        "20.03.2026 14:00:30",
        "3/20/2026, 2:00:30 PM",
        "Mar 20, 2026 @ 14:00:30.000",
        "Fri, 20 Mar 2026 14:00:30 GMT",
        "Fri Mar 20 2026 16:00:30 GMT+0200",
    ],
)
def test_one_instant(replay, time):
    assert replay(log(time))["first"] == "2026-03-20T14:00:30+00:00"


def test_microseconds_are_kept(replay):
    times = 1774015230.000001, 1774015231, "1774015231000001000"
    assert replay(log(*times), "--rate", "1/s")["candidates"][0]["refused"] == 1
    assert replay(log(*times[:2]), "--rate", "1/s")["candidates"][0]["refused"] == 1


@pytest.mark.parametrize(
    "time", ["2026-03-20", "14:00:30", "Mar 20 14:00:30", "1.77402E+12", 46101.5, "31/02/2026 1:00"]
)
def test_what_is_no_instant_is_not_guessed_at(replay, time):
    result = replay(log(1774015230, time))
    assert (result["requests"], result["skipped"]) == (1, 1)


@pytest.mark.parametrize(
    "later, args, first",
    [
        (["13/04/2026 10:00"], [], "2026-02-01"),
        (["04/13/2026 10:00"], [], "2026-01-02"),
        ([], ["--date-order", "DMY"], "2026-02-01"),
        (["4/5/26 10:00"], ["--date-order", "mdy"], "2026-01-02"),
    ],
)
def test_the_order_of_a_date(replay, later, args, first):
    assert replay(log("01/02/2026 10:00", *later), *args)["first"] == f"{first}T10:00:00+00:00"


@pytest.mark.parametrize(
    "times, args, message",
    [
        (["01/02/2026 10:00"], [], "the day or the month first; give --date-order"),
        (["25/01/26 10:00"], [], "which number is the year; give --date-order"),
        (["13/01/2026 10:00", "01/13/2026 10:00"], [], "line 2: '01/13/2026 10:00' has its day"),
        (["13/01/2026 10:00"], ["--date-order", "mdy"], "no date under --date-order mdy"),
        (["2026-03-20 14:00:30 IST"], [], "--timezone"),
    ],
)
def test_an_ambiguous_time_is_an_error(replay, times, args, message):
    assert message in replay.error(log(*times), *args)


@pytest.mark.parametrize("time", ["2026-03-20 19:30", "2026-03-20 19:30 IST", "2026-03-20T14:00Z"])
def test_a_time_zone(replay, time):
    assert replay(log(time), "--timezone", "asia/kolkata")["first"] == "2026-03-20T14:00:00+00:00"


def test_a_local_time_that_came_twice_is_skipped(replay):
    result = replay(log("2026-10-25 01:30", "2026-10-25 02:30"), "--timezone", "Europe/Paris")
    assert result["requests"] == 1 and "clocks changed" in result["first_skipped"]["reason"]


def test_times_that_are_too_coarse_for_a_candidate(replay):
    replay(log("2026-03-20 14:00", "2026-03-20 14:01"), "--rate", "5/s", "--rate", "5/hour")
    assert replay.warnings == "distlimit: the log's times are multiples of 1m, too coarse for 5/s\n"
