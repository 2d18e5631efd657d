"""Lets objects drop what a forked child must not share with its parent: locks, sockets, queues."""

import os
from _thread import RLock
from typing import Protocol

from distlimit_async._core.weak_set import WeakSet


class Forkable(Protocol):
    def _start_afresh(self) -> None: ...


_watched: WeakSet[Forkable] = WeakSet()
_pid = os.getpid()
_restarting: dict[int, RLock] = {}  # by process, as a child may inherit its parent's in use


def restart_after_fork(thing: Forkable) -> None:
    """Have `thing._start_afresh()` called in each forked child, for as long as `thing` lives."""
    _watched.add(thing)


def notice_fork() -> None:
    """Call this before using a socket, a thread or an id that a parent may have left behind.

    uWSGI forks in C and runs none of Python's hooks, so that only the process id tells.
    """
    global _pid
    if (pid := os.getpid()) != _pid:
        with _restarting.setdefault(pid, RLock()):
            if pid != _pid:
                for thing in _watched:
                    thing._start_afresh()
                _pid = pid


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=notice_fork)
