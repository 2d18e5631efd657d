"""The circuit breaker: which nodes are down, and when to try one again."""

import logging
import threading
from dataclasses import dataclass
from time import monotonic

from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.weak_set import WeakSet
from distlimit_async.backends.base import Listener
from distlimit_async.errors import BackendUnavailable

_PROBE_EVERY = 0.25

_log = logging.getLogger("distlimit_async")


@dataclass
class _Outage:
    reason: str
    next_probe: float | None = None  # None while calls still go through


class Breaker:
    """One failure is an outage, but calls still try: it may have been a single bad connection.
    A second in a row opens the circuit. Calls then fail at once, but for one probe at a time.
    """

    def __init__(self, listeners: WeakSet[Listener], timeout: float, store: str) -> None:
        self._store = store  # its name, for the log
        self.down: dict[str, _Outage] = {}
        self._listeners = listeners
        self._timeout = timeout
        self._since = 0.0
        self._start_afresh()
        restart_after_fork(self)

    def admit(self, node: str) -> None:
        """Raise, unless a call may go to this node."""
        with self._lock:
            outage = self.down.get(node)
            if outage is None or outage.next_probe is None:
                return
            if monotonic() < outage.next_probe:
                raise BackendUnavailable(outage.reason)
            outage.next_probe = monotonic() + self._timeout + _PROBE_EVERY

    def is_open(self, node: str) -> bool:
        outage = self.down.get(node)
        return outage is not None and outage.next_probe is not None

    def failed(self, node: str, reason: str) -> None:
        with self._lock:
            first = not self.down
            again = node in self.down
            self.down[node] = _Outage(reason, monotonic() + _PROBE_EVERY if again else None)
        if first:
            self._since = monotonic()
            _log.warning("outage: %s", reason)
            for listener in self._listeners:
                listener.outage_started(reason)

    def recovered(self, node: str) -> None:
        with self._lock:
            over = self.down.pop(node, None) and not self.down
        if over:
            seconds = monotonic() - self._since
            _log.warning("outage over: %s answers again after %.1f s", self._store, seconds)
            for listener in self._listeners:
                listener.outage_ended(seconds)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
