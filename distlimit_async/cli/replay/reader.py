"""Reads logs into a table of requests, and notes what the user should know about them."""

import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import lru_cache
from urllib.parse import unquote

import click

from distlimit_async.cli.replay import formats
from distlimit_async.cli.replay.clients import Clients
from distlimit_async.cli.replay.fields import Fields, Wanted, choose, is_of_a_request, listing
from distlimit_async.cli.replay.formats import Values
from distlimit_async.cli.replay.source import (
    Ambiguous,
    ShowProgress,
    SkippedLine,
    Source,
    Unreadable,
)
from distlimit_async.cli.replay.times import Times
from distlimit_async.cli.replay.traffic import Columns, Traffic
from distlimit_async.cli.values import whole_number
from distlimit_async.units import whole

MOST_REQUESTS = 50_000_000
MOST_PATHS = 500_000  # Any further ones are counted together.
OTHER_PATHS = "(other paths)"

_LONGEST_PATH = 200  # characters that are kept for the report
_ABSENT = "", "-"
_SAMPLE_FIRST, _SAMPLE_EVERY = 200, 10_000  # the records in which a proxy's clients are sought
# The path in a request line, a URL or a target, and without the query.
_PATH = re.compile(
    r"(?:[A-Z-]+ +(?=[/*]|https?:))?(?:https?://[^/?\s]*)?(.*?)(?:\?| HTTP/|$)", re.S
)
_CREDENTIAL = re.compile(r"authorization|token|secret|api.?key|cookie|password|session", re.I)
_ONLY_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_ZERO_FRACTION = re.compile(r"[.,]00?$")


@dataclass(frozen=True)
class Options:
    wanted: Wanted
    paths: Sequence[str] = ()
    methods: Sequence[str] = ()  # in upper case
    trusted_proxies: Sequence[str] = ()
    zone: tzinfo | None = None
    date_order: str | None = None


@dataclass
class Log:
    traffic: Traffic
    skipped: int
    first_skipped: SkippedLine | None
    left_out: int  # by --path and --method
    warnings: list[str]


def read(paths: Sequence[str], options: Options, show_progress: ShowProgress) -> Log:
    """A file is read once, and the order in which the files are given changes nothing."""
    sources = [Source(path) for path in sorted({os.path.realpath(p): p for p in paths}.values())]
    reader = _Reader(options)
    for source in sources:
        reader.read(source, show_progress)
    return reader.finish(sources)


