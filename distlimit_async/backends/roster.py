"""Tells the store who holds slots, for `distlimit peek`.

A process keeps one record for each count on which it has leases. The background loop writes them a
moment later, so a call pays nothing, and one that is soon over is never written down. A record
lasts for a lease, as the slots of a dead process do.
"""

import asyncio
import json
import os
import secrets
import socket
from _thread import RLock
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from distlimit_async._core.changes import Put
from distlimit_async._core.clock import Clock
from distlimit_async._core.records import HOLDER
from distlimit_async.backends.background import background, started
from distlimit_async.backends.counts import Counts
from distlimit_async.calls import StoredKey
from distlimit_async.units import MILLISECOND, SECOND

_DELAY = 100 * MILLISECOND  # A lease is written down once it has outlived one such pause.


class Holder(NamedTuple):
    """What a record says."""

    limit: str
    slots: int
    host: str
    pid: int
    since: int  # when it took the oldest of them


class Place(NamedTuple):
    """A count."""

    counts: Counts
    limit: int  # its index
    key: StoredKey


@dataclass(slots=True)
class _Line:
    leases: dict[Hashable, tuple[int, int]] = field(default_factory=dict)  # slots, and since when
    name: str = ""  # of its record, once it has one


class Roster:
    """The counts on which this process has leases. A forked child makes a new one."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._lock = clock, RLock()
        self._lines: dict[Place, _Line] = {}
        self._changed: set[Place] = set()
        self._has_timer = not clock.is_real  # Under a manual clock, only renewals write.

    def enter(self, place: Place, lease: Hashable, slots: int) -> None:
        with self._lock:
            line = self._lines.get(place) or self._lines.setdefault(place, _Line())
            line.leases[lease] = slots, self._clock.now()
            self._write_soon(place)

    def leave(self, place: Place, lease: Hashable) -> None:
        with self._lock:
            line = self._lines.get(place)
            if line is None or not line.leases.pop(lease, None):
                return
            if line.leases:
                return self._write_soon(place)
            self._changed.discard(place)
            del self._lines[place]
        if line.name:  # An exit waits for this.
            background.post(partial(place.counts.adjust, [_put(place, line.name, "")]))

    def write(self, place: Place) -> None:
        """Call this on the background loop. If it fails, the next renewal makes up for that."""
        with self._lock:
            if (line := self._lines.get(place)) is None or not line.leases:
                return
            line.name = line.name or HOLDER + secrets.token_hex(8)
            slots, since = zip(*line.leases.values(), strict=True)
        name = place.counts.limits[place.limit].name
        holder = Holder(name, sum(slots), socket.gethostname(), os.getpid(), min(since))
        put = _put(place, line.name, json.dumps(holder))
        started(partial(place.counts.adjust, [put])).add_done_callback(asyncio.Future.exception)

    def _write_soon(self, place: Place) -> None:
        self._changed.add(place)
        if not self._has_timer:
            background.call(self._pause)
            self._has_timer = True

    def _pause(self) -> None:
        asyncio.get_running_loop().call_later(_DELAY / SECOND, self._write_changed)

    def _write_changed(self) -> None:
        old_enough = self._clock.now() - _DELAY
        with self._lock:
            due = [
                place
                for place in self._changed
                if any(since <= old_enough for _, since in self._lines[place].leases.values())
            ]
            self._changed.difference_update(due)
            self._has_timer = bool(self._changed)
        if self._has_timer:
            self._pause()
        for place in due:
            self.write(place)


def _put(place: Place, name: str, text: str) -> Put:
    span = place.counts.limits[place.limit].strategy.span
    return Put(place.limit, place.key, name, text, lasts=span)
