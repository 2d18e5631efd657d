"""The benchmark still runs and measures soundly. Nothing here depends on speed or needs a peer."""

import pytest

from scripts.benchmark import fairness, fleet, overrides, report, slots, waiting, workloads
from scripts.benchmark.__main__ import SECTIONS, main
from scripts.benchmark.contenders import OURS, Rule
from scripts.benchmark.race import Options, race
from scripts.benchmark.rules import RULES, rules
from scripts.benchmark.speed import speed
from scripts.benchmark.verbs import USES, lone_use

QUICK = Options(
    rounds=1, seconds=0.02, algorithms=["token"], cases=["tasks", "process"], alone=True
)


def rows_of(table):
    head, _, *lines = (line[2:-2].split(" | ") for line in table.splitlines())
    return [dict(zip(head, line, strict=True)) for line in lines]


def column(table, title):
    return [row[title] for row in rows_of(table)]


def all_positive(table, *titles):
    cells = [cell for title in titles for cell in column(table, title)]
    return cells and all(float(cell.replace(",", "")) > 0 for cell in cells)


def test_the_speed_section_gives_a_row_for_each_case(redis_url):
    [rates] = speed(redis_url, QUICK._replace(cases=["tasks", "threads", "process"]))
    assert column(rates, "Case") == ["Redis, 64 tasks", "Redis, 32 threads", "In process, async"]
    assert all_positive(rates, "TokenBucket")


def test_the_small_section_gives_a_row_for_each_algorithm_that_has_a_peer(redis_url):
    [rates] = SECTIONS["small"](redis_url, QUICK._replace(algorithms=["token", "log"]))
    assert column(rates, "Algorithm") == ["TokenBucket"]
    assert all_positive(rates, "In process, blocking")


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("use", USES)
async def test_each_use_that_is_timed_works(use, sync):
    calls = await lone_use(Rule("token", 10, 3_600), None, use=use, sync=sync)
    assert await calls.decide("ada")


def test_the_overrides_section_times_calls_and_scans(redis_url, monkeypatch):
    monkeypatch.setattr(overrides, "OVERRIDDEN", 50)
    monkeypatch.setattr(overrides, "SCANNED", 3000)
    calls, scans = overrides.overrides(redis_url, QUICK)
    assert len(rows_of(calls)) == 3
    assert column(scans, "A scan of 3,000 keys") == ["Redis", "SQLite"]


def test_the_sql_section_gives_a_column_for_each_store(redis_url):
    [rates, _] = SECTIONS["sql"](redis_url, QUICK)
    assert column(rates, "Case") == ["64 tasks"]
    assert all_positive(rates, "SQLite", "PostgreSQL")


def test_the_rules_section_gives_a_row_for_each_rule_in_each_place(redis_url):
    [rates] = rules(redis_url, QUICK._replace(cases=["thread", "tasks", "process"]))
    assert column(rates, "Rule") == [title for title, _ in RULES.values()]
    assert all_positive(rates, "Redis, 1 thread", "Redis, 64 tasks", "In process, async")


def test_cases_pick_one_rule_and_one_place(capsys):
    main(["rules", "--case", "two", "--case", "process", "--alone", "--rounds=1", "--seconds=0.02"])
    [row] = rows_of(capsys.readouterr().out.split("\n\n")[1])
    assert (row["Rule"], [*row]) == ("Two limits on one key", ["Rule", "In process, async"])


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


def test_a_waiting_case_gives_each_tenants_share(redis_url):
    [[_, shares]] = fairness.tenants(redis_url, QUICK)
    assert sum(map(int, shares.split(", "))) == pytest.approx(100, abs=2)


def test_the_waiting_case_that_peers_join_gives_a_share_of_the_rate(redis_url, monkeypatch):
    monkeypatch.setattr(waiting, "SECONDS", 1)
    _, measures = waiting.peers(redis_url, QUICK)
    share, *_ = column(measures, OURS.name)
    assert float(share.rstrip("%")) > 0


def test_a_pause_that_never_ends_is_the_longest():
    assert fleet.longest_gap([1.5, 0.5, 2, 9], start=1, end=5) == 3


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
