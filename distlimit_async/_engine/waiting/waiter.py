"""One call to `acquire` that could not go at once."""

import itertools
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum, auto

from distlimit_async._engine.in_force import tier_behind
from distlimit_async._engine.tier import HasTier, Tier
from distlimit_async._engine.waiting.wakeup import Wakeup
from distlimit_async.calls import Answer, Call, Cost, Rank
from distlimit_async.units import FOREVER

arrivals = itertools.count()  # Numbers the calls to `acquire` in the order that they come.


class Phase(Enum):
    """Where a waiter stands. Only `Queues.move` changes it."""

    OUTSIDE = auto()  # not yet in the queues, or no longer
    QUEUED = auto()  # behind others in this process
    ASKING = auto()  # its call is on its way to the backend
    SLEEPING = auto()  # refused; it holds a claim, and will ask again
    BOOKED = auto()  # charged as of a later instant; those behind it must not ask yet
    ADMITTED = auto()  # charged, and about to go


OUTSIDE, QUEUED, ASKING, SLEEPING, BOOKED, ADMITTED = Phase


# A call that waits in this context gives up if it is blocked, and has longer than this to go.
longest_block: ContextVar[int] = ContextVar("longest_block", default=FOREVER)


class Forked(Exception):
    """The waiter's place and any charge are its parent's, so it has to start again."""


class Waiter:
    """What is asked for, and all that is known about the call's turn."""

    is_one_of_several = False  # for the choices of an `AnyOf`, which have one number of arrival

    def __init__(
        self,
        arrival: int,
        limiter: HasTier,
        tier: Tier,
        call: Call,
        cost: Cost,
        wakeup: Wakeup,
        now: int,
        answer: Answer | None = None,
    ) -> None:
        self.arrival = arrival  # the order of arrival
        self.limiter, self.tier = limiter, tier
        # Mappings are copied, in case the caller reuses them.
        self.call = call if isinstance(call.key, str) else replace(call, key=dict(call.key))
        self.sent = self.call  # as it last went to the backend
        self._cost = cost if isinstance(cost, int) else dict(cost)
        self.wakeup, self.since = wakeup, now
        self.deadline = now + call.terms.max_wait if call.terms.max_wait < FOREVER else None
        self.longest_block = longest_block.get()
        self.phase = OUTSIDE
        self.error: Exception | None = None  # to be raised in its own task
        self.is_inherited = False  # by a forked child, as a greenlet is
        # The backend's last answer, unless that has been undone or the queues have its claim.
        self.loose_answer = None if answer is None else (tier_behind(call, tier).gate, call, answer)

        self.claim = 0
        self.claimed: dict[int, tuple[float, float]] = {}  # by limit: its tag, the virtual time
        self.rank: Rank | None = None
        self.tag: float | None = None  # given when its count's queue chooses it
        self.ask_at = now  # when it will ask, if it is SLEEPING; else when it last did
        self.asked_at = 0  # when it last asked, if it has since its first attempt
        self.answered_at = now  # when the backend last refused it
        self.overslept = False  # since then, as when the clock jumps or there is an outage
        self.backoff = 0
        self.has_news = False  # the backend has told it to ask again
        # For the estimate of whether it can meet its deadline; None once that has been made.
        self.owed_at_entry: list[int] | None = None

    def call_under(self, tier: Tier) -> Call:
        """Read the key and cost under other limits. Raises if their form does not suit."""
        return tier.policy.call(self.call.key, self._cost, self.call.terms, self.call.tenant)

    def time_left(self, now: int) -> int:
        """The time left until the deadline; negative after it."""
        return FOREVER if self.deadline is None else self.deadline - now

    def take_back(self) -> None:
        loose, self.loose_answer = self.loose_answer, None
        if loose and not self.is_inherited:
            gate, call, answer = loose
            gate.undo(call, answer)

    def check_process(self) -> None:
        """Call this after whatever let other greenlets run."""
        if self.is_inherited:
            raise Forked

    def notify(self) -> None:
        """Its turn may have come nearer."""
        self.has_news = True
        self.wakeup.wake()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wakeup.wake()
