"""SQLite's table and statements, and a new connection's settings."""

import sqlite3
from functools import cache

from distlimit_async.backends.sql import schema
from distlimit_async.backends.sql.listing import PAGE_ROWS

OLDEST = (3, 24)  # the first with ON CONFLICT
WAL_BYTES = 32 * 2**20  # A write-ahead log that has grown beyond this is cut back.

CREATE = (
    """CREATE TABLE distlimit (
    id TEXT PRIMARY KEY,
    value TEXT NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID""",
    "CREATE INDEX distlimit_expires_at ON distlimit (expires_at)",
)

# Each statement takes one step, whatever the batch. Every step lets go of the interpreter's lock,
# which a busy thread may then keep for 5 ms while this one holds the file's.
LOAD = """SELECT CAST(json_group_object(stored.id, CAST(stored.value AS TEXT)) AS BLOB)
FROM json_each(?) AS wanted CROSS JOIN distlimit AS stored ON stored.id = wanted.value"""
# To set the expiry, even to what it is, would write a page of the index too.
UPDATE = "UPDATE distlimit SET value = ? WHERE id = ? AND expires_at = ?"
SWEEP = """DELETE FROM distlimit
WHERE id IN (SELECT id FROM distlimit WHERE expires_at < ? ORDER BY expires_at LIMIT ?)"""
LIST = f"""SELECT json_group_array(json_array(id, expires_at)) FROM (
    SELECT id, expires_at FROM distlimit WHERE id > ? AND id < ? ORDER BY id LIMIT {PAGE_ROWS}
)"""
ERASE = "DELETE FROM distlimit WHERE id > ? AND id < ?"
REWRITE_VERSION = "REPLACE INTO distlimit SELECT * FROM distlimit WHERE id = 'version'"
MOST_ROWS = 64  # in one statement


@cache
def upsert(rows: int) -> str:
    return (
        f"INSERT INTO distlimit (id, value, expires_at) VALUES {', '.join(['(?, ?, ?)'] * rows)} "
        "ON CONFLICT (id) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at"
    )


def set_up(connection: sqlite3.Connection, name: str) -> None:
    """Make the table if need be, and check it. `name` stands for the file in errors."""
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA wal_autocheckpoint = 0")
    connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
    connection.execute("BEGIN IMMEDIATE")
    if not connection.execute("PRAGMA table_info(distlimit)").fetchall():
        for statement in CREATE:
            connection.execute(statement)
    query = "SELECT value FROM distlimit WHERE id = 'version'"
    if row := connection.execute(query).fetchone():
        schema.check_version(row[0], name)
    # This also proves that the table can be written, and has the columns.
    connection.execute(
        f"REPLACE INTO distlimit (id, value, expires_at) VALUES {schema.VERSION_ROW}"
    )
    connection.execute(f"EXPLAIN {upsert(1)}", ("", "", 0))
    connection.execute(LOAD, ("[]",)).fetchall()
    connection.execute("COMMIT")
