"""The experiments are too slow to run here, but their parts are not."""

import pytest

from scripts.benchmark.report import PAGE, rewrite
from scripts.web import adaptive
from scripts.web.__main__ import SECTIONS


@pytest.mark.parametrize("name", SECTIONS)
def test_each_experiment_has_its_place_in_the_docs(name):
    assert "a new table" in rewrite(PAGE.read_text("utf-8"), name, "a new table")


def test_the_p99_is_of_ordinary_clients_and_no_quick_429_lowers_it():
    answers = [adaptive.Reply(0, True, "light", 200, n) for n in range(1, 101)]
    denials = [adaptive.Reply(0, True, "light", 429, 0)] * 1000
    assert adaptive.p99([*answers, *denials, adaptive.Reply(0, False, "heavy", 200, 500)]) == 99_000
