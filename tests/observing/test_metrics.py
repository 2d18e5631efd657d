"""Both observers, judged by what the real libraries export."""

import asyncio
import os
import pickle
import subprocess
import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from distlimit_async import AsyncLimiter, Concurrency, MemoryBackend, RedisBackend
from distlimit_async.events import OutageEnded
from distlimit_async.integrations.otel import OpenTelemetryObserver
from distlimit_async.integrations.prometheus import PrometheusObserver
from tests.observing.steps import recover
from tests.support.servers import Server, until

COUNTERS = "decisions", "leases.lost"


def by_values(labels):
    order = ["limiter", "limit", "priority", "outcome"]
    return " ".join(str(labels[name]) for name in sorted(labels, key=order.index))


class Prometheus:
    def __init__(self):
        self.registry = CollectorRegistry()

    def observer(self):
        return PrometheusObserver(self.registry)

    def export(self):
        return generate_latest(self.registry).decode()

    def values(self, name):
        name = f"distlimit_{name}".replace(".", "_") + "_total" * (name in COUNTERS)
        families = text_string_to_metric_families(self.export())
        return {by_values(s.labels): s.value for f in families for s in f.samples if s.name == name}

    def timings(self, name):
        counts, sums = self.values(f"{name}_seconds_count"), self.values(f"{name}_seconds_sum")
        return {labels: (counts[labels], sums[labels]) for labels in counts}


class OpenTelemetry:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def observer(self):
        return OpenTelemetryObserver(self.provider)

    def export(self):
        return self.reader.get_metrics_data().to_json()

    def points(self, name):
        metrics = self.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        found = [metric for metric in metrics if metric.name == f"distlimit.{name}"]
        return {by_values(p.attributes): p for metric in found for p in metric.data.data_points}

    def values(self, name):
        return {labels: point.value for labels, point in self.points(name).items()}

    def timings(self, name):
        return {labels: (p.count, p.sum) for labels, p in self.points(f"{name}.duration").items()}


@pytest.fixture(params=[Prometheus, OpenTelemetry])
def metrics(request):
    return request.param()


def decisions(metrics):
    return {labels: count for labels, count in metrics.values("decisions").items() if count}


def test_each_count_starts_at_0_as_soon_as_there_is_a_limiter(metrics):
    api = AsyncLimiter({"user": "2/hour"}, name="api", observers=[metrics.observer()])
    api.update({"org": "9/hour"})
    started = metrics.values("decisions")
    assert [started[f"api {each}"] for each in ("user denied", "user allowed", "org blocked")] == [
        0
    ] * 3
    assert metrics.values("outage") == {"api": 0}


async def test_decisions_by_limiter_limit_and_outcome(metrics):
    limits = {"org": "9/hour", "user": "2/hour"}
    api = AsyncLimiter(limits, name="api", observers=[metrics.observer()])
    trial = AsyncLimiter("1/hour", name="trial", shadow=True, observers=[metrics.observer()])
    for _ in range(3):
        await api.try_acquire("private")
        await trial.try_acquire("private")
    await api.block({"org": "hidden"}, 60)
    await api.try_acquire("hidden")
    assert decisions(metrics) == {
        "api user allowed": 2,
        "api user denied": 1,
        "api org blocked": 1,
        "trial 1h allowed": 1,
        "trial 1h shadowed": 2,
    }
    count, seconds = metrics.timings("backend")["api"]
    assert count == 4 and seconds > 0
    assert metrics.values("waiters") == metrics.values("outage") == {"api": 0, "trial": 0}
    assert "private" not in metrics.export() and "hidden" not in metrics.export()


async def test_waiters_and_waiting_time(metrics, clock):
    backend = MemoryBackend(clock=clock)
    limiter = AsyncLimiter("1/minute", backend, name="api", observers=[metrics.observer()])
    await limiter.acquire()
    first, second = (asyncio.create_task(limiter.acquire()) for _ in range(2))
    await until(lambda: limiter.waiters == 2)
    assert metrics.values("waiters") == {"api": 2}
    clock.advance(60)
    await first
    assert metrics.values("waiters") == {"api": 1}
    clock.advance(5)
    second.cancel()
    await asyncio.wait([second])
    assert metrics.values("waiters") == {"api": 0}
    assert metrics.timings("wait") == {"api admitted": (1, 60), "api abandoned": (1, 65)}


