"""Keeps the slots of this process's permits: renews their leases, and releases them.

A lease is a charge on a log, known by its receipt. To renew it gives that charge back and makes a
new one, in one step, if the old one has not expired. The rules:

1. A charge is given back at most once, because others may share its entry in the log. So a lease
   has one call on its way at a time, and after a lost reply the old charge is left to expire.
   That may count a slot twice for a while, but never frees one that is in use.
2. A lease counts as lost from one `lease` after its last confirmed call was *sent*, which is
   before the store can let it go.
3. Time goes in ticks, 30 to a lease, so that renewals share round trips. A lease is renewed after
   10 ticks, and a call that fails is tried again at each tick until the lease is lost.
"""

import asyncio
from _thread import RLock
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from distlimit_async._core.changes import Change, GiveBack, Renew
from distlimit_async._core.clock import Clock
from distlimit_async._core.forks import restart_after_fork
from distlimit_async.backends.background import background, started
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.roster import Place, Roster
from distlimit_async.calls import Limit, Receipt, StoredKey
from distlimit_async.errors import has_not_run
from distlimit_async.units import FOREVER, MILLISECOND, SECOND

_TICKS_IN_A_LEASE, TICKS_TO_RENEWAL = 30, 10
_MANUAL_CLOCK_POLL = 10 * MILLISECOND  # No timer can tell when such a clock is moved.
_MOST_IN_A_CALL = 8  # changes. A store serves nobody else while it runs a batch of such calls.


class LeaseState(Enum):
    HELD = auto()
    DROPPED = auto()  # Its permit is gone, so it is left to expire.
    LOST = auto()
    RELEASED = auto()


@dataclass(slots=True, eq=False)
class Lease:
    """One permit's slots under one limit."""

    counts: Counts  # the backend's own, whose verbs do not block
    index: int  # of the limit
    key: StoredKey
    slots: int
    receipt: Receipt
    expires_at: int  # by the steady clock
    on_lost: Callable[["Lease"], None]
    state: LeaseState = LeaseState.HELD
    can_give_back: bool = True  # The charge on the receipt is known to be there.
    is_on_its_way: bool = False
    due_at: int | None = None  # if it is scheduled
    progress: Callable[[], object] | None = None  # If set, a renewal needs its value to change.
    last_progress: object = None

    @property
    def limit(self) -> Limit:
        return self.counts.limits[self.index]

    @property
    def span(self) -> int:
        return self.limit.strategy.span

    @property
    def place(self) -> Place:
        return Place(self.counts, self.index, self.key)

    def is_in_use(self) -> bool:
        if self.progress is None:
            return True
        last, self.last_progress = self.last_progress, self.progress()
        return last != self.last_progress

    def renewal(self, slots: int) -> Renew:
        """`slots` is the total of all the leases on this receipt that the change is for."""
        return Renew(self.index, self.key, slots, self.receipt, slots if self.can_give_back else 0)

    def release(self, slots: int) -> GiveBack:
        return GiveBack(self.index, self.key, slots, self.receipt, held=slots)


