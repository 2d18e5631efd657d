import json
import re
from pathlib import Path

import pytest

import distlimit_async
from distlimit_async import RedisBackend
from distlimit_async.cli.doctor import redis as checks
from tests.cli.process import Cli
from tests.support.hosts import Twemproxy
from tests.support.proxy import Proxy
from tests.support.servers import Server


def problems(url):
    """By check, what failed or was warned of."""
    result = Cli(url)("doctor", "--json")
    findings = json.loads(result.stdout)
    assert result.stderr == ""
    assert result.returncode == any(finding["status"] == "failed" for finding in findings)
    found = {f["check"]: f for f in findings if f["status"] in ("failed", "warning")}
    assert all(finding["mend"] for finding in found.values())
    return found


def faults(url):
    """Without the round trip, which a loaded machine can slow."""
    return {check: found for check, found in problems(url).items() if check != "round trip"}


@pytest.fixture
def own():
    with Server() as server:
        yield server


def test_a_healthy_server_is_left_as_it_was(cli, server):
    text = cli.ok("doctor")
    for check in "reach", "version", "scripts", "time", "permissions", "eviction", "decision":
        assert re.search(rf"^ok +{check} ", text, re.MULTILINE)
    assert server.cli("DBSIZE") == 0


@pytest.mark.parametrize(
    ("rules", "check"),
    [
        ("-evalsha", "scripts"),
        ("-time", "time"),
        ("-lset -pexpire", "permissions"),
        ("-set -rpush", "permissions"),
        ("resetkeys ~other:*", "permissions"),
        ("-scan", "scan"),
    ],
)
def test_its_advice_mends_a_missing_permission(own, rules, check):
    own.cli("ACL", "SETUSER", "app", "on", ">pw", "~*", "+@all", *rules.split())
    url = f"redis://app:pw@{own.address}"
    found = faults(url)
    assert list(found) == [check]
    advice = re.search(r"ACL SETUSER <user> ([^,]*)", found[check]["mend"])[1]
    own.cli("ACL", "SETUSER", "app", *advice.split())
    assert faults(url) == {}


def test_what_it_may_not_ask_is_unknown_and_no_failure(own):
    own.cli("ACL", "SETUSER", "default", "-info", "-ping")
    findings = Cli(own.url).json("doctor")
    assert [f["check"] for f in findings if f["status"] == "unknown"] == ["version", "eviction"]


@pytest.mark.parametrize(
    ("settings", "check", "mend"),
    [
        ({"maxmemory": "1gb", "maxmemory-policy": "volatile-lru"}, "eviction", "noeviction"),
        ({"maxmemory": "1"}, "permissions", "raise maxmemory"),
        ({"requirepass": "pw"}, "reach", "password"),
    ],
)
def test_settings(own, settings, check, mend):
    for name, value in settings.items():
        own.cli("CONFIG", "SET", name, value)
    found = faults(own.url)
    assert list(found) == [check] and mend in found[check]["mend"]


@pytest.mark.parametrize("setting", [("appendonly", "yes"), ("save", "60 1")])
def test_a_long_quota_on_a_server_that_saves_nothing(own, setting):
    def persistence(rate):
        return next(
            f for f in Cli(own.url).json("doctor", "--rate", rate) if f["check"] == "persistence"
        )

    assert persistence("5/minute")["status"] == "ok"
    finding = persistence("5/minute; 1000/30 days")
    assert finding["status"] == "warning" and "a restart forgets" in finding["found"]
    own.cli("CONFIG", "SET", *setting)
    assert persistence("1000/30 days")["status"] == "ok"


def test_a_replica(server):
    with Server("--replicaof", "127.0.0.1", server.port) as own:
        assert "primary" in faults(own.url)["permissions"]["mend"]


def test_reach(own):
    assert "database" in faults(f"{own.url}/99")["reach"]["mend"]
    own.stop()
    assert "host, port" in faults(own.url)["reach"]["mend"]


def test_a_distant_server(server):
    with Proxy(server.port, delay=0.02) as proxy:
        assert list(problems(proxy.url)) == ["round trip"]


@pytest.mark.parametrize(
    ("host", "kind", "warnings"),
    [
        ("twemproxy", "a sharding proxy", []),
        ("slots", "keeps slots apart", []),
        ("kvrocks", "one whole server", []),
    ],
)
def test_it_names_a_host_that_works_and_leaves_nothing_there(hosted, host, kind, warnings):
    host = hosted(host)
    found = {each["check"]: each for each in Cli(host.url).json("doctor")}
    assert kind in found["topology"]["found"]
    assert found["decision"]["status"] == "ok"
    assert list(faults(host.url)) == warnings
    assert not any(each.cli("KEYS", "*") for each in getattr(host, "servers", [host]))


async def test_its_verdict_is_what_it_counted(hosted):
    host = hosted("twemproxy")
    async with RedisBackend(host.url, sharded=False, timeout=30) as backend:
        (results,) = (await checks.examine(backend, "doctor")).values()
    found = {each.check: each for each in results}
    assert (found["topology"].status, found["decision"].status) == ("warning", "failed")
    assert "admitted 10 " in found["decision"].found
    assert not any(each.cli("KEYS", "*") for each in host.servers)


def test_a_proxy_that_ignores_hash_tags():
    with Twemproxy(hash_tag=None) as host:
        assert "hash_tag" in faults(host.url)["topology"]["mend"]


def test_one_node_of_several_by_a_plain_url(cluster):
    assert "redis+cluster" in faults(cluster.servers[0].url)["scripts"]["mend"]


def test_a_host_that_refuses_scripts_with_no_keys(server, redis_url):
    with Proxy(server.port) as proxy:
        proxy.refuse_always(rb"\r\n\$1\r\n0\r\n$", "ERR Lua scripts without any input keys")
        found = {each["check"]: each for each in Cli(proxy.url).json("doctor")}
    assert "proxy" in found["topology"]["found"]
    assert found["decision"]["status"] == "ok"


def test_the_other_commands_behind_a_proxy(hosted):
    cli, limiter = Cli(hosted("twemproxy").url), ("--name", "api", "--rate", "5/hour")
    assert cli(*limiter, "block", "ann", "60s").returncode == 0
    assert "blocked" in cli(*limiter, "peek", "ann").stdout
    assert [row["key"] for row in cli.json(*limiter, "top")] == ["ann"]


def test_an_old_server():
    assert checks._version({"redis_version": "6.0.20"})[1] == "warning"
    assert checks._version({"redis_version": "10.0.0"})[1] == "ok"


def test_it_tries_every_command_that_the_scripts_use():
    lua = "".join(path.read_text() for path in Path(distlimit_async.__file__).parent.rglob("*.lua"))
    used = set(re.findall(r"(?:command|call)\('([A-Z]+)'", lua))
    assert used - {"TIME"} == set(re.findall(r"try\('([A-Z]+)'", checks._TRY_COMMANDS))
