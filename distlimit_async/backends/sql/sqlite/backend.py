"""The SQLite backend's settings."""

import os

from distlimit_async.backends.sql.backend import SQLBackend, UsersClock
from distlimit_async.backends.sql.sqlite.database import SQLite
from distlimit_async.units import Duration


class SQLiteBackend(SQLBackend):
    """Keeps counts in a SQLite file, shared by the processes of one machine and kept on restart.

    The first call creates the file and the table `distlimit`, and turns on write-ahead logging.
    Other tables are left alone. The file must be on a local disk. The backend can be pickled.

    Args:
        path: The file. A relative path is read from the current folder as it is now.
        timeout: How long a call waits for the file's lock, before that is an outage. The default
            is that of `sqlite3`.
        clock: A `ManualClock`, or a function like `time.time`, instead of the machine's clock.

    Raises:
        TypeError, ValueError: An argument is not valid. Nothing is opened until the first call.

    Example:
        limiter = Limiter("1000/day", SQLiteBackend("limits.db"), name="geocoder")
    """

    def __init__(
        self, path: str | os.PathLike[str], *, timeout: Duration = 5.0, clock: UsersClock = None
    ) -> None:
        super().__init__(timeout, clock)
        self.path = _checked_path(path)
        self.scope = "sqlite"  # Processes may know one file by different paths.
        self._attach(SQLite(self.path, self._timeout, self.clock), self.path)

    def __repr__(self) -> str:
        return f"<SQLiteBackend {self.path}>"


def _checked_path(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"path must be a str or a Path, not {path!r}")
    if "://" in text:  # This leaves the text out, because it may hold a password.
        raise ValueError("path must be a file's path; for a URL, use backend_from_url")
    if text in ("", ":memory:") or "\0" in text:
        raise ValueError(
            f"path must name a file, not be {text!r}; to count in memory, use MemoryBackend"
        )
    return os.path.abspath(os.path.expanduser(text))
