"""When a waiter asks: how far ahead of its turn, beside how many, and how soon after a refusal.

To sleep until a turn and then ask would lose a timer tick and a round trip on every admission.
So a waiter asks a little early, by the *lead*, and is booked.
"""

from distlimit_async._core.clock import Clock
from distlimit_async._core.rules.claims import POLL
from distlimit_async.calls import Turn
from distlimit_async.units import MILLISECOND

_LONGEST_LEAD = 450 * MILLISECOND  # A count takes a booking of over a second for a clock step.
_LINGER = 20 * MILLISECOND  # for a caller to come back with its next call
_FIRST_BACKOFF = 2 * MILLISECOND
_WIDEST = 64
_DISTANT = 10 * MILLISECOND  # A round trip so long that to double the width with each is too slow.
_STEP_IF_DISTANT = 4
_SLEEPERS_AT_FULL_RATE = 10  # Beyond that they share one rate of polls, 20 a second.


class Pacing:
    """Timing that follows the measured round trip to the backend."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._round_trip = 0

    def measured(self, round_trip: int) -> None:
        """It rises quickly and falls slowly, because too short a lead loses throughput."""
        excess = min(round_trip, _LONGEST_LEAD) - self._round_trip
        self._round_trip += excess // (2 if excess > 0 else 16)

    @property
    def lead(self) -> int:
        if not self._clock.horizon:
            return 0
        return min(self._clock.horizon // 2 + self._round_trip, _LONGEST_LEAD)

    @property
    def horizon(self) -> int:
        """How far ahead a turn may be booked."""
        return 2 * self.lead

    @property
    def linger(self) -> int:
        """How long this process's next call may take to follow an admission. Where calls are
        not booked ahead, as under a manual clock, it follows at the same instant.
        """
        return _LINGER + 2 * self._round_trip if self.lead else 0

    @staticmethod
    def poll(sleepers: int) -> int:
        """How often a sleeper asks, in case a wake-up from the backend does not reach it."""
        return max(POLL, POLL * sleepers // _SLEEPERS_AT_FULL_RATE)

    def width(self, width: int, booked_ahead: int, room: int, spacing: float, tenants: int) -> int:
        """How many of a queue's waiters may ask at once, after an admission.

        Args:
            width: How many may now.
            booked_ahead: How far ahead the call was booked.
            room: How many more such calls would fit at its instant.
            spacing: The time between such calls at the limit's full rate.
            tenants: How many are in the queue. Calls on their way cannot be put in a fairer order.
        """
        if booked_ahead > self.lead * 3 // 2 or not (room or self.lead):
            return max(width - 1, 1)
        for_full_rate = 1 + int(1.5 * self._round_trip / spacing)
        for_a_burst = room if tenants == 1 else room // _WIDEST
        step = max(_STEP_IF_DISTANT, room // 2) if self._round_trip > _DISTANT else 1
        return min(width + step, max(for_full_rate, for_a_burst), _WIDEST)

    def pause(self, turn: Turn, horizon: int, backoff: int) -> tuple[int, int]:
        """After a refusal: how long to sleep, and the backoff to pass in after the next one."""
        if turn.delay > horizon:
            return min(turn.delay - horizon // 2, turn.renew_in), 0
        # Its turn has come, but others go first. They are on their way, or else they are dead.
        backoff = min(max(backoff * 3 // 2, _FIRST_BACKOFF + self._round_trip), POLL)
        return backoff, backoff
