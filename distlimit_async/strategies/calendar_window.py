"""The calendar window: a count for each local day, week, month or year."""

from calendar import monthrange
from datetime import date, datetime, time, timedelta
from functools import cache
from typing import Any, Literal, cast
from zoneinfo import ZoneInfo, available_timezones

from distlimit_async.strategies.base import choice, read_lua
from distlimit_async.strategies.window import Window
from distlimit_async.units import SECOND

_NAMES = {"day": "1d", "week": "1w", "month": "1mo", "year": "1y"}
_FEWEST_DAYS = {"day": 1, "week": 7, "month": 28, "year": 365}
_PLAIN_ANCHOR = datetime(2001, 1, 1)  # a Monday, so it begins a window of every unit
_LEAP_YEAR = 2000


@cache
def _zone_names() -> dict[str, str]:
    # "localtime" would be a different zone on each machine.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def _zone_name(tz: object) -> str:
    name = tz.key if isinstance(tz, ZoneInfo) else tz
    rule = f"tz must be an IANA time zone such as 'Europe/Paris', not {tz!r}"
    if not isinstance(name, str):
        raise TypeError(rule)
    if not (known := _zone_names().get("_".join(name.lower().split()))):
        raise ValueError(rule)
    return known


def _wall_time(anchor: object, zone: str) -> datetime:
    """The anchor as a clock in the zone shows it."""
    if not isinstance(anchor, date):
        raise TypeError(f"anchor must be a datetime or a date, not {anchor!r}")
    if not isinstance(anchor, datetime):
        return datetime.combine(anchor, time())
    try:
        local = anchor if anchor.utcoffset() is None else anchor.astimezone(ZoneInfo(zone))
    except OverflowError:
        raise ValueError(f"anchor must be in the years 1 to 9999 in tz, not {anchor!r}") from None
    return datetime.combine(local.date(), local.time().replace(fold=0))


def _phase(anchor: datetime, unit: str) -> str:
    """All that the boundaries depend on, as it is stored: `31T093000` for a month."""
    day = {
        "day": "",
        "week": str(anchor.isoweekday()),
        "month": f"{anchor.day:02}",
        "year": f"{anchor.month:02}{anchor.day:02}",
    }[unit]
    return f"{day}T{anchor.time().isoformat().replace(':', '')}"


class CalendarWindow(Window):
    """At most `limit` in each `"day"`, `"week"`, `"month"` or `"year"` of the zone `tz`.

    Args:
        limit: The most cost in one window.
        unit: The length of a window.
        tz: An IANA time zone. Windows follow its clocks, so a day may last 23 or 25 hours.
        anchor: The start of any one window, such as a customer's sign-up. By default windows
            begin at midnight, on Monday or on the first. A month that lacks the anchor's day uses
            its last. A time of day that the clocks skip is later by as much as they skip, and one
            that they repeat is its first occurrence. A naive `datetime` is read in `tz`.

    Raises:
        TypeError, ValueError: An argument is of the wrong type, out of range or unknown.

    Example:
        AsyncLimiter(CalendarWindow(5000, "month", tz="Europe/Paris"))
    """

    code = "cw"
    lua = read_lua("window", "calendar_window")
    dated = True

    unit: str
    tz: str
    anchor: date | None = None
    _wall_anchor = _PLAIN_ANCHOR
    _known: tuple[int, ...]  # the last boundaries that were worked out

    def __init__(
        self,
        limit: int,
        unit: Literal["day", "week", "month", "year"],
        *,
        tz: str | ZoneInfo = "UTC",
        anchor: date | None = None,
    ) -> None:
        word, zone = choice("unit", unit, tuple(_NAMES)), _zone_name(tz)
        super().__init__(limit, timedelta(days=_FEWEST_DAYS[word]))
        self._set(unit=word, tz=zone, period=None, shape=f"{self.code}-{word}-{zone}")
        self._set(_known=(0, 0, 0, 0))
        if zone != "UTC":
            self.options["tz"] = zone
        if anchor is not None:
            self.options["anchor"] = anchor
            self._set(anchor=anchor, _wall_anchor=_wall_time(anchor, zone))
            if (phase := _phase(self._wall_anchor, word)) != _phase(_PLAIN_ANCHOR, word):
                self._set(shape=f"{self.shape}@{phase}")

    def in_shape(self, shape: str) -> "CalendarWindow":
        """The same amount and unit, with the zone and anchor that a stored shape has."""
        zone, _, phase = shape.split("-", 2)[2].partition("@")
        day, _, time_of_day = phase.partition("T")
        anchor = None
        if phase:
            month, number = divmod(int(day or 1), 100)
            year = _PLAIN_ANCHOR.year if self.unit == "week" else _LEAP_YEAR
            anchor = datetime.combine(
                date(year, month or 1, number), time.fromisoformat(time_of_day)
            )
        return CalendarWindow(self.limit, cast(Any, self.unit), tz=zone, anchor=anchor)

    @property
    def default_name(self) -> str:
        return _NAMES[self.unit]

    def arguments(self, now: int) -> list[int]:
        return [self.limit, self.span, *self._boundaries(now)]

    def next_boundary(self, now: int) -> int:
        return self._closes(now)

    def _per(self) -> object:
        return self.unit

    def _closes(self, now: int) -> int:
        _, _, closes, _ = self._boundaries(now)
        return closes

    def _boundaries(self, now: int) -> tuple[int, ...]:
        """Four boundaries in a row, with `now` between the middle two."""
        _, opens, closes, _ = known = self._known
        if not opens <= now < closes:
            today = datetime.fromtimestamp(now // SECOND, ZoneInfo(self.tz)).date()
            # A set, because a zone that crosses the date line skips a whole day.
            starts = sorted({self._start(today, shift) for shift in range(-4, 5)})
            begun = sum(start <= now for start in starts)
            known = tuple(starts[begun - 2 : begun + 2])
            self._set(_known=known)
        return known

    def _start(self, today: date, shift: int) -> int:
        """When the window begins that is `shift` windows on from today's."""
        anchor = self._wall_anchor
        if self.unit == "day":
            day = today + timedelta(days=shift)
        elif self.unit == "week":
            day = today + timedelta(days=7 * shift + anchor.weekday() - today.weekday())
        elif self.unit == "month":
            year, month = divmod(today.year * 12 + today.month - 1 + shift, 12)
            day = _day_or_last(year, month + 1, anchor.day)
        else:
            day = _day_or_last(today.year + shift, anchor.month, anchor.day)
        # zoneinfo reads a time that is skipped or repeated with the offset from before the change.
        start = datetime.combine(day, anchor.time().replace(microsecond=0), ZoneInfo(self.tz))
        return int(start.timestamp()) * SECOND + anchor.microsecond


def _day_or_last(year: int, month: int, day: int) -> date:
    _, last = monthrange(year, month)
    return date(year, month, min(day, last))
