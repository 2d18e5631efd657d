"""What the metrics observers share: which event moves which figure. No key or tenant is a label."""

from _thread import RLock
from abc import abstractmethod
from collections.abc import Iterable

from distlimit_async._core.forks import restart_after_fork
from distlimit_async._engine.reporter import Meter
from distlimit_async.decision import Decision
from distlimit_async.events import (
    Decided,
    Event,
    LeaseLost,
    OutageEnded,
    OutageStarted,
    Queued,
    SlotEvent,
    SlotsTaken,
    Waited,
)

WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
BACKEND_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)

DECISIONS = "Calls decided, by limiter, limit and outcome."
WAIT = "How long calls waited for their turn, of those that had to."
BACKEND = "How long the backend took over a call's first answer."
WAITERS = "Calls that are waiting for their turn."
QUEUE_LENGTH = "Calls that are waiting for their turn, by priority."
QUEUE_TIME = "How long calls waited for their turn, by priority."
SLOTS = "Slots that this process holds, by limiter and limit."
LEASES_LOST = "Leases that ended without being released."
OUTAGE = "1 while the limiter's backend is unavailable, else 0."

_OUTCOMES = "allowed", "denied", "blocked", "shadowed", "degraded_allowed", "degraded_denied"


def _outcome(decision: Decision) -> str:
    if decision.degraded:
        return "degraded_allowed" if decision else "degraded_denied"
    if decision.allowed:
        return "shadowed" if decision.shadowed else "allowed"
    return "blocked" if decision.blocked else "denied"


class MetricsObserver(Meter):
    """Turns events into measurements. One can serve any number of limiters."""

    def __init__(self) -> None:
        self._needs_events = type(self).__call__ is not MetricsObserver.__call__
        self._down: dict[str, bool] = {}
        self._started: set[tuple[str, str]] = set()
        self._start_afresh()
        restart_after_fork(self)

    def __call__(self, event: Event) -> None:
        limiter = event.limiter
        if limiter not in self._down:  # Another observer passes its events on to this one.
            self._start_series(limiter, event.decision.limits if isinstance(event, Decided) else ())
        if isinstance(event, Decided):
            decision = event.decision
            self._decided(limiter, decision.limit_name, _outcome(decision), event.backend_seconds)
        elif isinstance(event, Queued):
            self._add_waiters(limiter, 1)
            self._add_to_queue(limiter, event.priority, 1)
        elif isinstance(event, Waited):
            self._add_waiters(limiter, -1)
            self._add_to_queue(limiter, event.priority, -1)
            outcome = "admitted" if event.admitted else "abandoned"
            self._waited(limiter, event.priority, outcome, event.seconds)
        elif isinstance(event, SlotEvent):
            change = event.slots if isinstance(event, SlotsTaken) else -event.slots
            self._add_slots(limiter, event.limit_name, change, lost=isinstance(event, LeaseLost))
        elif isinstance(event, OutageStarted | OutageEnded):
            # Limiters of one name each report an outage, and a new one may see only its end.
            with self._lock:
                was, self._down[limiter] = self._down[limiter], isinstance(event, OutageStarted)
                self._add_outage(limiter, self._down[limiter] - was)

    def _start_series(self, limiter: str, limits: Iterable[str]) -> None:
        """A limiter calls this as it is made. A series that began at 1 would show no first rise."""
        self._down.setdefault(limiter, False)
        self._add_waiters(limiter, 0)
        self._add_outage(limiter, 0)
        for limit in limits:
            if (limiter, limit) not in self._started:
                self._started.add((limiter, limit))
                for outcome in _OUTCOMES:
                    self._start_decisions(limiter, limit, outcome)

    @abstractmethod
    def _start_decisions(self, limiter: str, limit: str, outcome: str) -> None: ...

    @abstractmethod
    def _waited(self, limiter: str, priority: int, outcome: str, seconds: float) -> None: ...

    @abstractmethod
    def _add_waiters(self, limiter: str, change: int) -> None: ...

    @abstractmethod
    def _add_to_queue(self, limiter: str, priority: int, change: int) -> None: ...

    @abstractmethod
    def _add_slots(self, limiter: str, limit: str, change: int, lost: bool) -> None: ...

    @abstractmethod
    def _add_outage(self, limiter: str, change: int) -> None: ...

    def _start_afresh(self) -> None:
        self._lock = RLock()
