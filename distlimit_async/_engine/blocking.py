"""The engine of a `Limiter`: the same one, but whatever it awaits blocks the caller's thread.

It awaits only counts and a wake-up. So waiters and observers stay on the caller's thread.
"""

from collections.abc import Callable, Sequence
from typing import Any

from distlimit_async._core.stepping import run_blocking
from distlimit_async._core.threads import lock_for_io
from distlimit_async._engine.engine import Engine
from distlimit_async._engine.nesting import Form, asking_for
from distlimit_async._engine.permit import Permit
from distlimit_async._engine.slots import Slots
from distlimit_async._engine.tier import Tier
from distlimit_async._engine.waiting.wakeup import ThreadWakeup
from distlimit_async.backends.base import Backend
from distlimit_async.backends.counts import Counts
from distlimit_async.calls import Answer, Call, Cost, Limit
from distlimit_async.units import Duration


class BlockingPermit(Permit):
    """The `Permit` of a `Limiter`, whose verbs block. Threads may share it."""

    __slots__ = ("_lock",)

    def __init__(
        self, tier: Tier, call: Call, answer: Answer, waited: int, slots: Slots | None
    ) -> None:
        Permit.__init__(self, tier, call, answer, waited, slots)
        self._lock = lock_for_io()

    @property
    def ticket(self) -> str:
        """Text with which any process can settle this call, as `Permit.ticket` is."""
        with self._lock:
            return super().ticket

    def settle(self, cost: Cost) -> bool:  # type: ignore[override]
        """Make `cost` the call's real total, as `Permit.settle` does.

        Args:
            cost: The total, or totals by limit name. A limit that is left out keeps its cost.

        Returns:
            True once the total is stored; False if an outage kept that from being confirmed.

        Raises:
            TypeError, ValueError: A cost is not a whole number in range, or names no limit. Or
                `ticket` has been read, and has expired.
        """
        with self._lock:
            return run_blocking(super().settle(cost))

    def release(self) -> None:  # type: ignore[override]
        """Free the call's slots, as `Permit.release` does."""
        if self._slots is not None:
            run_blocking(self._slots.release())

    def refused(self, retry_after: Duration | None = None) -> None:  # type: ignore[override]
        """Say that the other side refused this call, as `Permit.refused` does.

        Args:
            retry_after: The seconds for which it asked callers to stay away.

        Raises:
            TypeError, ValueError: `retry_after` is not a duration.
        """
        with self._lock:
            run_blocking(super().refused(retry_after))

    def _take_back(self) -> None:
        """An interrupt has kept it from its caller."""
        if self._slots is not None:
            self._slots.forget()
        self._tier.gate.undo(self._call, self._answer)


class BlockingEngine(Engine):
    permit_type, wakeup_type = BlockingPermit, ThreadWakeup

    @staticmethod
    def asking_for(form: Form, acquire: Callable[..., Any]) -> Callable[..., Any]:
        """The caller calls it at once, and resets `asking_for` if it raises.

        A wrapper would pass the permit through C, where an interrupt could lose it.
        """
        asking_for.set(form)
        return acquire

    @staticmethod
    def prepare(backend: Backend, limits: Sequence[Limit]) -> Counts:
        return backend.prepare_blocking(limits)
