"""Pauses the requests that a reply asks to, and no others.

A pause is a block. Where it is for less than a plain key or a limit, it is on a *scope*: a key
that is made up for it, and that the requests within it look at before they go.
"""

import json
import logging
from collections.abc import Collection, Mapping

from distlimit_async import BackendUnavailable
from distlimit_async._core.changes import Read, Reading
from distlimit_async.calls import Key
from distlimit_async.integrations._http.feedback import check_limit_name
from distlimit_async.integrations._http.runners import AnyLimiter, Runner
from distlimit_async.units import DAY, FOREVER, SECOND, Duration, microseconds

_LONGEST_PAUSE = DAY / SECOND
_MOST_STREAKS = 10_000

_log = logging.getLogger("distlimit_async")


class Pauser:
    """The arguments are `pause` and `max_pause`."""

    def __init__(self, runner: Runner, pause: object, max_pause: Duration) -> None:
        if (longest := microseconds("max_pause", max_pause)) == FOREVER:
            raise ValueError(f"max_pause must be a finite time, not {max_pause!r}")
        self._runner, self.max_pause = runner, longest / SECOND
        self._names: list[str] = []
        if pause is not None:
            if isinstance(pause, str | bytes | Mapping) or not isinstance(pause, Collection):
                raise TypeError(f"pause must be a list of names of limits, not {pause!r}")
            if not pause:
                raise ValueError(f"pause must name a limit, not be {pause!r}; or set max_pause=0")
            self._names = [*pause]
        self._streaks: dict[str, int] = {}  # by key, how many refusals have come in a row

    def check(self, limiter: AnyLimiter) -> None:
        for name in self._names:
            check_limit_name("pause", name, limiter)

    def scopes(self, key: Key, resources: Collection[str]) -> list[str]:
        """Those that a request is within, if it draws on only these limits of the provider's."""
        if not self.max_pause:
            return []
        whole = [] if isinstance(key, str) or self._names else [_scope(key)]
        return [*whole, *(_scope(key, resource) for resource in resources)]

    def streak(self, key: Key) -> int:
        return self._streaks.get(_scope(key), 0) if self._streaks else 0

    def count_reply(self, key: Key, streak: int, is_refusal: bool) -> None:
        """`streak` is that at which its request left, so that those in flight count as one."""
        if (is_refusal or streak) and self.streak(key) == streak:
            self._streaks.pop(scope := _scope(key), None)
            if len(self._streaks) >= _MOST_STREAKS:
                self._streaks = {}
            if is_refusal:
                self._streaks[scope] = streak + 1

    def back_off(self, streak: int) -> float:
        """The least pause for a refusal that names no time. It never makes a request raise."""
        return min(float(1 << min(streak, 20)), self.max_pause)

    async def pause(self, limiter: AnyLimiter, key: Key, seconds: float, resource: str) -> bool:
        """Pause `key`, or only its use of a resource. Say whether a request would wait that out."""
        if not self.max_pause:
            return False
        blocked: Key = key
        if resource or not (isinstance(key, str) or self._names):
            blocked = _scope(key, resource)
        elif not isinstance(key, str):
            blocked = {name: key[name] for name in self._names}
        try:
            await self._runner.call(limiter.block, blocked, min(seconds, _LONGEST_PAUSE))
        except BackendUnavailable as error:  # The caller must still get the reply.
            _log.warning("could not pause %r for %g s: %s", key, seconds, error)
            return False
        return seconds <= self.max_pause and not limiter.shadow  # A shadow never waits.

    async def time_left(self, limiter: AnyLimiter, key: Key) -> float:
        """The seconds for which a key or a scope is still paused; 0 in an outage."""
        tier = limiter._tier
        reads = [Read(*each) for each in tier.policy.named_keys(key).items()]
        try:
            readings: list[Reading] = await tier.gate.counts.adjust(reads)
        except BackendUnavailable:
            return 0
        return max(0, *(each.blocked_until - each.at for each in readings)) / SECOND


def _scope(key: Key, resource: str = "") -> str:
    return json.dumps(["pause", key if isinstance(key, str) else sorted(key.items()), resource])
