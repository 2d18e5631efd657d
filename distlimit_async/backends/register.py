"""What a process last heard of one limiter's records. This does no I/O."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from distlimit_async._core.clock import Clock
from distlimit_async._core.records import (
    Factor,
    LimiterRecord,
    Outdated,
    read_limiter,
    read_override,
)
from distlimit_async._core.ticket import LIFETIME
from distlimit_async.calls import Basis, StoredKey
from distlimit_async.units import DAY, FOREVER

MOST_OVERRIDES = 16_384  # keys. To call one that has been let go costs a second round trip.
_KEPT_FOR, _RENEWED_WITHIN = 90 * DAY, 60 * DAY  # the limiter's record


class Register:
    """Threads share it with no lock: whatever it gets wrong, the store finds outdated."""

    def __init__(
        self, namespace: str, clock: Clock, seed: bytes, on_change: Callable[[str], None]
    ) -> None:
        self.namespace, self._clock, self._on_change = namespace, clock, on_change
        self.overrides: dict[StoredKey, str] = {}  # of keys that it has called, if they have one
        self.text = ""  # of the limiter's record, if there is one
        self.record: LimiterRecord | None = None
        self.scales: tuple[tuple[str, Factor], ...] = ()
        self.checked_at = -FOREVER  # by the steady clock: when the store was last asked for it
        self.own_secret = hashlib.sha256(seed + ascii(namespace).encode()).hexdigest()[:32]
        self._secret, self._has_signed = self.own_secret, False
        self._skew = 0  # of the store's clock
        self._offer: tuple[str, int] | None = None
        self.offer_at = 0  # by the steady clock: from when the store's record will not do

    def now(self) -> int:
        """The store's time, or a little earlier."""
        return self._clock.now() + self._skew

    def set_time(self, now: int) -> None:
        self._skew = now - self._clock.now()

    def learn(self, news: Outdated, asked_at: int) -> None:
        self.set_time(news.now)
        if len(self.overrides) + len(news.overrides) > MOST_OVERRIDES:
            self.overrides = {}
        for key, text in news.overrides.items():
            if text:
                read_override(text)  # A damaged one fails this call, and is not kept.
                self.overrides[key] = text
            else:
                self.overrides.pop(key, None)
        if news.record is not None:
            self._learn_record(news.record)
            self._checked(asked_at)

    def confirm(self, basis: Basis, asked_at: int) -> None:
        """The store has found that this basis holds."""
        if basis.record == self.text:
            self._learn_record(basis.offer or basis.record)
            self._checked(asked_at)

    def _checked(self, asked_at: int) -> None:
        now = self.now()
        self.scales = tuple((name, each) for name, each in self.scales if each.until > now)
        self.checked_at = asked_at

    def _learn_record(self, text: str) -> None:
        if text == self.text:
            return
        old, new = self.record, read_limiter(text, self.namespace) if text else None
        self._offer, self.offer_at = None, 0
        if (
            new
            and new.secret != self._secret
            and (self._secret in new.guests or not self._has_signed)
        ):
            self._secret, self._has_signed = new.secret, False
        if new and new.secret == self._secret:
            ends = [new.expires_at - _RENEWED_WITHIN, *new.guests.values()]
            self.offer_at = self._clock.steady() + min(ends) - self.now()
        self.scales = tuple(new.scales.items()) if new else ()
        self.record, self.text = new, text  # last, so that an interrupt leaves it outdated
        if (old.version if old else 0) != (new.version if new else 0):
            self._on_change(self.namespace)

    def secret_for_signing(self) -> str:
        self._has_signed = True
        return self._secret

    def secrets(self) -> set[str]:
        """Those that a ticket of this store may have been signed with."""
        stored = (self.record.secret, *self.record.guests) if self.record else ()
        return {self.own_secret, self._secret, *stored}

    def offer(self) -> tuple[str, int]:
        """The record that the store should have in place of its own, and for how long."""
        if (offer := self._offer) is None:
            offer = self._offer = self.stored_form(self.renewed(self.record))
        return offer

    def renewed(self, record: LimiterRecord | None) -> LimiterRecord:
        """The record with this process's secret in it, and without what has expired."""
        now = self.now()
        if record is None:
            return LimiterRecord(self._secret, since=now, expires_at=now + _KEPT_FOR)
        guests = {secret: until for secret, until in record.guests.items() if until > now}
        if self._has_signed and self._secret != record.secret:
            guests[self._secret] = now + LIFETIME + DAY
        scales: Mapping[str, Factor] = {n: s for n, s in record.scales.items() if s.until > now}
        return replace(record, expires_at=now + _KEPT_FOR, guests=guests, scales=scales)

    def stored_form(self, record: LimiterRecord) -> tuple[str, int]:
        ends = [record.expires_at, *(scale.until for scale in record.scales.values())]
        return record.as_text(), max(ends) - self.now()
