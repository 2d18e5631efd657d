"""The tickets whose records a full store has had to drop."""

from collections.abc import Hashable, Iterator

_BITS = 2**23  # a megabyte, which gives 3% of false alarms once a million records are in it


class ForgottenTickets:
    """Such a ticket must not be settled again, as that could charge its call twice.

    This is a Bloom filter, so it may also suspect a ticket that was never settled. It never
    suspects one that was issued after all of those in it.
    """

    def __init__(self) -> None:
        self._bits = bytearray()
        self._last_expiry = 0

    def add(self, record: Hashable, expires_at: int, now: int) -> None:
        if self._last_expiry <= now:
            self._bits = bytearray(_BITS // 8)
        self._last_expiry = max(self._last_expiry, expires_at)
        for byte, bit in _positions(record):
            self._bits[byte] |= 1 << bit

    def may_have(self, record: Hashable, expires_at: int) -> bool:
        return expires_at <= self._last_expiry and all(
            self._bits[byte] >> bit & 1 for byte, bit in _positions(record)
        )


def _positions(record: Hashable) -> Iterator[tuple[int, int]]:
    return (divmod(hash((salt, record)) % _BITS, 8) for salt in range(3))
