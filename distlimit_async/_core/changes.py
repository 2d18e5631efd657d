"""Changes: what is done to a count, a block or a record, whether or not it fits.

Each has a type of its own, which also names the type of its result. Times are in microseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from distlimit_async.calls import Answer, Call, Receipt, StoredKey

Result = TypeVar("Result", covariant=True)


class Charged(NamedTuple):
    """A charge whose cost the store worked out."""

    cost: int
    receipt: Receipt | None  # None if the cost is 0


NOTHING_CHARGED = Charged(0, None)


class Reading(NamedTuple):
    """A count as it stands."""

    at: int
    used: int
    lapse: int
    blocked_until: int  # or 0
    rate: int | None  # if it is learned


@dataclass(slots=True)
class Change(Generic[Result]):
    index: int  # of the limit
    key: StoredKey


@dataclass(slots=True)
class Charge(Change[Receipt]):
    cost: int


@dataclass(slots=True)
class TopUp(Change[Receipt]):
    """A `Charge` that brings the same call's last charge along, if that is recent: account.py."""

    cost: int
    receipt: Receipt  # of that last charge
    held: int  # how much of it has not been given back


@dataclass(slots=True)
class Refund(Change[None]):
    """Give back the most recent usage."""

    cost: int


@dataclass(slots=True)
class GiveBack(Change[int]):
    """Give back part of one charge, as far as it still counts. The result is how far that was."""

    cost: int
    receipt: Receipt
    held: int  # how much of that charge has not been given back before


@dataclass(slots=True)
class Renew(Change[Receipt | None]):
    """Give back what a lease holds and charge its slots anew. None says that it has expired."""

    slots: int
    receipt: Receipt
    held: int  # 0 if the old charge may have been given back already


@dataclass(slots=True)
class SettleTicket(Change[Charged | None]):
    """Bring a ticket's call to a total. None says that the ticket has expired."""

    total: int
    ticket_id: int
    expires_at: int
    debits: Sequence[int]  # to start from, if the store has no record yet: see account.py


@dataclass(slots=True)
class Lower(Change[Charged]):
    """Raise the usage to what somebody else has reported: see rules/lower.py."""

    used: int
    receipt: Receipt | None  # which dates the report; with none, it is as of now
    tolerance: int  # a shortfall of up to this much is left alone


@dataclass(slots=True)
class Refuse(Change[None]):
    """Tell a `LearnedRate` that the other side has refused the call with this receipt."""

    cost: int
    receipt: Receipt
    retry_after: int  # or 0


@dataclass(slots=True)
class Read(Change[Reading]):
    """Change nothing."""


@dataclass(slots=True)
class Withdraw(Change[None]):
    claim: int


@dataclass(slots=True)
class Reset(Change[None]):
    pass


@dataclass(slots=True)
class Block(Change[None]):
    whole_key: bool  # or else only under this limit
    duration: int


@dataclass(slots=True)
class Unblock(Change[None]):
    whole_key: bool


class Stored(NamedTuple):
    """A record as it stands."""

    now: int
    text: str  # empty if there is none


@dataclass(slots=True)
class Fetch(Change[Stored]):
    name: str  # of a record: see records.py


@dataclass(slots=True)
class Put(Change[Stored]):
    """Store a record, or with an empty text delete it."""

    name: str
    text: str
    lasts: int  # `FOREVER` or more is for good
    in_place_of: str | None = None  # If given, any other record stays as it is.


Changes = Sequence[Change[object]]


def undoing(call: Call, answer: Answer) -> Changes:
    """The changes that take back what a call got: its charges, or else its claims.

    Whoever finds that an answer is not wanted posts these. Nothing is undone in any other way.
    """
    changes: list[Change[object]] = []
    turn = answer.turn
    for index, (key, cost) in enumerate(zip(call.keys, call.costs, strict=True)):
        if (receipt := answer.receipt(index)) is not None:
            changes.append(GiveBack(index, key, cost, receipt, held=cost))
        elif turn and turn.claim and turn.tags[index]:
            changes.append(Withdraw(index, key, turn.claim))
    return changes


def only_withdraw(changes: Changes) -> bool:
    """Whether these changes may be dropped, as claims soon expire by themselves.

    That is better than to reopen a closed backend, or to delay an exit.
    """
    return all(isinstance(change, Withdraw) for change in changes)


def may_free_quota(changes: Changes) -> bool:
    freeing = Refund, GiveBack, SettleTicket, Reset, Unblock, Put
    return any(isinstance(change, freeing) for change in changes)
