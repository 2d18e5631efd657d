"""Counts in a customer's own cycle: under a tier's calendar limit, in another zone or anchor."""

from collections.abc import Mapping

from distlimit_async._core.policy import Limits
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.listing import Kind
from distlimit_async.strategies import CalendarWindow
from distlimit_async.strategies.special_amounts import SpecialAmount, amount_of, with_amount


class Cycles:
    """A tier's calendar limits, and the kinds of count that differ from them only in cycle."""

    def __init__(self, tier: Tier) -> None:
        self._policy, counts = tier.policy, tier.gate.counts
        self._windows: dict[str, CalendarWindow] = {}
        self._by_unit: dict[Kind, tuple[str, Kind]] = {}
        for limit in counts.limits:
            strategy = limit.strategy
            counter = strategy.counter if isinstance(strategy, SpecialAmount) else strategy
            if isinstance(counter, CalendarWindow):
                self._windows[limit.name], kind = counter, counts.kind_of(limit)
                self._by_unit[_without_cycle(kind)] = limit.name, kind

    @property
    def names(self) -> list[str]:
        return [*self._windows]

    def __bool__(self) -> bool:
        return bool(self._windows)

    def usual(self, kind: Kind) -> Kind:
        """The tier's own kind, if this is that in some cycle."""
        _, own = self._by_unit.get(_without_cycle(kind), ("", kind))
        return own

    def limit_of(self, kind: Kind | None) -> str | None:
        """The name of the limit, if this kind is of that in another cycle."""
        name, own = self._by_unit.get(_without_cycle(kind), (None, kind)) if kind else (None, None)
        return None if kind == own else name

    def limits_in(self, shapes: Mapping[str, str]) -> Limits:
        """The tier's limits, with those that are named in the cycles of these shapes."""
        limits = dict(self._policy.strategies)
        for name, shape in shapes.items():
            limits[name] = with_amount(self._windows[name].in_shape(shape), amount_of(limits[name]))
        return limits if self._policy.named else [*limits.values()]


def _without_cycle(kind: Kind) -> Kind:
    return kind._replace(shape="-".join(kind.shape.split("-")[:2]))
