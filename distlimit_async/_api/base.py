"""What the two limiters have in common: everything that never waits."""

import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeVar, cast

from distlimit_async._core.policy import Amounts, Limits, Policy, StrategyFactory, checked_name
from distlimit_async._core.updates import Update, updated
from distlimit_async._core.weak_set import WeakSet
from distlimit_async._engine.engine import Engine
from distlimit_async._engine.gate import OnOutage
from distlimit_async._engine.nesting import Form
from distlimit_async._engine.options import Options
from distlimit_async._engine.thresholds import WarnAt, check_names, checked_shares
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.base import Backend
from distlimit_async.backends.memory import MemoryBackend
from distlimit_async.events import Observer, checked_observers
from distlimit_async.strategies import SlidingWindowLog, Strategy
from distlimit_async.units import Duration, amount, microseconds

Function = TypeVar("Function", bound=Callable[..., Any])

every_limiter: "WeakSet[BaseLimiter]" = WeakSet()
isolations: list[Callable[[Engine], Engine]] = []  # Each may give a new engine's stand-in.


class _Plan(NamedTuple):
    """What a limiter from `with_amounts` is made of, so that it can follow an `update`."""

    parent: "BaseLimiter"
    amounts: Mapping[str, float]
    updates: Mapping[str, Strategy | None] = {}  # the limits that its own `update` has replaced

    def policy(self, parents: Policy, factory: StrategyFactory) -> Policy:
        amounts = self.amounts
        if len(parents.limits) == len(amounts) == 1 and not parents.named:
            amounts = dict(zip(parents.strategies, amounts.values(), strict=True))
        known = parents.strategies
        policy = parents.with_amounts({name: n for name, n in amounts.items() if name in known})
        updates = {name: each for name, each in self.updates.items() if each or name in known}
        return updated(policy, updates, factory)


