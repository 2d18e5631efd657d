"""Works out from a provider's reports whether somebody else draws on the same quota.

While calls wait, our count has nothing left, so no report can be lower, and another client would
show only in refusals. Headroom treats each report as lower than it is, so that our calls slow down
before the provider runs out. A bucket gives that share up once, and a window in each period.
"""

from distlimit_async.units import HOUR

BESIDE_OTHERS = 0.15  # of the capacity, which is well above what refills during a call
_TELLING = 0.01  # of the capacity: shortfalls that add up to this are no accident
_MEMORY = HOUR // 6


class Headroom:
    """That of one key. Times are the steady clock's."""

    _shortfalls: float | None = None  # since the first
    _last_at = _shared_until = -_MEMORY

    def at(self, now: int) -> float:
        return BESIDE_OTHERS if now < self._shared_until else 0

    def refused(self, now: int) -> None:
        """The provider has run out, though our count had room."""
        self._shared_until = now + _MEMORY

    def fell_short(self, now: int, share: float, recurs: bool) -> None:
        """A report was lower than our count. With `recurs`, headroom alone can make it so."""
        if recurs and self.at(now):
            return
        if self._shortfalls is None or now - self._last_at > _MEMORY:
            self._shortfalls = 0  # The first may be only what was spent before we came.
        else:
            self._shortfalls += share
        self._last_at = now
        if self._shortfalls >= _TELLING:
            self._shortfalls, self._shared_until = 0, now + _MEMORY
