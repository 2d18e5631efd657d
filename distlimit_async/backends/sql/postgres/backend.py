"""The PostgreSQL backend's settings."""

from dataclasses import replace

from distlimit_async.backends.sql.backend import SQLBackend, UsersClock
from distlimit_async.units import Duration

_LONGEST_NAME = 63  # bytes; PostgreSQL would cut a longer one short without a word


class PostgresBackend(SQLBackend):
    """Keeps counts in PostgreSQL, shared by every process. No call is ever charged twice.

    The first call creates the table, which only its owner may use. The connection may be direct or
    through a pooler. The backend can be pickled; but if its URL has a password, only by
    multiprocessing.

    Args:
        url: `postgresql://user:password@host/database`, as your host or framework gives it.
        table: The table's name, exactly as written.
        schema: Its schema, which the URL may also give as `schema=`. By default the table is
            looked for on the `search_path`.
        timeout: How long a call waits for a silent server or for a lock, before that is an outage.
            While it connects, the URL's `connect_timeout` holds instead, if there is one.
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
        schema: str | None = None,
        timeout: Duration = 1.0,
        clock: UsersClock = None,
    ) -> None:
        super().__init__(timeout, clock)
        try:  # Only here, so that `import *` needs no extra.
            from distlimit_async.backends.sql.postgres.database import Postgres
            from distlimit_async.backends.sql.postgres.url import read_url
        except ModuleNotFoundError as error:
            raise ImportError(
                'PostgresBackend needs psycopg: in a clone, run pip install ".[postgres]"'
            ) from error
        target = read_url(url)
        self._options |= {"table": table, "schema": schema}
        self.table = self.scope = _checked_name("table", table)
        self.schema = target.schema if schema is None else schema
        if self.schema is not None:
            target = replace(target, schema=_checked_name("schema", self.schema))
        self._where, own_clock = str(target), None if clock is None else self.clock
        self._attach(Postgres(target, table, self._timeout, own_clock, self.claimants), url)
        self.address = self.address, self.schema

    def __repr__(self) -> str:
        return f"<PostgresBackend {self._where}>"


def _checked_name(argument: str, name: object) -> str:
    rule = f"{argument} must be 1 to {_LONGEST_NAME} bytes of printable text, not {name!r}"
    if not isinstance(name, str):
        raise TypeError(rule)
    if not name.isprintable() or not 1 <= len(name.encode()) <= _LONGEST_NAME:
        raise ValueError(rule)
    return name