async def test_queues_by_priority_and_never_by_tenant(metrics, clock):
    backend = MemoryBackend(clock=clock)
    limiter = AsyncLimiter("1/minute", backend, name="api", observers=[metrics.observer()])
    await limiter.acquire()
    *batch, urgent = (
        asyncio.create_task(limiter.acquire(priority=priority, tenant="private"))
        for priority in (-1, -1, 5)
    )
    await until(lambda: limiter.waiters == 3)
    lengths = "queue_length" if isinstance(metrics, Prometheus) else "queue.length"
    assert metrics.values(lengths) == {"api -1": 2, "api 5": 1}
    clock.advance(60)
    await urgent
    clock.advance(5)
    for task in batch:
        task.cancel()
    await asyncio.wait(batch)
    assert metrics.values(lengths) == {"api -1": 0, "api 5": 0}
    assert metrics.timings("queue") == {"api 5 admitted": (1, 60), "api -1 abandoned": (2, 130)}
    assert "private" not in metrics.export()


@pytest.mark.parametrize("kind", [PrometheusObserver, OpenTelemetryObserver])
def test_an_observer_on_the_global_registry_travels_in_a_pickle(kind):
    assert type(pickle.loads(pickle.dumps(kind()))) is kind


def test_an_observer_on_a_registry_of_its_own_does_not(metrics):
    with pytest.raises(TypeError, match="can be pickled only on the"):
        pickle.dumps(metrics.observer())


async def test_outage_state(metrics):
    options = {"name": "api", "observers": [metrics.observer()]}
    with Server() as server:
        async with RedisBackend(server.url, timeout=30) as backend:
            lenient = AsyncLimiter("9/hour", backend, on_outage="allow", **options)
            strict = AsyncLimiter("9/hour", backend, on_outage="deny", **options)
            server.stop()
            await lenient.try_acquire()
            await strict.try_acquire()
            assert decisions(metrics) == {
                "api 1h degraded_allowed": 1,
                "api 1h degraded_denied": 1,
            }
            assert metrics.values("outage") == metrics.values("outage") == {"api": 1}
            await recover(server, lenient)
            assert metrics.values("outage") == {"api": 0}


def test_the_end_of_an_outage_whose_start_was_missed(metrics):
    metrics.observer()(OutageEnded("api", 3))
    assert metrics.values("outage") == {"api": 0}


async def test_opentelemetry_buckets_are_in_seconds():
    metrics = OpenTelemetry()
    await AsyncLimiter("1/s", observers=[metrics.observer()]).acquire()
    assert metrics.points("backend.duration")["default"].explicit_bounds[0] == 0.0001


def test_prometheus_adds_up_worker_processes(tmp_path):
    worker = (
        "import asyncio, distlimit_async as d, distlimit_async.integrations.prometheus as p\n"
        "asyncio.run(d.AsyncLimiter('1/s', observers=[p.PrometheusObserver()]).acquire())"
    )
    for _ in range(2):
        environment = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", worker], env=environment, check=True)
    metrics = Prometheus()
    MultiProcessCollector(metrics.registry, str(tmp_path))
    assert decisions(metrics) == {"default 1s allowed": 2}
    assert metrics.values("waiters") == metrics.values("outage") == {"default": 0}


@pytest.mark.parametrize("observer", [PrometheusObserver, OpenTelemetryObserver])
def test_a_wrong_argument(observer):
    with pytest.raises(TypeError, match="not 'api'"):
        observer("api")


async def test_slots_in_use_and_lost_leases(metrics):
    limiter = AsyncLimiter(Concurrency(5), name="jobs", observers=[metrics.observer()])

    def figures():
        return [metrics.values(name)["jobs concurrent"] for name in ("slots.held", "leases.lost")]

    async with limiter.throttle("ann", cost=2):
        async with limiter.throttle("bob", cost=3):
            assert figures() == [5, 0]
            await limiter.reset("bob")
            assert figures() == [2, 1]
        assert figures() == [2, 1]
    assert figures() == [0, 1]


async def test_a_subclass_that_reads_events_gets_every_admission():
    class Logging(PrometheusObserver):
        def __call__(self, event):
            keys.append(event.key)
            super().__call__(event)

    keys, metrics = [], Prometheus()
    await AsyncLimiter("9/hour", name="api", observers=[Logging(metrics.registry)]).acquire("ada")
    assert (keys, decisions(metrics)) == (["ada"], {"api 1h allowed": 1})


async def test_metrics_that_fail_harm_no_call(metrics, monkeypatch, caplog):
    limiter = AsyncLimiter("9/hour", observers=[observer := metrics.observer()])
    monkeypatch.setattr(observer, "_decided", lambda *_: 1 / 0)
    assert await limiter.try_acquire()
    assert "failed on Allowed" in caplog.text
