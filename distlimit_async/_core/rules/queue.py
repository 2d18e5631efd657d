"""A count's queue in the store: what processes know of each other's waiters.

A process keeps its waiters to itself, and only the first of them leaves a claim here.

Order. Claims stand by priority, then by rank. A waiter has one rank on all its counts, so no two
waiters can each be ahead of the other, and none waits for ever.

Shares. This is start-time fair queuing (Goyal, Vin and Cheng, 1996). A call's *tag* is how much
its tenant has had of the count, in cost divided by weight. A process with no tenant is its own.
The count's *virtual time* follows the tags that it serves, and is the tag of a tenant that comes
new or has been idle. A new claim takes its rank from where its tag falls among the others.

Placeholders. When a waiter is admitted, its process's next call is a round trip away. A
placeholder stands in for that call, or a burst of quota would go to the quickest process.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field, replace

from distlimit_async.calls import Rank

MAX_CLAIMS = MAX_PLACEHOLDERS = 256  # on one count
JUDGED_CLAIMS = 8  # A call looks at about this many, so a long queue costs little more than that.


@dataclass(slots=True)
class Claim:
    """A waiter's place in the queue."""

    id: int
    owner: int
    priority: int
    rank: Rank
    tag: float
    weight: float  # as in `Place`
    backlog: int  # likewise
    cost: int
    capacity: int  # of the limit, as the waiter's own limiter has it
    horizon: int  # how far ahead its waiter can be booked
    ready_at: int  # when its other counts will let it go
    due_at: int  # when its turn is expected
    yielding: bool  # its turn has come, but others have not yet had their share
    renewed_at: int
    expires_at: int

    def sort_key(self) -> tuple[int, Rank, int]:
        return -self.priority, self.rank, self.id


@dataclass(slots=True)
class Placeholder:
    """Stands for the next call of a process whose waiter has just been admitted."""

    owner: int
    priority: int
    tag: float
    weight: float
    backlog: int
    expires_at: int


@dataclass(slots=True)
class Queue:
    """The claims in order, and the placeholders. It is true while it has any of either."""

    booked: bool = False  # the count's stamp is a booking, and may lie ahead
    claims: list[Claim] = field(default_factory=list)
    placeholders: list[Placeholder] = field(default_factory=list)
    virtual_times: dict[int, float] = field(default_factory=dict)  # by priority

    def __bool__(self) -> bool:
        return bool(self.claims or self.placeholders)

    def alive(self, now: int, late: int) -> "Queue | None":
        """A copy without what has expired, or None if that leaves nothing.

        If the caller is itself `late` by some time, claims that expired within that time are
        kept: the clock may have jumped for all the waiters.
        """
        claims = [
            claim if claim.expires_at > now else replace(claim, expires_at=now + 1)
            for claim in self.claims
            if claim.expires_at > now - late
        ]
        placeholders = [each for each in self.placeholders if each.expires_at > now]
        if not claims and not placeholders:
            return None
        in_use = {each.priority for each in claims} | {each.priority for each in placeholders}
        times = {priority: self.virtual_times.get(priority, 0.0) for priority in in_use}
        return Queue(self.booked, claims, placeholders, times)

    def place_for(self, priority: int, tag: float) -> int:
        """The index before which a call with this tag belongs.

        Claims are in order of tag but for those ranked on another count, so past the front it is
        good enough to bisect.
        """

        def is_after(claim: Claim) -> bool:
            return claim.priority < priority or (claim.priority == priority and claim.tag > tag)

        for index, claim in enumerate(self.claims[:JUDGED_CLAIMS]):
            if is_after(claim):
                return index
        if len(self.claims) > JUDGED_CLAIMS and is_after(self.claims[-1]):
            return bisect_left(self.claims, True, lo=JUDGED_CLAIMS, key=is_after)
        return len(self.claims)

    def rank_for(self, priority: int, tag: float, now: int) -> Rank:
        """The rank that puts a call with this tag in its place."""
        index = self.place_for(priority, tag)
        if index < len(self.claims) and self.claims[index].priority == priority:
            return Rank(self.claims[index].rank.since, tag)
        if index and self.claims[index - 1].priority == priority:
            return Rank(max(now, self.claims[index - 1].rank.since + 1), tag)
        return Rank(now, tag)

    def add(self, claim: Claim) -> None:
        """A full queue drops its last claim, whose waiter keeps its rank and asks again later."""
        insort(self.claims, claim, key=Claim.sort_key)
        del self.claims[MAX_CLAIMS:]

    def withdraw(self, claim_id: int) -> None:
        self.claims = [claim for claim in self.claims if claim.id != claim_id]

    def take_placeholder(self, owner: int, priority: int) -> Placeholder | None:
        """Remove and return this process's placeholder, for the call that it stood for."""
        for index, each in enumerate(self.placeholders):
            if each.owner == owner and each.priority == priority:
                return self.placeholders.pop(index)
        return None
