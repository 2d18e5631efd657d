"""Calls inside calls: which slots an inner one may use, and whether its wait could ever end.

1. A `throttle` uses the slots that its own task or thread holds on the same count, and takes only
   what it needs beyond those. They are released when the last of their users has ended.
2. A generator runs beside its siblings, so it shares only with the one that is running it.
3. A permit from `acquire` may be meant for another task, so it takes slots of its own. It lends
   them only if nothing but its taker's own variables can reach it.
4. A call that holds slots and needs more goes first, or it could wait for one that waits for it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum, auto
from inspect import CO_ASYNC_GENERATOR
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import ref

from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.runners import (
    awaits_us,
    current_runner,
    generator_of_statement,
    is_kept_by,
    is_running,
    kept_async_generators,
)
from distlimit_async._core.weak_set import WeakSet
from distlimit_async._engine.in_force import InForce
from distlimit_async._engine.terms import MOST_URGENT
from distlimit_async._engine.tier import Tier
from distlimit_async.calls import Call, Cost, Limit
from distlimit_async.errors import Deadlock
from distlimit_async.units import FOREVER


class Form(Enum):
    """How slots are held."""

    PERMIT = auto()  # from `acquire`
    BODY = auto()  # by a function, or by a decorated generator while it runs
    GENERATOR = auto()  # by a generator, between its items
    STATEMENT = auto()  # by a `with` statement, until it is known whether that is a generator's


# A throttle sets this for the one `acquire` that it is about to call.
asking_for: ContextVar[Form] = ContextVar("asking_for", default=Form.PERMIT)
_holdings: ContextVar[tuple["Holding", ...]] = ContextVar("holdings", default=())


class Holding:
    """One permit's slots, as the calls inside it see them. It does not keep the permit alive."""

    permit: Callable[[], object] = staticmethod(lambda: None)
    slots: Callable[[], Any] = staticmethod(lambda: None)  # the permit's, as weakly
    runner: object = None

    def __init__(self, form: Form) -> None:
        self.form = form
        self.own: dict[Hashable, int] = {}  # by count
        self.usable: dict[Hashable, int] = {}  # those too that it has borrowed
        self.lenders: list[Holding] = []
        self.borrowers: WeakSet[Holding] = WeakSet()
        self.is_over = self.is_kept = False
        # The frame's id, while an async generator is between its items. If it has been dropped,
        # its event loop is about to close it.
        self.paused_frame: int | None = None
        self.stream_frame: int | None = None  # the id, if a generator's own `with` has taken them
        self.when_free: Callable[[], object] | None = None  # a release that waits for borrowers
        if form is Form.STATEMENT:
            self.form = Form.BODY
            if stream := generator_of_statement():
                self.form, self.stream_frame = Form.GENERATOR, id(stream)
                if stream.f_code.co_flags & CO_ASYNC_GENERATOR:
                    self.paused_frame = id(stream)

    def move_here(self) -> None:
        """Make it the running task's or thread's."""
        self.runner, holdings = current_runner(), _holdings.get()
        if self not in holdings:
            _holdings.set((*[each for each in holdings if each.is_held], self))

    def give_back(self) -> None:
        """It needs what it has borrowed no more."""
        for lender in self.lenders:
            lender.borrowers.discard(self)
            if (release := lender.when_free) and not any(lender.borrowers):
                release()

    @property
    def is_held(self) -> bool:
        return not self.is_over and self.permit() is not None

    def is_between_items(self) -> bool:
        """Whether it is a generator's that is not running here."""
        is_running_here = self.stream_frame is not None and is_running(self.stream_frame)
        return self.form is Form.GENERATOR and not is_running_here

    def is_surely_its_runners(self) -> bool:
        """Ask this on that runner, or in a task that it awaits."""
        if self.form is Form.PERMIT and not self.is_kept:
            self.is_kept = is_kept_by(self.runner, self.permit)
        return self.form is not Form.PERMIT or self.is_kept


class _Need(NamedTuple):
    limit: Limit
    slots: int


