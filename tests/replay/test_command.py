"""What the command prints, as a real process."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.cli.process import Cli

ROOT = Path(__file__).parents[2]
LINE = '203.0.113.7 - - [02/Mar/2026:10:00:00 +0000] "GET / HTTP/1.1" 200 5\n'


def test_the_docs_show_what_the_sample_log_gives(tmp_path):
    with (tmp_path / "access.log").open("w") as log:
        subprocess.run([sys.executable, ROOT / "scripts/sample_log.py"], stdout=log, check=True)
    pages = "".join((ROOT / page).read_text("utf-8") for page in ("README.md", "docs/replay.md"))
    examples = re.findall(r"(?ms)^\$ distlimit (replay access\.log .*?)\n(.*?)^(?=```|\$)", pages)
    assert examples
    for command, shown in examples:
        printed = Cli(cwd=tmp_path).ok(*shlex.split(command)).splitlines()
        assert [line for line in shown.splitlines() if line not in [*printed, "..."]] == []


def test_standard_input_and_options_before_the_command():
    result = Cli()("--rate", "2/hour", "replay", input=LINE * 3)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"2/hour +1 \(33.3%\) +1 \(100%\)", result.stdout)


def test_mistakes_take_one_line():
    assert "give --rate" in Cli().error("replay", status=2)
    assert "it has no period" in Cli().error("replay", "--rate", "60", status=2)
    assert "does not exist" in Cli().error("replay", "absent.log", "--rate", "1/s", status=2)


def test_a_log_is_only_text_on_a_terminal(tmp_path):
    hostile = LINE.replace("GET /", "GET /%1b]0;title%07[bold]").replace("- -", "- \x1b[2J:smile:")
    (tmp_path / "[red].log").write_text("\x1b[2J[/x]\n" + hostile * 3)
    args = "replay", "[red].log", "--rate", "2/hour", "--key", "user"
    with Cli(cwd=tmp_path).on_terminal(*args) as terminal:
        terminal.expect(r"Replaying 2/hour(?s:.*)\[bold\]")
        assert terminal.process.wait() == 0
        assert r"'\x1b[2J:smile:'" in terminal.read() and "[red].log, line 1" in terminal.read()
        assert b"\x1b[2J" not in terminal.raw and b"\x1b]" not in terminal.raw


def test_the_chart_counts_every_request_once(replay):
    times = ["10:00:00"] * 3 + ["10:59:59", "11:00:00"]
    result = replay("".join(LINE.replace("10:00:00", time) for time in times))
    assert result["timeline"] == {
        "start": "2026-03-02T10:00:00+00:00",
        "step": 120,
        "requests": [3, *[0] * 28, 1, 1],
    }
    assert result["candidates"][0]["timeline"] == [1, *[0] * 28, 1, 0]


def test_suggestions_can_be_pasted(replay):
    printed = replay.text(LINE * 3, "--suggest", "0%", "--strategy", "token-bucket")
    names = {}
    exec("from distlimit_async import *", names)
    limiters = [eval(line, names) for line in printed.splitlines()[-3:]]
    assert [repr(*each.limits.values()) for each in limiters] == [
        f"TokenBucket(3, {period})" for period in (1, 60, 3600)
    ]
