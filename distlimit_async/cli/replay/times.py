"""Reads the times of one file, as microseconds since the epoch."""

import re
from array import array
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from dateutil import parser

from distlimit_async.cli.replay.source import Ambiguous, Unreadable

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_YEARS = range(1971, 2128)  # those that the library's clocks can show
_LONGEST = 80  # characters
_NO_DATE = datetime(1, 1, 1)  # What dateutil fills gaps from, so that a missing year is noticed.

# Ten digits of seconds, then maybe milli-, micro- or nanoseconds, and maybe a fraction.
_SINCE_EPOCH = re.compile(r"([1-4]\d{9}(?:\d{3}){0,3})(?:[.,](\d+))?", re.ASCII)
_COMMON = re.compile(r"\d\d/[A-Za-z]{3}/\d{4}:\d\d:\d\d:\d\d ")
_TIME_OF_DAY = re.compile(r"\d:\d\d|\dT\d{4}")
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?![\d:])")
# Kibana's "@", the colon of the Common format, and the "GMT" for which dateutil reverses an offset.
_NOISE = re.compile(r"[@\[\]]|(?<=/\d{4}):|(?:GMT|UTC)(?=[+-]\d)")
_ASK_FOR_ORDER = "give --date-order dmy or --date-order mdy"


class _Readings(NamedTuple):
    """A time, by the order of its date. None if that order gives no date."""

    dmy: int | None
    mdy: int | None


class Times:
    """A date such as 01/02/2027 is read in the order that the file's other dates show.

    Those may come later, so `times` is right only after `settle`.
    """

    def __init__(self, times: "array[int]", zone: tzinfo | None, order: str | None) -> None:
        self._times, self._zone = times, zone
        self._is_order_given, self._order = order is not None, order
        self._first_in_doubt = ""
        self._rows_in_doubt, self._if_mdy = array("q"), array("q")
        self._readings = lru_cache(maxsize=4096)(self._read)

    def append(self, text: str) -> None:
        dmy, mdy = self._readings(text)
        if dmy != mdy and not self._is_order_given:
            if dmy is None or mdy is None:
                self._learn_order("mdy" if dmy is None else "dmy", text)
            elif self._order is None:
                self._first_in_doubt = self._first_in_doubt or text
                self._rows_in_doubt.append(len(self._times))
                self._if_mdy.append(mdy)
        if (time := mdy if self._order == "mdy" else dmy) is None:
            if dmy != mdy:
                raise Ambiguous(f"{text!r} is no date under --date-order {self._order}")
            raise Unreadable(f"{text[:_LONGEST]!r} is not a date with a time")
        self._times.append(time)

    def settle(self) -> None:
        if self._first_in_doubt and self._order is None:
            raise Ambiguous(
                f"{self._first_in_doubt!r} could have the day or the month first; {_ASK_FOR_ORDER}"
            )
        if self._order == "mdy":
            for row, time in zip(self._rows_in_doubt, self._if_mdy, strict=True):
                self._times[row] = time

    def _learn_order(self, order: str, text: str) -> None:
        if self._order not in (None, order):
            raise Ambiguous(f"{text!r} has its day and month in another order than earlier dates")
        self._order = order

    def _read(self, text: str) -> _Readings:
        if number := _SINCE_EPOCH.fullmatch(text):
            time: int | None = int(f"{number[1]}{number[2] or ''}000000"[:16])
        elif date := _YEAR_LAST.search(text):
            first, _, second, year = date.groups()
            if len(year) == 2 and not self._is_order_given:
                raise Ambiguous(
                    f"{text!r} does not show which number is the year; {_ASK_FOR_ORDER}"
                )
            year, rest = f"20{year}"[-4:], text.replace(date[0], "").strip(", ")
            return _Readings(
                dmy=self._from_text(f"{year}-{second:0>2}-{first:0>2} {rest}", int(second)),
                mdy=self._from_text(f"{year}-{first:0>2}-{second:0>2} {rest}", int(first)),
            )
        else:
            time = self._from_text(text)
        return _Readings(time, time)

    def _from_text(self, text: str, month: int = 1) -> int | None:
        # Given a month over 12, dateutil would take it for the day.
        if month > 12 or len(text) > _LONGEST or not _TIME_OF_DAY.search(text):
            return None
        try:
            moment = self._parse(text)
            if moment.tzinfo is None:
                moment = moment.replace(tzinfo=self._zone or UTC)
                if moment.utcoffset() != moment.replace(fold=1).utcoffset():
                    raise Unreadable(f"{text!r} is in the hour in which the clocks changed")
            return (moment - _EPOCH) // _MICROSECOND if moment.year in _YEARS else None
        except (ValueError, ArithmeticError):
            return None

    def _parse(self, text: str) -> datetime:
        with suppress(ValueError):  # The standard library is far faster where it knows the form.
            if _COMMON.match(text):
                return _common_minute(text[:17] + text[20:]).replace(second=int(text[18:20]))
            return datetime.fromisoformat(text)
        return parser.parse(_NOISE.sub(" ", text), default=_NO_DATE, tzinfos=self._zone_of)

    def _zone_of(self, abbreviation: str | None, offset: int | None) -> tzinfo | int | None:
        if offset is None and abbreviation and self._zone is None:
            raise Ambiguous(
                f"{abbreviation!r} is no certain time zone; give one like --timezone Europe/Paris"
            )
        return self._zone if offset is None else offset


@lru_cache(maxsize=64)
def _common_minute(text: str) -> datetime:
    """`strptime` is slow, and neighbouring lines differ only in their seconds."""
    return datetime.strptime(text, "%d/%b/%Y:%H:%M %z")
