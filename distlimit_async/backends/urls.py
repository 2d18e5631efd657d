"""Chooses a backend by its URL."""

import re
from typing import Any
from urllib.parse import unquote

from distlimit_async import backends
from distlimit_async.backends.base import Backend
from distlimit_async.backends.spellings import POSTGRES_SCHEME, unwrapped

_REDIS = [
    base + topology
    for base in ("redis", "rediss", "valkey", "valkeys")
    for topology in ("", "+cluster", "+sentinel")
]
_KNOWN = (
    "memory://, sqlite://, postgresql://, postgres://, unix://, and redis://, rediss://, "
    "valkey:// or valkeys://, each also with +cluster or +sentinel"
)


def backend_from_url(url: str, **options: Any) -> Backend:
    """Make the backend that a URL names, so that the store can be one setting. This does no I/O.

    Args:
        url: `memory://`, `sqlite:///relative.db`, `sqlite:////absolute.db`, `postgresql://...`,
            or any URL that `RedisBackend` takes.
        options: Keywords for that backend, such as `timeout` or `clock`.

    Raises:
        ValueError: The URL is not one of these. No message shows a password.
    """
    if not isinstance(url, str):
        raise TypeError(f"url must be a str, not {'None' if url is None else type(url)}")
    match = re.fullmatch(r"((?:jdbc:)?[A-Za-z][\w+.-]*)://(.*)", unwrapped(url), re.DOTALL)
    if not match:
        raise ValueError(f"the backend's URL has no scheme; the known ones are {_KNOWN}")
    scheme, rest = match[1].lower(), match[2]
    if scheme == "memory":
        if rest:
            raise ValueError("nothing may follow memory://")
        return backends.MemoryBackend(**options)
    if scheme.partition("+")[0] == "sqlite":
        if not re.fullmatch(r"/[^?#]+", rest):
            raise ValueError(
                "a SQLite URL is sqlite:///relative.db or sqlite:////absolute.db, with no host or "
                "options, and with any ? or # of the path %-encoded"
            )
        return backends.SQLiteBackend(unquote(rest[1:]), **options)
    if POSTGRES_SCHEME.fullmatch(scheme):
        return backends.PostgresBackend(url, **options)
    if scheme in _REDIS or scheme == "unix":
        return backends.RedisBackend(url, **options)
    raise ValueError(f"there is no backend for {scheme}://; the known schemes are {_KNOWN}")
