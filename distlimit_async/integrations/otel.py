"""An observer that records OpenTelemetry metrics."""

from opentelemetry.metrics import MeterProvider, get_meter

from distlimit_async.integrations import _metrics

__all__ = ["OpenTelemetryObserver"]


class OpenTelemetryObserver(_metrics.MetricsObserver):
    """Records decisions, waits, backend time, waiters and outages. Pass it in `observers`.

    Args:
        meter_provider: Left out, the global one, which may be set later.
    """

    def __init__(self, meter_provider: MeterProvider | None = None) -> None:
        if not isinstance(meter_provider, MeterProvider | None):
            raise TypeError(f"meter_provider must be a MeterProvider, not {meter_provider!r}")
        super().__init__()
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
        # Not a gauge, which is exported only in the interval in which it was set.
        self._outage = meter.create_up_down_counter("distlimit.outage", "{outage}", _metrics.OUTAGE)

    def _decided(self, limiter: str, limit: str, outcome: str) -> None:
        self._decisions.add(1, {"limiter": limiter, "limit": limit, "outcome": outcome})

    def _answered(self, limiter: str, seconds: float) -> None:
        self._backend.record(seconds, {"limiter": limiter})

    def _waited(self, limiter: str, outcome: str, seconds: float) -> None:
        self._wait.record(seconds, {"limiter": limiter, "outcome": outcome})

    def _add_waiters(self, limiter: str, change: int) -> None:
        self._waiters.add(change, {"limiter": limiter})

    def _add_outage(self, limiter: str, change: int) -> None:
        self._outage.add(change, {"limiter": limiter})
