"""The PostgreSQL backend's settings."""

from distlimit_async.backends.sql.backend import SQLBackend, UsersClock
from distlimit_async.backends.sql.postgres_sql import Statements
from distlimit_async.backends.sql.postgres_url import read_url
from distlimit_async.units import Duration


class PostgresBackend(SQLBackend):
    """Keeps counts in PostgreSQL, shared by every process. No call is ever charged twice.

    A process uses one connection, direct or through PgBouncer. The first call creates the table.
    The backend can be pickled; but if its URL has a password, only by multiprocessing.

    Args:
        url: `postgresql://user:password@host/database`, with any options that asyncpg reads.
        table: The table's name, exactly as written. It is looked for on the `search_path`.
        timeout: How long a call waits for the server or for a lock, before that is an outage.
        clock: A `ManualClock`, or a function like `time.time`, instead of the server's clock.

    Raises:
        TypeError, ValueError: An argument is not valid. Nothing connects until the first call.
        ImportError: The extra `postgres` is not installed.

    Example:
        async with PostgresBackend("postgresql://app@db/shop") as backend:
            limiter = AsyncLimiter("1000/day", backend, name="api")
    """

    def __init__(
        self,
        url: str,
        *,
        table: str = "distlimit",
        timeout: Duration = 1.0,
        clock: UsersClock = None,
    ) -> None:
        super().__init__(timeout, clock)
        url, self._where = read_url(url)
        self.table = self.scope = self._options["table"] = table
        statements = Statements(table, self._timeout)
        try:  # Only here, so that `import *` needs no extra.
            from distlimit_async.backends.sql.postgres import Postgres
        except ModuleNotFoundError as error:
            raise ImportError(
                'PostgresBackend needs asyncpg: in a clone, run pip install ".[postgres]"'
            ) from error
        database = Postgres(url, self._where, statements, self._timeout, self.claimants)
        self._attach(database, url, has_own_clock=True)

    def __repr__(self) -> str:
        return f"<PostgresBackend {self._where}>"
