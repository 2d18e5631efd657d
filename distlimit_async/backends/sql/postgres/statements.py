"""The statements for PostgreSQL. Whatever comes from a key is a parameter."""

import json
import zlib
from collections.abc import Iterable
from math import ceil
from typing import NamedTuple, Self

from psycopg.sql import quote

from distlimit_async.backends.sql.batch import Batch
from distlimit_async.backends.sql.database import Sweep
from distlimit_async.backends.sql.listing import PAGE_ROWS, Span
from distlimit_async.backends.sql.pages import PAGE
from distlimit_async.backends.sql.schema import VERSION_ROW, owner_of

# Keys share this many locks, so that no number of processes can fill the server's table of locks.
_LOCKS = 4096
_MOST_WOKEN = 400  # claims in one notification, whose text must be under 8,000 bytes
_NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
_LOG = '^([{]"state":)?[[]([0-9]{1,16},){9}[[]([0-9]{1,16},){2}'  # how a sound log's value begins
_COMMENT = "The counts of distlimit_async"  # It also shows that the grants are deliberate.

_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode


class Statement(NamedTuple):
    text: str
    parameters: tuple[bytes, ...] = ()


BEGIN = Statement("BEGIN ISOLATION LEVEL READ COMMITTED")
COMMIT, ROLLBACK = Statement("COMMIT"), Statement("ROLLBACK")


def lock_of(row_id: str) -> int:
    """The lock that guards a row. Every process must agree on it, so it is part of the schema."""
    return zlib.crc32(owner_of(row_id).encode()) % _LOCKS


def _space_of(table: str) -> int:
    return zlib.crc32(table.encode()) >> 1


def channel_of(table: str) -> str:
    return f"distlimit_{_space_of(table)}"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def configure(lock_timeout: float, idle_timeout: float, *, for_session: bool = False) -> Statement:
    """The server ends a transaction that waits for a lock, or for its client, for this long."""
    settings = {
        "lock_timeout": ceil(lock_timeout * 1000),
        "idle_in_transaction_session_timeout": ceil(idle_timeout * 1000),
        "default_transaction_isolation": "read committed",
        "jit": "off",
        # A plan that was made while the table was small must stay good as it grows.
        "enable_seqscan": "off",
        "plan_cache_mode": "force_generic_plan",
    }
    calls = (f"set_config('{name}', '{to}', {not for_session})" for name, to in settings.items())
    return Statement(f"SELECT {', '.join(calls)}")


class Settings(NamedTuple):
    brief: Statement  # for a write that soon gives up on a lock
    patient: Statement  # for one that waits out a stopped process
    for_session: Statement  # as `brief`, for a direct connection

    @classmethod
    def for_timeout(cls, timeout: float) -> Self:
        idle = timeout * 3 / 4  # A stopped process loses its locks in time for the calls behind it.
        for_session = configure(timeout / 4, idle, for_session=True)
        return cls(configure(timeout / 4, idle), configure(idle, idle), for_session)


def lock_for_set_up(table: str) -> Statement:
    return Statement(f"SELECT pg_advisory_xact_lock({_space_of(table)}, {_LOCKS})")


def look_around(table: str) -> Statement:
    """The session, and each table of this name: see `set_up.Surroundings`."""
    text = f"""
        SELECT json_build_array(pg_backend_pid(), current_user, current_schema(), {_NOW}, ARRAY(
            SELECT json_build_array(
                nspname,
                pg_table_is_visible(class.oid),
                pg_has_role(relowner, 'USAGE') AND relacl IS NOT NULL
                    AND obj_description(class.oid, 'pg_class') IS NULL
            )
            FROM pg_class AS class JOIN pg_namespace AS schema ON schema.oid = relnamespace
            WHERE relname = $1 AND relkind IN ('r', 'p', 'v', 'f') AND relpersistence <> 't'
            ORDER BY nspname
        ))"""
    return Statement(text, (table.encode(),))


