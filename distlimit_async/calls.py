"""A call, and a backend's answer to it. Every time is in whole microseconds.

Count, claim, booking and receipt are defined in docs/architecture.md.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from distlimit_async.strategies import State, Strategy
from distlimit_async.units import ENDLESS, FOREVER

LONGEST_KEY = 200

Key = str | Mapping[str, str]  # as a user gives it
Cost = int | Mapping[str, int]  # likewise
StoredKey = str | bytes
Keys = tuple[StoredKey, ...]  # one for each limit, in their order
Costs = tuple[int, ...]  # likewise
Receipt = State  # the one that a charge left


class Estimate(int):
    """A cost that may be too high, and so is cut to what its limit holds rather than refused."""

    __slots__ = ()


def stored_key(key: str) -> StoredKey:
    """A user's text as backends get it: a plain `str`, or if it is long its SHA-256."""
    if len(key) <= LONGEST_KEY:
        return str.__str__(key)  # which is the value of a str enum
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).digest()


class Limit(NamedTuple):
    """One of a limiter's limits. With a key it identifies a count.

    A pickled decision names this class by its module, so it stays here.
    """

    namespace: str  # the limiter's name
    name: str
    strategy: Strategy
    named: bool  # by the user, so that it can have keys and blocks of its own

    @property
    def identity(self) -> tuple[str, str, str]:
        """The same for limits that share their counts, whatever their amounts."""
        return self.namespace, self.name, self.strategy.shape


class Rank(NamedTuple):
    """Orders the claims of one priority, the same way on every count. The lower goes first."""

    since: int  # when it was first refused; or that of the claim that its tag let it pass
    order: float  # its tag at the time, which breaks ties


class Place(NamedTuple):
    """Where a waiter stands on one count, and whom it stands for. See _core/rules/queue.py."""

    tag: float | None  # None until the count has given it one
    virtual_time: float  # the count's, when this process last heard
    backlog: int  # the cost that waits here in its process, its own included
    weight: float  # of all the tenants that wait here in its process
    next_tag: float | None = None  # the lowest of those other tenants
    claimed: bool = False  # the count has refused it before


class Terms(NamedTuple):
    """Who is calling, and how the call is willing to wait. The defaults do not wait."""

    priority: int = 0
    owner: int = 0  # stands for the calling limiter in this process
    waits: bool = False
    max_wait: int = 0  # claim a turn only if it is due within this
    tenant: StoredKey | None = None
    weight: float = 1.0
    horizon: int = 0  # book a turn that is due within this
    book_on: int | None = None  # if given, only when it is the limit of this index that binds
    linger: int = 0  # how long the process's next call may take to follow this one
    poll: int = 0  # how often it asks again while it is first in a queue
    late: int = 0  # if it has overslept, the time since it last asked
    claim: int = 0  # its claim's id; 0 has the backend make one, unless its process has one there
    rank: Rank | None = None
    places: Sequence[Place | None] = ()  # for each limit, if it has been in a queue
    ahead: Costs = ()  # for an estimate: the cost before it in its own process
    elsewhere: int = 0  # its wait on the counts that this step cannot see, as on a cluster
    passes_stalled: bool = (
        False  # It needs no slot, so it leaves no room for waiters that lack one.
    )


NO_WAIT = Terms()


@dataclass(slots=True, eq=False)
class Basis:
    """The records that a call's amounts came from: see _core/records.py. It is never changed."""

    overrides: tuple[str, ...]  # for each limit, that of its key; or an empty text
    until: int = ENDLESS  # when the first of the changes in them ends
    record: str | None = None  # the limiter's, if that is to be compared too
    offer: str = ""  # to be stored in its place, if it is the same
    offer_lasts: int = 0
    as_json: str = field(init=False)  # for the script

    def __post_init__(self) -> None:
        if self.until == ENDLESS and self.record is None and not any(self.overrides):
            self.as_json = "0" if self.overrides else "1"
        else:
            record = False if self.record is None else self.record
            texts = (text or False for text in (self.offer, *self.overrides))
            self.as_json = json.dumps([self.until, record, self.offer_lasts, *texts])


UNCHECKED = Basis(overrides=())
PLAIN = Basis(overrides=("",) * 32)  # No key has an override, however many limits there are.


