import json
import re
from pathlib import Path

import pytest

import distlimit_async
from distlimit_async.cli import checks
from tests.cli.process import Cli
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


def test_an_old_server():
    assert checks._version({"redis_version": "6.0.20"})[1] == "failed"
    assert checks._version({"redis_version": "10.0.0"})[1] == "ok"


def test_it_tries_every_command_that_the_scripts_use():
    lua = "".join(path.read_text() for path in Path(distlimit_async.__file__).parent.rglob("*.lua"))
    used = set(re.findall(r"(?:command|call)\('([A-Z]+)'", lua))
    assert used - {"TIME"} == set(re.findall(r"try\('([A-Z]+)'", checks._TRY_COMMANDS))
