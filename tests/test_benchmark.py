"""The benchmark still runs and judges soundly. Nothing here depends on speed, or needs a peer."""

import pytest

from scripts.benchmark import report
from scripts.benchmark.__main__ import SECTIONS, main
from scripts.benchmark.contenders import OURS, Rule
from scripts.benchmark.race import Options, race
from scripts.benchmark.speed import speed

QUICK = Options(rounds=1, seconds=0.02, algorithms=["token"], cases=["64", "process"], alone=True)


def test_the_speed_section_gives_a_row_for_each_case(redis_url):
    rates, *_ = speed(redis_url, QUICK)
    rows = [line.split(" | ") for line in rates.splitlines()[2:]]
    assert [row[0] for row in rows] == ["| Redis, 64 tasks", "| In process"]
    assert all(int(row[2].replace(",", "")) > 0 for row in rows)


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
