"""The names of keys in Redis, format version 1.

    PREFIX:v1:{NAME:KEY}:SHAPE          a count, of a limit that is named for its period
    PREFIX:v1:{NAME:KEY}:LIMIT:SHAPE    a count, of a limit with any other name
    COUNT:log                           the older entries of a log
    COUNT:queue                         the claims of those who wait for a count
    COUNT:share:PRIORITY:TENANT         what a tenant has lately had of a count
    COUNT:ticket:ID                     the charges of a call that was settled by ticket
    PREFIX:v1:{NAME:KEY}:block          a block on the key
    PREFIX:v1:{NAME:KEY}:LIMIT:block    a block on the key under one named limit
    PREFIX:v1:{NAME:KEY}:RECORD         a record, such as an override: see _core/records.py

The braces keep all that belongs to one key in one hash slot. Whatever would break the pattern
is percent-encoded, so different texts never meet in one name. A KEY of over 200 characters is `%#`
and its SHA-256 in hex, and the limiter's own record has the KEY `%#`. Every key but a lasting
override has a TTL, which ends about 2 s after it lapses, or 60 s under a clock of the user's.

Times are microseconds since the epoch. A block holds its end. A count is a JSON array of whole
numbers: when it was written, how long after that it lapses, its generation, and these fields:

    tb-1m, tb-1m-step        tokens used, progress towards the next, a running total of charges
    lb-1m                    none: it lapses when the outlet is free
    fw-1m, fw-1m-first       the count
    cw-month-UTC@31T093000   the count; an anchor is its ISO weekday, DD or MMDD, and its time
    sc-1m                    the current and the previous count
    sl-1m, sl-1m-SEGMENTS    the usage, and five numbers that index its entries: see ledger.py
    cc-1m                    the same, of a log whose entries are leases
    lr-1m                    those of a `Pace`: see learning.py

While calls wait, there follows 1 if its last write is a booking, or else 0; and if it has a queue,
2000000000000, 0, the queue's expiry and 1000000000. Any further numbers, in fours, are passed over.

A log's list has `expiry total` for each entry, and a third number once it has been settled.
script/queue.lua gives a queue's fields. A share has an expiry, a tag and the count's virtual time.
A ticket's record has its expiry and then, for each charge, what it still holds and the count as it
left it. Wake-ups are published on PREFIX:v1:wake, as the sender's name and the ids of claims.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from distlimit_async._core.records import HOLDER, OF_THE_LIMITER, OVERRIDE
from distlimit_async.backends.listing import Entry, Kind
from distlimit_async.calls import Limit, StoredKey
from distlimit_async.strategies import Strategy

KEY_BLOCK = "}:block"

_PREFIX = re.compile(r"[^{}\s]{1,200}")
_NAME = re.compile(
    r"(?P<namespace>[^:{}]+):(?P<key>[^}]*)\}(?::(?P<limit>[^:]+))?:"
    rf"(?:block|(?P<shape>[^:]+-[^:]+)|(?P<record>{OVERRIDE}|{OF_THE_LIMITER}|{HOLDER}\w+))"
)


def checked_prefix(prefix: object) -> str:
    rule = f"prefix must be 1 to 200 printable characters, with no space or brace, not {prefix!r}"
    if not isinstance(prefix, str):
        raise TypeError(rule)
    if not _PREFIX.fullmatch(prefix) or not prefix.isprintable():
        raise ValueError(rule)
    return prefix


def _escaped(text: str, reserved: str) -> str:
    return "".join(
        quote(char, "", errors="surrogatepass")
        if char in reserved or not char.isprintable()
        else char
        for char in text
    )


def key_text(key: StoredKey) -> str:
    """A key as it stands in a name. A long one, which comes as its SHA-256, is `%#` and that."""
    if isinstance(key, bytes):
        return "%#" + key.hex()
    if "}" in key or "%" in key or not key.isprintable():
        return _escaped(key, "%}")
    return key


def are_plain(keys: Iterable[StoredKey]) -> bool:
    """Whether each of these keys is its own `key_text`, which one look can tell."""
    try:
        joined = "".join(keys)  # type: ignore[arg-type]
    except TypeError:  # one is bytes
        return False
    return "}" not in joined and "%" not in joined and joined.isprintable()


@lru_cache(maxsize=1024)
def head(prefix: str, namespace: str) -> str:
    """What comes before the key."""
    return f"{prefix}:v1:{{{_escaped(namespace, '%:{}')}:"


def kind(name: str, strategy: Strategy) -> Kind:
    return Kind(None if name == strategy.default_name else name, strategy.shape)


def tail(limit_name: str | None, ending: str) -> str:
    scope = "" if limit_name is None else _escaped(limit_name, "%:{}") + ":"
    return f"}}:{scope}{ending}"


class Tails(NamedTuple):
    """What comes after the key, in the names of one limit."""

    state: str  # the count itself
    block: str  # its own, or if it is not named the key's
    others: tuple[str, ...]  # the count's queue, and its list if it has one


@lru_cache(maxsize=4096)
def tails(limit: Limit) -> Tails:
    count = tail(*kind(limit.name, limit.strategy))
    lists = [f"{count}:log"] if limit.strategy.has_list else []
    block = tail(limit.name, "block") if limit.named else KEY_BLOCK
    return Tails(count, block, (f"{count}:queue", *lists))


def share(priority: int, tenant: StoredKey) -> str:
    """What follows a count's name in that of a tenant's share of it."""
    return f":share:{priority}:{key_text(tenant)}"


def ticket(ticket_id: int) -> str:
    """What follows a count's name in that of a ticket's record."""
    return f":ticket:{ticket_id:x}"


def record(name: str) -> str:
    """What comes after the key, in the name of a record."""
    return f"}}:{name}"


def root(prefix: str) -> str:
    """What comes before the limiter's name."""
    return head(prefix, "").removesuffix(":")


def glob(start: str) -> str:
    """The pattern for the names that begin so."""
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", start) + "*"


def entry(name: str, its_root: str) -> Entry | None:
    """None for a list, a queue, a share and a ticket's record, and for what no limiter wrote."""
    if not (found := _NAME.fullmatch(name, len(its_root))):
        return None
    namespace, text, limit, shape, its_record = found.groups()
    try:
        key = bytes.fromhex(text[2:]) if text.startswith("%#") else _unescaped(text)
        its_kind = Kind(limit and _unescaped(limit), shape) if shape else None
        return Entry(_unescaped(namespace), key, its_kind, its_record or "")
    except ValueError:
        return None


def _unescaped(text: str) -> str:
    return unquote(text, errors="surrogatepass")


def wake_channel(prefix: str) -> str:
    return f"{prefix}:v1:wake"
