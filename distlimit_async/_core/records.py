"""Records: texts that a store keeps beside the counts, and of which it knows only the bytes.

    override    for a key     {"LIMIT": [amount, until], ...}, in which no limit at all is null
    limiter     under LIMITER {"secret": ..., "since": ..., ...}: see `LimiterRecord`
    holder.ID   for a key     who has its slots: see backends/roster.py

A call says which records its amounts came from, in its `Basis`. If the store has others it does
nothing and raises `Outdated`, and the caller asks again under the amounts that those give.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeVar

from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async.calls import StoredKey
from distlimit_async.errors import BackendMisconfigured, LimiterError
from distlimit_async.units import ENDLESS, whole

T = TypeVar("T")

OVERRIDE, OF_THE_LIMITER, HOLDER = "override", "limiter", "holder."  # the names of records
LIMITER: StoredKey = b""  # It stands for a key, and no user's key is stored as it.
ALL_LIMITS = ""  # It stands for a limit's name in a scale that names none.
LARGEST_FACTOR = 1_000_000


class Outdated(LimiterError):
    """The store's answer to a call whose basis no longer holds. No user sees it."""

    def __init__(self, now: int, record: str | None, overrides: Mapping[StoredKey, str]) -> None:
        super().__init__(now, record, overrides)
        self.now, self.record, self.overrides = now, record, overrides


class RecordUnread(LimiterError):
    """The shard with the limiter's record is out. The call was not sent, and may go without it."""


class Amount(NamedTuple):
    """What an override gives one limit."""

    amount: float
    until: int


class Factor(NamedTuple):
    factor: float
    until: int


@dataclass(frozen=True)
class LimiterRecord:
    secret: str  # which signs tickets
    since: int  # when it began to
    expires_at: int
    # The secrets of processes that signed while they could not read this one, each until when.
    guests: Mapping[str, int] = field(default_factory=dict)
    scales: Mapping[str, Factor] = field(default_factory=dict)  # by limit, or for ALL_LIMITS
    version: int = 0  # Each scale and override draws a new one, which is how waiters hear of it.

    def as_text(self) -> str:
        return _to_json(asdict(self))


def read_limiter(text: str, name: str) -> LimiterRecord:
    def parse(fields: Any) -> LimiterRecord:
        return LimiterRecord(
            secret=bytes.fromhex(fields["secret"]).hex(),
            since=_instant(fields["since"]),
            expires_at=_instant(fields["expires_at"]),
            guests={secret: _instant(until) for secret, until in fields["guests"].items()},
            scales={
                limit: Factor(checked_factor(factor), _instant(until))
                for limit, (factor, until) in fields["scales"].items()
            },
            version=whole("version", fields["version"], 0),
        )

    return _read(text, parse, f"the record of limiter {name!r} is damaged; scale(1) writes it anew")


def read_override(text: str) -> dict[str, Amount]:
    def parse(fields: Any) -> dict[str, Amount]:
        return {
            limit: Amount(math.inf if n is None else whole("amount", n, 0), _instant(until))
            for limit, (n, until) in fields.items()
        }

    return _read(text or "{}", parse, "a key's override is damaged; remove_override clears it")


def override_text(amounts: Mapping[str, Amount]) -> str:
    """Equal overrides have equal texts, so their keys' calls can share a basis."""
    fields = {name: [None if n == math.inf else n, until] for name, (n, until) in amounts.items()}
    return _to_json(fields) if fields else ""


def checked_factor(factor: object) -> float:
    rule = f"factor must be a number from 0 to {LARGEST_FACTOR:,}, such as 0.5, not {factor!r}"
    if not isinstance(factor, int | float) or isinstance(factor, bool):
        raise TypeError(rule)
    if not 0 <= factor <= LARGEST_FACTOR:
        raise ValueError(rule)
    return float(factor)


def _instant(value: object) -> int:
    return whole("instant", value, 0, ENDLESS)


def _to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


def _read(text: str, parse: Callable[[Any], T], if_damaged: str) -> T:
    try:
        return parse(json.loads(text.encode("ascii")))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise_if_interrupt(error)
        raise BackendMisconfigured(if_damaged) from None
