"""For testing programs that use limiters."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakSet

from distlimit_async._api.base import BaseLimiter, every_limiter, isolations
from distlimit_async._core.clock import ManualClock
from distlimit_async._engine.engine import Engine
from distlimit_async.backends.base import Backend
from distlimit_async.backends.memory import MemoryBackend

__all__ = ["ManualClock", "isolated"]

_stand_in_backends: WeakSet[Backend] = WeakSet()  # which an inner `isolated` replaces in its turn


@contextmanager
def isolated(*limiters: BaseLimiter, clock: ManualClock | None = None) -> Iterator[ManualClock]:
    """Point limiters and their tiers at fresh memory backends, and yield the clock they run on.

    Those that shared a backend still share one. On leaving, each has its own backend and its
    own limits again.

    Args:
        limiters: Left out, every limiter, also those that are made meanwhile.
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
    fresh: dict[Hashable, Backend] = defaultdict(lambda: MemoryBackend(clock=clock))  # by address
    stand_ins: dict[Engine, Engine] = {}

    def stand_in(engine: Engine) -> Engine:
        if engine not in stand_ins:
            backend = fresh[engine.options.backend.address]
            _stand_in_backends.add(backend)
            stand_ins[engine] = type(engine)(replace(engine.options, backend=backend))
            if engine.tiers.is_parted:
                stand_ins[engine].tiers.part_from_live_counts()
        return stand_ins[engine]

    def stand_in_for_new(engine: Engine) -> Engine:
        backend = engine.options.backend
        is_a_tests_own = isinstance(backend, MemoryBackend) and not backend.clock.is_real
        is_a_tests_own &= backend in fresh.values() or backend not in _stand_in_backends
        is_named = not limiters or backend.address in fresh
        return stand_in(engine) if is_named and not is_a_tests_own else engine

    for limiter in limiters or every_limiter:
        stand_in(limiter._engine)
    before = {each: (each._tier, each._plan) for each in every_limiter if each._engine in stand_ins}
    _move(stand_ins)
    isolations.append(stand_in_for_new)
    try:
        yield clock
    finally:
        isolations.remove(stand_in_for_new)
        _move({stand_in: engine for engine, stand_in in stand_ins.items()})
        for limiter, (tier, plan) in before.items():
            limiter._tier, limiter._plan = limiter._engine.tiers.for_policy(tier.policy), plan


def _move(engines: dict[Engine, Engine]) -> None:
    for limiter in every_limiter:
        if engine := engines.get(limiter._engine):
            limiter._engine, limiter._tier = engine, engine.tiers.for_policy(limiter._policy)
