"""Amounts and durations: their ranges, and how they are read from arguments.

Inside the package every time is a whole number of microseconds. The ranges keep each stored
number below 2**53, where Lua's doubles are still exact.
"""

import math
from datetime import timedelta

Duration = float | timedelta

MILLISECOND = 1_000
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
CENTURY = 36_525 * DAY  # the longest refill, debt or block
FOREVER = 2 * CENTURY  # longer than any wait
NEVER = FOREVER + 366 * DAY  # the wait under an amount of 0, which is beyond any max_wait
ENDLESS = 2**53 - 1  # the instant at which what holds for good ends

MAX_AMOUNT = 10**12  # of a limit, a burst or a cost
MAX_USED = 10**15  # of a key's usage, debt included
WRAP = 2**52  # running totals are kept modulo this

_SUFFIXES = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": MILLISECOND, "us": 1}


def whole(what: str, value: object, least: int, most: int = MAX_AMOUNT) -> int:
    """Return `value` if it is a whole number in range."""
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{what} must be a whole number (an int), not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{what} must be from {least} to {most:,}, not {value!r}")
    return int(value)


def amount(what: str, value: object, least: int, most: int = MAX_AMOUNT) -> int:
    """`whole` for a setting, which a config file or another library may hold as `4.0`.

    A cost gets no such leniency: a computed float that is whole in a test would fail in production.
    """
    is_whole_float = isinstance(value, float) and value.is_integer() and abs(value) <= most
    return whole(what, int(value) if is_whole_float else value, least, most)  # type: ignore[call-overload]


def microseconds(what: str, value: object) -> int:
    """Read seconds or a timedelta, from 0 up. Infinity, or anything as long, is `FOREVER`."""
    if type(value) is int and 0 <= value < FOREVER // SECOND:
        return value * SECOND
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or isinstance(seconds, bool):
        raise TypeError(f"{what} must be a number of seconds or a timedelta, not {value!r}")
    if not seconds >= 0:
        raise ValueError(f"{what} must be a duration of 0 or more, not {value!r}")
    full = math.floor(min(seconds, FOREVER // SECOND))
    return min(FOREVER, full * SECOND + round(min(seconds - full, 1) * SECOND))


def spell(duration: int) -> str:
    """Write a duration in its largest whole unit: `1m`, `90s`, `500ms`."""
    return next(f"{duration // size}{s}" for s, size in _SUFFIXES.items() if duration % size == 0)
