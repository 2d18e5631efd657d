"""The usage that a provider has reported, below which a call's counts must not go."""

import logging
from collections.abc import Callable, Sequence

from distlimit_async._core.changes import Charged, Lower
from distlimit_async._engine.tier import Tier
from distlimit_async.errors import BackendUnavailable

_log = logging.getLogger("distlimit_async")


class Floors:
    """They can be applied any number of times, alone or in one step with a settlement."""

    times_applied = 0
    on_shortfall: Callable[[float], None] | None = None  # is given a share of a limit's capacity

    def __init__(self, tier: Tier, changes: list[Lower]) -> None:
        self._tier, self.changes = tier, changes

    async def apply(self) -> None:
        """An outage is logged, not raised."""
        try:
            self.enter(await self._tier.gate.counts.adjust(self.changes) if self.changes else [])
        except BackendUnavailable as outage:
            name = self._tier.reporter.name
            _log.warning("could not follow the provider of %r: %s", name, outage)

    def enter(self, results: Sequence[Charged]) -> None:
        self.times_applied += 1
        for change, charged in zip(self.changes, results, strict=True):
            self._tier.reporter.charged(change.index, change.key, charged.cost, charged.receipt)
            if charged.cost and self.on_shortfall:
                capacity = self._tier.policy.limits[change.index].strategy.capacity
                self.on_shortfall(charged.cost / capacity)
