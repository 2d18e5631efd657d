"""The slots that one permit holds."""

import asyncio
import logging
import os
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from weakref import finalize, ref

from distlimit_async._core.changes import GiveBack
from distlimit_async._core.stepping import run_blocking
from distlimit_async._engine.nesting import Holding
from distlimit_async._engine.reporter import Reporter
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.leases import Lease, LeaseState
from distlimit_async.calls import Answer, Call, Key
from distlimit_async.errors import LimiterError, has_not_run
from distlimit_async.events import LeaseLost, SlotEvent, SlotsReleased, SlotsTaken

_log = logging.getLogger("distlimit_async")


class Slots:
    """A permit's leases, which are renewed for as long as this object lives."""

    _disarm: Callable[[], object] = staticmethod(lambda: None)

    def __init__(
        self, tier: Tier, call: Call, answer: Answer, asked_at: int, holding: Holding
    ) -> None:
        self.holding = holding
        self._borrowed = [slots for each in holding.lenders if (slots := each.slots())]
        self._leases: list[Lease] = []
        self._held = 0  # how many of them the renewer has been given
        self._pid = os.getpid()  # A forked child does not hold its parent's slots.
        self._name = tier.reporter.name
        # The renewer refers to this, and must not to the permit, or it could never be dropped.
        key = call.key if isinstance(call.key, str) else dict(call.key)
        self._report = partial(_report, tier.reporter, key)
        if (counts := tier.gate.counts_behind(answer)) is None:
            return  # `on_outage` has let it through with no slot.
        self._counts, self._renewer = counts, tier.gate.renewer_behind(answer)
        for index in tier.policy.slot_limits:
            if (receipt := answer.receipt(index)) is not None:
                lease = Lease(
                    counts=counts.on_background_loop,
                    index=index,
                    key=call.keys[index],
                    slots=call.costs[index],
                    receipt=receipt,
                    expires_at=asked_at + counts.limits[index].strategy.span,
                    on_lost=partial(self._report, LeaseLost),
                )
                self._leases.append(lease)

    @property
    def indexes(self) -> list[int]:
        """Those of the limits under which it has slots of its own."""
        return [lease.index for lease in self._leases]

    def hold(self) -> None:
        self.holding.slots = ref(self)
        # Unlike `__del__`, this runs no Python after a release, where an interrupt would be lost.
        if_dropped = finalize(self, _dropped, self._leases, self._name, self._pid)
        if_dropped.atexit, self._disarm = False, if_dropped.detach
        for lease in self._leases:
            self._held += 1
            self._report(SlotsTaken, lease)
            self._renewer.hold(lease)

    def renew_only_with(self, progress: Callable[[], object]) -> None:
        """Let them lapse unless this function's value changes. It must not refer to the permit."""
        for lease in self._leases:
            lease.last_progress, lease.progress = progress(), progress

    def forget(self) -> None:
        """Stop renewing them, as the call's whole charge is about to be undone."""
        for lease in self._leases[: self._held]:
            self._renewer.begin_release(lease)
            self._report(SlotsReleased, lease)
        self._leases.clear()
        self.start_release()

    @property
    def lost(self) -> bool:
        if self._pid != os.getpid():
            return bool(self._leases or self.holding.lenders)
        lost = [self._renewer.is_lost(lease) for lease in self._leases]
        return any(lost) or any(slots.lost for slots in self._borrowed)

    async def release(self) -> None:
        if sent := self.start_release():
            await asyncio.wait([sent])  # which, if it is cancelled, leaves the release to finish

    def start_release(self) -> asyncio.Future[list[int]] | None:
        """Release without awaiting, as a callback must. Return the reply if it is yet to come."""
        holding = self.holding
        holding.is_over = True
        if any(holding.borrowers):
            holding.when_free = self.start_release
            if any(holding.borrowers):  # Another thread may have ended the last of them meanwhile.
                return None
        holding.when_free = None
        holding.give_back()
        changes: dict[Lease, GiveBack] = {}
        for lease in self._leases if self._pid == os.getpid() else ():
            was_held, change = self._renewer.begin_release(lease)
            if change is not None:
                changes[lease] = change
            if was_held:
                self._report(SlotsReleased, lease)
        self._disarm()
        if not changes:
            return None
        try:
            reply = self._counts.adjust([*changes.values()])
            if self._counts.suspends:
                sent = asyncio.ensure_future(reply)
                sent.add_done_callback(partial(self._release_answered, changes))
                return sent
            run_blocking(reply)
        except LimiterError as error:
            self._release_failed(changes, error)
        return None

    def _release_answered(self, leases: Iterable[Lease], reply: asyncio.Future[list[int]]) -> None:
        if not reply.cancelled() and (error := reply.exception()):
            self._release_failed(leases, error)

    def _release_failed(self, leases: Iterable[Lease], error: BaseException) -> None:
        _log.warning("could not release a slot of %r: %s", self._name, error)
        for lease in leases if has_not_run(error) else ():
            self._renewer.release_failed(lease)


def _dropped(leases: list[Lease], name: str, pid: int) -> None:
    """This may run anywhere, so it takes no lock."""
    held = [lease for lease in leases if lease.state is LeaseState.HELD]
    if held and pid == os.getpid():
        for lease in held:
            lease.state = LeaseState.DROPPED
        warnings.warn(
            f"a permit of limiter {name!r} was dropped without release(), so "
            "its slot stays taken until its lease ends; use throttle(), which releases it",
            ResourceWarning,
            stacklevel=1,
        )


def _report(reporter: Reporter, key: Key, kind: type[SlotEvent], lease: Lease) -> None:
    if reporter.observers:
        reporter.publish(kind(reporter.name, key, lease.limit.name, lease.slots))
