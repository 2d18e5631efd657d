"""What the two limiters have in common: everything that never waits."""

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Self, cast

from distlimit_async._core.policy import Amounts, Limits, Policy, StrategyFactory, checked_name
from distlimit_async._core.weak_set import WeakSet
from distlimit_async._engine.engine import Engine
from distlimit_async._engine.gate import OnOutage
from distlimit_async._engine.options import Options
from distlimit_async._engine.thresholds import WarnAt, check_names, checked_shares
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.base import Backend
from distlimit_async.backends.memory import MemoryBackend
from distlimit_async.events import Observer, checked_observers
from distlimit_async.strategies import SlidingWindowLog, Strategy
from distlimit_async.units import Duration, amount, microseconds

every_limiter: "WeakSet[BaseLimiter]" = WeakSet()  # for testing.isolated


class BaseLimiter:
    """A limiter's options and limits. `AsyncLimiter` describes the arguments."""

    _engine_type = Engine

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
                "backend must be made with MemoryBackend(), RedisBackend(url) or "
                "backend_from_url(url), not be "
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
        engine = self._engine_type(options)
        self._set_up(engine, engine.tiers.new(limits))
        check_names(options.warn_at, self._policy.strategies)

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
        self._set_up(self._engine, self._engine.tiers.for_policy(state["_tier"]))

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

        It is cheap enough to call for each request. A `burst` keeps its ratio to the limit.

        Args:
            amounts: By limit name, or a bare number where there is one limit. `math.inf` is
                counted and never denies. 0 denies every call that costs anything there.

        Raises:
            TypeError, ValueError: An amount is not valid, or names no limit.

        Example:
            pro = free.with_amounts({"quota": 50_000})
        """
        return self._with_tier(self._engine.tiers.with_amounts(self._tier, amounts))

    def update(self, limits: Limits) -> None:
        """Change this limiter's limits while it runs. Its waiters are judged again.

        A new rate counts from each key's last write, not from now.

        Args:
            limits: As for the constructor.

        Raises:
            TypeError, ValueError: A limit is not valid. The old limits then stay.
        """
        self._tier = self._engine.tiers.new(limits)
        self._engine.scheduler.limits_changed()

    @property
    def _policy(self) -> Policy:
        return self._tier.policy

    def _with_tier(self, tier: Tier) -> Self:
        limiter = object.__new__(type(self))
        limiter._set_up(self._engine, tier)
        return limiter

    def _set_up(self, engine: Engine, tier: Tier) -> None:
        self._engine, self._tier = engine, tier
        every_limiter.add(self)
