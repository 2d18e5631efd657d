"""The benchmark still runs and measures soundly. Nothing here depends on speed or needs a peer."""

import pytest

from scripts.benchmark import (
    fairness,
    far_turns,
    fleet,
    overrides,
    release,
    report,
    slots,
    sql,
    waiting,
    workloads,
)
from scripts.benchmark.__main__ import SECTIONS, main
from scripts.benchmark.contenders import OURS, Rule, released
from scripts.benchmark.lone import lone
from scripts.benchmark.race import Options, race
from scripts.benchmark.rules import RULES, rules
from scripts.benchmark.speed import speed
from scripts.benchmark.tiers import tiers

QUICK = Options(rounds=1, seconds=0.02, algorithms=["token"], cases=["64", "process"], alone=True)


def rows_of(table):
    head, _, *lines = (line[2:-2].split(" | ") for line in table.splitlines())
    return [dict(zip(head, line, strict=True)) for line in lines]


def column(table, title):
    return [row[title] for row in rows_of(table)]


def all_positive(table, *titles):
    cells = [cell for title in titles for cell in column(table, title)]
    return cells and all(float(cell.replace(",", "")) > 0 for cell in cells)


def test_the_speed_section_gives_a_row_for_each_case(redis_url):
    rates, _, costs = speed(redis_url, QUICK)
    assert column(rates, "Case") == column(costs, "Case") == ["Redis, 64 tasks", "In process"]
    assert all_positive(rates, "Decisions/s")


def test_the_blocking_section_gives_a_row_for_each_case(redis_url):
    [rates] = SECTIONS["blocking"](redis_url, QUICK._replace(cases=["32", "process"]))
    assert column(rates, "Case") == ["Redis, 32 threads", "In process"]
    assert all_positive(rates, "Decisions/s")


def test_the_small_section_gives_a_row_for_each_algorithm_that_has_a_peer(redis_url):
    [rates] = SECTIONS["small"](redis_url, QUICK._replace(algorithms=["token", "log"]))
    assert column(rates, "Algorithm") == ["TokenBucket"]
    assert all_positive(rates, "Decisions/s")


def test_the_sql_scale_section_compares_two_sizes_on_each_store(redis_url, monkeypatch):
    monkeypatch.setattr(sql, "SIZES", {"Keys": (False, 10, 100), "Entries": (True, 5, 40)})
    [rates, _] = sql.sql_scale(redis_url, QUICK)
    assert column(rates, "Store") == ["SQLite"] * 2 + ["PostgreSQL"] * 2
    assert column(rates, "Many") == ["100", "40"] * 2
    assert all_positive(rates, "Decisions/s with few", "With many")


def test_the_overrides_section_times_calls_and_scans(redis_url, monkeypatch):
    monkeypatch.setattr(overrides, "OVERRIDDEN", 50)
    monkeypatch.setattr(overrides, "SCANNED", 3000)
    calls, scans = overrides.overrides(redis_url, QUICK)
    assert len(rows_of(calls)) == 3
    assert column(scans, "A scan of 3,000 keys") == ["Redis", "SQLite"]


def test_the_sql_section_gives_a_row_for_each_store(redis_url):
    [rates, _] = SECTIONS["sql"](redis_url, QUICK)
    assert column(rates, "Store") == ["SQLite", "PostgreSQL"]
    assert all_positive(rates, "Admissions/s")


def test_the_rules_section_gives_a_row_for_each_rule_in_each_place(redis_url):
    [rates] = rules(redis_url, QUICK)
    assert column(rates, "Rule") == [title for title, _ in RULES.values()] * 2
    assert column(rates, "Case") == ["Redis, 64 tasks"] * 4 + ["In process"] * 4
    assert all_positive(rates, "Decisions/s")


def test_cases_pick_one_rule_and_one_place(capsys):
    main(["rules", "--case", "two", "--case", "process", "--alone", "--rounds=1", "--seconds=0.02"])
    [row] = rows_of(capsys.readouterr().out.split("\n\n")[1])
    assert (row["Case"], row["Rule"]) == ("In process", "Two limits on one key")


def test_llm_calls_differ_and_mostly_settle_lower():
    calls = workloads.llm_calls()
    assert len({call.estimate for call in calls}) > 3_000
    assert 0.05 < sum(call.total > call.estimate for call in calls) / len(calls) < 0.15
    assert all(call.total > call.prompt for call in calls)


async def test_a_peer_is_charged_the_same_llm_total():
    charges = []

    def recording(limits, url, sync):
        def call(key, cost=1):
            charges.append((key, cost))
            return True

        return [call] * len(limits), lambda admitted: not admitted

    calls = await workloads.peer(workloads.llm(100), None, library=recording, sync=True)
    assert await calls.decide("user:7")
    first = workloads.llm_calls()[0]
    assert charges == [
        ("requests:user:7", 1),
        ("tokens:user:7", first.prompt),
        ("tokens:user:7", first.total - first.prompt),
    ]


