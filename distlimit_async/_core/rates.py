"""Rate strings: "100/minute", "2 per 500 ms", "10/s; 1000/day", "60r/m", "100/300"."""

import math
import re
from fractions import Fraction

from distlimit_async._core.passwords import redacted
from distlimit_async.units import DAY, HOUR, MILLISECOND, MINUTE, SECOND

_MAX_LENGTH = 1000
_UNITS = {
    word: size
    for size, words in {
        MILLISECOND: "ms msec msecs millisecond milliseconds",
        SECOND: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        7 * DAY: "w wk week weeks",
    }.items()
    for word in words.split()
}
_IRREGULAR = {
    word: advice
    for advice, words in {
        "months differ in length; write CalendarWindow({0}, 'month') or '{0}/30 days'": (
            "mo month months"
        ),
        "years differ in length; write CalendarWindow({0}, 'year') or '{0}/365 days'": (
            "y yr year years"
        ),
    }.items()
    for word in words.split()
}

# A comma between a digit and three more groups thousands; any other separates two rates.
_SEPARATOR = re.compile(r"[;|]|(?<!\d),|,(?!\d{3}(?!\d))")
_RATE = re.compile(
    r"""(?P<amount> -? (?: (?: \d{1,3} (?:,\d{3})+ | \d+ (?:_\d+)* ) (?:\.\d+)? | \.\d+ ) )
        \ ? (?: (?:requests?|reqs?|calls?|r) \ ? )? (?: / | per | every )
        \ ? (?= [\da-z] ) (?P<count> \d+ (?:\.\d+)? )? \ ? (?P<unit> [a-z]+ )?""",
    re.VERBOSE | re.ASCII,
)
_SIMPLEST = 10  # the largest denominator of a fractional amount by which a period is multiplied


def parse_rates(text: str) -> list[tuple[int, float]]:
    """Read every (limit, period in seconds) of a rate string, or none of it."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a rate string may have {_MAX_LENGTH} characters, not {len(text)}")
    if "://" in text:
        raise ValueError(f"a rate is like '100/minute', not the URL {redacted(text)!r}")
    rates = []
    for part in _SEPARATOR.split(text):
        try:
            rates.append(_parse_rate(" ".join(part.lower().split())))
        except ValueError as error:
            where = "" if part.strip() == text.strip() else f" in {text!r}"
            raise ValueError(f"cannot read the rate {part.strip()!r}{where}: {error}") from None
    return rates


def _parse_rate(text: str) -> tuple[int, float]:
    if re.fullmatch(r"\d+(\.\d+)?", text):
        raise ValueError(f"it has no period; if it is for each second, write '{text}/s'")
    if text.count("/") > 1 and "," in text:
        raise ValueError("its comma may be part of a number; put ';' between two rates")
    if not (rate := _RATE.fullmatch(text)):
        raise ValueError("write it like '100/minute', '100 per minute' or '5/30s'")
    amount = Fraction(rate["amount"].replace(",", ""))
    count, unit = Fraction(rate["count"] or 1), rate["unit"] or "s"
    if unit in _IRREGULAR:
        raise ValueError(_IRREGULAR[unit].format(amount))
    if unit not in _UNITS:
        raise ValueError(f"the unit must be ms, second, minute, hour, day or week, not {unit!r}")
    if amount < 0:
        raise ValueError("the amount must be 0 or more")
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", rate["amount"]):
        thousands = rate["amount"].replace(".", "")
        raise ValueError(f"the point is ambiguous; if it groups thousands, write {thousands}")
    # 1.5 a second is 3 in 2 s. But 271 in 100 s would allow a burst that 2.71 a second does not.
    whole = amount.numerator if amount.denominator <= _SIMPLEST else max(math.floor(amount), 1)
    period = count * _UNITS[unit] * (whole / amount if amount else 1)
    if not MILLISECOND <= period <= 366 * DAY:
        raise ValueError("the period must be from 1 ms to 366 days")
    return whole, math.ceil(period) / SECOND
