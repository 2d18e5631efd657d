"""Tries the nodes whose circuit is open, on the background loop, so that no caller has to."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from weakref import WeakMethod

from distlimit_async._core.forks import restart_after_fork
from distlimit_async.backends.background import background, started
from distlimit_async.backends.breaker import Breaker
from distlimit_async.backends.request import Request
from distlimit_async.errors import BackendUnavailable

_PAUSE = 0.25  # seconds between one probe's failure and the next probe

Probe = Callable[[Any], Awaitable[object]]


class Prober:
    """`probe` is a method that sends something harmless where a request would go.

    It is held weakly, so that the probes end with a backend that is dropped.
    """

    def __init__(self, breaker: Breaker, probe: Probe) -> None:
        self._breaker, self._probe = breaker, WeakMethod(probe)
        self._start_afresh()
        restart_after_fork(self)

    def watch(self, node: str, failed: Request) -> None:
        """This request has failed. If that opened the node's circuit, probe until it answers."""
        if self._breaker.is_open(node):
            background.call(partial(self._begin, node, failed))

    def stop(self) -> None:
        """The backend is closing. If it is used again, calls find out for themselves."""
        self._breaker.let_calls_try(*self._breaker.down)

    def _begin(self, node: str, sample: Request) -> None:
        if node not in self._watched:
            self._watched.add(node)
            asyncio.get_running_loop().call_later(_PAUSE, self._send, node, sample)

    def _send(self, node: str, sample: Request) -> None:
        if (probe := self._probe()) and self._breaker.is_open(node):
            reply = started(partial(probe, sample))
            reply.add_done_callback(partial(self._answered, node, sample))
        else:
            self._watched.remove(node)

    def _answered(self, node: str, sample: Request, reply: asyncio.Future[object]) -> None:
        self._watched.remove(node)
        if isinstance(reply.exception(), BackendUnavailable):
            self._begin(node, sample)
        else:
            self._breaker.let_calls_try(node)

    def _start_afresh(self) -> None:
        self._watched: set[str] = set()