class Statements:
    """Those that name the table. They name its schema too, as a pooler's servers may differ."""

    def __init__(self, schema: str, name: str) -> None:
        self.table = table = f"{quoted(schema)}.{quoted(name)}"
        self._schema, self._channel = schema, channel_of(name)
        self._space = space = _space_of(name)
        self.read_version = Statement(f"SELECT to_json(value) FROM {table} WHERE id = 'version'")
        self.write_version = Statement(
            f"INSERT INTO {table} (id, value, expires_at) VALUES {VERSION_ROW} "
            "ON CONFLICT DO NOTHING"
        )
        self.comment = Statement(f"COMMENT ON TABLE {table} IS '{_COMMENT}'")
        self._lock = f"SELECT count(pg_advisory_xact_lock({space}, n)) FROM unnest($1::int[]) AS n"
        # A log comes with the pages at both its ends, which are all that most calls need. Its
        # 7th and 8th numbers are its first and last entry, and its 11th is the end of its array.
        rows = f"""
            WITH found AS MATERIALIZED (SELECT id, value FROM {table} WHERE id = ANY($1::text[]))
            SELECT json_object_agg(id, value) FROM (
                TABLE found UNION ALL SELECT id, value FROM {table} WHERE id = ANY(ARRAY(
                    SELECT log.id || '|' || page FROM (
                        SELECT id, split_part(value, ',', 7)::bigint AS oldest,
                            split_part(value, ',', 8)::bigint AS newest,
                            split_part(value, ',', 11)::bigint AS tail
                        FROM found WHERE value ~ '{_LOG}' OFFSET 0
                    ) AS log, LATERAL (
                        VALUES ((tail - 3 * (newest - oldest)) / {PAGE}, (tail - 1) / {PAGE})
                    ) AS pages (first, last),
                    unnest(ARRAY[first, first + 1, first + 2, last - 3, last - 2, last - 1]) AS page
                    WHERE page >= first AND page < last
                ))
            ) AS all_found"""
        self._load = f"SELECT {_NOW}, ({rows}), current_setting('transaction_read_only')"
        self._write = f"""
            WITH verdict AS MATERIALIZED (
                SELECT now, now BETWEEN $2 AND $3 AND NOT EXISTS (
                    SELECT FROM unnest($1::text[], $4::text[]) AS seen (id, value)
                    WHERE value IS DISTINCT FROM (SELECT value FROM {table} WHERE id = seen.id)
                ) AS holds FROM (SELECT {_NOW} AS now) AS clock
            ), written AS (
                INSERT INTO {table} (id, value, expires_at, lock)
                SELECT * FROM unnest($5::text[], $6::text[], $7::bigint[], $8::int[])
                WHERE (SELECT holds FROM verdict)
                ON CONFLICT (id)
                DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at
            )
            SELECT now, CASE WHEN NOT holds THEN ({rows}) END, holds FROM verdict"""
        self._overwrite = f"""
            INSERT INTO {table} (id, value, expires_at, lock)
            SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::int[])
            ON CONFLICT (id)
            DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at"""
        # It passes over keys that are in use, and looks again at a row that has just been renewed.
        self._sweep = f"""
            DELETE FROM {table} WHERE expires_at < $1 AND id = ANY(ARRAY(
                SELECT id FROM (
                    SELECT id, lock FROM {table} WHERE expires_at < $1 ORDER BY expires_at LIMIT $2
                ) AS expired WHERE pg_try_advisory_xact_lock({space}, lock)
            ))"""
        self.frequent = self._lock, self._load, self._write, self._overwrite, self._sweep

    def lock(self, batch: Batch) -> Statement:
        """The rows are read by a later statement, which sees all that came before the locks."""
        locks = set(map(lock_of, batch.ids.difference(batch.unlocked)))
        return Statement(self._lock, (_numbers(sorted(locks)),))

    def list_span(self, span: Span) -> Statement:
        text = f"""
            SELECT coalesce(json_agg(json_build_array(id, expires_at) ORDER BY id), '[]') FROM (
                SELECT id, expires_at FROM {self.table} WHERE id > $1 AND id < $2
                ORDER BY id LIMIT {PAGE_ROWS}
            ) AS page"""
        return Statement(text, (span.after.encode(), span.before.encode()))

    def erase_span(self, span: Span) -> list[Statement]:
        """The span is one key's."""
        text = f"DELETE FROM {self.table} WHERE id > $1 AND id < $2"
        lock = Statement(self._lock, (_numbers([lock_of(span.after)]),))
        return [lock, Statement(text, (span.after.encode(), span.before.encode()))]

    def holders(self, batch: Batch) -> Statement:
        """Gives the transactions that hold the batch's locks or all of the table, in an array."""
        text = f"""
            SELECT coalesce(json_agg(virtualtransaction), '[]') FROM pg_locks WHERE granted AND (
                locktype = 'advisory' AND classid = {self._space} AND objid::int8 = ANY($1::int8[])
                OR relation = $2::regclass
                AND mode ~ '^(Share|ShareRowExclusive|(Access)?Exclusive)Lock'
            )"""
        return Statement(text, (*self.lock(batch).parameters, self.table.encode()))

    def load(self, batch: Batch) -> Statement:
        """Gives the time, the rows as a JSON object, and whether the server is read-only."""
        return Statement(self._load, (_texts(batch.ids),))

    def write_if(self, batch: Batch, earliest: int, latest: int) -> Statement:
        """Writes if the rows are as the batch read them, and the time lies between these two.

        Gives the time; the rows as `load` does, unless it has written; and whether it has.
        """
        seen = batch.read
        conditions = _texts(seen), b"%d" % earliest, b"%d" % latest, _texts(seen.values())
        return Statement(self._write, (*conditions, *_columns(batch)))

    def write(self, batch: Batch) -> Statement:
        return Statement(self._overwrite, _columns(batch))

    def sweep(self, sweep: Sweep) -> Statement:
        return Statement(self._sweep, (b"%d" % sweep.before, b"%d" % sweep.most))

    def notify(self, claims: list[int]) -> list[Statement]:
        parts = (
            claims[start : start + _MOST_WOKEN] for start in range(0, len(claims), _MOST_WOKEN)
        )
        return [Statement(f"NOTIFY {self._channel}, '{' '.join(map(str, p))}'") for p in parts]

    def create(self) -> list[Statement]:
        """Default privileges may open a new table to other roles, as Supabase's do to its API."""
        table, tag = self.table, "$revoke$"
        while tag in table:
            tag = f"$_{tag[1:]}"
        texts = (
            f"CREATE TABLE {table} (\n"
            '    id text COLLATE "C" PRIMARY KEY,\n'
            "    value text NOT NULL,\n"
            "    expires_at bigint NOT NULL,\n"
            "    lock integer NOT NULL DEFAULT 0\n"
            ") WITH (fillfactor = 70)",
            f"CREATE INDEX ON {table} (expires_at)",
            f"DO {tag} DECLARE made regclass := {quote(table).strip()}; other oid; BEGIN\n"
            "    FOR other IN SELECT grantee FROM pg_class, aclexplode(relacl)\n"
            "    WHERE oid = made AND grantee <> relowner LOOP\n"
            "        EXECUTE format('REVOKE ALL ON %s FROM %s', made,\n"
            "            CASE other WHEN 0 THEN 'PUBLIC' ELSE other::regrole::text END);\n"
            f"    END LOOP;\nEND {tag}",
        )
        return [*map(Statement, texts), self.comment]

    def grantees(self) -> Statement:
        """Each role but the owner that has a privilege on the table: see `set_up.Grantee`."""
        text = """
            SELECT coalesce(json_agg(json_build_array(
                CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END,
                coalesce(privileges = (
                    SELECT array_agg(DISTINCT privilege_type ORDER BY privilege_type)
                    FROM pg_default_acl, aclexplode(defaclacl) AS given
                    WHERE defaclrole = relowner AND defaclobjtype = 'r'
                    AND defaclnamespace IN (0, relnamespace) AND given.grantee = held.grantee
                ), false),
                held.grantee = 0 OR EXISTS (
                    SELECT FROM pg_roles
                    WHERE rolcanlogin AND NOT pg_has_role(oid, relowner, 'USAGE')
                    AND pg_has_role(oid, nullif(held.grantee, 0), 'USAGE')
                )
            )), '[]') FROM (
                SELECT grantee, relowner, relnamespace,
                    array_agg(DISTINCT privilege_type ORDER BY privilege_type) AS privileges
                FROM pg_class, aclexplode(relacl) WHERE oid = $1::regclass AND grantee <> relowner
                GROUP BY 1, 2, 3 ORDER BY 1
            ) AS held"""
        return Statement(text, (self.table.encode(),))

    def grant_schema(self, role: str) -> Statement:
        return Statement(f"GRANT USAGE ON SCHEMA {quoted(self._schema)} TO {quoted(role)}")

    def grant(self, role: str) -> Statement:
        return Statement(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {self.table} TO {quoted(role)}")

    def revoke(self, roles: Iterable[str]) -> Statement:
        """The roles are as `grantees` gives them, quoted already."""
        return Statement(f"REVOKE ALL ON {self.table} FROM {', '.join(roles)}")


def _columns(batch: Batch) -> tuple[bytes, ...]:
    ids, values, expiries = zip(*batch.rows, strict=True) if batch.rows else ((), (), ())
    return _texts(ids), _texts(values), _numbers(expiries), _numbers(map(lock_of, ids))


def _texts(values: Iterable[str | None]) -> bytes:
    """An array. Its items are written as JSON's are, but for control characters: ours have none."""
    return b"{%b}" % _to_json([*values])[1:-1].encode()


def _numbers(values: Iterable[int]) -> bytes:
    return b"{%b}" % ",".join(map(str, values)).encode()
