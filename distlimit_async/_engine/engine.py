"""The path of a call that asks to go ahead: from its record to the backend, and back."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, ClassVar, Self

from distlimit_async._core.weak_set import WeakSet
from distlimit_async._engine.gate import OutageMode
from distlimit_async._engine.in_force import InForce, Period, tier_behind
from distlimit_async._engine.nesting import Form, Holding, Nest, asking_for
from distlimit_async._engine.options import Options
from distlimit_async._engine.permit import Permit
from distlimit_async._engine.reporter import publish
from distlimit_async._engine.slots import Slots
from distlimit_async._engine.terms import TermsReader
from distlimit_async._engine.tier import HasTier, Tier
from distlimit_async._engine.tiers import Tiers
from distlimit_async._engine.waiting.scheduler import Scheduler
from distlimit_async._engine.waiting.wait import deny_behind_waiters, wait, with_events
from distlimit_async._engine.waiting.waiter import Forked, Waiter, arrivals
from distlimit_async._engine.waiting.wakeup import TaskWakeup, Wakeup
from distlimit_async.backends.base import Backend
from distlimit_async.backends.counts import Counts
from distlimit_async.calls import Answer, Call, Cost, Limit
from distlimit_async.decision import Decision, decision_from
from distlimit_async.errors import RateLimitExceeded
from distlimit_async.events import OutageEnded, OutageStarted

_live: "WeakSet[Engine]" = WeakSet()
_shadows: "WeakSet[Engine]" = WeakSet()


class Engine:
    """What all the tiers of a limiter share: its options, its `on_outage` and its waiters."""

    permit_type: ClassVar[type[Permit]] = Permit
    wakeup_type: ClassVar[type[Wakeup]] = TaskWakeup

    def __init__(self, options: Options) -> None:
        self.options, self._backend, self._clock = options, options.backend, options.backend.clock
        self._on_outage = OutageMode(options.backend, options.on_outage, options.shadow)
        self.tiers = Tiers(options, self._on_outage, partial(self.prepare, options.backend))
        self.in_force = InForce(self.tiers, self._clock)
        self.scheduler = Scheduler(options.backend, options.max_waiters, self.in_force)
        self.terms = TermsReader(self.scheduler, options)
        options.backend.listeners.add(self)
        (_shadows if options.shadow else _live).add(self)

    def twins(self) -> "list[Engine]":
        """The live engines of a shadow's name and store, or the shadows of a live one's."""
        name, address = self.options.name, self.options.backend.address
        others = _live if self.options.shadow else _shadows
        return [
            e for e in others if e.options.name == name and e.options.backend.address == address
        ]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.options,)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @staticmethod
    def prepare(backend: Backend, limits: Sequence[Limit]) -> Counts:
        return backend.prepare(limits)

    def ask(
        self, tier: Tier, call: Call, write: bool = True, signs: bool = False
    ) -> Awaitable[Answer]:
        """The call's first answer: the backend's, unless this process's waiters are in its way."""
        if self.scheduler.waiters and self.scheduler.turns_away(tier.policy, call):
            return deny_behind_waiters(self.scheduler, tier, call)
        if self._backend.may_have_records or call.is_oversized:
            return self.in_force.ask(tier, call, write, signs)
        return tier.gate.ask(call, write)

    def decide(self, tier: Tier, call: Call, answer: Answer, is_peek: bool = False) -> Decision:
        """The end of a call that does not wait."""
        if not answer.allowed:
            answer = self._reviewed(answer, can_deny=True)
        decision = decision_from(answer, call.key)
        if tier.reporter.observers and not is_peek:
            reporter = tier_behind(call, tier).reporter
            reporter.decided(call, answer, decision, perf_counter() - call.began)
        return decision

    async def acquire_slots(self, limiter: HasTier, tier: Tier, call: Call, cost: Cost) -> Permit:
        """`acquire` where there are slots, some of which the caller may be inside already."""
        nest = Nest(tier, call, cost, self.in_force)
        try:
            nest.enter()
            return await self.acquire(limiter, tier, nest.call, nest.cost, nest)
        except BaseException:
            nest.abandon()
            raise

    @staticmethod
    def asking_for(form: Form, acquire: Callable[..., Any]) -> Callable[..., Any]:
        """A limiter's `acquire`, which a subclass may override, as a throttle calls it."""

        async def on_its_behalf(*args: Any, **terms: Any) -> Any:
            try:
                asking_for.set(form)
                return await acquire(*args, **terms)
            except BaseException:
                asking_for.set(Form.PERMIT)
                raise

        return on_its_behalf

    async def acquire(
        self, limiter: HasTier, tier: Tier, call: Call, cost: Cost, nest: Nest | None = None
    ) -> Permit:
        """Ask, wait if need be, and make the permit. `cost` is the user's, in case of `update`."""
        arrival, scheduler = next(arrivals), self.scheduler
        if scheduler.waiters:
            await self.wakeup_type.let_others_run()
        asked_at = self._clock.steady() if tier.policy.slot_limits else 0

        answer = seconds = waiter = None
        waited = 0
        try:
            if not (scheduler.waiters and scheduler.must_queue(tier.policy, call)):
                answer = await self.ask(tier, call, signs=True)
                seconds = perf_counter() - call.began if tier.reporter.observers else None
            if answer is None or scheduler.must_wait(tier, call, answer, arrival):
                now = self._clock.steady()
                waiter = Waiter(arrival, limiter, tier, call, cost, self.wakeup_type(), now, answer)
                waiting = wait(scheduler, waiter, answer)
                answer = await (
                    with_events(tier, call, waiting) if tier.reporter.observers else waiting
                )
                tier, call, asked_at = waiter.tier, waiter.sent, waiter.asked_at or asked_at
                waiter, waited = None, self._clock.steady() - now

            return self.admit(tier, call, answer, nest, asked_at, waited, seconds)
        except Forked:
            terms = call.terms._replace(owner=scheduler.owner)
            return await self.acquire(limiter, tier, call.with_terms(terms), cost, nest)
        except BaseException:  # Whatever the call has got is taken back: its charge, or its claim.
            if waiter is not None:
                waiter.take_back()
            elif answer is not None:
                tier_behind(call, tier).gate.undo(call, answer)
            raise

    def admit(
        self,
        tier: Tier,
        call: Call,
        answer: Answer,
        nest: Nest | None,
        asked_at: int,
        waited: int,
        seconds: float | None,
    ) -> Permit:
        """The end of an `acquire`. If this raises, the caller undoes the answer."""
        if type(call.basis) is Period:
            tier = call.basis.tier
        if not answer.allowed:
            answer = self._reviewed(answer, can_deny=self.options.shadow)
        if not answer.allowed:
            denial = decision_from(answer, call.key)
            tier.reporter.decided(call, answer, denial, seconds)
            raise RateLimitExceeded(denial)
        slots = None
        try:
            if tier.policy.slot_limits or nest:  # `update` may have changed them meanwhile.
                holding = nest.holding if nest else Holding(Form.PERMIT)
                slots = Slots(tier, call, answer, asked_at, holding)
                slots.hold()
            permit = self.permit_type(tier, call, answer, waited, slots)
            if nest and slots:
                nest.admitted(permit, slots.indexes)
            if tier.reporter.observers:
                tier.reporter.decided(call, answer, permit, seconds)
            return permit
        except BaseException:
            if slots is not None:
                slots.forget()
            raise

    def _reviewed(self, denial: Answer, can_deny: bool) -> Answer:
        """Apply `on_outage`, which may raise, and `shadow`, which lets the call through."""
        self._on_outage.check(denial, can_deny)
        if not self.options.shadow:
            return denial
        verdict = denial.as_verdict()
        verdict.allowed = verdict.shadowed = True
        return verdict

    def outage_started(self, reason: str) -> None:
        publish(self.options.observers, OutageStarted(self.options.name, reason))

    def outage_ended(self, seconds: float) -> None:
        publish(self.options.observers, OutageEnded(self.options.name, seconds))

    def amounts_changed(self, namespace: str) -> None:
        if namespace == self.options.name:
            self.scheduler.amounts_changed()

    def backend_closed(self) -> None:
        self.scheduler.dismiss()