class Renewer:
    """The leases on one backend. It renews them on the background loop, which nothing blocks."""

    next_due: int
    _timer: asyncio.TimerHandle | None

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._start_afresh()
        restart_after_fork(self)

    def hold(self, lease: Lease) -> None:
        with self._lock:
            self._schedule(lease, TICKS_TO_RENEWAL, since=lease.expires_at - lease.span)
        self._roster.enter(lease.place, lease, lease.slots)
        background.rest_before_fork()

    def is_lost(self, lease: Lease) -> bool:
        if lease.state is LeaseState.HELD and self.clock.steady() >= lease.expires_at:
            self._lose(lease)
        return lease.state is LeaseState.LOST

    def begin_release(self, lease: Lease) -> tuple[bool, GiveBack | None]:
        """Return whether it was held until now, and the change that frees its slots.

        There is no change if it has been made already, or must wait for a renewal's answer.
        """
        self.is_lost(lease)
        self._leave_roster(lease)
        with self._lock:
            if lease.state is LeaseState.RELEASED:  # The renewer sees to whatever is left to do.
                return False, None
            if was_held := lease.state is LeaseState.HELD:
                lease.state = LeaseState.RELEASED
            self._unschedule(lease)
            if lease.is_on_its_way or not lease.can_give_back:
                return was_held, None
            lease.can_give_back = False
            return was_held, lease.release(lease.slots)

    def release_failed(self, lease: Lease) -> None:
        """Its release is known not to have run, so it can be tried again."""
        with self._lock:
            lease.can_give_back = True
            self._schedule(lease, 1, self.clock.steady())

    def _lose(self, lease: Lease) -> None:
        with self._lock:
            if lease.state not in (LeaseState.HELD, LeaseState.DROPPED):
                return
            lease.state = LeaseState.LOST
        self._leave_roster(lease)
        lease.on_lost(lease)

    def _leave_roster(self, lease: Lease) -> None:
        self._roster.leave(lease.place, lease)

    def _schedule(self, lease: Lease, ticks: int, since: int) -> None:
        tick = lease.span // _TICKS_IN_A_LEASE
        lease.due_at = due_at = (since // tick + ticks) * tick
        self._due[due_at][lease] = None
        if due_at < self.next_due:
            self._call_at_next_due()  # first, so that an interrupt cannot leave the timer unset
            self.next_due = due_at

    def _unschedule(self, lease: Lease) -> None:
        if lease.due_at is not None:
            self._due[lease.due_at].pop(lease, None)
            lease.due_at = None

    def _take_due(self, now: int) -> list[Lease]:
        """Unschedule the leases that are due, and return them. The caller holds the lock."""
        due: list[Lease] = []
        for due_at in sorted(self._due):
            if due_at <= now or not self._due[due_at]:
                due += self._due.pop(due_at)
        for lease in due:
            lease.due_at = None
        self.next_due = min(self._due, default=FOREVER)
        return due

    def _call_at_next_due(self) -> None:
        background.call(self._set_timer)

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        with self._lock:
            next_due = self.next_due
        if next_due < FOREVER:
            delay = next_due - self.clock.steady() if self.clock.is_real else _MANUAL_CLOCK_POLL
            self._timer = asyncio.get_running_loop().call_later(delay / SECOND, self._tick)

    def _tick(self) -> None:
        with self._lock:
            due = self._take_due(self.clock.steady())
        self._set_timer()
        self._renew_or_release(due)

    def _renew_or_release(self, leases: Iterable[Lease]) -> None:
        """Renew the leases that are held, and release those whose release is still to be made.

        Only the leases of one count share a call, so trouble with a key or a node harms no others.
        """
        now, lost = self.clock.steady(), []
        # By count, and then by charge: leases that were renewed together have become one charge.
        counts: dict[tuple[bool, Place], dict[object, list[Lease]]] = {}
        with self._lock:
            for lease in leases:
                is_to_release = lease.state is LeaseState.RELEASED and lease.can_give_back
                is_held = lease.state is LeaseState.HELD
                if is_held and now < lease.expires_at and not lease.is_in_use():
                    self._schedule(lease, 1, now)
                elif (is_held or is_to_release) and now < lease.expires_at:
                    lease.is_on_its_way = True
                    charges = counts.setdefault((is_to_release, lease.place), {})
                    charges.setdefault((id(lease.receipt), lease.can_give_back), []).append(lease)
                else:
                    lost.append(lease)
        for (is_to_release, place), charges in counts.items():
            groups = list(charges.values())
            for start in range(0, len(groups), _MOST_IN_A_CALL):
                self._send(is_to_release, groups[start : start + _MOST_IN_A_CALL], now)
            if not is_to_release:
                self._roster.write(place)
        for lease in lost:
            self._lose(lease)

    def _send(self, is_release: bool, groups: list[list[Lease]], now: int) -> None:
        changes: list[Change[Any]] = []
        for group in groups:
            slots = sum([lease.slots for lease in group])
            changes.append(group[0].release(slots) if is_release else group[0].renewal(slots))
        reply = started(lambda: groups[0][0].counts.adjust(changes))
        reply.add_done_callback(partial(self._answered, is_release, groups, now))

    def _answered(
        self, is_release: bool, groups: list[list[Lease]], sent_at: int, reply: asyncio.Future[Any]
    ) -> None:
        error = reply.exception()
        receipts: list[Receipt | None] = (
            [None] * len(groups) if error or is_release else reply.result()
        )
        # The charges of one call are made at one instant, so any of their receipts serves for all.
        shared = next(filter(None, receipts), None)
        released, refused = [], []
        with self._lock:
            for group, receipt in zip(groups, receipts, strict=True):
                for lease in group:
                    lease.is_on_its_way = False
                    if error:
                        lease.can_give_back &= has_not_run(error)
                        self._schedule(lease, 1, self.clock.steady())
                    elif receipt is None or shared is None:
                        lease.can_give_back = False
                        refused.append(lease)
                    else:
                        lease.receipt, lease.expires_at = shared, sent_at + lease.span
                        lease.can_give_back = True
                        if lease.state is LeaseState.RELEASED:  # while this renewal was on its way
                            released.append(lease)
                        else:
                            self._schedule(lease, TICKS_TO_RENEWAL, sent_at)
        if released:
            self._renew_or_release(released)
        for lease in refused:
            self._lose(lease)

    def _start_afresh(self) -> None:
        self._lock = RLock()
        self._due: dict[int, dict[Lease, None]] = defaultdict(dict)  # by the instant of a tick
        self.next_due = FOREVER
        self._timer = None
        self._roster = Roster(self.clock)
