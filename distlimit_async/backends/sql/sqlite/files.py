"""Keeps a write-ahead log with its own database, when that is deleted or replaced while open.

SQLite finds the log by its name alone, and would apply it to whatever file then has the database's
name, which destroys that. So each process *marks* the log: it locks one byte, at a place that tells
which file it has open. A log that is marked for another file is removed before SQLite sees it.

SQLite takes no lock on the log itself. No other of its files is ever opened here, since to close
one would free the locks that SQLite has on it.
"""

import os
import sys
from contextlib import suppress

from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.weak_set import WeakSet

if sys.platform != "win32":  # Windows does not let an open file be deleted or replaced.
    import fcntl

# The bytes of a log that can be locked are in zones. The first is for whoever removes it.
_ZONE, _ZONES = 2**12, 2**18


class OpenFile:
    """The database that a connection has just opened, and its log."""

    def __init__(self, path: str) -> None:
        self._path, self._real_path = path, os.path.realpath(path)
        self.inode = os.stat(path).st_ino
        self._index_inode = _inode_of(f"{self._real_path}-shm")
        self._log = _open_log(self._real_path)
        self.log_inode = None if self._log is None else os.fstat(self._log).st_ino
        _open_files.add(self)
        self.mark_log()

    def has_its_name(self) -> bool:
        return _inode_of(self._path) == self.inode

    def has_left_its_log(self) -> bool:
        """It has not, if all that has changed is where a symbolic link leads."""
        return _inode_of(self._real_path) != self.inode

    def mark_log(self) -> None:
        """Do this now and then: a process loses its locks on a file whenever it closes that."""
        if (log := self._log) is not None:
            place = _zone_of(self.inode) + os.getpid() % _ZONE
            with suppress(BlockingIOError, PermissionError):  # Another has left the same mark.
                fcntl.lockf(log, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)

    def log_size(self) -> int:
        return 0 if self._log is None else os.fstat(self._log).st_size

    def sync_log(self) -> None:
        if self._log is not None:
            os.fsync(self._log)

    def remove_log(self) -> None:
        if self._log is not None:
            _remove(self._real_path, self._log, self._index_inode)

    def close(self) -> None:
        log, self._log, self.log_inode = self._log, None, None
        if log is not None:
            _close(log)


def remove_stray_log(path: str) -> None:
    """Call this before opening a database."""
    path = os.path.realpath(path)
    # These come first, so that neither can belong to a database that is newer than `inode`.
    log, index_inode = _open_log(path), _inode_of(f"{path}-shm")
    if log is not None:
        try:
            if (inode := _inode_of(path)) is None or _is_marked_for_another(log, inode):
                _remove(path, log, index_inode)
        finally:
            _close(log)


def _is_marked_for_another(log: int, inode: int) -> bool:
    log_inode = os.fstat(log).st_ino
    # A process does not see its own locks.
    if any(file.log_inode == log_inode and file.inode != inode for file in _open_files):
        return True
    if _is_locked(log, 1, 1):
        return False  # Some other program has locked all of it.
    zone = _zone_of(inode)
    return _is_locked(log, 1, zone - 1) or _is_locked(log, zone + _ZONE, _ZONE * _ZONES - zone)


def _remove(path: str, log: int, index_inode: int | None) -> None:
    """Remove a log and its index, unless another process has, and new ones have their names."""
    fcntl.lockf(log, fcntl.LOCK_EX, 1, 0)
    for name, inode in (f"{path}-shm", index_inode), (f"{path}-wal", os.fstat(log).st_ino):
        if inode is not None and _inode_of(name) == inode:
            with suppress(FileNotFoundError):
                os.unlink(name)


def _zone_of(inode: int) -> int:
    return (1 + inode % (_ZONES - 1)) * _ZONE


def _is_locked(log: int, start: int, length: int) -> bool:
    """Whether another process has locked any of these bytes."""
    try:
        os.lseek(log, start, os.SEEK_SET)
        os.lockf(log, os.F_TEST, length)
    except (BlockingIOError, PermissionError):
        return True
    return False


def _open_log(path: str) -> int | None:
    try:
        return None if sys.platform == "win32" else os.open(f"{path}-wal", os.O_RDWR)
    except OSError as error:  # If that matters, SQLite will say so.
        raise_if_interrupt(error)
        return None


def _close(log: int) -> None:
    os.close(log)
    for file in _open_files:
        with suppress(OSError):  # Another thread has just closed it.
            file.mark_log()


def _inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


_open_files: WeakSet[OpenFile] = WeakSet()
