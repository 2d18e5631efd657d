"""A log's older entries, in pages, so that a call reads and writes only the few that it needs.

In process they are one array (strategies/ledger.py). Here a position in that array never moves:
trimming the front only advances `start`. The last page is kept in the count's own row, and each
full one before it in a row of its own, which is left to expire.
"""

import re
import struct
from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from distlimit_async.backends.sql.schema import Texts, check_numbers

PAGE = 48  # numbers, which is 16 entries

_FORMS = [struct.Struct(f"<{size}q") for size in range(PAGE + 1)]
_is_page = re.compile(f'"[A-Za-z0-9+/]{{{PAGE * 8 * 4 // 3}}}"').fullmatch  # in base64, as JSON


class Reading(dict[str, str | None]):
    """The rows that one run of the rules has read. To look one up takes it from those known."""

    __slots__ = ("_known",)

    def __init__(self, known: Texts) -> None:
        self._known = known

    def __missing__(self, row_id: str) -> str | None:
        return self.setdefault(row_id, self._known[row_id])


class PageNeeded(Exception):
    """The rules cannot wait for a row, so the batch loads this one and runs them again."""

    def __init__(self, count_id: str, number: int, among: range) -> None:
        self.count_id, self._number, self._among = count_id, number, among
        self.page_id = _page_id(count_id, number)

    def page_ids(self, radius: int) -> list[str]:
        """Its own, and those of the log's pages that lie this near it."""
        numbers = range(self._number - radius, self._number + radius + 1)
        near = [_page_id(self.count_id, number) for number in numbers if number in self._among]
        return [self.page_id, *near]


class PagedArray:
    """What a ledger does with its array: index it from the end, append, and trim either end."""

    __slots__ = ("_changed", "_count_id", "_end", "_pages", "_read", "_start")

    def __init__(self, count_id: str, read: Reading, stored: list[Any] | None) -> None:
        """`stored` is from `to_json`, or None if empty."""
        self._count_id, self._read = count_id, read
        self._start = self._end = 0
        self._pages: dict[int, list[int]] = {}
        self._changed: set[int] = set()
        if stored is None:
            return
        self._start, self._end, last_page = stored
        check_numbers([self._start, self._end - self._start])
        if self:
            number = self._last_page()
            self._pages[number] = _unpacked(last_page, self._end - number * PAGE)
            self._changed.add(number)  # It has no row of its own yet.

    def start_again(self, read: Reading) -> None:
        """Become as if just loaded from what `to_json` gave."""
        self._read, number = read, self._last_page()
        self._pages = {number: self._pages[number]} if self._end > self._start else {}
        self._changed = set(self._pages)

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, index: int) -> int:
        number, offset = divmod(self._end + index, PAGE)
        return (self._pages.get(number) or self._page(number))[offset]

    def __setitem__(self, index: int, value: int) -> None:
        number, offset = divmod(self._end + index, PAGE)
        self._page(number)[offset] = value
        self._changed.add(number)

    def __delitem__(self, part: slice) -> None:
        if part.start is None:
            self._start = self._end + part.stop
        else:
            self._end += part.start

    def fromlist(self, values: Sequence[int]) -> None:
        while values:
            number, offset = divmod(self._end, PAGE)
            part, values = values[: PAGE - offset], values[PAGE - offset :]
            if offset and self._end > self._start:
                self._page(number)[offset:] = part
            else:
                self._pages[number] = [*[0] * offset, *part]
            self._changed.add(number)
            self._end += len(part)

    def to_json(self) -> list[Any]:
        """What goes in the count's row."""
        if self._end == self._start:
            return [self._start, self._end, ""]
        number = self._last_page()
        return [self._start, self._end, _packed(self._page(number)[: self._end - number * PAGE])]

    def changed_pages(self) -> list[tuple[str, str]]:
        """The id and the text of each page that needs its own row written."""
        first, last = self._start // PAGE, self._last_page()
        return [
            (_page_id(self._count_id, number), f'"{_packed(self._pages[number])}"')
            for number in self._changed
            if first <= number < last
        ]

    def _last_page(self) -> int:
        return (self._end - 1) // PAGE

    def _page(self, number: int) -> list[int]:
        if page := self._pages.get(number):
            return page
        try:
            numbers = _numbers_of(self._read[_page_id(self._count_id, number)])
        except KeyError:
            numbers = ()
        if not numbers:
            among = range(self._start // PAGE, self._last_page() + 1)
            raise PageNeeded(self._count_id, number, among)
        page = self._pages[number] = list(numbers)
        return page


def _page_id(count_id: str, number: int) -> str:
    return f"{count_id}|{number}"


@lru_cache(maxsize=256)  # A log's oldest page serves 16 calls in a row.
def _numbers_of(page: str | None) -> tuple[int, ...]:
    """Nothing if the page has been deleted, or is damaged."""
    return tuple(_unpacked(page.strip('"'), PAGE)) if page and _is_page(page) else ()


def _packed(numbers: list[int]) -> str:
    return b2a_base64(_FORMS[len(numbers)].pack(*numbers), newline=False).decode()


def _unpacked(text: str, size: int) -> list[int]:
    if len(data := a2b_base64(text)) != 8 * size:
        raise ValueError("the page has the wrong size")
    return list(_FORMS[size].unpack(data))
