"""Calls that may go to any of several keys: whichever has room."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from distlimit_async._engine.engine import Engine
from distlimit_async._engine.gate import Unanswered
from distlimit_async._engine.in_force import Option, tier_behind
from distlimit_async._engine.nesting import Nest, asking_for
from distlimit_async._engine.permit import Permit
from distlimit_async._engine.terms import without_waiting
from distlimit_async._engine.tier import HasTier
from distlimit_async._engine.waiting.several import Race, time_to_fit
from distlimit_async._engine.waiting.wait import with_events
from distlimit_async._engine.waiting.waiter import Forked, Waiter, arrivals
from distlimit_async.calls import Answer, Call, Cost, Key
from distlimit_async.decision import Decision
from distlimit_async.errors import CostTooLarge, Deadlock
from distlimit_async.units import Duration

_MOST_CHOICES = 32


class AnyOf:
    """Stands for the key in `acquire`, `try_acquire`, `peek` and `throttle`: whichever has room.

    The first choice that fits is charged, and no other. If none does, `acquire` waits for whichever
    fits first. One that is blocked, or is too small for the cost, is passed over.

    Args:
        choices: 1 to 32 keys, or pairs of a tier and a key. A tier comes from the calling
            limiter's `with_amounts` or `with_limits`.

    Raises:
        TypeError, ValueError: There are none or too many, or one is of neither kind.

    Example:
        permit = await gpt.acquire(AnyOf("east", "west", (small, "north")))
        endpoint = endpoints[permit.key]
    """

    __slots__ = ("_choices",)

    def __init__(self, *choices: Key | tuple[HasTier, Key]) -> None:
        if not 1 <= len(choices) <= _MOST_CHOICES:
            raise ValueError(f"AnyOf needs 1 to {_MOST_CHOICES} choices, not {len(choices)}")
        self._choices: list[tuple[Any, Key]] = []
        for choice in choices:
            if isinstance(choice, str | Mapping):
                self._choices.append((None, choice))
            elif isinstance(choice, tuple) and len(choice) == 2 and hasattr(choice[0], "_tier"):
                self._choices.append(choice)
            else:
                hint = "; for several, write AnyOf(*choices)" if len(choices) == 1 else ""
                raise TypeError(
                    f"a choice must be a key, or a pair (tier, key), not {choice!r}{hint}"
                )

    def __repr__(self) -> str:
        shown = (key if tier is None else (tier, key) for tier, key in self._choices)
        return f"AnyOf({', '.join(map(repr, shown))})"


@dataclass(slots=True, eq=False)
class _Candidate(Option):
    """Its `call` is the one that does not wait."""

    limiter: HasTier = field(kw_only=True)
    # For an `acquire`: the call with its terms, and the user's cost less any borrowed slots.
    waiting: Call = field(init=False)
    cost: Cost = field(init=False)
    nest: Nest | None = field(default=None, init=False)


async def decide(
    engine: Engine, caller: HasTier, choices: AnyOf, cost: Cost, priority: int, write: bool
) -> Decision:
    """`try_acquire`, or without `write` `peek`."""
    candidates = _candidates(engine, caller, choices, cost, priority)
    for each in candidates if write else ():
        each.tier.policy.refuse_slots(
            "try_acquire", (i for i, n in enumerate(each.call.costs) if n)
        )
    chosen, answer = await _first_that_fits(engine, candidates, write)
    try:
        return engine.decide(chosen.tier, chosen.call, answer, is_peek=not write)
    except BaseException:  # An interrupt, such as Ctrl-C, must not leave it charged.
        tier_behind(chosen.call, chosen.tier).gate.undo(chosen.call, answer)
        raise


async def acquire(
    engine: Engine,
    caller: HasTier,
    choices: AnyOf,
    cost: Cost,
    terms: tuple[Duration | None, int, str | None, float],
) -> Permit:
    """`terms` are `max_wait`, `priority`, `tenant` and `weight`."""
    candidates, form, permit = (
        _candidates(engine, caller, choices, cost, terms[1]),
        asking_for.get(),
        None,
    )
    try:
        possible = []
        for each in candidates:
            own = engine.terms.read(each.tier.policy, each.call.key, *terms)
            each.call.tenant = terms[2]
            each.waiting, each.cost = each.call.with_terms(own), cost
            try:
                if each.tier.policy.slot_limits:
                    asking_for.set(form)
                    each.nest = nest = Nest(each.tier, each.waiting, cost, engine.in_force)
                    nest.enter()
                    each.waiting, each.cost = nest.call, nest.cost
                    each.call = nest.call.with_terms(without_waiting(nest.call.terms.priority))
                possible.append(each)
            except Deadlock:
                if each is candidates[-1] and not possible:
                    raise
        permit = await _acquire(engine, possible)
        return permit
    except Forked:
        asking_for.set(form)
        return await acquire(engine, caller, choices, cost, terms)
    finally:
        for each in candidates:
            if each.nest and not (permit and each.nest.holding.permit() is permit):
                each.nest.abandon()


async def _acquire(engine: Engine, candidates: list[_Candidate]) -> Permit:
    scheduler, arrival, clock = engine.scheduler, next(arrivals), engine.options.backend.clock
    if scheduler.waiters:
        await engine.wakeup_type.let_others_run()
    since, may_wait = clock.steady(), candidates[0].waiting.terms.waits
    free = [
        each
        for each in candidates
        if not (scheduler.waiters and scheduler.must_queue(each.tier.policy, each.waiting))
    ]
    seconds = None
    try:
        if free:
            chosen, answer = await _first_that_fits(engine, free, write=True, signs=True)
            if answer.allowed or not may_wait or isinstance(answer, Unanswered):
                try:
                    seconds = perf_counter() - chosen.call.began
                    return engine.admit(
                        chosen.tier, chosen.call, answer, chosen.nest, since, 0, seconds
                    )
                except BaseException:
                    tier_behind(chosen.call, chosen.tier).gate.undo(chosen.call, answer)
                    raise
            seconds = perf_counter() - chosen.call.began
    except CostTooLarge:
        if len(free) == len(candidates):
            raise

    entrants = [
        partial(Waiter, arrival, each.limiter, each.tier, each.waiting, each.cost, now=since)
        for each in candidates
    ]
    race, first = Race(scheduler, engine.wakeup_type(), entrants), candidates[0]
    try:
        answer = await with_events(first.tier, first.waiting, race.run())
        assert race.waiter is not None
        waiter, nest, waited = race.waiter, candidates[race.index].nest, clock.steady() - since
        return engine.admit(
            waiter.tier, waiter.sent, answer, nest, waiter.asked_at, waited, seconds
        )
    except BaseException:
        if race.waiter is not None:
            race.waiter.take_back()
        raise


def _candidates(
    engine: Engine, caller: HasTier, choices: AnyOf, cost: Cost, priority: int
) -> list[_Candidate]:
    """One that comes twice is kept once."""
    terms, found = without_waiting(priority), dict[object, _Candidate]()
    for limiter, key in choices._choices:
        if limiter is None:
            limiter = caller
        elif limiter._engine is not engine:
            raise ValueError(
                f"a choice's tier must come from this limiter's with_amounts or with_limits, and "
                f"{limiter!r} does not"
            )
        call = (tier := limiter._tier).policy.call(key, cost, terms)
        found.setdefault((tier.policy, call.keys), _Candidate(call, tier=tier, limiter=limiter))
    return [*found.values()]


async def _first_that_fits(
    engine: Engine, candidates: Sequence[_Candidate], write: bool, signs: bool = False
) -> tuple[_Candidate, Answer]:
    """Or, if none does, the one that will first. The store tries as many at once as it can."""
    denials: list[tuple[float, int, Answer]] = []
    too_large: list[CostTooLarge] = []
    for index, each in enumerate(candidates):
        if (answer := each.answer) is not None:
            answer = await engine.in_force.review(each.call, answer)
        else:
            along = [*_unhindered(engine, candidates[index:])] if write else []
            each.call.choices = along if len(along) > 1 else ()
            try:
                answer = await engine.ask(each.tier, each.call, write, signs)
            except CostTooLarge as error:
                too_large.append(error)
                continue
            each.call.choices = ()  # or it would refer to itself
            for other in along:
                if other.answer is answer and answer.allowed:
                    return other, answer
        if answer.allowed or (isinstance(answer, Unanswered) and answer.outage._may_have_run):
            return each, answer
        denials.append((time_to_fit(answer), index, answer))
    if not denials:
        raise max(too_large, key=lambda error: error.capacity)
    _, index, answer = min(denials)
    return candidates[index], answer


def _unhindered(engine: Engine, candidates: Sequence[_Candidate]) -> Iterator[_Candidate]:
    """The first ones, up to any that this process's own waiters are in the way of."""
    scheduler = engine.scheduler
    for each in candidates:
        if scheduler.waiters and scheduler.turns_away(each.tier.policy, each.call):
            return
        yield each
