"""A call written down as text, so that any process can settle it.

Version 1 is `dl1.` and then, in URL-safe base64 without padding, a JSON array followed by its
CRC-32 as four bytes, the most significant first:

    [the limiter's fingerprint, the ticket's id, when it expires, its flags, [entries]]

Each limit has an entry, `[its fingerprint, key, amount, debits]`. A key that is stored by its hash
is that hash in hex, in an array of its own. An unlimited amount is null. account.py describes
the debits.

The signature comes between the array and the checksum: the first 16 bytes of the array's
HMAC-SHA256, as 64 characters of JSON's white space, each for two bits. So release 1.1.0, which
signs no ticket, reads one that is signed.
"""

import base64
import hashlib
import hmac
import json
import zlib
from typing import Any, NamedTuple

from distlimit_async.calls import LONGEST_KEY, Limit, StoredKey
from distlimit_async.units import DAY, MAX_AMOUNT, whole

LIFETIME = 7 * DAY
SHADOWED, IN_DOUBT = 1, 2  # flags: it was never charged; an earlier settlement's reply was lost

_PREFIX = "dl1."
_LONGEST = 1_000_000  # characters; 32 of the longest keys take 35,000
_EXACT = 2**53 - 1  # in Lua
_CHECKSUM = 4  # bytes
_SPACES = b" \t\n\r"
_AS_SPACES = [bytes(_SPACES[byte >> shift & 3] for shift in (6, 4, 2, 0)) for byte in range(256)]


class Entry(NamedTuple):
    """The call under one limit."""

    fingerprint: str  # see `fingerprint_of`
    key: StoredKey
    amount: int | None  # of the tier that admitted it
    debits: list[int]


class Ticket(NamedTuple):
    limiter: str  # see `fingerprint`
    id: int
    expires_at: int
    flags: int
    entries: list[Entry]
    body: bytes = b""  # of one that was read: its array, and its signature if it has one

    @property
    def is_signed(self) -> bool:
        return self.body != self.body.rstrip(_SPACES)

    def is_signed_with(self, secret: str) -> bool:
        return hmac.compare_digest(self.body, _signed(self.body.rstrip(_SPACES), secret))


def fingerprint(*names: str) -> str:
    """A short text by which to tell these names from others."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:12]


def fingerprint_of(limit: Limit) -> str:
    """The same for limits that share their counts."""
    return fingerprint(limit.name, limit.strategy.shape)


def write(ticket: Ticket, secret: str) -> str:
    entries = [
        [own_fingerprint, key if isinstance(key, str) else [key.hex()], amount, debits]
        for own_fingerprint, key, amount, debits in ticket.entries
    ]
    fields = [ticket.limiter, ticket.id, ticket.expires_at, ticket.flags, entries]
    # As UTF-8, because JSON's escapes would join two lone surrogates into one character.
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    return _encoded(_signed(text.encode("utf-8", "surrogatepass"), secret))


def read(text: object) -> Ticket:
    if not isinstance(text, str):
        raise TypeError(f"ticket must be the str that permit.ticket gave, not {text!r:.60}")
    try:
        return _parsed(text)
    except (ValueError, TypeError, RecursionError):
        shown = repr(text) if len(text) <= 40 else f"{text[:40]!r}... ({len(text):,} characters)"
        raise ValueError(
            f"ticket must be exactly what permit.ticket gave, but {shown} is damaged, "
            "or of a later version"
        ) from None


def _signed(array: bytes, secret: str) -> bytes:
    signature = hmac.digest(secret.encode(), array, "sha256")[:16]
    return array + b"".join([_AS_SPACES[byte] for byte in signature])


def _encoded(body: bytes) -> str:
    checked = body + zlib.crc32(body).to_bytes(_CHECKSUM)
    return _PREFIX + base64.urlsafe_b64encode(checked).decode().rstrip("=")


def _parsed(text: str) -> Ticket:
    if len(text) > _LONGEST:
        raise ValueError
    body = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")[:-_CHECKSUM]
    if _encoded(body) != text:  # which also finds what base64 would pass over
        raise ValueError
    limiter, own_id, expires_at, flags, entries = json.loads(body.decode("utf-8", "surrogatepass"))
    return Ticket(
        limiter=str(limiter),
        id=_number(own_id),
        expires_at=_number(expires_at),
        flags=_number(flags),
        entries=[*map(_entry, entries)],
        body=body,
    )


def _entry(fields: Any) -> Entry:
    own_fingerprint, key, amount, debits = fields
    if not isinstance(key, str):
        (digest,) = key
        key = bytes.fromhex(digest)
    if len(key) > LONGEST_KEY:
        raise ValueError
    amount = None if amount is None else whole("amount", amount, 0, MAX_AMOUNT)
    return Entry(str(own_fingerprint), key, amount, [*map(_number, debits)])


def _number(value: object) -> int:
    return whole("number", value, 0, _EXACT)
