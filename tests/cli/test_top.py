import asyncio
import hashlib
import json
import signal

from distlimit_async import AsyncLimiter, CalendarWindow, RedisBackend
from distlimit_async.cli.ranking import rank
from tests.cli.process import API, Cli
from tests.support.servers import Sentinels, Server


async def test_blocked_keys_come_first_and_then_the_fullest(cli, api, backend):
    for key, cost in {"low": 1, "high": 9, "middle": 5, "banned": 2}.items():
        await api.charge(key, cost=cost)
    await api.block("banned", 600)
    await api.block("unseen", 7200)
    await AsyncLimiter("10/hour", backend, name="api:2").charge("other", cost=10)
    title, _, *rows = cli.ok("top", *API, "-n", "2").splitlines()
    assert title.endswith(": 3 in use, 2 blocked")
    assert [row.split()[0] for row in rows] == ["unseen", "banned", "high", "middle"]
    assert "blocked" in rows[0] and "90%" in rows[2] and "1 of 10" in rows[2]
    assert rows[2].count("━") > rows[3].count("━") > 0


async def test_any_key_comes_back_as_it_was(cli, redis_url, server):
    keys = ["", " a", "a}:block", "100%25", "%#1", "[bold]x[/]", "\x1b]0;x\a", "é\u202e", "\ud800"]
    long, prefix, name = "k" * 201, "a[1]*\\", "n?:{x}"
    async with RedisBackend(redis_url, prefix=prefix, timeout=30) as backend:
        limiter = AsyncLimiter("10/hour", backend, name=name)
        for key in [*keys, *keys, long]:
            await limiter.acquire(key)
    server.cli("SET", prefix.encode() + b":v1:{n?%3A%7Bx%7D:\xff}:block", "not a limiter's")
    arguments = ["top", "--prefix", prefix, "--name", name, "--rate", "10/hour"]
    *rows, hashed = cli.json(*arguments)
    assert {row["key"]: row["remaining"] for row in rows} == dict.fromkeys(keys, 8)
    digest = hashlib.sha256(long.encode()).hexdigest()
    assert (hashed["key"], hashed["key_sha256"], hashed["remaining"]) == (None, digest, 9)
    text = cli.ok(*arguments)
    assert text.replace("\n", "").isprintable()
    assert all(part in text for part in ["[bold]x[/]", r"'\x1b]0;x\x07'", f"sha256:{digest[:12]}"])


async def test_a_key_is_ranked_by_its_fullest_limit(cli, backend):
    limiter = AsyncLimiter({"org": "100/hour", "user": "10/hour"}, backend, name="api")
    await limiter.charge({"org": "acme", "user": "42"}, cost={"org": 80, "user": 3})
    await limiter.block({"user": "7"}, 600)
    rows = cli("top", "--limiter", "program:named").stdout.splitlines()[2:]
    assert [row.split()[:2] for row in rows] == [["7", "user"], ["acme", "org"], ["42", "user"]]


async def test_a_calendar_window(cli, backend):
    limiter = AsyncLimiter(CalendarWindow(10, "month", tz="Europe/Paris"), backend, name="api")
    await limiter.charge("a", cost=4)
    (row,) = json.loads(cli("top", "--limiter", "program:monthly", "--json").stdout)
    assert (row["key"], row["remaining"]) == ("a", 6)
    assert "counted by calendar-window per month-Europe/Paris" in cli.error("top", *API, status=1)


def test_an_empty_database(cli):
    result = cli("top", *API, "--json")
    assert (result.returncode, result.stdout) == (0, "[]\n") and "found nothing" in result.stderr


async def test_a_large_database_is_scanned_in_steps(api, server):
    await asyncio.gather(*(api.charge(f"k{n}", cost=1 + (n == 1234)) for n in range(3500)))
    server.cli("CONFIG", "RESETSTAT")
    steps = [(ranking.progress, ranking) async for ranking in rank(api, 3)]
    progress, ranking = [step[0] for step in steps], steps[-1][1]
    assert len(progress) > 2 and progress == sorted(progress) and progress[-1] == 1
    assert (ranking.active_count, ranking.fullest[0].key) == (3500, "k1234")
    assert "cmdstat_keys" not in server.cli("INFO", "commandstats")


async def test_on_a_terminal_it_is_live_and_outlasts_an_outage():
    with Server() as server:
        async with RedisBackend(server.url, timeout=30) as backend:
            limiter = AsyncLimiter("10/hour", backend, name="api")
            await limiter.charge("\x1b]0;x\a", cost=3)
            with Cli(server.url).on_terminal("top", *API, "--interval", "100ms") as terminal:
                terminal.expect("7 of 10")
                await limiter.block("late", 600)
                terminal.expect(r"late +1h +blocked")
                server.stop()
                terminal.expect("Out of date")
                server.start()
                terminal.expect("0 in use, 0 blocked")
                terminal.process.send_signal(signal.SIGINT)
                assert terminal.process.wait(30) == -signal.SIGINT
                assert "Traceback" not in terminal.read()
    assert b"\x1b]0" not in terminal.raw
    assert terminal.raw.rindex(b"\x1b[?25h") > terminal.raw.rindex(b"\x1b[?25l")  # the cursor


async def test_one_scan_on_a_terminal_shows_progress(cli, api):
    await api.acquire("a")
    with cli.on_terminal("top", *API, "--once") as terminal:
        terminal.expect(r"(?s)Scanning.*9 of 10")
        assert terminal.process.wait(30) == 0


async def test_cluster(cluster):
    async with RedisBackend(cluster.url, timeout=30) as backend:
        limiter = AsyncLimiter("10/hour", backend, name="api")
        for n in range(27):
            await limiter.charge(f"k{n}", cost=1 + n % 9)
    assert all(server.cli("DBSIZE") for server in cluster.servers)
    cli = Cli(cluster.url)
    found = {row["key"]: row["remaining"] for row in cli.json("top", *API, "-n", "99")}
    assert found == {f"k{n}": 9 - n % 9 for n in range(27)}
    for key in "k0", "k1", "k2":
        line = cli.error("peek", key, "--name", "api", "--rate", "1/s", status=1)
        assert "counted by sliding-window-log per 1h" in line
    passed = [row["server"] for row in cli.json("doctor") if row["check"] == "permissions"]
    assert passed == sorted(server.address for server in cluster.servers)

    one_node = Cli(cluster.servers[0].url)
    assert "redis+cluster://" in one_node("doctor").stdout
    assert "redis+cluster://" in one_node.error("top", *API, status=1)


def test_sentinel():
    with Sentinels() as sentinels:
        cli = Cli(sentinels.url)
        cli.ok("run", "a", *API, "--", "true")
        assert [row["key"] for row in cli.json("top", *API)] == ["a"]
        assert cli.json("doctor")[0]["server"] == sentinels.primary().address
        assert "redis+sentinel://" in Cli(sentinels.sentinels[0].url)("doctor").stdout
