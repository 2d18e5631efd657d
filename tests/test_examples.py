"""Every example runs, in process and on Redis. Each asserts its own results."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "examples"
every_example = pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.py")))


def run(name, *arguments):
    command = [sys.executable, FOLDER / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def check(name, *arguments):
    result = run(name, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout
    assert "Traceback" not in result.stderr, result.stderr


@every_example
def test_in_process(name):
    check(name)


@every_example
def test_on_redis(name, server, redis_url):
    server.cli("CONFIG", "RESETSTAT")
    check(name, redis_url)
    assert "cmdstat_evalsha" in server.cli("INFO", "commandstats")
