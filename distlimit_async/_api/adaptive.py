"""Costs that follow load: slow endpoints cost more than quick ones."""

import copy
import math
import time
from _thread import RLock
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Protocol, Self

from distlimit_async.calls import Estimate
from distlimit_async.strategies import Strategy
from distlimit_async.units import FOREVER, SECOND, Duration, amount, microseconds


class HasLimits(Protocol):
    @property
    def limits(self) -> Mapping[str, Strategy]: ...


class AdaptiveCost:
    """A cost of one for each `unit` of time that an endpoint has lately taken.

    Pass it as the `cost` of `throttle` or of a server's integration, which then times the calls.
    It keeps an exponentially weighted moving average for each endpoint, in this process. An
    endpoint that it has not seen costs 1.

    Args:
        unit: The time that a cost of 1 pays for.
        smoothing: The weight of the newest call in the average, above 0 and up to 1.
        limit_name: The one limit that is charged by time, while the others count calls. Left
            out, every limit is charged by time.
        max_endpoints: The size of the table. The endpoint timed longest ago makes room.
        clock: What the calls are timed with.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """

    def __init__(
        self,
        unit: Duration = 0.01,
        *,
        smoothing: float = 0.2,
        limit_name: str | None = None,
        max_endpoints: int = 1000,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        if not 0 < (span := microseconds("unit", unit)) < FOREVER:
            raise ValueError(f"unit must be a finite time above 0, not {unit!r}")
        if not (isinstance(smoothing, int | float) and 0 < smoothing <= 1):
            raise ValueError(f"smoothing must be a number above 0, up to 1, not {smoothing!r}")
        if not callable(clock):
            raise TypeError(f"clock must be a function that returns seconds, not {clock!r}")
        self._unit = span / SECOND
        self.clock = clock
        self.endpoint: str | None = None
        self._smoothing = smoothing
        self._limit_name = limit_name
        self._max_endpoints = amount("max_endpoints", max_endpoints, 1)
        self._averages: OrderedDict[str, float] = OrderedDict()
        self._lock = RLock()

    def named(self, endpoint: str) -> Self:
        """The same table, with every call counted as `endpoint`."""
        if not (isinstance(endpoint, str) and endpoint):
            raise ValueError(f"an endpoint's name must be some text, not {endpoint!r}")
        view = copy.copy(self)
        view.endpoint = endpoint
        return view

    def cost(self, endpoint: str, limiter: HasLimits) -> int | dict[str, int]:
        """What a call of `endpoint` costs now: from 1 up to each capacity of `limiter`."""
        units = max(1, round(self._averages.get(endpoint, 0) / self._unit))
        limits = limiter.limits  # A cost of 0 would get past a suspended one, whose capacity is 0.
        if (name := self._limit_name) is not None:
            if name not in limits:
                raise ValueError(f"limit_name must be one of {list(limits)}, not {name!r}")
            return {name: Estimate(min(units, limits[name].capacity or 1))}
        costs: dict[str, int] = {  # A slow call is one slot.
            name: 1 if limit.is_leased else Estimate(min(units, limit.capacity or 1))
            for name, limit in limits.items()
        }
        return costs if len(costs) > 1 else costs.popitem()[1]

    def record(self, endpoint: str, seconds: float) -> None:
        """Add one call's time, in `seconds`, to the average of `endpoint`."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be finite and at least 0, not {seconds!r}")
        with self._lock:
            average = self._averages.get(endpoint, seconds)
            self._averages[endpoint] = average + self._smoothing * (seconds - average)
            self._averages.move_to_end(endpoint)
            if len(self._averages) > self._max_endpoints:
                self._averages.popitem(last=False)

    def record_since(self, endpoint: str, started: float) -> None:
        """Record a call of `endpoint` that began when `clock` read `started`, and ends now."""
        self.record(endpoint, max(0, self.clock() - started))

    @property
    def averages(self) -> dict[str, float]:
        """A copy of the table: each endpoint's average time in seconds."""
        with self._lock:
            return dict(self._averages)

    def __contains__(self, endpoint: object) -> bool:
        return endpoint in self._averages

    def __repr__(self) -> str:
        return f"<AdaptiveCost of 1 per {self._unit:g} s, {len(self._averages)} endpoints>"
