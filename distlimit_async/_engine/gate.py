"""The way to a limiter's counts, and what happens when its backend cannot answer."""

from asyncio import CancelledError
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from distlimit_async._core.changes import Changes
from distlimit_async._core.policy import Policy
from distlimit_async.backends.base import Backend
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.leases import Renewer
from distlimit_async.backends.memory.backend import MemoryBackend, MemoryCounts
from distlimit_async.calls import UNCHECKED, Answer, Call, Status, Turn, Verdict
from distlimit_async.errors import BackendUnavailable
from distlimit_async.strategies.base import choice
from distlimit_async.units import NEVER, SECOND


@dataclass(frozen=True)
class LocalFallback:
    """An `on_outage` that limits in this process while the backend cannot answer.

    Args:
        share: This process's part of each limit, above 0 and up to 1: 0.25 for four processes.

    Raises:
        TypeError, ValueError: The share is not such a number.
    """

    share: float

    def __post_init__(self) -> None:
        rule = f"share must be a number above 0 and at most 1, not {self.share!r}"
        if not isinstance(self.share, int | float) or isinstance(self.share, bool):
            raise TypeError(rule)
        if not 0 < self.share <= 1:
            raise ValueError(rule)


OnOutage = Literal["raise", "allow", "deny"] | LocalFallback


@dataclass(slots=True)
class Unanswered(Verdict):
    """Stands in for the answer that an outage prevented, where there is no fallback to count."""

    outage: BackendUnavailable = field(kw_only=True)


class OutageMode:
    """A limiter's `on_outage`, checked, with the backend that a `LocalFallback` counts in."""

    def __init__(self, backend: Backend, on_outage: OnOutage, shadow: bool) -> None:
        self.mode, self.share = "local", 1.0
        self.local: MemoryBackend | None = None
        if isinstance(on_outage, LocalFallback):
            self.share = on_outage.share
            self.local = MemoryBackend(clock=backend.clock)  # type: ignore[arg-type]
            self.local.store.claimants = backend.claimants
        else:
            what = "on_outage, if not a LocalFallback,"
            self.mode = choice(what, on_outage, ("raise", "allow", "deny"))
            if shadow and self.mode == "raise":  # A limit on trial must not fail a call.
                self.mode = "allow"

    def check(self, answer: Answer, can_deny: bool) -> None:
        """Raise the outage behind a denial, unless the mode is to deny and the verb can."""
        if isinstance(answer, Unanswered) and (self.mode == "raise" or not can_deny):
            raise answer.outage


class Gate:
    """One policy's counts, behind `on_outage`."""

    def __init__(
        self, policy: Policy, backend: Backend, counts: Counts, on_outage: OutageMode
    ) -> None:
        self.backend, self.counts = backend, counts
        self._policy, self._on_outage = policy, on_outage

    @cached_property
    def fallback(self) -> MemoryCounts | None:
        """The counts of the `LocalFallback`, if there is one."""
        backend, share = self._on_outage.local, self._on_outage.share
        if backend is None:
            return None
        limits = self._policy.limits
        return backend.prepare(
            [one._replace(strategy=one.strategy.scaled(share)) for one in limits]
        )

    async def ask(self, call: Call, write: bool = True, in_turn: bool = False) -> Answer:
        """Take, or without `write` peek. An outage is never raised here: it has an answer too.

        A waiter that asks `in_turn` must not hold up its queue to learn if an outage is over.
        """
        if in_turn and self.fallback and self.counts.is_down(call.keys):
            return await _ask_fallback(self.fallback, call, write)
        try:
            reply = self.counts.take(call) if write else self.counts.peek(call)
            return await reply
        except CancelledError:
            self.counts.abandon(call, reply)
            raise
        except BackendUnavailable as outage:
            return await self._answer_in_outage(call, write, outage)

    def counts_behind(self, answer: Answer) -> Counts | None:
        """Those that gave this answer, and so hold whatever it charged or claimed."""
        return self.fallback if answer.degraded else self.counts

    def renewer_behind(self, answer: Answer) -> Renewer:
        local = self._on_outage.local
        return (local if answer.degraded and local else self.backend).renewer

    def undo(self, call: Call, answer: Answer) -> None:
        if counts := self.counts_behind(answer):
            counts.undo(call, answer)

    def withdraw(self, claims: Changes) -> None:
        """Post withdrawals, wherever the claims were made."""
        if self.fallback:
            self.fallback.post(claims)
        self.counts.post(claims)

    async def count_in_outage(self, changes: Changes) -> bool:
        """Charge or refund in any fallback. Say whether the caller may carry on."""
        if self.fallback:
            await self.fallback.adjust(changes)
        return self._on_outage.mode in ("local", "allow")

    async def administer(self, changes: Changes) -> None:
        """Reset, block or unblock. An outage is always raised, but the fallback obeys."""
        if self.fallback:
            await self.fallback.adjust(changes)
        await self.counts.adjust(changes)

    async def _answer_in_outage(
        self, call: Call, write: bool, outage: BackendUnavailable
    ) -> Answer:
        limits = self._policy.limits
        if self._policy.is_suspended_for(call.costs):  # An amount of 0 needs no count to deny.
            statuses = [
                Status(limit, NEVER if cost and not limit.strategy.limit else 0, 0, 0)
                for limit, cost in zip(limits, call.costs, strict=True)
            ]
            return Verdict(statuses, allowed=False, degraded=True)
        if self.fallback:
            return await _ask_fallback(self.fallback, call, write)
        if allowed := self._on_outage.mode == "allow":
            statuses = [Status(limit, 0, limit.strategy.capacity, 0) for limit in limits]
        else:
            statuses = _for_a_second(self.counts)
        return Unanswered(statuses, allowed, degraded=True, outage=outage)


async def _ask_fallback(fallback: MemoryCounts, call: Call, write: bool) -> Answer:
    pairs = zip(fallback.limits, call.costs, strict=True)
    if any(cost > limit.strategy.capacity > 0 for limit, cost in pairs):
        # It is too large for this process's share, but not for the limit.
        verdict, no_tags = Verdict(_for_a_second(fallback), allowed=False), [None] * len(call.keys)
        if call.terms.waits:
            verdict.turn = Turn(no_tags, SECOND, renew_in=SECOND // 2, claim=call.terms.claim)
    else:
        call = replace(call, basis=UNCHECKED)  # The records are the backend's alone.
        verdict = (await (fallback.take(call) if write else fallback.peek(call))).as_verdict()
    verdict.degraded = True
    return verdict


def _for_a_second(counts: Counts) -> list[Status]:
    """Those of a denial, by the end of which the outage may be over."""
    return [Status(limit, SECOND, 0, SECOND) for limit in counts.limits]
