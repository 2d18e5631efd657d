"""The formats of logs. Each makes records of lines, and a file's first lines tell which it has."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

from distlimit_async.cli.replay.fields import Wanted, choose, is_of_a_request, listing
from distlimit_async.cli.replay.source import Ambiguous, Line, Source

Values = dict[str, str]  # by the field's name
Record = tuple[Line, Values]
Parser = Callable[[str], Values | None]

MOST_OTHER_LINES = 100_000  # before a file's first request

_SAMPLE = 1000  # lines
_SEPARATORS = ",;\t|"
_W3C_FIELDS = "#Fields:"

_QUOTED = r'[^"\\]*(?:\\.[^"\\]*)*'
_HOP = r"(?:[\w\[\]%-]*[.:][\w.:\[\]%-]*|localhost|unknown|-)"
_COMMON = re.compile(
    rf"""(?: (?P<host> [^\s,]+ ) \ )??
    (?P<address> {_HOP} (?: ,\ ? {_HOP} )* | ) [ ]
    # A user's name may have spaces. That is safe to assume only after the usual identity, "-".
    (?: (?P<no_identity> - ) | [\w-]+ ) \ (?P<user> \S+ (?(no_identity) (?: \ [^\s-]\S* )*? ) ) \ +
    \[ (?P<time> [^\]]{{10,40}} ) \] \ +
    " (?P<request> {_QUOTED} ) " \ + (?P<status> \d{{3}} | - ) \ + (?P<bytes> \d+ | - ) (?!\S)
    (?: \ " (?P<referer> {_QUOTED} ) " \ " (?P<user_agent> {_QUOTED} ) " )?""",
    re.VERBOSE,
)
_EXTRA = re.compile(rf'(?:([\w.-]+)=)?(?:"({_QUOTED})"|((?:\S*, )*\S+))')
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # Numbers keep each digit.


def records(source: Source, lines: Iterator[Line], wanted: Wanted) -> Iterator[Record]:
    """Lines that are no records are reported to `source`."""
    likely_names: frozenset[str] = frozenset()  # for the error, if no format fits
    for passed in range(0, MOST_OTHER_LINES, _SAMPLE):
        sample = [*islice(lines, _SAMPLE)]
        for index, line in enumerate(sample):
            if line.text.startswith(_W3C_FIELDS):
                _skip_all(source, (each for each in sample[:index] if each.text[0] != "#"))
                return _w3c_records(source, chain(sample[index:], lines))
        if parse := _commonest_parser(sample, wanted):
            return _line_records(source, chain(sample, lines), parse)
        for index, line in enumerate(() if passed else sample):  # A header is near the top.
            for separator, names in _possible_headers(line.text):
                fields = choose(wanted, frozenset(names))
                if separator and is_of_a_request(fields):  # What is above the header is a title.
                    return _csv_records(source, chain(sample[index + 1 :], lines), separator, names)
                if not likely_names and (any(fields) or any(choose(Wanted(), frozenset(names)))):
                    likely_names = frozenset(names)
        _skip_all(source, sample)
    if likely_names:
        raise no_field_for(wanted, likely_names)
    if first := source.first_skipped:
        raise Ambiguous(
            f"no format fits the first {source.skipped:,} lines, which begin {first.text[:80]!r}. "
            "The formats are Common, Combined, JSON lines, W3C, and CSV with a header; if the "
            "fields have unusual names, give --time and --key"
        )
    return iter(())


def no_field_for(wanted: Wanted, names: frozenset[str]) -> Ambiguous:
    """The error for records that lack a time or a client."""
    has_time = choose(wanted, names).time
    option, given = ("--key", wanted.key) if has_time else ("--time", wanted.time)
    what = repr(given) if given else "a client's address" if has_time else "a time"
    return Ambiguous(f"no field is named like {what}; give {option} one of: {listing(names)}")


def _skip_all(source: Source, lines: Iterable[Line]) -> None:
    for line in lines:
        source.skip(line, "it is not a request")


def _commonest_parser(sample: list[Line], wanted: Wanted) -> Parser | None:
    """Of the formats that need no header, the one with the most requests."""
    parsers: list[Parser] = [_common, partial(_json_with_path, wanted)]
    counts = {parse: _count_requests(sample, parse, wanted) for parse in parsers}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    return _json if _count_requests(sample, _json, wanted) else None


def _count_requests(sample: list[Line], parse: Parser, wanted: Wanted) -> int:
    found = filter(None, (parse(line.text) for line in sample))
    return sum(is_of_a_request(choose(wanted, frozenset(values))) for values in found)


def _line_records(source: Source, lines: Iterable[Line], parse: Parser) -> Iterator[Record]:
    for line in lines:
        if values := parse(line.text):
            yield line, values
        else:
            _skip_all(source, [line])


def _common(text: str) -> Values | None:
    """Further fields are extra1, extra2 and so on; one written as rt=0.1 is extra.rt."""
    if not (found := _COMMON.match(text)):
        return None
    values = found.groupdict("")
    del values["no_identity"]
    values["address"] = values["address"] or "unix:"  # gunicorn logs no peer for a Unix socket.
    if found.end() < len(text):
        for number, (name, quoted, bare) in enumerate(_EXTRA.findall(text, found.end()), 1):
            values[f"extra.{name}" if name else f"extra{number}"] = quoted or bare
    return values


def _json(text: str) -> Values | None:
    try:
        values: Values = {}
        if isinstance(found := _JSON.decode(text), dict):
            _flatten(found, "", values)
    except (ValueError, RecursionError):
        return None
    # Caddy describes a request again in each error or debugging message about it.
    logger = values.get("logger", "")
    return None if logger.startswith("http") and "log.access" not in logger else values


def _json_with_path(wanted: Wanted, text: str) -> Values | None:
    """Where requests have paths, an object without one is some other message."""
    values = _json(text)
    return values if values and choose(wanted, frozenset(values)).path else None


def _flatten(nested: dict[str, Any], prefix: str, values: Values) -> None:
    for name, value in nested.items():
        if isinstance(value, str):
            values[prefix + name] = value
        elif isinstance(value, dict):
            _flatten(value, f"{prefix}{name}.", values)
        elif isinstance(value, list):  # the values of a header
            values[prefix + name] = ", ".join(map(str, value))
        else:
            values[prefix + name] = "" if value is None else str(value)


def _w3c_records(source: Source, lines: Iterable[Line]) -> Iterator[Record]:
    names: list[str] = []
    for line in lines:
        if line.text.startswith(_W3C_FIELDS):  # IIS writes it again when the fields change.
            names = line.text.removeprefix(_W3C_FIELDS).split()
        elif not line.text.startswith("#"):
            text = line.text.strip()
            cells = text.split("\t" if "\t" in text else None)
            if len(cells) == len(names):
                yield line, dict(zip(names, cells, strict=True))
            else:
                source.skip(line, f"it has {len(cells)} fields, not {len(names)}")


def _possible_headers(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each separator with the names that it gives. A record's own names have no separator."""
    if values := _json(text) or _common(text):
        yield "", [*values]
        return
    for separator in filter(text.__contains__, _SEPARATORS):
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        names, seen = [], Counter[str]()
        for name in map(str.strip, cells):  # A name that repeats gets a mark: ip, ip#, ip##.
            names.append(name and name + "#" * seen[name])
            seen[name] += 1
        yield separator, names


def _csv_records(
    source: Source, lines: Iterable[Line], separator: str, names: list[str]
) -> Iterator[Record]:
    taken: list[Line] = []  # the lines of the row in hand: a quoted cell may have several

    def texts() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.text + "\n"

    rows = csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            cells = [cell.strip() for cell in next(rows)]
        except StopIteration:
            return
        except csv.Error as error:
            source.skip(taken[0], f"it is not CSV: {error}", len(taken))
            continue
        if any(cells[len(names) :]):
            source.skip(taken[0], f"it has {len(cells)} fields, not {len(names)}", len(taken))
        elif any(cells) and cells != names:
            yield taken[0], dict(zip_longest(names, cells[: len(names)], fillvalue=""))
