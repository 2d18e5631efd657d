"""`backend_from_url`, which does no I/O."""

import subprocess
import sys
import traceback

import pytest

from distlimit_async import MemoryBackend, PostgresBackend, RedisBackend, backend_from_url

PASSWORD = "hunter2"


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("memory://", MemoryBackend),
        (f"postgresql://app:{PASSWORD}@db/app", PostgresBackend),
        (f" POSTGRES://db:5433,standby/app?password={PASSWORD}\n", PostgresBackend),
        ("postgresql://[::1]:5433/app", PostgresBackend),
        ("postgresql:///app?host=db,[::1]", PostgresBackend),
        ("postgresql:///app?host=/run/postgresql", PostgresBackend),
        (f"rediss://:{PASSWORD}@cache", RedisBackend),
        ("valkeys://cache", RedisBackend),
        ("valkey+cluster://a,b", RedisBackend),
        ("redis+sentinel://a/main", RedisBackend),
        ("unix:///run/redis.sock", RedisBackend),
    ],
)
def test_each_scheme(url, kind):
    backend = backend_from_url(url)
    assert type(backend) is kind
    assert PASSWORD not in repr(backend)


def test_sqlite_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert backend_from_url("sqlite:///a%20b.db").path == str(tmp_path / "a b.db")
    assert backend_from_url("'sqlite+aiosqlite:///a.db'").path == str(tmp_path / "a.db")
    assert backend_from_url("sqlite:////var/a.db", timeout=2).path == "/var/a.db"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"mysql://app:{PASSWORD}@db", "no backend for mysql://.*sqlite://.*valkey://"),
        (f"app:{PASSWORD}@db/a://b", "no scheme.*postgresql://"),
        (f"sqlite://app:{PASSWORD}@db/a.db", "sqlite:///relative.db"),
        ("sqlite://", "sqlite:///relative.db"),
        ("sqlite:///:memory:", "MemoryBackend"),
        ("memory://a", "nothing may follow"),
        (f"postgresql://app:{PASSWORD}/x@db", "%-encoded"),
        (f"postgresql://app:x@{PASSWORD}@db", "%-encoded"),
        (f"postgresql://app:{PASSWORD}", "bad host, port or option"),
        (f"postgresql://app:{PASSWORD}@db:65536", "bad host, port or option"),
        (f"postgresql://db?{PASSWORD}", "bad host, port or option"),
        (f"postgresql://app:{PASSWORD}@db?port=x", "bad host, port or option"),
        (f"postgresql://app:{PASSWORD}%00@db", "bad host, port or option"),
        (f"postgresql://app:{PASSWORD}@a,b,c?port=1,2", "one port, or one for each host"),
        (f"postgresql://app:{PASSWORD}@db?sslmode=on", "sslmode is one of disable, allow"),
        (f"postgresql://app:{PASSWORD}@db?ssl=true&sslmode=disable", "sslmode and ssl contradict"),
        (f"postgresql://app:{PASSWORD}@db?sslrootcert=system&ssl=0", "sslrootcert=system asks"),
        (f"postgresql://app:{PASSWORD}@db?sslidentity=a.p12", "sslidentity is not read"),
        (f"postgresql://app:{PASSWORD}@db?connect_timeout=nan", "connect_timeout must be 0 to"),
        (f"postgresql://app:{PASSWORD}@db?pgbouncer=sure", "pgbouncer must be true or false"),
        (f"postgresql://app:{PASSWORD}@db?replication=database", "replication is for another"),
        (f"postgresql://app:{PASSWORD}@db?default_transaction_read_only=on", "a limiter writes"),
        (f"'postgresql://app:{PASSWORD}@db", "no scheme"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, message):
    with pytest.raises(ValueError, match=message) as error:
        backend_from_url(url)
    assert PASSWORD not in "".join(traceback.format_exception(error.value))


def test_only_postgres_needs_the_extra():
    code = "import sys; sys.modules['psycopg'] = None; from distlimit_async import *; "
    code += "SQLiteBackend('a.db'); PostgresBackend('postgresql://')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith('pip install ".[postgres]"\n')
