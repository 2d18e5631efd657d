"""A log's older entries, in pages, so that a call reads and writes only the few that it needs.

In process they are one array (strategies/ledger.py). Here a position in that array never moves:
trimming the front only advances `start`. The last page is kept in the count's own row, and each
full one before it in a row of its own, which is left to expire.
"""

import re
import struct
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from distlimit_async.backends.sql.schema import check_numbers

PAGE = 48  # numbers, which is 16 entries

is_page = re.compile(f'"[A-Za-z0-9+/]{{{PAGE * 8 * 4 // 3}}}"').fullmatch  # in base64, as JSON


class PageNeeded(Exception):
    """The rules cannot wait for a row, so the batch loads this one and runs them again."""

    def __init__(self, count_id: str, page_id: str) -> None:
        self.count_id, self.page_id = count_id, page_id


class PagedArray:
    """What a ledger does with its array: index it from the end, append, and trim either end."""

    __slots__ = ("_changed", "_count_id", "_end", "_loaded", "_pages", "_start")

    def __init__(self, count_id: str, loaded: Mapping[str, str], stored: list[Any] | None) -> None:
        """`loaded` has the batch's rows by id. `stored` is from `to_json`, or None if empty."""
        self._count_id, self._loaded = count_id, loaded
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

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, index: int) -> int:
        number, offset = divmod(self._end + index, PAGE)
        return self._page(number)[offset]

    def __setitem__(self, index: int, value: int) -> None:
        number, offset = divmod(self._end + index, PAGE)
        self._page(number)[offset] = value
        self._changed.add(number)

    def __delitem__(self, part: slice) -> None:
        if part.start is None:
            self._start = self._end + part.stop
        else:
            self._end += part.start

    def fromlist(self, values: Iterable[int]) -> None:
        for value in values:
            number, offset = divmod(self._end, PAGE)
            if offset and self._end > self._start:
                self._page(number)[offset:] = [value]
            else:
                self._pages[number] = [0] * offset + [value]
            self._changed.add(number)
            self._end += 1

    def to_json(self) -> list[Any]:
        """What goes in the count's row."""
        if not self:
            return [self._start, self._end, ""]
        number = self._last_page()
        return [self._start, self._end, _packed(self._page(number)[: self._end - number * PAGE])]

    def changed_pages(self) -> Iterator[tuple[str, str]]:
        """The id and the text of each page that needs its own row written."""
        for number in self._changed:
            if self._start // PAGE <= number < self._last_page():
                yield self._page_id(number), f'"{_packed(self._pages[number])}"'

    def _last_page(self) -> int:
        return (self._end - 1) // PAGE

    def _page_id(self, number: int) -> str:
        return f"{self._count_id}|{number}"

    def _page(self, number: int) -> list[int]:
        if page := self._pages.get(number):
            return page
        if (text := self._loaded.get(page_id := self._page_id(number))) is None:
            raise PageNeeded(self._count_id, page_id)
        page = self._pages[number] = _unpacked(text.strip('"'), PAGE)
        return page


def _packed(numbers: list[int]) -> str:
    return b64encode(struct.pack(f"<{len(numbers)}q", *numbers)).decode()


def _unpacked(text: str, size: int) -> list[int]:
    if len(data := b64decode(text)) != 8 * size:
        raise ValueError("the page has the wrong size")
    return list(struct.unpack(f"<{size}q", data))
