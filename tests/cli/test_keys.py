import json
from unittest.mock import AsyncMock

import pytest

from distlimit_async import AsyncLimiter, Decision, TokenBucket
from distlimit_async.cli import mismatch
from tests.cli.process import API, Cli
from tests.support.servers import Server

NAMED = ["--name", "api", "--rate", "org=100/hour", "--rate", "user=10/hour"]


async def test_peek_explains_and_charges_nothing(cli, api):
    await api.charge("a", cost=7)
    lines = cli.ok("peek", "a", *API).splitlines()
    assert lines[0] == "a: allowed"
    assert "70%" in lines[2] and "3 of 10" in lines[2] and "SlidingWindowLog(10, 3600)" in lines[2]
    assert cli.ok(*API, "peek", "a", "--cost", "4").startswith("a: denied by limit 1h for ")
    assert (await api.peek("a")).remaining == 3


def test_a_blocking_limiter_can_be_named_and_keeps_its_options(cli):
    limiter = "--limiter", "program:blocking"
    assert [cli("run", "a", *limiter, "--", "true").returncode for _ in range(2)] == [0, 75]
    assert cli("peek", "a", *limiter).stdout.startswith("a: denied by limit 1h")


async def test_json_has_the_fields_of_a_decision(cli, api):
    await api.charge("a", cost=10)
    found = cli.json("peek", "a", *API)
    assert found.keys() == {"key", "overrides"} | {
        name for name, member in vars(Decision).items() if isinstance(member, property)
    }
    assert (found["allowed"], found["remaining"], found["limit_name"]) == (False, 0, "1h")
    assert 3500 < found["limits"]["1h"]["retry_after"] == found["retry_after"] <= 3600


async def test_usage_shows_what_a_block_and_a_limit_would_hide(cli, api):
    await api.charge("a", cost=1200)
    await api.block("a", 600)
    expected = (await api.usage("a"))["1h"].as_dict()
    found = cli.json("usage", "a", *API)
    assert found == {"key": "a", "limits": {"1h": expected}}
    assert (expected["used"], expected["remaining"]) == (1200, 0)
    _, row = cli("usage", "a", "--limiter", "program:unlimited").stdout.splitlines()
    assert row.split()[:4] == ["1h", "1,200", "unlimited", "unlimited"]
    assert row.count(" UTC") == 2


async def test_peek_at_a_suspended_plan(cli, api):
    await api.charge("a", cost=1)
    peek = "peek", "a", "--limiter", "program:suspended"
    assert "denied by limit 1h for ever" in cli(*peek).stdout
    assert json.loads(cli(*peek, "--json").stdout)["retry_after"] is None


async def test_block_reset_and_unblock(cli, api):
    await api.charge("a", cost=10)
    assert cli.ok("block", "a", "1h30m", *API) == "a: blocked for 1h30m\n"
    assert 5300 < (await api.peek("a")).retry_after <= 5400
    assert "already denied for 1h" in cli.ok("block", "a", "90", *API)
    assert "reset, but still blocked" in cli.ok("reset", "a", *API)
    assert cli.ok("unblock", "a", *API) == "a: unblocked\n"
    assert (await api.peek("a")).remaining == 10


async def test_unblock_says_when_that_was_not_the_trouble(cli, api):
    await api.charge("a", cost=10)
    assert "was not blocked, but is denied by limit 1h" in cli.ok("unblock", "a", *API)


async def test_mapping_keys(cli, backend):
    limiter = AsyncLimiter({"org": "100/hour", "user": "10/hour"}, backend, name="api")
    key = {"org": "a=b", "user": "42"}
    await limiter.charge(key, cost={"org": 30, "user": 4})
    found = cli.json("peek", "42", "--limit", "user", "--limit", "org=a=b", *NAMED)
    assert found["key"] == key
    assert {name: s["remaining"] for name, s in found["limits"].items()} == {"org": 70, "user": 6}
    cli.ok("reset", "a=b", "--limit", "org", *NAMED)
    assert [s.remaining for s in (await limiter.peek(key)).limits.values()] == [100, 6]
    cli.ok("block", "42", "15m", "--limit", "user", *NAMED)
    assert (await limiter.peek(key)).blocked
    assert await limiter.peek({"org": "42", "user": "7"})
    await limiter.block("42", 600)
    assert "as a whole key" in cli.error("unblock", "42", "--limit", "user", *NAMED, status=1)


async def test_an_imported_limiter_is_read_without_its_shadow(cli, backend):
    await AsyncLimiter("10/hour", backend, name="trial").charge("a", cost=10)
    result = cli("peek", "a", "--limiter", "program:lenient", "--json")
    assert json.loads(result.stdout)["allowed"] is False
    assert "shadow mode" in result.stderr


async def test_a_shadows_block_is_lifted(cli, backend):
    limiter = AsyncLimiter("10/hour", backend, name="trial")
    await limiter.block("a", 600)
    assert cli("unblock", "a", "--limiter", "program:lenient").stdout == "a: unblocked\n"
    assert await limiter.peek("a")


def test_an_outage_is_not_hidden_by_the_limiters_policy(cli, tmp_path):
    with Server() as server:
        server.stop()
        result = Cli(server.url, tmp_path)("peek", "a", "--limiter", "program:lenient")
    assert (result.returncode, result.stdout) == (1, "")
    assert "is unavailable" in result.stderr


@pytest.mark.parametrize("command", ["peek", "reset"])
async def test_limits_that_differ_from_the_stored_are_refused(cli, backend, command):
    limiter = AsyncLimiter(TokenBucket(10, 86400), backend, name="api")
    await limiter.charge("a", cost=10)
    line = cli.error(command, "a", *API, status=1)
    assert "counted by token-bucket per 1d, not by sliding-window-log per 1h" in line
    cli.ok(command, "a", "--name", "api", "--rate", "10 per Day", "--strategy", "Token_Bucket")


async def test_lesser_doubts_are_voiced(cli, backend):
    await AsyncLimiter("10/hour; 12/day", backend, name="api").charge("a", cost=5)
    for key, name, rate, doubt in [
        ("a", "api", "10/hour", "is also counted by sliding-window-log per 1d"),
        ("b", "api", "10/minute", "other keys of 'api' are counted by"),
        ("a", "apl", "10/hour", "under the name 'apl' and prefix 'dl'; the names in use are 'api'"),
    ]:
        result = cli("peek", key, "--name", name, "--rate", rate)
        assert result.returncode == 0 and doubt in result.stderr


async def test_a_key_that_the_sample_misses_raises_no_doubt(api, monkeypatch, capsys):
    await api.acquire("a")
    monkeypatch.setattr(mismatch, "_sample", AsyncMock(return_value=[]))
    await mismatch.check(api, "a", refuse=True)
    assert capsys.readouterr().err == ""


def test_a_user_who_may_not_scan_can_still_peek():
    with Server() as server:
        server.cli("ACL", "SETUSER", "default", "-scan")
        result = Cli(server.url)("peek", "a", *API)
    assert result.stdout.startswith("a: allowed") and "could not compare" in result.stderr


async def test_keys_print_as_text(cli, api):
    for key, shown in [("-1[red]:smile:", "-1[red]:smile:"), ("\x1b[2J\n", r"'\x1b[2J\n'")]:
        await api.charge(key, cost=10)
        assert cli.ok("peek", *API, "--", key).startswith(f"{shown}: denied")