def test_the_lone_section_gives_the_time_in_the_script(redis_url):
    [times] = lone(redis_url, QUICK)
    assert column(times, "Algorithm") == ["TokenBucket"]
    assert all_positive(times, "µs in the script")


def test_the_tiers_section_gives_a_row_for_each_kind_of_limits(redis_url, monkeypatch):
    monkeypatch.setattr("scripts.benchmark.tiers.AMOUNTS", 50)
    [costs] = tiers(redis_url, QUICK)
    assert column(costs, "Limits") == ["A rate string", "A mapping of two", "50 amounts"]
    assert all_positive(costs, "Making it, in plain decisions", "With its decision")


def test_the_release_section_measures_both_versions(redis_url):
    try:
        release.checkout()
    except release.NoHistory as error:
        pytest.skip(str(error))
    by_rule, rates, sizes = release.release(redis_url, QUICK._replace(cases=["64", "llm", "bytes"]))
    assert column(by_rule, "Rule") == ["An LLM call, settled"]
    assert all_positive(by_rule, "Decisions/s", "In 1.1.0")
    assert column(rates, "Case") == ["Redis, 64 tasks"]
    assert all_positive(rates, "Decisions/s", "In 1.1.0")
    assert column(sizes, "Where") == ["Redis", "process"]
    assert all_positive(sizes, "Bytes for a key", "In 1.1.0")


def test_a_waiting_case_gives_each_tenants_share(capsys):
    main(["waiting", "--case", "tenants", "--algorithm", "token", "--seconds=0.02"])
    _, title, shares, *_ = capsys.readouterr().out.split("\n\n")
    assert title.endswith("(`--case tenants`):")
    [row] = rows_of(shares)
    parts = [float(row[fairness.describe(*tenant)].rstrip("%")) for tenant in fairness.TENANTS]
    assert sum(parts) == pytest.approx(100, abs=0.2)
    assert all_positive(shares, "Backend calls an admission")


def test_the_waiting_case_that_peers_join_gives_a_share_of_the_rate(redis_url, monkeypatch):
    monkeypatch.setattr(waiting, "SECONDS", 1)
    _, measures = waiting.peers(redis_url, QUICK)
    share, *_ = column(measures, OURS.name)
    assert float(share.rstrip("%")) > 0


def test_far_waiters_are_woken_in_both_places(redis_url, monkeypatch):
    monkeypatch.setattr(far_turns, "KEYS", 20)
    _, delays, _ = far_turns.far(redis_url, QUICK)
    assert column(delays, "Where") == ["In process", "Redis"]
    assert all(cell.endswith(" ms") for cell in column(delays, "Longest"))


def test_a_contender_with_no_turn_shows_in_the_range():
    turns = [fleet.Turn(label, cost=1, at=0, waited=0) for label in (0, 0, 2)]
    assert fairness.turns_of(fleet.Record(turns, 3), contenders=3) == ["0 to 2", "1.0"]


def test_a_pause_that_never_ends_is_the_longest():
    assert fleet.longest_gap([1.5, 0.5, 2, 9], start=1, end=5) == 3


async def test_todays_code_is_not_passed_off_as_the_release(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is restored afterwards
    with pytest.raises(RuntimeError, match="wanted the library in"):
        await released(tmp_path, OURS.build, Rule("log", 1, 1), None)


def test_denials_are_not_passed_off_as_admissions():
    with pytest.raises(RuntimeError, match="distlimit_async admitted 0%"):
        race([OURS], Rule("log", 1, 3_600), QUICK)


@pytest.mark.parametrize("section", SECTIONS)
def test_writing_a_section_replaces_it_and_nothing_else(section):
    page = report.PAGE.read_text(encoding="utf-8")
    written = report.rewrite(report.rewrite(page, section, "OLD"), section, "NEW")
    before, after = written.split("\n\nNEW\n\n")
    assert "OLD" not in written
    assert page.startswith(before)
    assert page.endswith(after)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["sped"], "no section 'sped'"),
        (["--rounds", "0"], "not 0"),
        (["--write", "--alone"], "whole tables"),
    ],
)
def test_bad_arguments_are_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert message in capsys.readouterr().err


def test_the_slots_section_sees_a_slot_change_hands(redis_url, monkeypatch):
    monkeypatch.setattr(slots, "HANDOVERS", 2)
    [table] = slots.slots(redis_url, QUICK._replace(cases=["handover"]))
    assert all_positive(table.replace(" ms", ""), "Result")
