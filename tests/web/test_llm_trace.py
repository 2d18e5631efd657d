"""The replay, on a few generated rows."""

import random

import pytest

from scripts.benchmark.report import PAGE, rewrite
from scripts.llm_trace import experiment, trace
from scripts.llm_trace.__main__ import main
from scripts.llm_trace.provider import Arrival


def test_every_call_of_a_short_trace_is_served(tmp_path, capsys):
    sizes = random.Random(1)
    rows = [
        f"2023-11-16 18:15:{second:02}.6805900,{sizes.randint(50, 900)},{sizes.randint(5, 99)}"
        for second in range(0, 60, 3)
    ]
    (path := tmp_path / "trace.csv").write_text("\n".join([",".join(trace.COLUMNS), *rows]))
    main([str(path), "--speed", "60", "--setups", "llm", "--accounts", "usage-shared"])
    *_, failed = capsys.readouterr().out.splitlines()[2].strip("| ").split(" | ")
    assert failed == "0"
    assert "a new table" in rewrite(PAGE.read_text("utf-8"), "trace", "a new table")


def test_the_figures():
    calls = [trace.Call(number, 10 * number, 100, 0) for number in range(3)]
    log = [
        Arrival(1, 0, True, 100, 0),
        Arrival(10, 1, False, 100, 0),
        Arrival(15, None, True, 200, 0),
        Arrival(20, 2, False, 100, 0),
        Arrival(60, 1, True, 100, 0),
    ]
    figures = experiment.figures(log, calls, trace.Quota(10, 300, 60))
    assert figures == (0.5, 200 / (600 - 200), 25.5, 1)


def test_a_file_that_is_no_trace_is_named(tmp_path, capsys):
    (path := tmp_path / "trace.csv").write_text("a,b\n1,2\n")
    with pytest.raises(SystemExit):
        main([str(path)])
    assert "it needs the columns TIMESTAMP" in capsys.readouterr().err
