"""The circuit breaker: which nodes are down, and whether calls may go to them. It does no I/O."""

import logging
from _thread import RLock
from dataclasses import dataclass

from distlimit_async._core.clock import monotonic
from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.weak_set import WeakSet
from distlimit_async.backends.base import Listener
from distlimit_async.errors import BackendUnavailable

_log = logging.getLogger("distlimit_async")


@dataclass
class _Outage:
    reason: str
    open_until: float = 0.0


class Breaker:
    """One failure is an outage, but calls still try: it may have been a single bad connection.

    A second in a row opens the circuit. Calls then fail at once, while probes.py tries the node.
    When that answers, calls try again, and the first to succeed ends the outage. They also do if
    no probe has failed for a while, as in a process that was frozen.
    """

    def __init__(self, listeners: WeakSet[Listener], timeout: float, store: str) -> None:
        self._store = store  # its name, for the log
        self.down: dict[str, _Outage] = {}
        self._listeners = listeners
        self._longest_between_probes = 2 * timeout + 1  # to look the node up, try it, and pause
        self._since = 0.0
        self._start_afresh()
        restart_after_fork(self)

    def admit(self, node: str) -> None:
        """Raise, unless a call may go to this node."""
        if (outage := self.down.get(node)) and monotonic() < outage.open_until:
            raise BackendUnavailable(outage.reason)

    def is_open(self, node: str) -> bool:
        outage = self.down.get(node)
        return outage is not None and monotonic() < outage.open_until

    def failed(self, node: str, reason: str) -> None:
        with self._lock:
            first = not self.down
            open_until = monotonic() + self._longest_between_probes if node in self.down else 0.0
            self.down[node] = _Outage(reason, open_until)
        if first:
            self._since = monotonic()
            _log.warning("outage: %s", reason)
            for listener in self._listeners:
                listener.outage_started(reason)

    def let_calls_try(self, *nodes: str) -> None:
        for outage in filter(None, map(self.down.get, nodes)):
            outage.open_until = 0.0

    def recovered(self, node: str) -> None:
        with self._lock:
            over = self.down.pop(node, None) and not self.down
        if over:
            seconds = monotonic() - self._since
            _log.warning("outage over: %s answers again after %.1f s", self._store, seconds)
            for listener in self._listeners:
                listener.outage_ended(seconds)

    def _start_afresh(self) -> None:
        self._lock = RLock()
        self.let_calls_try(*self.down)  # A forked child has no probes under way.