class Nest:
    """One call that has slots among its limits, from when it asks until it is admitted."""

    def __init__(self, tier: Tier, call: Call, cost: Cost, in_force: InForce) -> None:
        self.call, self.cost, self.holding = call, cost, Holding(asking_for.get())
        asking_for.set(Form.PERMIT)
        self._tier, self._in_force, store = tier, in_force, tier.gate.backend.address
        limits = tier.gate.counts.limits
        self._counts = {
            i: (store, limits[i].identity, call.keys[i]) for i in tier.policy.slot_limits
        }
        self.needs: dict[Hashable, _Need] = {}
        self.stuck: list[Holding] = []  # which cannot be released while it waits

    def enter(self) -> None:
        """Borrow what can be borrowed, and change `call` and `cost` to ask for the rest.

        Raises:
            Deadlock: The rest can never come free.
        """
        around = [each for each in _holdings.get() if each.is_held]
        if around:
            runner = current_runner()
            mine = [h for h in around if h.runner == runner and h.is_surely_its_runners()]
            self._borrow(mine)
            paused = [each for each in mine if each.paused_frame and each.is_between_items()]
            self.stuck = [each for each in mine if each not in paused]
            if paused and _lacking(self._needs(), _held_by(mine)):
                self.stuck += _kept_generators(paused)
            above = [h for h in around if h.form is not Form.GENERATOR and awaits_us(h.runner)]
            self.stuck += [each for each in above if each.is_surely_its_runners()]
        costs, terms = self.call.costs, self.call.terms
        if terms.waits and not any(costs[index] for index in self._counts):
            self.call = self.call.with_terms(terms._replace(passes_stalled=True))
        elif terms.waits and self.stuck:
            self.needs = self._needs()
            if any(count in each.own for each in self.stuck for count in self.needs):
                self.call = self.call.with_terms(terms._replace(priority=MOST_URGENT))
            if terms.max_wait >= FOREVER:
                _waits.add(self)

    def admitted(self, permit: object, taken: Iterable[int]) -> None:
        """`taken` has the indexes of the limits under which it has got slots."""
        _waits.remove(self)
        holding = self.holding
        for index in filter(self._counts.__contains__, taken):
            count, slots = self._counts[index], self.call.costs[index]
            holding.own[count], holding.usable[count] = slots, slots + holding.usable.get(count, 0)
        holding.permit = ref(permit)
        holding.move_here()

    def abandon(self) -> None:
        _waits.remove(self)
        self.holding.is_over = True
        self.holding.give_back()

    def _needs(self) -> dict[Hashable, _Need]:
        """Each is under the most slots that its limit has, now or once a temporary change ends."""
        periods = self._in_force.from_now_on(self._in_force.known(self._tier, self.call.keys))
        versions = zip(*(each.tier.policy.limits for each in periods), strict=True)
        limits = [max(each, key=attrgetter("strategy.capacity")) for each in versions]
        costs = self.call.costs
        return {c: _Need(limits[i], costs[i]) for i, c in self._counts.items() if costs[i]}

    def _borrow(self, mine: list[Holding]) -> None:
        holding, call, costs = self.holding, self.call, list(self.call.costs)
        if holding.form is Form.PERMIT:
            return
        if holding.form is Form.GENERATOR:
            mine = [h for h in mine if not (h.is_between_items() or any(h.borrowers))]
        if not call.terms.waits:  # It cannot hang, so a permit is left to itself.
            mine = [each for each in mine if each.form is not Form.PERMIT]
        for index, count in self._counts.items():
            lender = max(mine, key=lambda each: each.usable.get(count, 0), default=None)
            if lender and costs[index] and count in lender.usable:
                holding.lenders.append(lender)
                lender.borrowers.add(holding)
                holding.usable[count] = lender.usable[count]
                costs[index] = max(costs[index] - lender.usable[count], 0)
        if holding.lenders:
            self.call = replace(call, costs=tuple(costs))
            self.cost = dict(zip(self._tier.policy.strategies, costs, strict=True))


class _Waits:
    """This process's calls that hold slots, and would wait for more without end."""

    def __init__(self) -> None:
        self._start_afresh()
        restart_after_fork(self)

    def add(self, nest: Nest) -> None:
        """Suppose that every other holder ends, and then each of these that finds room."""
        self._nests.add(nest)
        waiting = self._nests.copy()
        while nest in waiting:
            held = _held_by({holding for each in waiting for holding in each.stuck})
            blocked = {each for each in waiting if _lacking(each.needs, held)}
            if blocked == waiting and (need := _lacking(nest.needs, held)):
                raise Deadlock(
                    f"this call would wait for ever: it needs {need.slots} of the "
                    f"{need.limit.strategy.capacity} slots of limit {need.limit.name!r}, and too "
                    "many are held by callers that are themselves waiting, its own among them. Use "
                    "throttle() in the same task or thread, which shares the slots that it is in; "
                    f"or take enough at the start; or give it cost={{{need.limit.name!r}: 0}}"
                )
            waiting = blocked

    def remove(self, nest: Nest) -> None:
        self._nests.discard(nest)

    def _start_afresh(self) -> None:
        self._nests: set[Nest] = set()
        _holdings.set(())  # A forked child does not hold its parent's slots.


_waits = _Waits()


def _held_by(holdings: Iterable[Holding]) -> Counter[Hashable]:
    return sum((Counter(each.own) for each in holdings if each.is_held), Counter())


def _lacking(needs: dict[Hashable, _Need], held: Counter[Hashable]) -> _Need | None:
    for count, need in needs.items():
        if 0 < need.limit.strategy.capacity < held[count] + need.slots:
            return need
    return None


def _kept_generators(paused: list[Holding]) -> list[Holding]:
    """Those whose generators only the running task's variables refer to, so nobody will close."""
    by_frame = {each.paused_frame: each for each in paused}
    return [by_frame[frame] for frame in kept_async_generators() if frame in by_frame]
