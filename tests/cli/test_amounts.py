"""The commands that change amounts, list every key, and erase one."""

import csv
import io
import json
import os
import socket
from datetime import date, timedelta

import pytest

from distlimit_async import AsyncLimiter, CalendarWindow, Concurrency
from tests.cli.process import API, Cli
from tests.support.servers import wait_until
from tests.support.stores import backend_on

NAMED = ["--name", "api", "--rate", "burst=10/hour", "--rate", "quota=100/day"]
on_each_store = pytest.mark.parametrize("store", ["redis", "sqlite", "postgres"], indirect=True)


@pytest.fixture
async def named(store):
    async with backend_on(store) as backend:
        limiter = AsyncLimiter({"burst": "10/hour", "quota": "100/day"}, backend, name="api")
        await limiter.charge("acme", cost={"burst": 2, "quota": 30})
        yield limiter


@on_each_store
async def test_changes_are_made_shown_and_ended(store, named):
    cli = Cli(store)
    said = cli.ok("override", "acme", "quota=50,000", "burst=Unlimited", *NAMED)
    assert said == "acme: burst=unlimited, quota=50,000 for good\n"
    assert "quota scaled by 0.5 until " in cli.ok(
        "scale", "50%", "--limit=quota", "--for=15m", *NAMED
    )
    shown = cli.ok("peek", "acme", *NAMED)
    assert "24,970 of 25,000" in shown
    assert "Scale: quota scaled by 0.5 until" in shown and "Override of acme: burst=" in shown
    scale, override = listed = cli.json("overrides", *NAMED)
    assert cli.json("peek", "acme", *NAMED)["overrides"] == listed
    assert (scale["key"], scale["factor"], scale["limits"]) == (None, 0.5, ["quota"])
    assert override["amounts"] == {"burst": None, "quota": 50_000}
    assert [row.split()[0] for row in cli.ok("overrides", *NAMED).splitlines()] == [
        "Key",
        "every",
        "acme",
    ]
    assert cli.ok("scale", "1", *NAMED) == "api: no scale\n"
    assert cli.ok("override", "acme", "--remove", *NAMED) == "acme: override removed\n"
    assert cli.ok("override", "acme", "--remove", *NAMED) == "acme: had no override\n"
    assert await named.overrides() == []


@on_each_store
async def test_every_key_is_listed_and_one_is_forgotten(store, named):
    cli = Cli(store)
    await named.charge({"quota": "zed"}, cost=90)
    heading, *rows = cli.ok("usage", "--all", *NAMED).splitlines()
    assert heading.startswith("Key   Limit  Used  Capacity")
    assert [row.split()[:3] for row in rows] == [
        ["acme", "burst", "2"],
        ["acme", "quota", "30"],
        ["zed", "burst", "0"],
        ["zed", "quota", "90"],
    ]
    listed = sorted(cli.json("usage", "--all", *NAMED), key=lambda row: row["key"])
    assert listed == [cli.json("usage", key, *NAMED) for key in ("acme", "zed")]
    assert [row["key"] for row in cli.json("usage", "--all", "--limit=burst", *NAMED)] == ["acme"]
    assert [row["key"] for row in cli.json("top", *NAMED)] == ["zed", "acme"]
    assert cli.ok("forget", "zed", *NAMED) == "zed: forgotten\n"
    assert "had no count" in cli.ok("forget", "zed", *NAMED)
    assert [row["key"] for row in cli.json("top", *NAMED)] == ["acme"]


@on_each_store
@pytest.mark.parametrize(
    "words", [["peek", "acme"], ["top"], ["override", "acme", "5"], ["usage", "--all", "--csv"]]
)
async def test_limits_that_differ_from_the_stored_are_refused(store, named, words):
    line = Cli(store).error(*words, *API, status=1)
    assert "per 1h named 'burst', not by sliding-window-log per 1h;" in line
    assert await named.overrides() == []


async def test_a_key_stays_text_in_a_spreadsheet(cli, api):
    plain = ["42", "203.0.113.9", "a,b", 'say "hi"', "a\nb", "ann@example.org", "a;=1"]
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "007", "1e5", "1" * 20, "1/2", "'a"]
    for key in plain + risky:
        await api.try_acquire(key)
    rows = [*csv.DictReader(io.StringIO(cli.ok("usage", "--all", "--csv", *API)))]
    assert {row["key"] for row in rows} == {*plain, *(f"'{key}" for key in risky)}
    assert {(row["limit"], row["used"], row["capacity"]) for row in rows} == {("1h", "1", "10")}


