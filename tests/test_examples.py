"""Every example runs, with no server and on Redis. Each asserts its own results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import Server, find_server

FOLDER = Path(__file__).parents[1] / "examples"
EXAMPLES = sorted(path.name for path in FOLDER.glob("*.py"))


def run(name, *arguments):
    command = [sys.executable, FOLDER / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def check(name, *arguments):
    result = run(name, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout
    assert "Traceback" not in result.stderr, result.stderr


def wide_if_it_runs_on_redis(name):
    """The demo is the README's first command, so it always runs both ways."""
    is_wide = find_server() and name != "demo.py"
    return pytest.param(name, marks=[pytest.mark.wide] if is_wide else [])


@pytest.mark.parametrize("name", list(map(wide_if_it_runs_on_redis, EXAMPLES)))
def test_with_no_server(name):
    check(name)


@pytest.mark.parametrize("name", sorted(set(EXAMPLES) - {"four_processes.py"}))  # It has its own.
def test_on_redis(name, server, redis_url):
    server.cli("CONFIG", "RESETSTAT")
    check(name, redis_url)
    assert "cmdstat_evalsha" in server.cli("INFO", "commandstats")


def test_the_index_links_to_every_example():
    linked = re.findall(r"\]\((\w+\.py)\)", (FOLDER / "README.md").read_text("utf-8"))
    assert sorted(linked) == EXAMPLES


def test_four_processes_send_batches(server, redis_url):
    server.cli("CONFIG", "RESETSTAT")
    check("four_processes.py", redis_url)
    scripts = int(re.search(r"cmdstat_evalsha:calls=(\d+)", server.cli("INFO", "commandstats"))[1])
    calls = 4 * (4 * 100 + 1000)
    assert scripts < calls / 3


def check_demo_refuses(url, reason):
    result = run("demo.py", url)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert reason in line


@pytest.mark.parametrize("url", ["", "not a url"])
def test_demo_explains_a_bad_url(url):
    check_demo_refuses(url, "redis://")


def test_demo_explains_a_server_that_it_cannot_use():
    with Server("--requirepass", "right") as server:
        check_demo_refuses(f"redis://:wrong@{server.address}", "password")
        server.stop()
        check_demo_refuses(server.url, f"{server.address} is unavailable")
