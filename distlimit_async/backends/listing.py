"""What a store says when it is asked which keys it has."""

from typing import NamedTuple

from distlimit_async.calls import StoredKey
from distlimit_async.errors import BackendMisconfigured


class CommandRefused(BackendMisconfigured):
    """The server decides calls, but will not run a command that listing needs."""


class Kind(NamedTuple):
    """What a count is of, as the store tells it."""

    limit: str | None  # its name, if that is stored
    shape: str


class Entry(NamedTuple):
    """A count, a record, or if it is neither a block."""

    namespace: str
    key: StoredKey
    kind: Kind | None = None  # of a count
    record: str = ""  # the name of one


class Scope(NamedTuple):
    """Whose entries to list. The default is those of every key of one limiter."""

    key: StoredKey | None = None
    every_limiter: bool = False


class Page(NamedTuple):
    """Some entries. One that is there throughout a listing comes at least once."""

    entries: list[Entry]
    cursor: object  # with which to ask for the next page; None after the last
    progress: float | None = None  # an estimate from 0 to 1, if there is one
