"""The sliding window log: never more than the limit in any period."""

from distlimit_async.strategies.base import State, Strategy, read_lua
from distlimit_async.strategies.ledger import BLANK, Ledger, appended
from distlimit_async.units import CENTURY, MAX_USED, Duration, whole

_MAX_SEGMENTS = 10_000


class SlidingWindowLog(Strategy):
    """Each charge counts for exactly one period. Memory grows with the calls, not their cost.

    `segments=N` rounds a charge's time up to a multiple of `period / N`. That keeps at most
    N + 1 counters, holds usage up to one segment longer, and still never admits too much.
    """

    code = "sl"
    lua = read_lua("ledger", "sliding_window_log")
    blank = BLANK
    has_list = True

    segments: int | None

    def __init__(self, limit: int, period: Duration, *, segments: int | None = None) -> None:
        super().__init__(limit, period)
        self._set(segments=segments)
        if segments is not None:
            self.options["segments"] = whole("segments", segments, 1, _MAX_SEGMENTS)
            self._set(shape=f"{self.shape}-{segments}")

    def check(self, state: State, now: int, cost: int, ahead: int) -> tuple[int, int]:
        _, lapse, _, used, spread = state[:5]
        limit, need = self.limit, ahead + cost
        if lapse - spread > now and used + need <= limit:  # nothing has expired, and it fits
            return 0, limit - used - ahead
        ledger = Ledger(state, now)
        further = max(need - 1, 0) // limit  # whole periods that the queue fills
        room = limit - (need - further * limit)
        wait = ledger.expiry(ledger.leaving(room)) - now if ledger.used > room else 0
        return min(wait + further * self.span, CENTURY), max(limit - ledger.used - ahead, 0)

    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        if state[3] and state[1] - state[4] <= now:
            state = Ledger(state, now).state()
        expiry = now + self.span
        if self.segments:
            into = now % self.span
            segment = -(-into * self.segments // self.span)
            expiry += -(-segment * self.span // self.segments) - into
        left = self.limit - state[3] - cost
        if left >= 0:
            return appended(state, now, expiry, cost), left
        cost = min(cost, MAX_USED - state[3])
        return appended(state, now, expiry, cost) if cost else state, 0

    def refund(self, state: State, now: int, cost: int) -> State:
        ledger = Ledger(state, now)
        ledger.drop_newest(cost)
        return ledger.state()

    def settle(self, state: State, now: int, cost: int, receipt: State, held: int) -> State:
        ledger = Ledger(state, now)
        expiry, entry = receipt[1], receipt[7]
        if ledger.first <= entry <= ledger.last and ledger.expiry(entry) == expiry:
            ledger.reduce(entry, cost)
        return ledger.state()

    def arguments(self, now: int) -> list[int]:
        return [self.limit, self.span, self.segments or 0]
