"""Makes a limiter's tiers, and keeps them ready, because a service may ask for one per request."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from distlimit_async._core.cache import Cache
from distlimit_async._core.policy import Amounts, Limits, Policy
from distlimit_async._engine.gate import Gate, OutageMode
from distlimit_async._engine.options import Options
from distlimit_async._engine.reporter import Reporter
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.counts import Counts
from distlimit_async.calls import Limit
from distlimit_async.strategies import Strategy

_MOST_TIERS = 32_768  # Each customer may have a cycle and an amount of their own.


class Tiers:
    def __init__(
        self,
        options: Options,
        on_outage: OutageMode,
        prepare: Callable[[Sequence[Limit]], Counts],
    ) -> None:
        self._options, self._on_outage, self._prepare = options, on_outage, prepare
        self._cache: Cache[Tier] = Cache(_MOST_TIERS)
        self.is_parted = False

    def part_from_live_counts(self) -> None:
        """From now on, a shadow's new tiers count under a name of their own."""
        self.is_parted, self._cache = True, Cache(_MOST_TIERS)

    def for_policy(self, policy: Policy) -> Tier:
        options, stored = self._options, policy.limits
        if self.is_parted:
            stored = in_shadow(stored)
        gate = Gate(policy, options.backend, self._prepare(stored), self._on_outage)
        reporter = Reporter(policy.limits, options.observers, options.warn_at)
        return Tier(policy, gate, reporter, options.backend.register(stored[0].namespace))

    def new(self, limits: Limits) -> Tier:
        return self.for_policy(Policy(self._options.name, limits, self._options.strategy))

    def with_limits(self, limits: Limits) -> Tier:
        identity = _identity(limits)
        return self._cache.get(identity) or self._cache.add(identity, self.new(limits))

    def with_amounts(self, parent: Tier, amounts: Amounts) -> Tier:
        identity: tuple[object, ...] = (parent,)
        if type(amounts) is dict or isinstance(amounts, Mapping):
            for name, amount in amounts.items():
                identity += name, amount, type(amount)  # as True == 1, but is no amount
        else:
            identity += amounts, type(amounts)
        try:
            tier = self._cache.get(identity)
        except TypeError:  # What cannot be hashed is refused below.
            tier = None
        if tier is not None:
            return tier
        tier = self.for_policy(parent.policy.with_amounts(amounts))
        if not isinstance(amounts, Mapping):
            amounts = dict.fromkeys(parent.policy.strategies, amounts)
        return self._cache.add(identity, replace(tier, amounts=dict(amounts)))


def in_shadow(limits: Sequence[Limit]) -> tuple[Limit, ...]:
    """As a shadow counts them, if it has a live twin."""
    return tuple(each._replace(namespace=f"{each.namespace} (shadow)") for each in limits)


def _identity(limits: object) -> Hashable:
    """A value that is equal for equal limits. What is not valid gets one that no tier has."""
    if isinstance(limits, str):
        return limits
    if isinstance(limits, Strategy):
        return type(limits), limits._identity(), repr(limits.options)
    if isinstance(limits, list | tuple):
        return list, *map(_identity, limits)
    if isinstance(limits, Mapping):
        return dict, *limits, *map(_identity, limits.values())
    return None
