"""What is particular to each store: shards, permissions, damage, and the stored form."""

import asyncio
import json

import pytest

from distlimit_async import AsyncLimiter, BackendMisconfigured, Limiter, RedisBackend
from tests.faults.conftest import own_server, rights  # noqa: F401
from tests.steering.conftest import capacities, scanned
from tests.support.blocking import awaited
from tests.support.stores import on_sql, query
from tests.support.timeline import START, admitted

LIMITS = {"org": "100/hour", "user": "10/hour"}
NOW = START * 10**6
OVERRIDE = f'{{"org":[null,{NOW + 5_000_000}],"user":[3,9007199254740991]}}'
RECORD = json.dumps(
    {
        "expires_at": NOW + 10**12,
        "guests": {},
        "scales": {"": [2.0, NOW + 10**9]},
        "secret": "00" * 16,
        "since": NOW,
        "version": 1,
    }
)


@pytest.mark.parametrize("host", ["cluster", "twemproxy"])
@pytest.mark.parametrize("kind", ["async", "blocking"])
async def test_across_shards(request, hosted, clock, host, kind):
    host = request.getfixturevalue("cluster") if host == "cluster" else hosted(host)
    one, two = (RedisBackend(host.url, clock=clock, timeout=30) for _ in range(2))
    async with one, two:
        make = AsyncLimiter if kind == "async" else Limiter
        api, other = (awaited(make(LIMITS, each, name="api")) for each in (one, two))
        keys = [{"org": f"o{n}", "user": f"u{n}"} for n in range(20)]
        for n, key in enumerate(keys):
            await api.override(key, {"org": 50 + n, "user": 4})
        await api.scale(0.5)
        for n, key in enumerate(keys):
            await other.charge(key, cost=1)
            assert await admitted(other, 3, key) == 1
            assert await capacities(other, key) == ((50 + n) // 2, 2)
        assert await other.settle((await api.acquire("k")).ticket, {"org": 3})
        await other.forget("k")
        assert all(server.cli("DBSIZE") for server in host.servers)
        assert await scanned(other) == {
            key[name]: used for key in keys for name, used in (("org", (2, 0)), ("user", (0, 2)))
        }
        assert len(await other.overrides()) == 41


async def test_the_smallest_permissions_do_for_all_but_listing(own_server, rights):  # noqa: F811
    own_server.cli("ACL", "SETUSER", "limiter", "on", ">pw", *rights)
    async with RedisBackend(f"redis://limiter:pw@{own_server.address}", timeout=30) as backend:
        api = AsyncLimiter(LIMITS, backend, name="api")
        await api.override("k", {"user": 4}, seconds=600)
        await api.scale(0.5)
        assert await api.settle((await api.acquire("k")).ticket, {"user": 2})
        assert not await api.try_acquire("k")
        await api.remove_override("k")
        with pytest.raises(BackendMisconfigured, match=r"\+scan \+dbsize"):
            await api.overrides()


@pytest.mark.parametrize("store", ["redis"], indirect=True)
async def test_format_1_is_read_and_written(make, server, clock):
    """Every later release must read these."""
    server.cli("SET", "dl:v1:{test:k}:override", OVERRIDE)
    server.cli("SET", "dl:v1:{test:%#}:limiter", RECORD)
    api = make(LIMITS)
    assert await capacities(api) == (None, 6)
    await api.override("j", {"user": 3})
    await api.override("j", {"org": float("inf")}, seconds=5)
    assert server.cli("GET", "dl:v1:{test:j}:override") == OVERRIDE
    assert server.cli("TTL", "dl:v1:{test:j}:override") == -1
    assert (
        json.loads(server.cli("GET", "dl:v1:{test:%#}:limiter")).keys() == json.loads(RECORD).keys()
    )


@on_sql
async def test_schema_1_is_read_and_a_sweep_leaves_it(request, store, make, clock):
    await make("1/s", name="sweeper").try_acquire()
    for row_id, text in ("test|k|override", OVERRIDE), ("test|#|limiter", RECORD):
        value = json.dumps([NOW, 2**53 - 1, text])
        query(request, store, f"INSERT INTO distlimit VALUES ('{row_id}', '{value}', {2**53 - 1})")
    api = make(LIMITS)
    assert await capacities(api) == (None, 6)
    await api.override("j", {"user": 4})
    clock.advance(10**9)
    await make("1/s", name="sweeper").try_acquire()
    assert await capacities(api, "j") == (100, 4)


@pytest.mark.parametrize("store", ["redis"], indirect=True)
@pytest.mark.parametrize("damage", ["text", '{"user":[-1,5]}', "[]", b"\xff"])
async def test_damage_is_named_and_can_be_mended(make, server, clock, damage):
    api = make(LIMITS)
    server.cli("SET", "dl:v1:{test:k}:override", damage)
    with pytest.raises(BackendMisconfigured, match="remove_override"):
        await api.try_acquire("k")
    assert await api.try_acquire("j")
    await api.remove_override("k")
    assert await api.try_acquire("k")
    server.cli("SET", "dl:v1:{test:%#}:limiter", damage)
    clock.advance(1)
    with pytest.raises(BackendMisconfigured, match=r"scale\(1\)"):
        await api.try_acquire("k")
    await api.scale(1)
    assert await api.try_acquire("k")


@pytest.mark.parametrize("store", ["redis"], indirect=True)
async def test_forget_leaves_no_name(make, server):
    api = make(LIMITS)
    for _ in range(3):
        await api.settle((await api.acquire("secret")).ticket, {"org": 3})
    await api.override("secret", {"org": 3})
    await api.forget("secret")
    assert server.cli("KEYS", "*") == ["dl:v1:{test:%#}:limiter"]


async def test_a_clock_that_is_off_does_not_end_an_override(redis_url, monkeypatch):
    async with RedisBackend(redis_url, timeout=30) as backend:
        now = backend.clock.now
        monkeypatch.setattr(backend.clock, "now", lambda: now() + 3600 * 10**6)
        api = AsyncLimiter("10/hour", backend, name="api")
        await api.override("k", 3, seconds=600)
        assert sum(map(bool, await asyncio.gather(*(api.try_acquire("k") for _ in range(9))))) == 3
