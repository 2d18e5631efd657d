"""An observer that records OpenTelemetry metrics."""

from distlimit_async.integrations import _metrics
from distlimit_async.integrations._extras import needs_extra

with needs_extra("otel"):
    from opentelemetry.metrics import MeterProvider, get_meter

__all__ = ["OpenTelemetryObserver"]


class OpenTelemetryObserver(_metrics.MetricsObserver):
    """Records decisions, waits, backend time, waiters, slots and outages.

    Args:
        meter_provider: Left out, the global one, which may be set later.

    Raises:
        TypeError: `meter_provider` is not a `MeterProvider`.

    Example:
        limiter = AsyncLimiter("100/minute", observers=[OpenTelemetryObserver()])
    """

    def __init__(self, meter_provider: MeterProvider | None = None) -> None:
        if not isinstance(meter_provider, MeterProvider | None):
            raise TypeError(f"meter_provider must be a MeterProvider, not {meter_provider!r}")
        super().__init__()
        self._provider = meter_provider
        meter = get_meter("distlimit_async", meter_provider=meter_provider)
        self._decisions = meter.create_counter("distlimit.decisions", "{call}", _metrics.DECISIONS)
        self._wait = meter.create_histogram(
            "distlimit.wait.duration",
            "s",
            _metrics.WAIT,
            explicit_bucket_boundaries_advisory=_metrics.WAIT_BUCKETS,
        )
        self._backend = meter.create_histogram(
            "distlimit.backend.duration",
            "s",
            _metrics.BACKEND,
            explicit_bucket_boundaries_advisory=_metrics.BACKEND_BUCKETS,
        )
        self._waiters = meter.create_up_down_counter(
            "distlimit.waiters", "{call}", _metrics.WAITERS
        )
        self._queue_length = meter.create_up_down_counter(
            "distlimit.queue.length", "{call}", _metrics.QUEUE_LENGTH
        )
        self._queue_time = meter.create_histogram(
            "distlimit.queue.duration",
            "s",
            _metrics.QUEUE_TIME,
            explicit_bucket_boundaries_advisory=_metrics.WAIT_BUCKETS,
        )
        self._slots = meter.create_up_down_counter("distlimit.slots.held", "{slot}", _metrics.SLOTS)
        self._leases_lost = meter.create_counter(
            "distlimit.leases.lost", "{lease}", _metrics.LEASES_LOST
        )
        # Not a gauge, which is exported only in the interval in which it was set.
        self._outage = meter.create_up_down_counter("distlimit.outage", "{outage}", _metrics.OUTAGE)

    def __reduce__(self) -> tuple[object, ...]:
        """In another process it records to that process's global provider."""
        if self._provider is not None:
            raise TypeError("an OpenTelemetryObserver can be pickled only on the global provider")
        return type(self), ()

    def _start_decisions(self, limiter: str, limit: str, outcome: str) -> None:
        self._decisions.add(0, {"limiter": limiter, "limit": limit, "outcome": outcome})

    def _decided(self, limiter: str, limit: str, outcome: str, seconds: float | None) -> None:
        self._decisions.add(1, {"limiter": limiter, "limit": limit, "outcome": outcome})
        if seconds is not None:
            self._backend.record(seconds, {"limiter": limiter})

    def _waited(self, limiter: str, priority: int, outcome: str, seconds: float) -> None:
        self._wait.record(seconds, {"limiter": limiter, "outcome": outcome})
        labels: dict[str, str | int] = {
            "limiter": limiter,
            "priority": priority,
            "outcome": outcome,
        }
        self._queue_time.record(seconds, labels)

    def _add_to_queue(self, limiter: str, priority: int, change: int) -> None:
        self._queue_length.add(change, {"limiter": limiter, "priority": priority})

    def _add_waiters(self, limiter: str, change: int) -> None:
        self._waiters.add(change, {"limiter": limiter})

    def _add_slots(self, limiter: str, limit: str, change: int, lost: bool) -> None:
        self._slots.add(change, {"limiter": limiter, "limit": limit})
        self._leases_lost.add(int(lost), {"limiter": limiter, "limit": limit})

    def _add_outage(self, limiter: str, change: int) -> None:
        self._outage.add(change, {"limiter": limiter})