class _Reader:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._columns, self._clients = Columns(), Clients(options.trusted_proxies)
        self._path_numbers = {OTHER_PATHS: 0}
        patterns = (p for path in options.paths for p in (path, f"{path.rstrip('/')}/*"))
        self._chosen_paths = re.compile("|".join(fnmatch.translate(unquote(p)) for p in patterns))
        self._path_of = lru_cache(maxsize=4096)(self._read_path)
        self._left_out = self._without_key = 0
        self._services: set[str | None] = set()
        self._samples: list[Values] = []

    def read(self, source: Source, show_progress: ShowProgress) -> None:
        options, wanted = self._options, self._options.wanted
        times = Times(self._columns.times, options.zone, options.date_order)
        shapes: dict[Fields, frozenset[str]] = {}  # with the names of one record of each
        before, line = len(self._columns.times) + self._left_out, None
        try:
            for line, values in formats.records(source, source.lines(show_progress), wanted):
                names = frozenset(values)
                shapes[fields := choose(wanted, names)] = names
                try:
                    if self._add(values, fields, times):
                        self._services.add(line.service)
                except Unreadable as reason:
                    source.skip(line, str(reason))
            line = None
            times.settle()
            self._check_fields(shapes)
        except Ambiguous as error:
            place = f"{source.name}, line {line.number}" if line else source.name
            raise click.UsageError(f"{place}: {error}") from None
        if len(self._columns.times) + self._left_out == before and (first := source.first_skipped):
            raise click.UsageError(
                f"{source.name} has no request that can be read; on line {first.line}, "
                f"{first.reason}. --time, --key and --cost choose other fields"
            )

    def _add(self, values: Values, fields: Fields, times: Times) -> bool:
        """Returns whether the request is one of those to replay."""
        options, columns = self._options, self._columns
        if not fields.time or not (client_field := fields.address or fields.key):
            raise Unreadable("it is not a request")
        path = self._path_of(values[fields.path] if fields.path else "")
        if path is None or (options.methods and _method(values, fields) not in options.methods):
            self._left_out += 1
            return False

        # As in the middleware, a request that has no key is known by its address.
        has_key = fields.key is not None and values[fields.key].strip() not in _ABSENT
        client = values[fields.key if fields.key and has_key else client_field].strip()
        if client in _ABSENT:
            raise Unreadable("it has no client")
        cost = _cost(values[fields.cost] if fields.cost else "") if options.wanted.cost else None
        time = values[fields.time].strip()
        if fields.date and _ONLY_TIME_OF_DAY.match(time):
            time = f"{values[fields.date]} {time}"

        times.append(time)  # Nothing after this skips the line, so the columns stay in step.
        columns.clients.append(self._clients.number_of(client))
        columns.paths.append(path)
        if cost is not None:
            columns.costs.append(cost)
        self._without_key += not has_key
        if (count := len(columns.times)) <= _SAMPLE_FIRST or count % _SAMPLE_EVERY == 0:
            self._samples.append(values)
        if count > MOST_REQUESTS:
            raise Ambiguous(f"a replay takes {MOST_REQUESTS:,} requests at most; give fewer days")
        return True

    def _read_path(self, text: str) -> int | None:
        """The path's number, or None if --path leaves it out."""
        found = _PATH.match(text)
        path = unquote(found[1] if found else text)
        if not self._chosen_paths.match(path):
            return None
        numbers, name = self._path_numbers, path[:_LONGEST_PATH]
        if len(numbers) > MOST_PATHS:
            return numbers.get(name, numbers[OTHER_PATHS])
        return numbers.setdefault(name, len(numbers))

    def _check_fields(self, shapes: dict[Fields, frozenset[str]]) -> None:
        """Every field that the options need must be in some record of the file."""
        if not shapes:
            return
        options, names = self._options, frozenset[str]().union(*shapes.values())
        if not any(map(is_of_a_request, shapes)):
            raise formats.no_field_for(options.wanted, names)
        for role, given in (
            ("key", options.wanted.key),
            ("cost", options.wanted.cost),
            ("path", " ".join(options.paths)),
            ("method", " ".join(options.methods)),
        ):
            if given and not any(getattr(fields, role) for fields in shapes):
                raise Ambiguous(f"no field fits --{role} {given}; the fields are: {listing(names)}")

    def finish(self, sources: Sequence[Source]) -> Log:
        key, requests = self._options.wanted.key, len(self._columns.times)
        if not requests:
            raise click.UsageError(
                "--path and --method leave out every request"
                if self._left_out
                else "the log is empty"
            )
        if key and self._without_key == requests:
            raise click.UsageError(f"--key {key} is empty in every request; choose another field")
        names = self._clients.names(are_secret=bool(_CREDENTIAL.search(key or "")))
        traffic = Traffic(self._columns, names, [*self._path_numbers])
        first_skipped = next((each.first_skipped for each in sources if each.skipped), None)
        skipped = sum(each.skipped for each in sources)
        return Log(traffic, skipped, first_skipped, self._left_out, self._warnings(traffic))

    def _warnings(self, traffic: Traffic) -> list[str]:
        warnings = []
        if warning := self._clients.proxy_warning(traffic, self._samples, self._options.wanted.key):
            warnings.append(warning)
        if (key := self._options.wanted.key) and self._without_key:
            warnings.append(f"requests with no {key} count by their address: {self._without_key:,}")
        if len(services := sorted(filter(None, self._services))) > 1:
            warnings.append(
                f"the requests are from the services {', '.join(services)}; if one passes its "
                "requests to another they count twice, so give the log of one service"
            )
        return warnings


def _method(values: Values, fields: Fields) -> str:
    """From a field of its own, or from the request line."""
    return values[fields.method].strip().partition(" ")[0].upper() if fields.method else ""


def _cost(text: str) -> int:
    if text == "-":  # how servers write a size of 0
        return 0
    if not any(map(str.isdigit, text)):
        raise Unreadable("it has no cost")
    try:
        return whole("--cost", whole_number("--cost", _ZERO_FRACTION.sub("", text)), 0)
    except (click.UsageError, ValueError) as error:
        raise Ambiguous(str(error)) from None
