"""The sliding window log: never more than the limit in any period."""

from distlimit_async.strategies.base import LAPSE, STAMP, State, Strategy, read_lua
from distlimit_async.strategies.ledger import BLANK, Ledger, pushed
from distlimit_async.units import CENTURY, MAX_USED, WRAP, Duration, amount

_MAX_SEGMENTS = 10_000


class SlidingWindowLog(Strategy):
    """Never more than `limit` in any `period`. It is the default for a rate such as "100/minute".

    Each charge counts for exactly one period. Memory grows with the calls, not their cost.

    Args:
        limit: The most cost in any one period.
        period: Seconds or a `timedelta`, from 1 ms to 366 days.
        segments: N, up to 10,000, rounds a charge's time up to a multiple of `period / N`. That
            keeps at most N + 1 counters, holds usage up to one segment longer, and still never
            admits too much.

    Raises:
        TypeError, ValueError: An argument is of the wrong type or out of range.

    Example:
        AsyncLimiter(SlidingWindowLog(1_000_000, 86_400, segments=24))
    """

    code = "sl"
    lua = read_lua("ledger", "sliding_window_log")
    blank = BLANK
    has_list = True
    charge_tells_fit = True

    segments: int | None

    def __init__(self, limit: int, period: Duration, *, segments: int | None = None) -> None:
        super().__init__(limit, period)
        if segments is not None:
            segments = self.options["segments"] = amount("segments", segments, 1, _MAX_SEGMENTS)
            self._set(shape=f"{self.shape}-{segments}")
        self._set(segments=segments)

    def check(self, state: State, now: int, cost: int, ahead: int) -> tuple[int, int]:
        limit, need, ledger = self.limit, ahead + cost, Ledger(state, now)
        if ledger.used + need <= limit:
            return 0, limit - ledger.used - ahead
        further = max(need - 1, 0) // limit  # whole periods that the queue fills
        room = limit - (need - further * limit)
        wait = ledger.expiry(ledger.leaving(room)) - now if ledger.used > room else 0
        return min(wait + further * self.span, CENTURY), max(limit - ledger.used - ahead, 0)

    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        _, lapse, generation, used, spread, total, first, last, mended, older = state
        if used and lapse - spread <= now:
            state = Ledger(state, now).state()
            _, lapse, generation, used, spread, total, first, last, mended, older = state
        expiry = now + self.span
        if self.segments:
            into = now % self.span
            segment = -(-into * self.segments // self.span)
            expiry += -(-segment * self.span // self.segments) - into
        left = self.limit - used - cost
        if left < 0 and not (cost := min(cost, MAX_USED - used)):
            return state, left
        if not used:
            return (now, expiry, generation, cost, 0, cost, 1, 1, 0, None), left
        if expiry > lapse:  # Charges that expire together share an entry.
            older = pushed(older, lapse, total)
            spread, last = spread + expiry - lapse, last + 1
        total = (total + cost) % WRAP
        used += cost
        return (now, expiry, generation, used, spread, total, first, last, mended, older), left

    def refund(self, state: State, now: int, cost: int) -> State:
        ledger = Ledger(state, now).drafted()
        ledger.drop_newest(cost)
        return ledger.state()

    def settle(self, state: State, now: int, cost: int, receipt: State, held: int) -> State:
        _, expiry, generation, used, spread, total, first, entry, mended, older = receipt
        if state is receipt and cost < held <= used < MAX_USED and expiry - spread > now:
            # Nothing has happened since the charge, which is the newest entry and stays one.
            total = (total - cost) % WRAP
            return now, expiry, generation, used - cost, spread, total, first, entry, mended, older
        ledger = Ledger(state, now).drafted()
        if ledger.first <= entry <= ledger.last and ledger.expiry(entry) == expiry:
            ledger.reduce(entry, cost)
        return ledger.state()

    def used(self, state: State, now: int) -> int:
        _, lapse, _, used, spread, _, _, _, _, _ = state
        return int(used) if lapse - spread > now else Ledger(state, now).used

    def shortfall(self, state: State, now: int, reported: int, receipt: State) -> int:
        # A receipt has no entries. The running totals tell how much of its usage has gone since.
        _, expiry, generation, used, spread, total, *_ = receipt
        if expiry <= now:
            return 0
        ledger, gone = Ledger(state, now), 0
        if expiry - spread <= now:
            gone = used
            if generation == ledger.generation:
                gone = min(gone, ((ledger.total - ledger.used) - (total - used)) % WRAP)
        return reported - int(gone) - ledger.used

    def backdate(self, state: State, now: int, cost: int, receipt: State) -> State:
        ledger = Ledger(state, now)
        if ledger.used and ledger.lapse >= receipt[LAPSE]:
            # Entries are in order of expiry, so the newest is the earliest that can be added to.
            cost = min(cost, MAX_USED - ledger.used)
            ledger.used, ledger.total = ledger.used + cost, (ledger.total + cost) % WRAP
            return ledger.state()
        (_, *fields), _ = self.charge(ledger.state(), receipt[STAMP], cost)
        return now, *fields

    def arguments(self, now: int) -> list[int]:
        return [self.limit, self.span, self.segments or 0]
