"""The token bucket: a burst, then a steady rate."""

from distlimit_async.strategies.base import LAPSE, State, Strategy, read_lua
from distlimit_async.units import CENTURY, MAX_USED, WRAP, Duration, amount


class TokenBucket(Strategy):
    """A burst, then a steady rate: a bucket that starts full and refills by `limit` each `period`.

    One period can therefore admit `burst + limit`.

    Args:
        limit: The cost that comes back in each period.
        period: Seconds or a `timedelta`, from 1 ms to 366 days.
        burst: How much the bucket holds, and so the largest cost of a call. None is `limit`.
        stepwise: Refill all at once each period, counted from the charge that found the bucket
            full, instead of smoothly.

    Raises:
        TypeError, ValueError: An argument is of the wrong type or out of range.

    Example:
        AsyncLimiter(TokenBucket(10, 1, burst=50))  # 50 at once, then 10 a second
    """

    code = "tb"
    lua = read_lua("token_bucket")
    charge_tells_fit = True
    drains = True
    # used    tokens missing from the bucket
    # credit  progress towards the next refill: it grows by `_speed` a microsecond, and each
    #         `span` of it brings `_step` tokens back, so that no fraction is ever lost
    # total   all that was ever charged, to tell how much came after a receipt
    blank = (0, 0, 0)

    burst: int
    stepwise: bool
    _speed: int
    _step: int
    _most: int  # the usage that takes a century to refill

    def __init__(
        self, limit: int, period: Duration, *, burst: int | None = None, stepwise: bool = False
    ) -> None:
        super().__init__(limit, period)
        burst = limit if burst is None else amount("burst", burst, 1)
        if not isinstance(stepwise, bool):
            raise TypeError(f"stepwise must be True or False, not {stepwise!r}")
        speed, step = (1, limit) if stepwise else (limit, 1)
        most = min(MAX_USED, CENTURY * speed // self.span * step)
        if burst > most:
            raise ValueError(
                f"burst must refill within 100 years, so be at most {most:,}, not {burst}"
            )
        self._set(burst=burst, capacity=burst, stepwise=stepwise)
        self._set(_speed=speed, _step=step, _most=most)
        if burst != limit:
            self.options["burst"] = burst
        if stepwise:
            self.options["stepwise"] = True
            self._set(shape=f"{self.shape}-step")

    def check(self, state: State, now: int, cost: int, ahead: int) -> tuple[int, int]:
        used, credit = self._refilled(state, now)
        left = self.burst - used - ahead
        if cost <= left:
            return 0, left
        wait = self._time_for(cost - left, credit)
        # A state written under a higher rate lapses before this one would have refilled it.
        longest = CENTURY if ahead else state[LAPSE] - now
        return wait if wait < longest else longest, left if left > 0 else 0

    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        _, _, generation, used, credit, total = state
        if used:
            used, credit = self._refilled(state, now)
        used += cost
        left = self.burst - used  # before the cap, which may be no more than the burst
        if used > self._most:
            used = self._most
        lapse = now + self._time_for(used, credit)
        return (now, lapse, generation, used, credit, (total + cost) % WRAP), left

    def refund(self, state: State, now: int, cost: int) -> State:
        used, credit = self._refilled(state, now)
        return self._holding(state, now, used - cost, credit)

    def settle(self, state: State, now: int, cost: int, receipt: State, held: int) -> State:
        # The oldest usage refills first. So at least this much of the charge still counts: all
        # but what has refilled since, and all the usage that later charges do not account for.
        _, _, _, _, _, total = state
        charged_at, lapse, generation, _, credit_then, total_then = receipt
        used, credit = self._refilled(state, now)
        unrefilled, _ = self._refilled((charged_at, lapse, generation, held, credit_then, 0), now)
        counts = max(unrefilled, used - (total - total_then) % WRAP)
        if counts <= 0:
            return state
        if cost >= counts and not self.stepwise:
            credit = 0  # it was this charge's own token that was partly back
        return self._holding(state, now, used - min(cost, counts), credit)

    def used(self, state: State, now: int) -> int:
        used, _ = self._refilled(state, now)
        return used

    def arguments(self, now: int) -> list[int]:
        return [self.burst, self.span, self._speed, self._step, self._most, int(self.stepwise)]

    def _refilled(self, state: State, now: int) -> tuple[int, int]:
        """The usage and the credit as of `now`."""
        stamp, _, _, used, credit, _ = state
        credit += (now - stamp) * self._speed
        if credit >= self.span:
            used -= credit // self.span * self._step
            credit %= self.span
        return (used, credit) if used > 0 else (0, 0)

    def _time_for(self, tokens: int, credit: int) -> int:
        return -((-tokens // self._step * self.span + credit) // self._speed)

    def _holding(self, state: State, now: int, used: int, credit: int) -> State:
        _, lapse, generation, _, _, total = state
        if used <= 0:
            return now, now, generation, 0, 0, total
        return now, min(lapse, now + self._time_for(used, credit)), generation, used, credit, total