@dataclass(slots=True)
class Call:
    """A request to go ahead, checked and divided among the limits.

    Backends read the first three fields and `basis`, which is set each time that the call is sent.
    Nothing else changes, but that an `Estimate` may be cut. The rest are for observers.
    """

    keys: Keys
    costs: Costs
    terms: Terms = NO_WAIT
    key: Key = ""
    tenant: str | None = None
    began: float = 0.0  # by `time.perf_counter`
    is_oversized: bool = False  # for its tier, though an override or a scale may yet let it in
    basis: Basis = field(default=UNCHECKED, compare=False)
    choices: Sequence["Choice"] = field(default=(), compare=False)  # If any, its own is the first.

    def with_terms(self, terms: Terms) -> "Call":
        return Call(
            self.keys, self.costs, terms, self.key, self.tenant, self.began, self.is_oversized
        )


@dataclass(slots=True, eq=False)
class Choice:
    """One of the calls of an `AnyOf`.

    A store may try the next in the same step, for as long as each is denied. It gives each that it
    has tried its `answer`. The step's answer is that of the admitted one, or else of the first.
    """

    call: Call
    counts: Any = None  # the backend's, under the amounts in force
    answer: "Answer | None" = None


@dataclass(slots=True)
class Status:
    """What one limit says about a call."""

    limit: Limit
    wait: int
    remaining: int
    reset: int  # the time until the key is like a fresh one
    rate: int | None = None  # if it is learned, and there is no receipt to tell it


class Turn(NamedTuple):
    """What a call that is willing to wait is told, if it has met a queue or must join one."""

    # For each limit that has a queue: the tag of this call, or if it was admitted that of its
    # tenant's next; and the count's virtual time.
    tags: Sequence[tuple[float, float] | None]
    delay: int = 0  # if admitted, how far ahead it was booked; if not, the least that it must wait
    binding: int = 0  # the index of the limit that holds it up
    renew_in: int = 0  # ask again within this, or lose the claim
    spare: int = 0  # a call of up to this cost might pass it without delaying it
    claim: int = 0  # the id of the claim that it now holds
    rank: Rank | None = None


class Answer:
    """What a backend says of a call. Users get a `Decision`, which is made from this.

    Most calls are simply admitted, and nobody looks at their figures. For those, each backend has
    a subclass that keeps its own form of the figures until they are asked for. Every other answer
    is a `Verdict`.
    """

    __slots__ = ()

    allowed = True
    blocked = False
    degraded = False  # `on_outage` gave it
    shadowed = False  # It was a denial, and `shadow` has overruled that.
    remembered = False  # It repeats an earlier denial, and the store was not asked.
    turn: Turn | None = None

    @property
    def statuses(self) -> Sequence[Status]:
        """One for each limit."""
        raise NotImplementedError

    def receipt(self, index: int) -> Receipt | None:
        """That of the charge to this limit; None if there was no charge."""
        raise NotImplementedError

    def rate(self, index: int, status: Status) -> int | None:
        """That of the limit with this index and status, if it is learned."""
        receipt = self.receipt(index) if status.limit.strategy.is_learned else None
        return status.rate if receipt is None else status.limit.strategy.rate(receipt)

    def scarcest(self) -> tuple[Limit, int]:
        """The first limit of which the least remains, and how much that is."""
        status = min(self.statuses, key=attrgetter("remaining"))
        return status.limit, status.remaining

    def as_verdict(self) -> "Verdict":
        """A copy whose fields can be changed."""
        statuses = self.statuses
        receipts = [self.receipt(index) for index in range(len(statuses))]
        return Verdict(
            statuses, self.allowed, self.blocked, self.turn, receipts, self.degraded, self.shadowed
        )

    @property
    def wait(self) -> int:
        """The time until the call fits."""
        if self.allowed and not self.shadowed:
            return 0
        return max([status.wait for status in self.statuses])

    @property
    def known_wait(self) -> int:
        """`wait`, but for any wait for slots, which is only a hint."""
        known = (
            each.wait
            for each in self.statuses
            if self.blocked or not each.limit.strategy.is_leased or each.wait > FOREVER
        )
        return 0 if self.allowed else max(known, default=0)


@dataclass(slots=True)
class Verdict(Answer):
    """An answer that is written out in full."""

    statuses: Sequence[Status] = ()
    allowed: bool = False
    blocked: bool = False
    turn: Turn | None = None
    receipts: Sequence[Receipt | None] = ()  # for each limit, if any was charged
    degraded: bool = False
    shadowed: bool = False

    def receipt(self, index: int) -> Receipt | None:
        return self.receipts[index] if self.receipts else None
