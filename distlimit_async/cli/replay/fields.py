"""Which of a record's fields hold the time, the client, the path, the method and the cost."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from distlimit_async.cli.replay.source import Ambiguous

# The usual names of a field, as `_plain` spells them, from the best to the worst. If two fields fit
# the same pattern, the user must choose.
_NESTED = r"(?!extra\.)(.*\.)?"  # What follows a Combined line never replaces its own fields.
_ADDRESS = (
    r"request\.clientip",  # Caddy also has remote_ip, which may be a proxy's.
    r"clienthost",  # Traefik also has ClientAddr, with a port.
    _NESTED + r"(client|remote|source|src|caller|visitor|c)\.?(ip|addr|address|ipaddress)"
    r"|(request\.|req\.)?(ip|ipaddr|ipaddress)",
    r"client|address|remote|remotehost",
)
_TIME = (
    r"startutc|edgestarttimestamp|msec|timestampms",  # Traefik, Cloudflare, nginx and CloudFront
    r"startlocal|timeiso8601",
    r"timelocal|edgeendtimestamp",
    r"(ts|time|timestamp|datetime|eventtime|starttime|timegenerated|createdat|epoch)(utc)?",
    r"date(utc)?",
    _NESTED + r"(ts|time|timestamp)",
)
_DATE = (r"date(utc)?",)
_REQUEST_LINE = _NESTED + r"request(line)?"
_PATH = (
    _NESTED + r"(client|http)?request(uri|path|url)|csuristem",
    r"((request|req|http|url)\.)?(path|uri|url)|csuri|endpoint|route",
    _REQUEST_LINE,
)
_METHOD = (_NESTED + r"(cs|http|request|clientrequest)?method|verb", _REQUEST_LINE)
_USER = (_NESTED + r"(remote|cs|client)?user(name|id)?",)
_ALIASES = {"address": _ADDRESS, "ip": _ADDRESS, "user": _USER}

# What servers put before the name of a request's header.
_HEADER = r"(?:request\.headers\.|requestheaders\.|headers\.|request|http|cs)"


class Fields(NamedTuple):
    """Each is a field's name, or None if the record has no such field."""

    time: str | None
    date: str | None  # for a time that is only a time of day
    address: str | None
    key: str | None
    path: str | None
    method: str | None
    cost: str | None


class Wanted(NamedTuple):
    """The fields that the user has named."""

    key: str | None = None
    time: str | None = None
    cost: str | None = None


@lru_cache(maxsize=1024)
def choose(wanted: Wanted, names: frozenset[str]) -> Fields:
    times = _named(wanted.time, names) if wanted.time else _best(_TIME, names)
    keys, addresses = _named(wanted.key, names), _best(_ADDRESS, names)
    if not times or not (keys or addresses):  # It is no request, so its doubts do not matter.
        times, keys, addresses = times[:1], keys[:1], addresses[:1]
    if wanted.key and len(addresses) > 1:  # The address would only stand in for a missing key.
        addresses = []
    date, path, method = (min(_best(each, names), default=None) for each in (_DATE, _PATH, _METHOD))
    return Fields(
        time=_one("--time", times),
        date=date,
        address=_one("--key", addresses),
        key=_one("--key", keys),
        path=path,
        method=method,
        cost=_one("--cost", _named(wanted.cost, names)),
    )


def is_of_a_request(fields: Fields) -> bool:
    return bool(fields.time and (fields.key or fields.address))


def listing(names: frozenset[str]) -> str:
    shown = sorted(name[:60] for name in names if name)
    return ", ".join(shown[:40]) + ", ..." * (len(shown) > 40)


def _named(name: str | None, names: frozenset[str]) -> list[str]:
    """The fields of this name, in any spelling: itself, a header, or the end of a nested name."""
    if not name or name in names:
        return [name] if name else []
    plain = re.escape(_plain(name))
    patterns = plain, _HEADER + plain, *_ALIASES.get(plain, ()), rf".*\.{plain}"
    return _best(patterns, names)


def _one(option: str, found: list[str]) -> str | None:
    if len(found) > 1:
        choices = " or ".join(f"{option} {name!r}" for name in found)
        raise Ambiguous(f"more than one field could be the {option[2:]}; give {choices}")
    return found[0] if found else None


def _best(patterns: Sequence[str], names: frozenset[str]) -> list[str]:
    for pattern in map(re.compile, patterns):
        if found := [name for name in names if pattern.fullmatch(_plain(name))]:
            return sorted(found)
    return []


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[^\w.]|_", "", name.casefold())
