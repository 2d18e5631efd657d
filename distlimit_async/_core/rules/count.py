"""One limit's tables, and one of its counts as a call finds it."""

from collections.abc import Collection, Hashable
from typing import NamedTuple

from distlimit_async._core.rules.queue import Queue
from distlimit_async._core.rules.transaction import Table, Transaction
from distlimit_async.calls import Limit, StoredKey
from distlimit_async.strategies import State, Strategy
from distlimit_async.strategies.base import LAPSE, STAMP
from distlimit_async.strategies.draft import for_storing
from distlimit_async.units import MAX_USED, SECOND


class StoredLimit:
    """A limit with its tables, looked up once for all calls."""

    def __init__(self, index: int, limit: Limit, transaction: Transaction) -> None:
        self.index, self.limit, self.strategy = index, limit, limit.strategy
        self.counts, self.shares = transaction.counts(limit), transaction.shares(limit)
        self.key_blocks = transaction.blocks(limit.namespace, None)
        self.blocks = transaction.blocks(limit.namespace, limit.name if limit.named else None)
        self.states, self.queues = self.counts.states, self.counts.queues
        self.block_rows, self.key_block_rows = self.blocks.states, self.key_blocks.states
        # The second result of its `charge` is negative if the cost did not fit.
        tells_fit = self.strategy.charge_tells_fit
        self.charger = self.strategy if tells_fit else _CheckingCharger(self.strategy)

    def current(self, state: State | None, now: int, booked: bool = False) -> tuple[int, State]:
        """The instant at which to read a state, and the state then, which may be a fresh one.

        That is the later of the clock and the stamp, so a clock that steps back gains nothing. A
        count that has been emptied has nothing to gain, unless its stamp is a booking.
        """
        if state is None:
            return now, (now, now, self.counts.generations.current, *self.strategy.blank)
        if state[STAMP] > now and (booked or state[LAPSE] > state[STAMP]):
            now = state[STAMP]
        if state[STAMP] <= now < state[LAPSE]:
            return now, state
        return now, self.fresh(now)

    def fresh(self, now: int) -> State:
        """The state that takes an old one's place, to which no old receipt applies."""
        generations = self.counts.generations
        generations.current += 1
        return (now, now, generations.current, *self.strategy.blank)


class _CheckingCharger(NamedTuple):
    strategy: Strategy

    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        wait, _ = self.strategy.check(state, now, cost, 0)
        charged, remaining = self.strategy.charge(state, now, cost)
        return charged, -1 if wait else max(remaining, 0)


class Count:
    """A count, read at `at`, with what waiters have put on it."""

    __slots__ = ("at", "booked", "key", "now", "queue", "state", "stored")

    def __init__(self, stored: StoredLimit, key: StoredKey, now: int, late: int = 0) -> None:
        self.stored, self.key, self.now = stored, key, now
        self.booked = False
        state, self.queue = stored.states.get(key), stored.queues.get(key)
        if state is not None and self.queue is not None:
            # A stamp further ahead than any booking means that the clock has stepped back.
            self.booked = self.queue.booked and now < state[STAMP] <= now + SECOND
            self.queue = self.queue.alive(now, late)
        self.at, self.state = stored.current(state, now, self.booked)

    def move_to(self, instant: int) -> None:
        self.at, self.state = self.stored.current(self.state, instant, self.booked)

    def check(self, cost: int, ahead: int = 0) -> tuple[int, int]:
        """The wait by the clock until `cost` fits after `ahead`, and the cost that fits now."""
        ahead = ahead if ahead < MAX_USED else MAX_USED
        wait, remaining = self.stored.strategy.check(self.state, self.at, cost, ahead)
        if self.booked and self.stored.strategy.can_be_booked:  # It is shut until then.
            return wait + self.at - self.now, 0
        return wait and wait + self.at - self.now, remaining

    def wait(self, cost: int, ahead: int = 0) -> int:
        wait, _ = self.check(cost, ahead)
        return wait

    def room_after(self, delay: int, ahead: int) -> int:
        """The largest cost that will fit behind `ahead`, once this much time has passed."""
        strategy, state, instant = self.stored.strategy, self.state, max(self.now + delay, self.at)
        if state[LAPSE] <= instant:
            state, instant = (self.at, self.at, 0, *strategy.blank), self.at
        _, room = strategy.check(state, instant, 0, min(ahead, MAX_USED))
        return room

    def reset_after(self) -> int:
        lapse: int = self.state[LAPSE]
        return lapse - self.now if self.booked or lapse > self.at else 0

    def blocked_for(self) -> int:
        longest = 0
        for table in self.stored.blocks, self.stored.key_blocks:
            if block := table.states.get(self.key):
                longest = max(longest, block[LAPSE] - self.now)
        return longest

    def open_queue(self) -> Queue:
        if self.queue is None:
            self.queue = Queue()
        return self.queue

    def save(self) -> None:
        table, self.state = self.stored.counts, for_storing(self.state)
        if self.booked or self.queue:
            table.save(self.key, self.state)
            table.queues[self.key] = queue = self.open_queue()
            queue.booked = self.booked
        elif self.state[LAPSE] > self.at or self.key in table.states:
            table.save(self.key, self.state)
            table.queues.pop(self.key, None)


def save_all(
    counts: Collection[Count], rows: Collection[tuple[Table, Hashable, State]] = ()
) -> None:
    """Save these counts and rows. An interrupt, such as Ctrl-C, is raised once all are saved."""
    try:
        _save_each(counts, rows)
    except BaseException:
        _save_each(counts, rows)
        raise


def _save_each(counts: Collection[Count], rows: Collection[tuple[Table, Hashable, State]]) -> None:
    for count in counts:
        count.save()
    for table, key, state in rows:
        table.save(key, state)
