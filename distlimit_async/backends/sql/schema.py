"""What the table holds, in schema version 1. A row is an id, a JSON value and an expiry.

    NAME|KEY|count|LIMIT|SHAPE                    a count, with its queue if it has one
    NAME|KEY|count|LIMIT|SHAPE|PAGE               older entries of a log: see pages.py
    NAME|KEY|share|LIMIT|SHAPE|PRIORITY|TENANT    what a tenant has lately had of a count
    NAME|KEY|ticket|LIMIT|SHAPE|TICKET            the charges of a call that was settled by ticket
    NAME|KEY|block                                a block on the key
    NAME|KEY|block|LIMIT                          a block on the key under one named limit
    NAME|KEY|RECORD                               a record: see _core/records.py
    version                                       the schema's version, in every version

Ids are printable ASCII and need no escape in JSON, so any key suits any database's encoding. In
PostgreSQL a row also has `lock`, the advisory lock that guards it: the CRC-32 of NAME|KEY modulo
4,096. A release refuses a table whose version is newer than its own.
"""

import hashlib
import json
import re
import string
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from distlimit_async._core.rules.queue import Claim, Placeholder, Queue
from distlimit_async.calls import Rank, StoredKey
from distlimit_async.errors import BackendMisconfigured

VERSION = 1
VERSION_ROW = f"('version', '{VERSION}', {2**63 - 1})"  # as SQL

_LONGEST_PART = 200  # An id must fit in an index entry, which PostgreSQL limits to 2,704 bytes.
_UNRESERVED = " " + "".join(sorted(set(string.punctuation) - set('|%#"\\')))
_is_plain = re.compile(f"[0-9A-Za-z{re.escape(_UNRESERVED)}]{{0,{_LONGEST_PART}}}").fullmatch

# A claim and a placeholder are each stored as an array of these fields, of these types.
_CLAIM: dict[str, Callable[[Any], Any]] = {
    "id": int,
    "owner": int,
    "priority": int,
    "rank": lambda rank: Rank(since=int(rank[0]), order=float(rank[1])),
    "tag": float,
    "weight": float,
    "backlog": int,
    "cost": int,
    "capacity": int,
    "horizon": int,
    "ready_at": int,
    "due_at": int,
    "yielding": bool,
    "renewed_at": int,
    "expires_at": int,
}
_PLACEHOLDER: dict[str, Callable[[Any], Any]] = {
    "owner": int,
    "priority": int,
    "tag": float,
    "weight": float,
    "backlog": int,
    "expires_at": int,
}

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Texts = Mapping[str, str | None]  # rows' values by their ids; None where there is no such row


class Row(NamedTuple):
    id: str
    value: str
    expires_at: int  # in microseconds since the epoch; from then on any call may delete it


def id_part(text: StoredKey) -> str:
    """A user's text as it stands in an id: percent-encoded, or if long `#` and its SHA-256."""
    if isinstance(text, bytes):
        return "#" + text.hex()
    if _is_plain(text):
        return text
    data = text.encode("utf-8", "surrogatepass")
    quoted = quote(data, _UNRESERVED)
    return quoted if len(quoted) <= _LONGEST_PART else id_part(hashlib.sha256(data).digest())


def text_in(part: str) -> StoredKey:
    """What `id_part` made this of; or its hash, if that is all that the id has."""
    return (
        bytes.fromhex(part[1:]) if part.startswith("#") else unquote(part, errors="surrogatepass")
    )


def owner_of(row_id: str) -> str:
    """The limiter's name and the key, which are what a transaction locks."""
    return row_id[: row_id.index("|", row_id.index("|") + 1)]


def texts_of(ids: Iterable[str], found: bytes | None) -> dict[str, str | None]:
    """Read the JSON object in which a database gives the rows that it has found for these ids."""
    # A damaged row may hold any bytes.
    texts: dict[str, str | None] = dict.fromkeys(ids)
    return texts | json.loads(found.decode(errors="replace")) if found else texts


def check_version(stored: str, where: str) -> None:
    if stored != str(VERSION):
        raise BackendMisconfigured(
            f"the table in {where} has schema version {stored}, and this release of "
            f"distlimit_async reads only version {VERSION}; upgrade the package"
        )


def check_numbers(values: list[Any]) -> None:
    """Raise a `ValueError` unless all of these are whole numbers that a state may hold."""
    for value in values:
        if type(value) is not int or not 0 <= value < 2**53:
            raise ValueError("a number is out of range")


def queue_to_json(queue: Queue) -> dict[str, Any]:
    return {
        "booked": queue.booked,
        "claims": list(map(attrgetter(*_CLAIM), queue.claims)),
        "placeholders": list(map(attrgetter(*_PLACEHOLDER), queue.placeholders)),
        "virtual_times": list(queue.virtual_times.items()),
    }


def queue_from_json(value: dict[str, Any]) -> Queue:
    return Queue(
        booked=bool(value["booked"]),
        claims=[Claim(**_fields(_CLAIM, each)) for each in value["claims"]],
        placeholders=[Placeholder(**_fields(_PLACEHOLDER, each)) for each in value["placeholders"]],
        virtual_times={int(priority): float(time) for priority, time in value["virtual_times"]},
    )


def _fields(form: Mapping[str, Callable[[Any], Any]], values: list[Any]) -> dict[str, Any]:
    return {name: read(value) for (name, read), value in zip(form.items(), values, strict=True)}
