"""Backends on whatever the `store` fixture gives, and a look into the SQL ones."""

import sqlite3
from contextlib import closing

import pytest

from distlimit_async import RedisBackend, backend_from_url

SQL = ["sqlite", "postgres", "pgbouncer"]
on_sql = pytest.mark.parametrize("store", SQL, indirect=True)


def backend_on(store, **options):
    """Its timeout is one that a busy machine does not reach."""
    make = backend_from_url if isinstance(store, str) else RedisBackend
    return make(store, **{"timeout": 30, **options})


def url_of(request, store):
    """The URL of an empty "redis", "sqlite" or "postgres"."""
    if store == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path')}/limits.db"
    return request.getfixturevalue(f"{store}_url")


def query(request, store, text):
    """Run one statement on a SQL store. Each row is a string, with its columns joined by |."""
    if not store.startswith("sqlite"):
        return request.getfixturevalue("postgres").sql(text).splitlines()
    with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as connection, connection:
        return ["|".join(map(str, row)) for row in connection.execute(text)]
