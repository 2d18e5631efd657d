"""What a limiter needs of a backend."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol, Self

import anyio.lowlevel
import anyio.to_thread

from distlimit_async._core.cache import Cache
from distlimit_async._core.clock import Clock, ManualClock
from distlimit_async._core.passwords import has_password
from distlimit_async._core.weak_set import WeakSet
from distlimit_async.backends.background import Job, background
from distlimit_async.backends.claimants import Claimants
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.handover import HandedOverCounts
from distlimit_async.backends.leases import Renewer
from distlimit_async.backends.register import Register
from distlimit_async.calls import Limit
from distlimit_async.units import DAY, MILLISECOND, SECOND, Duration, microseconds

_MOST_REGISTERS = 4096  # limiters' names


def checked_timeout(timeout: Duration) -> float:
    """A backend's `timeout` argument, in seconds."""
    if not MILLISECOND <= (span := microseconds("timeout", timeout)) <= DAY:
        raise ValueError(f"timeout must be from 1 ms to a day, not {timeout!r}")
    return span / SECOND


class Listener(Protocol):
    """One who is told how a backend is doing."""

    def outage_started(self, reason: str) -> None: ...
    def outage_ended(self, seconds: float) -> None: ...
    def backend_closed(self) -> None: ...
    def amounts_changed(self, namespace: str) -> None: ...


class Backend(ABC):
    """A store of counts. Only `aclose`, `close`, `async with` and `with` are for users."""

    does_io = True
    may_have_records = True  # such as overrides, which calls then have to allow for
    scope = ""  # Tickets are good wherever this and the limiter's name agree.
    address: Hashable  # It is equal for the backends that are known to share their counts.

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.renewer = Renewer(clock)
        self.listeners: WeakSet[Listener] = WeakSet()
        self.claimants = Claimants()
        self._registers: Cache[Register] = Cache(_MOST_REGISTERS)
        self._seed = secrets.token_bytes(32)  # of the secrets that it offers for signing tickets

    @abstractmethod
    def prepare(self, limits: Sequence[Limit]) -> Counts:
        """The counts under these limits. This does no I/O."""

    def prepare_blocking(self, limits: Sequence[Limit]) -> Counts:
        """The same for callers that block, so that no verb suspends."""
        counts = self.prepare(limits)
        return HandedOverCounts(counts, self.listen) if counts.suspends else counts

    def register(self, namespace: str) -> Register:
        """What is known of this limiter's records."""
        if known := self._registers.get(namespace):
            return known
        on_change = partial(_amounts_changed, self.listeners)
        return self._registers.add(
            namespace, Register(namespace, self.clock, self._seed, on_change)
        )

    def watch(self, claim: int, wake: Callable[[], None]) -> None:
        """Have `wake` called when the holder of this claim should ask again."""
        self.claimants.watch(claim, wake)
        self.listen()

    def listen(self) -> None:  # noqa: B027
        """Hear other processes' wake-ups, if calls have been made on the running event loop."""

    def unwatch(self, claim: int) -> None:
        self.claimants.pop(claim, None)

    async def aclose(self) -> None:
        """Fail every waiter, and let go of what the backend holds. A later call opens it again."""
        self._dismiss_waiters()
        await anyio.lowlevel.checkpoint()  # Yield once, so that the dismissed waiters can raise.
        if self.does_io:
            await self._disconnect()
            if background.is_running or self._has_blocking_connections():
                # The application's own jobs may have filled anyio's default limiter.
                await anyio.to_thread.run_sync(self.close, limiter=anyio.CapacityLimiter(1))
            self._dismiss_waiters()  # those whose calls were in flight, and have begun to wait
            await anyio.lowlevel.checkpoint()

    def close(self) -> None:
        """`aclose` for blocking code. Event loops close their own connections when they end."""
        self._dismiss_waiters()
        self._disconnect_blocking()
        if self.does_io and background.is_running:
            background.run(Job(self._disconnect))
        self._dismiss_waiters()

    async def _disconnect(self) -> None:  # noqa: B027
        """Finish the calls made on the running event loop, and close its connections."""

    def _has_blocking_connections(self) -> bool:
        return False

    def _disconnect_blocking(self) -> None:  # noqa: B027
        """Finish the calls that blocking callers have made, and close their connections."""

    def _dismiss_waiters(self) -> None:
        for listener in self.listeners:
            listener.backend_closed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a program's settings goes on using the same counts."""
        return self


def _amounts_changed(listeners: WeakSet[Listener], namespace: str) -> None:
    for listener in listeners:
        listener.amounts_changed(namespace)


class SharedBackend(Backend):
    """One that another process can make again, from where it is and its options."""

    _source: str | None  # a URL or a path; None for a client
    _options: dict[str, Any]

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        # Its pickles go only to this program's own processes, so they may have a password.
        from multiprocessing.reduction import ForkingPickler

        ForkingPickler.register(type(self), SharedBackend._recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = self._recipe()
        if has_password(self._source or ""):
            raise TypeError(
                f"this {type(self).__name__} cannot be pickled, because its password would then be "
                "in every queue or cache that gets the bytes; make the limiter in a module that "
                "the worker imports, or send it through multiprocessing, which may carry it"
            )
        return recipe

    def __copy__(self) -> Self:
        return self

    def _recipe(self) -> tuple[Any, ...]:
        if self._source is None:
            raise TypeError(
                f"a {type(self).__name__} that was made from a client cannot be pickled, because "
                "a client cannot; make it from a URL, or make a limiter in each process"
            )
        if isinstance(self.clock, ManualClock):
            raise TypeError(
                f"a {type(self).__name__} with a ManualClock cannot be pickled, because the copy "
                "of the clock would not move with it; leave the clock out, or give a function"
            )
        return partial(type(self), **self._options), (self._source,)
