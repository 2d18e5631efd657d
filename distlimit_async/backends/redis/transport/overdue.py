"""Lets a slow attempt to connect finish after its callers have stopped waiting for it."""

import asyncio
from typing import Any

from distlimit_async.backends.redis.transport.failures import remedy_for

LONGEST_CONNECT, _REPEAT_FOR = 30.0, 1.0  # seconds


class Overdue:
    """Holds one attempt that has missed its deadline.

    A slow login or handshake would never succeed if each attempt ended at the deadline, so the
    oldest goes on. Later ones are still made, and do end there, as the oldest may be stuck.
    """

    def __init__(self) -> None:
        self._attempt: asyncio.Task[Any] | None = None
        self._cancelled: set[asyncio.Task[Any]] = set()
        self._misconfiguration: BaseException | None = None
        self._repeat_until = 0.0  # from when that is first raised

    def keep(self, attempt: "asyncio.Task[Any]") -> None:
        """Let the attempt go on, unless an older one still does."""
        if self._attempt:
            return self.stop(attempt)
        self._attempt = attempt
        timer = attempt.get_loop().call_later(LONGEST_CONNECT, attempt.cancel)
        attempt.add_done_callback(lambda _: timer.cancel())
        attempt.add_done_callback(self._finished)

    def stop(self, attempt: "asyncio.Task[Any] | None") -> None:
        """Cancel an attempt, which `aclose` will wait for."""
        if attempt and attempt.cancel():
            self._cancelled.add(attempt)
            attempt.add_done_callback(self._cancelled.discard)

    def cancel(self) -> None:
        self.stop(self._attempt)
        self._misconfiguration = None

    def raise_misconfiguration(self) -> None:
        """Raise one that came too late for its callers, or slowness would hide it.

        It is repeated for a moment, as a probe may be the first to hear of it.
        """
        now = asyncio.get_running_loop().time()
        self._repeat_until = self._repeat_until or now + _REPEAT_FOR
        if self._misconfiguration and now <= self._repeat_until:
            raise self._misconfiguration.with_traceback(None)

    async def aclose(self) -> None:
        self.cancel()
        await asyncio.gather(*self._cancelled, return_exceptions=True)

    def _finished(self, attempt: "asyncio.Task[Any]") -> None:
        self._attempt = None
        if not attempt.cancelled() and (error := attempt.exception()) and remedy_for(error):
            self._misconfiguration, self._repeat_until = error, 0.0
