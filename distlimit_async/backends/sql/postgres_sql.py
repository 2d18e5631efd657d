"""The statements for PostgreSQL. Whatever comes from a key is a parameter; only numbers are not."""

import zlib
from collections.abc import Collection
from math import ceil

from distlimit_async.backends.sql.schema import VERSION_ROW, owner_of

# Keys share this many locks, so that no number of processes can fill the server's table of locks.
_LOCKS = 4096
_MOST_WOKEN = 400  # claims in one notification, whose text must be under 8,000 bytes
_LONGEST_NAME = 63  # bytes; PostgreSQL would cut a longer one short without a word


def lock_of(row_id: str) -> int:
    """The lock that guards a row. Every process must agree on it, so it is part of the schema."""
    return zlib.crc32(owner_of(row_id).encode()) % _LOCKS


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Statements:
    def __init__(self, name: object, timeout: float) -> None:
        rule = f"table must be 1 to {_LONGEST_NAME} bytes of printable text, not {name!r}"
        if not isinstance(name, str):
            raise TypeError(rule)
        if not name.isprintable() or not 1 <= len(name.encode()) <= _LONGEST_NAME:
            raise ValueError(rule)
        self.table = table = _quoted(name)
        self._lock_space = space = zlib.crc32(name.encode()) >> 1
        self.channel = f"distlimit_{space}"

        # The server ends the transaction of a process that stops, in time for the calls behind it.
        milliseconds = ceil(timeout * 1000)
        settings = (
            f"lock_timeout = {2 * milliseconds}",
            f"idle_in_transaction_session_timeout = {ceil(milliseconds * 3 / 4)}",
            # A plan that was made while the table was small must stay good as it grows.
            "enable_seqscan = off",
            "plan_cache_mode = force_generic_plan",
        )
        self.set_for_session = "".join(f"SET {each};" for each in settings)
        self._set_for_transaction = "".join(f"SET LOCAL {each};" for each in settings)
        self.begin_set_up = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL idle_in_transaction_session_timeout = {max(milliseconds, 5000)};"
            f"SELECT pg_advisory_xact_lock({space}, {_LOCKS})"
        )
        self.look_around = "SELECT pg_backend_pid(), to_regclass($1) IS NOT NULL, current_user"
        self.create = (
            f"CREATE TABLE {table} (\n"
            '    id text COLLATE "C" PRIMARY KEY,\n'
            "    value text NOT NULL,\n"
            "    expires_at bigint NOT NULL,\n"
            "    lock integer NOT NULL DEFAULT 0\n"
            ") WITH (fillfactor = 70);\n"
            f"CREATE INDEX ON {table} (expires_at);"
        )
        self.read_version = f"SELECT value FROM {table} WHERE id = 'version'"
        self.write_version = f"INSERT INTO {table} (id, value, expires_at) VALUES {VERSION_ROW}"
        self.load = f"""
            SELECT json_object_agg(id, value)::text,
                (extract(epoch FROM clock_timestamp()) * 1000000)::bigint
            FROM {table} WHERE id = ANY($1::text[])"""
        self.write = f"""
            INSERT INTO {table} (id, value, expires_at, lock)
            SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::integer[])
            ON CONFLICT (id)
            DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at"""
        # It passes over keys that are in use, and looks again at a row that has just been renewed.
        self.sweep = f"""
            DELETE FROM {table} WHERE expires_at < $1 AND id = ANY(ARRAY(
                SELECT id FROM (
                    SELECT id, lock FROM {table} WHERE expires_at < $1 ORDER BY expires_at LIMIT $2
                ) AS expired WHERE pg_try_advisory_xact_lock({space}, lock)
            ))"""

    def begin(self, locks: Collection[int], is_set_up: bool) -> str:
        """The rows are read by a later statement, which sees all that came before the locks."""
        settings = "" if is_set_up else self._set_for_transaction
        numbers, space = ",".join(map(str, sorted(locks))), self._lock_space
        if len(locks) == 1:  # This takes the server far less time to plan.
            lock = f"pg_advisory_xact_lock({space}, {numbers})"
        else:
            lock = f"count(pg_advisory_xact_lock({space}, n)) FROM unnest(ARRAY[{numbers}]) AS n"
        return f"BEGIN ISOLATION LEVEL READ COMMITTED;{settings}SELECT {lock}"

    def commit(self, woken: list[int]) -> str:
        statements = []
        for start in range(0, len(woken), _MOST_WOKEN):
            claims = " ".join(map(str, woken[start : start + _MOST_WOKEN]))
            statements.append(f"NOTIFY {self.channel}, '{claims}'")
        return ";".join([*statements, "COMMIT"])

    def grant(self, role: str) -> str:
        return f"GRANT SELECT, INSERT, UPDATE, DELETE ON {self.table} TO {_quoted(role)};"
