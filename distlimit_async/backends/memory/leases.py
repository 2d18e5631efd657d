"""Renews leases in process, where that needs no thread."""

from collections.abc import Callable

from distlimit_async._core.changes import Charge
from distlimit_async._core.stepping import run_blocking
from distlimit_async.backends.leases import TICKS_TO_RENEWAL, Lease, LeaseState, Renewer
from distlimit_async.calls import Limit, StoredKey
from distlimit_async.strategies.base import STAMP
from distlimit_async.units import FOREVER


class InProcessRenewer(Renewer):
    """Only calls can see the slots, so each call renews what is due before it runs.

    The holder cannot have died, so a lease that has expired in the meantime is simply taken again.
    """

    def hold(self, lease: Lease) -> None:
        lease.expires_at = FOREVER
        with self._lock:
            self._schedule(lease, TICKS_TO_RENEWAL, self.clock.now())

    def catch_up(self) -> None:
        with self._lock:
            now = self.clock.now()  # by which the store ends leases, even if it leaps
            if now < self.next_due:
                return
            due = [*(e for at, leases in self._due.items() if at <= now for e in leases)]
            try:
                for lease in (e for e in self._take_due(now) if e.state is LeaseState.HELD):
                    if lease.is_in_use():
                        run_blocking(_renew(lease))
                        self._schedule(lease, TICKS_TO_RENEWAL, now)
                    elif now < lease.receipt[STAMP] + lease.span:
                        self._schedule(lease, 1, now)
                    else:
                        lease.state = LeaseState.DROPPED
            except BaseException:  # After an interrupt, the next call renews them.
                for lease in due:
                    self._unschedule(lease)
                    self._schedule(lease, 0, now)
                raise
        for lease in due:
            if lease.state is LeaseState.DROPPED:
                self._lose(lease)

    def forget(self, is_reset: Callable[[Limit, StoredKey], bool]) -> None:
        """Some counts are being reset, so their leases are lost."""
        with self._lock:
            leases = [lease for each in self._due.values() for lease in each]
            lost = [*(each for each in leases if is_reset(each.limit, each.key))]
            for lease in lost:
                self._unschedule(lease)
        for lease in lost:
            self._lose(lease)

    def _call_at_next_due(self) -> None:
        pass

    def _leave_roster(self, lease: Lease) -> None:
        """No other process could ask who holds them, so they are on none."""


async def _renew(lease: Lease) -> None:
    renewal, lease.can_give_back = lease.renewal(lease.slots), False  # never twice
    (receipt,) = await lease.counts.adjust([renewal])
    if receipt is None:
        (receipt,) = await lease.counts.adjust([Charge(lease.index, lease.key, lease.slots)])
    lease.receipt, lease.can_give_back = receipt, True
