import re

import pytest

from distlimit_async import AsyncLimiter, FixedWindow, SlidingWindowLog, TokenBucket

MINUTE, HOUR, DAY = 60, 3600, 86_400


def read(text):
    return [(each.limit, each.period) for each in AsyncLimiter(text).limits.values()]


@pytest.mark.parametrize(
    ("text", "limit", "period"),
    [
        ("100/minute", 100, MINUTE),
        ("100 per minute", 100, MINUTE),
        ("  100  PER\tMinute\n", 100, MINUTE),
        ("100 / min", 100, MINUTE),
        ("100perminute", 100, MINUTE),
        ("100/5 minutes", 100, 5 * MINUTE),
        ("5/30s", 5, 30),
        ("5/second", 5, 1),
        ("5/sec", 5, 1),
        ("5 per 1 second", 5, 1),
        ("2 per 500 ms", 2, 0.5),
        ("2/0.5s", 2, 0.5),
        ("1/ms", 1, 0.001),
        ("7/h", 7, HOUR),
        ("7 per 12 HOURS", 7, 12 * HOUR),
        ("1,000/day", 1000, DAY),
        ("1,000,000,000,000/366 days", 10**12, 366 * DAY),
        ("3/week", 3, 7 * DAY),
        ("500/7days", 500, 7 * DAY),  # limits
        ("1000/day", 1000, DAY),  # Django REST framework
        ("100/5m", 100, 5 * MINUTE),  # django-ratelimit
        ("100/300", 100, 300),
        ("10r/s", 10, 1),  # nginx
        ("60R/M", 60, MINUTE),
        ("0.5/s", 1, 2),  # Celery
        (".25/m", 1, 4 * MINUTE),
        ("1.5/s", 3, 2),
        ("0.333/s", 1, 3.003004),
        ("2.71/s", 2, 0.738008),
        ("0/s", 0, 1),
    ],
)
def test_one_rate(text, limit, period):
    assert read(text) == [(limit, period)]


@pytest.mark.parametrize(
    "text", ["10/s; 1000/day", "10/s;1,000/d", "10/second, 1,000/day", "10/s,1000/d", "10/s|1000/d"]
)
def test_several_rates(text):
    assert read(text) == [(10, 1), (1000, DAY)]


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("3/second; 50/mnute", "mnute"),
        ("", "''"),
        ("-1/s", "-1/s"),
        ("5/0s", "5/0s"),
        ("5", "5"),
        ("5/", "5/"),
        ("/s", "/s"),
        ("five/s", "five/s"),
        ("5/s please", "please"),
        ("5/s 10/minute", "10/minute"),
        ("5/s/s", "5/s/s"),
        ("1,5/s", "1,5/s"),
        ("10,00/day", "10,00/day"),
        ("1.000/day", "1.000/day"),
        ("5/367 days", "367"),
        ("1000000000001/s", "1000000000001"),
    ],
)
def test_all_of_a_string_is_read_or_none(text, part):
    with pytest.raises(ValueError, match=re.escape(part)):
        AsyncLimiter(text)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("5/month", "CalendarWindow"),
        ("5 per YEAR", "365"),
        ("10/month", "differ in length"),  # 30 days to limits, and a minute to REST framework
        ("10", "no period.*'10/s'"),  # as Celery has it
        ("1.000/day", "ambiguous"),
        ("100/60,200/3600", "put ';' between"),
    ],
)
def test_an_unclear_rate_is_refused_with_what_to_write(text, advice):
    with pytest.raises(ValueError, match=advice):
        AsyncLimiter(text)


def test_a_rate_is_a_sliding_log_unless_another_strategy_is_chosen():
    def bursty(limit, period):
        return TokenBucket(limit, period, burst=2 * limit)

    assert AsyncLimiter("5/s").limits == {"1s": SlidingWindowLog(5, 1)}
    assert AsyncLimiter("5/s", strategy=FixedWindow).limits == {"1s": FixedWindow(5, 1)}
    assert AsyncLimiter({"a": "5/s"}, strategy=bursty).limits == {"a": TokenBucket(5, 1, burst=10)}


def test_limits_with_no_name_are_named_for_their_period():
    assert list(AsyncLimiter(["10/s", TokenBucket(1000, DAY)]).limits) == ["1s", "1d"]


@pytest.mark.parametrize("limits", ["5/s; 9/1000ms", ["5/s", TokenBucket(9, 1)]])
def test_two_limits_of_one_name_are_refused(limits):
    with pytest.raises(ValueError, match="1s"):
        AsyncLimiter(limits)


def test_a_name_takes_one_rate():
    with pytest.raises(ValueError, match="requests"):
        AsyncLimiter({"requests": "5/s; 100/minute"})
