"""For testing programs that use limiters."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from distlimit_async._api.base import BaseLimiter, every_limiter
from distlimit_async._core.clock import ManualClock
from distlimit_async._engine.engine import Engine
from distlimit_async.backends.base import Backend
from distlimit_async.backends.memory import MemoryBackend

__all__ = ["ManualClock", "isolated"]


@contextmanager
def isolated(*limiters: BaseLimiter, clock: ManualClock | None = None) -> Iterator[ManualClock]:
    """Point limiters and their tiers at fresh memory backends, and yield the clock they run on.

    Those that shared a backend still share one. On leaving, each has its own backend again.

    Args:
        limiters: Left out, every limiter that exists.
        clock: Left out, a new `ManualClock`.

    Raises:
        TypeError: An argument is not a limiter, or `clock` is not a `ManualClock`.

    Example:
        limiter = Limiter("1/minute")
        with isolated(limiter) as clock:
            assert limiter.try_acquire("ann") and not limiter.try_acquire("ann")
            clock.advance(60)
            assert limiter.try_acquire("ann")
    """
    for limiter in limiters:
        if not isinstance(limiter, BaseLimiter):
            raise TypeError(f"isolated takes limiters, not {limiter!r}")
    clock = ManualClock() if clock is None else clock
    if not isinstance(clock, ManualClock):
        raise TypeError(f"clock must be a ManualClock, not {clock!r}")
    fresh: dict[Backend, Backend] = defaultdict(lambda: MemoryBackend(clock=clock))
    engines = {limiter._engine for limiter in limiters or every_limiter}
    stand_ins = {
        engine: type(engine)(replace(engine.options, backend=fresh[engine.options.backend]))
        for engine in engines
    }
    _move(stand_ins)
    try:
        yield clock
    finally:
        _move({stand_in: engine for engine, stand_in in stand_ins.items()})


def _move(engines: dict[Engine, Engine]) -> None:
    for limiter in every_limiter:
        if engine := engines.get(limiter._engine):
            limiter._engine, limiter._tier = engine, engine.tiers.for_policy(limiter._policy)
