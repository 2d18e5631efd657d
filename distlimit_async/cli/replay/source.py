"""The numbered lines of one log, and a count of those that are of no use."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import click

ShowProgress = Callable[[str, float | None], None]  # It takes the work in hand, and the share done.

LONGEST_LINE = 65_536  # characters
STANDARD_INPUT = "-"

_GZIP_MAGIC = b"\x1f\x8b"
_LINES_PER_REPORT = 10_000
_COLOUR = r"(?:\x1b\[[0-9;]*m)*"
# `docker compose logs` writes "web-1  | " before each line, and with --timestamps a time too.
_COMPOSE_PREFIX = re.compile(
    rf"{_COLOUR}(?P<service>[A-Za-z][\w.-]*?)(?:[-_]\d+)? +\|{_COLOUR} ?{_COLOUR}"
    r"(?:[\d-]{10}T[\d:]{8}\.\d{9}Z )?"
)


class Line(NamedTuple):
    number: int
    text: str
    service: str | None  # of Docker Compose


class Unreadable(Exception):
    """Why one line is no request. The line is skipped, and the replay goes on."""


class Ambiguous(Exception):
    """Why the log cannot be read for certain, and what to do about that. It ends the replay."""


class SkippedLine(NamedTuple):
    file: str
    line: int
    reason: str
    text: str


@dataclass
class Source:
    """A file or standard input, plain or compressed, in UTF-8 or UTF-16."""

    path: str
    skipped: int = 0
    first_skipped: SkippedLine | None = None

    @property
    def name(self) -> str:
        return "standard input" if self.path == STANDARD_INPUT else self.path

    def skip(self, line: Line, reason: str, count: int = 1) -> None:
        self.skipped += count
        if not self.first_skipped or line.number < self.first_skipped.line:
            self.first_skipped = SkippedLine(self.name, line.number, reason, line.text[:200])

    def lines(self, show_progress: ShowProgress) -> Iterator[Line]:
        """Those that are not blank."""
        is_piped = self.path == STANDARD_INPUT
        try:
            with open(
                sys.stdin.fileno() if is_piped else self.path, "rb", closefd=not is_piped
            ) as raw:
                size = os.fstat(raw.fileno()).st_size if raw.seekable() else 0
                with _as_text(raw) as stream:
                    for line in self._split(stream):
                        if line.number % _LINES_PER_REPORT == 0:
                            show_progress(
                                f"Reading {self.name}", raw.tell() / size if size else None
                            )
                        yield line
        except (OSError, EOFError, zlib.error) as error:
            raise click.UsageError(f"cannot read {self.name}: {error}") from None

    def _split(self, stream: io.TextIOWrapper) -> Iterator[Line]:
        for number, text in enumerate(iter(lambda: stream.readline(LONGEST_LINE + 1), ""), 1):
            if len(text) > LONGEST_LINE and not text.endswith("\n"):
                self.skip(Line(number, text, None), f"it is over {LONGEST_LINE:,} characters long")
                while text and not text.endswith("\n"):
                    text = stream.readline(LONGEST_LINE)
                continue
            text, service = text.lstrip("\ufeff"), None  # Joined files have a mark each.
            if "|" in text and (prefix := _COMPOSE_PREFIX.match(text)):
                text, service = text[prefix.end() :], prefix["service"]
            if text and not text.isspace():
                yield Line(number, text.rstrip("\n"), service)


def _as_text(raw: io.BufferedReader) -> io.TextIOWrapper:
    data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
    is_utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8", "backslashreplace")