class BaseLimiter:
    """A limiter's options and limits. `AsyncLimiter` describes the arguments."""

    _engine_type = Engine
    _plan: _Plan | None = None

    def __init__(
        self,
        limits: Limits,
        backend: Backend | None = None,
        *,
        name: str | None = None,
        strategy: StrategyFactory = SlidingWindowLog,
        max_wait: Duration = math.inf,
        max_waiters: int | None = None,
        on_outage: OnOutage = "raise",
        shadow: bool = False,
        observers: Iterable[Observer] = (),
        warn_at: WarnAt = None,
    ) -> None:
        if isinstance(limits, int | float):  # as aiolimiter takes them
            raise TypeError(
                f"limits must be like '{limits}/minute' or TokenBucket({limits}, 60), not {limits}"
            )
        if backend is not None and not isinstance(backend, Backend):
            raise TypeError(
                "backend must be an object such as backend_from_url(url) returns, not "
                f"{backend if isinstance(backend, type) else type(backend)}"  # a URL has a password
            )
        if backend is not None and name is None:
            raise ValueError("a limiter with a backend needs a name=, to keep its counts apart")
        if not callable(strategy):
            raise TypeError(f"strategy must be a class such as TokenBucket, not {strategy!r}")
        if not isinstance(shadow, bool):
            raise TypeError(f"shadow must be True or False, not {shadow!r}")
        options = Options(
            name="default" if name is None else checked_name("name", name),
            backend=backend or MemoryBackend(),
            strategy=strategy,
            max_wait=microseconds("max_wait", max_wait),
            max_waiters=None if max_waiters is None else amount("max_waiters", max_waiters, 0),
            on_outage=on_outage,
            shadow=shadow,
            observers=checked_observers(observers),
            warn_at=checked_shares(warn_at),
        )
        policy = Policy(options.name, limits, strategy)
        check_names(options.warn_at, policy.strategies)
        self._start(self._engine_type(options), policy)

    @property
    def name(self) -> str:
        """The namespace of the keys."""
        return self._engine.options.name

    @property
    def backend(self) -> Backend:
        """Where the counts are kept."""
        return self._engine.options.backend

    @property
    def limits(self) -> Mapping[str, Strategy]:
        """Each limit's strategy, by name."""
        return MappingProxyType(self._policy.strategies)

    @property
    def shadow(self) -> bool:
        """Whether every call is let through."""
        return self._engine.options.shadow

    @property
    def waiters(self) -> int:
        """How many calls are waiting in this process."""
        return self._engine.scheduler.size(self._policy)

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<{kind} {self.name!r} {self._policy.strategies} on {self.backend!r}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares the counts, and so does a pickle if its backend can be pickled."""
        return cast(dict[str, Any], super().__getstate__()) | {"_tier": self._policy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(self._engine, state["_tier"])

    def with_limits(self, limits: Limits) -> Self:
        """A limiter with other limits and the same name, backend and options: a tier.

        Args:
            limits: As for the constructor. A limit shares its count with this limiter's if the two
                have the same name and differ only in their amounts.

        Raises:
            TypeError, ValueError: A limit is not valid.
        """
        return self._with_tier(self._engine.tiers.with_limits(limits))

    def with_amounts(self, amounts: Amounts) -> Self:
        """A tier that changes only these amounts, and so shares every count: a plan.

        It is cheap enough to call for each request. A `burst` keeps its ratio to the limit. When
        this limiter is updated the plan follows, except in the amounts that it names.

        Args:
            amounts: By limit name, or a bare number where there is one limit. `math.inf` is
                counted and never denies. 0 denies every call that costs anything there.

        Raises:
            TypeError, ValueError: An amount is not valid, or names no limit.

        Example:
            pro = free.with_amounts({"quota": 50_000})
        """
        limiter = self._with_tier(self._engine.tiers.with_amounts(self._tier, amounts))
        limiter._plan = _Plan(self, limiter._tier.amounts)
        return limiter

    def update(self, limits: Update) -> None:
        """Change limits while the limiter runs. Its plans follow, and waiters are judged again.

        The limits that it does not name stay. A rate string keeps the algorithm of the limit that
        it replaces, and a new rate counts from each key's last write, not from now.

        Args:
            limits: A mapping by name, in which None removes a limit. Or limits with no names,
                which replace those of their periods; or all, if none has a name and there are
                at least as many.

        Raises:
            TypeError, ValueError: A limit is not valid, or it is not clear which it replaces. The
                old limits then stay.

        Example:
            limiter.update({"burst": "5/second"})
        """
        engine, old = self._engine, self._policy.strategies
        policies = {self: updated(self._policy, limits, engine.options.strategy)}
        plans = [each for each in every_limiter if each._plan and each._engine is engine]
        while due := [
            p for p in plans if p._plan and p._plan.parent in policies and p not in policies
        ]:
            for each in due:
                assert each._plan is not None
                policies[each] = each._plan.policy(
                    policies[each._plan.parent], engine.options.strategy
                )
        tiers = {policy: engine.tiers.for_policy(policy) for policy in set(policies.values())}
        if self._plan:
            new = policies[self].strategies
            updates = {
                name: new.get(name) for name in old | new if new.get(name) is not old.get(name)
            }
            self._plan = self._plan._replace(updates={**self._plan.updates, **updates})
        for limiter, policy in policies.items():
            limiter._tier = tiers[policy]
        engine.scheduler.limits_changed()

    @property
    def _policy(self) -> Policy:
        return self._tier.policy

    def _with_tier(self, tier: Tier) -> Self:
        limiter = object.__new__(type(self))
        limiter._set_up(self._engine, tier)
        return limiter

    def _for_a(self, form: Form, acquire: Function) -> Function:
        """`acquire`, as a throttle calls it."""
        if not self._tier.policy.slot_limits:
            return acquire
        return cast(Function, self._engine.asking_for(form, acquire))

    def _start(self, engine: Engine, policy: Policy) -> None:
        """Set up a limiter that may be its engine's first."""
        _part_shadows(engine)
        for stand_in in isolations:
            engine = stand_in(engine)
        _part_shadows(engine)
        self._set_up(engine, engine.tiers.for_policy(policy))

    def _set_up(self, engine: Engine, tier: Tier) -> None:
        self._engine, self._tier = engine, tier
        every_limiter.add(self)


def _part_shadows(engine: Engine) -> None:
    """A shadow that has a live twin counts apart, or each call would be charged twice."""
    twins = engine.twins()
    for shadow in [engine] * bool(twins) if engine.options.shadow else twins:
        if not shadow.tiers.is_parted:
            shadow.tiers.part_from_live_counts()
            for limiter in every_limiter:
                if limiter._engine is shadow:
                    limiter._tier = shadow.tiers.for_policy(limiter._policy)
