"""An observer that keeps Prometheus metrics."""

import threading
from weakref import WeakKeyDictionary

from distlimit_async.integrations import _metrics
from distlimit_async.integrations._extras import needs_extra

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

__all__ = ["PrometheusObserver"]


class _Instruments:
    def __init__(self) -> None:
        self.decisions = Counter(
            "distlimit_decisions",
            _metrics.DECISIONS,
            ["limiter", "limit", "outcome"],
            registry=None,
        )
        self.wait = Histogram(
            "distlimit_wait_seconds",
            _metrics.WAIT,
            ["limiter", "outcome"],
            buckets=_metrics.WAIT_BUCKETS,
            registry=None,
        )
        self.backend = Histogram(
            "distlimit_backend_seconds",
            _metrics.BACKEND,
            ["limiter"],
            buckets=_metrics.BACKEND_BUCKETS,
            registry=None,
        )
        self.waiters = Gauge(
            "distlimit_waiters",
            _metrics.WAITERS,
            ["limiter"],
            multiprocess_mode="livesum",
            registry=None,
        )
        self.queue_length = Gauge(
            "distlimit_queue_length",
            _metrics.QUEUE_LENGTH,
            ["limiter", "priority"],
            multiprocess_mode="livesum",
            registry=None,
        )
        self.queue_time = Histogram(
            "distlimit_queue_seconds",
            _metrics.QUEUE_TIME,
            ["limiter", "priority", "outcome"],
            buckets=_metrics.WAIT_BUCKETS,
            registry=None,
        )
        self.slots = Gauge(
            "distlimit_slots_held",
            _metrics.SLOTS,
            ["limiter", "limit"],
            multiprocess_mode="livesum",
            registry=None,
        )
        self.leases_lost = Counter(
            "distlimit_leases_lost", _metrics.LEASES_LOST, ["limiter", "limit"], registry=None
        )
        self.outage = Gauge(
            "distlimit_outage",
            _metrics.OUTAGE,
            ["limiter"],
            multiprocess_mode="livemax",
            registry=None,
        )


# A registry takes each name once, so the observers on it share their instruments.
_by_registry: WeakKeyDictionary[CollectorRegistry, _Instruments] = WeakKeyDictionary()
_registering = threading.Lock()


class PrometheusObserver(_metrics.MetricsObserver):
    """Counts decisions, waits, backend time, waiters, slots and outages.

    Args:
        registry: Where the metrics are registered. Several observers may share one.

    Raises:
        TypeError: `registry` is not a `CollectorRegistry`.

    Example:
        limiter = AsyncLimiter("100/minute", observers=[PrometheusObserver()])
    """

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        if not isinstance(registry, CollectorRegistry):
            raise TypeError(f"registry must be a CollectorRegistry, not {registry!r}")
        super().__init__()
        with _registering:
            if registry not in _by_registry:
                instruments = _Instruments()
                for instrument in vars(instruments).values():
                    registry.register(instrument)
                _by_registry[registry] = instruments
        self._registry, self._instruments = registry, _by_registry[registry]
        # To look labels up takes longer than a decision, so each series is looked up once.
        self._series: dict[tuple[str, str, str], tuple[Counter, Histogram]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """In another process it counts in that process's default registry."""
        if self._registry is not REGISTRY:
            raise TypeError("a PrometheusObserver can be pickled only on the default registry")
        return type(self), ()

    def _start_decisions(self, limiter: str, limit: str, outcome: str) -> None:
        self._instruments.decisions.labels(limiter, limit, outcome)

    def _decided(self, limiter: str, limit: str, outcome: str, seconds: float | None) -> None:
        try:
            decisions, backend = self._series[limiter, limit, outcome]
        except KeyError:
            decisions = self._instruments.decisions.labels(limiter, limit, outcome)
            backend = self._instruments.backend.labels(limiter)
            self._series[limiter, limit, outcome] = decisions, backend
        decisions.inc()
        if seconds is not None:
            backend.observe(seconds)

    def _waited(self, limiter: str, priority: int, outcome: str, seconds: float) -> None:
        self._instruments.wait.labels(limiter, outcome).observe(seconds)
        self._instruments.queue_time.labels(limiter, priority, outcome).observe(seconds)

    def _add_to_queue(self, limiter: str, priority: int, change: int) -> None:
        self._instruments.queue_length.labels(limiter, priority).inc(change)

    def _add_waiters(self, limiter: str, change: int) -> None:
        self._instruments.waiters.labels(limiter).inc(change)

    def _add_slots(self, limiter: str, limit: str, change: int, lost: bool) -> None:
        self._instruments.slots.labels(limiter, limit).inc(change)
        self._instruments.leases_lost.labels(limiter, limit).inc(lost)

    def _add_outage(self, limiter: str, change: int) -> None:
        gauge = self._instruments.outage.labels(limiter)
        if change:
            gauge.set(change > 0)