async def test_a_terminal_shows_progress(cli, api):
    await api.acquire("a")
    with cli.on_terminal("usage", "--all", *API) as terminal:
        terminal.expect(r"(?s)Scanning.*a +1h +1 +10")
        assert terminal.process.wait(30) == 0


@on_each_store
async def test_peek_says_who_holds_the_slots(store):
    cli, options = Cli(store), ["peek", "k", "--name", "jobs", "--slots", "3"]

    def holders():
        return json.loads(cli(*options, "--json").stdout)["limits"]["concurrent"]["holders"]

    async with backend_on(store) as backend:
        async with AsyncLimiter(Concurrency(3), backend, name="jobs").throttle("k", cost=2):
            wait_until(holders, "the holder's record")
            (holder,) = holders()
            assert (holder["pid"], holder["host"]) == (os.getpid(), socket.gethostname())
            assert f"2 held by process {os.getpid()} on " in cli.ok(*options)
        assert holders() == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["override", "k"], "give amounts"),
        (["override", "k", "5", "--remove"], "only --remove"),
        (["override", "k", "many"], "'unlimited'"),
        (["override", "k", "quota=5"], "'quota', but the limits are '1h'"),
        (["override", "k", "5", "--for", "0"], "longer than 0"),
        (["override", "k", "5", "--for", "1M"], "1m for a minute, or 30d"),
        (["override", "k", "1h=5", "14d"], "--for 14d"),
        (["override", "k", "1h", "5"], "like 1h=500"),
        (["scale", "50"], "50% or 50x"),
        (["scale", "0,5"], "like 0.5, 50% or 1/2"),
        (["scale", "1/0"], "like 0.5, 50% or 1/2"),
        (["scale", "0.5", "--limit", "burst"], "'burst', but the limits are '1h'"),
        (["usage"], "KEY or --all"),
        (["usage", "--all", "--json", "--csv"], "not both"),
    ],
)
async def test_mistakes(cli, api, words, message):
    await api.try_acquire("k")
    assert message in cli.error(*words, *API, status=2)
    assert await api.overrides() == []


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_what_an_operator_may_have_missed_is_said(store, named):
    cli = Cli(store)
    assert "has no usage now" in cli.ok("peek", "ACME", *NAMED)
    cli.ok("override", "acme", "quota=500", *NAMED)
    said = cli.ok("override", "acme", "quota=20", "--for", "14", *NAMED)
    assert "for 14s, in place of quota=500 for good" in said
    assert "now denied by limit quota" in said
    assert "has used 30 of quota" in cli.ok("peek", "acme", *NAMED)
    wrong_name = [each.replace("api", "API") for each in NAMED]
    assert "the names in use are 'api'" in cli.error("scale", "50%", *wrong_name, status=1)
    assert cli.json("overrides", *NAMED)[0]["factor"] is None
    cli.ok("scale", "50%", *NAMED)
    assert "burst not scaled" in cli.ok("scale", "1", "--limit", "burst", *NAMED)


@on_each_store
async def test_a_customers_own_cycle_is_found(store, tmp_path):
    (tmp_path / "shop.py").write_text(
        "from distlimit_async import *\n"
        f"api = Limiter(CalendarWindow(100, 'year'), backend_from_url({store!r}), name='api')"
    )
    cli, options = Cli(cwd=tmp_path), ["--limiter", "shop:api"]
    async with backend_on(store) as backend:
        cycle = CalendarWindow(100, "year", anchor=date.today() - timedelta(days=100))
        own = AsyncLimiter(cycle, backend, name="api")
        await own.charge("acme", cost=60)
        assert cli.json("peek", "acme", *options)["remaining"] == 40
        cli.ok("override", "acme", "500", *options)
        assert [row["remaining"] for row in cli.json("top", *options)] == [440]
        [row] = cli.json("usage", "--all", *options)
        assert row == cli.json("usage", "acme", *options) and row["limits"]["1y"]["used"] == 60
        cli.ok("reset", "acme", *options)
        assert (await own.usage("acme"))["1y"].used == 0
    assert "only calendar windows" in cli.error("scale", "0", *options, status=2)
