import math
import os
import subprocess
import sys

import click
import pytest

from distlimit_async.cli.output import spell
from distlimit_async.cli.values import duration
from tests.cli.process import API, Cli
from tests.support.servers import Server

NAMED = "--name api --rate org=9/s --rate user=5/s"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("peak a", "No such command 'peak'"),
        ("peek a --name api", "give --rate"),
        ("peek -100 --name api --rate 5/s", "goes last, after '--'"),
        ("peek a --name api --rate 5/fortnight", "'fortnight'"),
        ("peek a --name api --rate 5/s --strategy gcra", "token-bucket, leaky-bucket, not 'gcra'"),
        ("peek a --name api --rate 5/s --cost 6", "can never fit"),
        ("peek a --name api --rate 5/s --cost 1.5", "whole number"),
        ("peek a --name api --rate 5/s --limit user", "needs limits with names"),
        ("peek a --name api --rate 5/s --rate user=1/s", "needs a limit's name too"),
        (f"reset a {NAMED} --limit team", "the limits are 'org', 'user'"),
        (f"reset a {NAMED} --limit org=b", "no limit gets the key 'a'"),
        ("block a soon --name api --rate 5/s", "like 90, 15m, 1h30m"),
        ("block a 0 --name api --rate 5/s", "use unblock"),
        ("peek a --limiter nowhere:api", "No module named 'nowhere'"),
        ("peek a --limiter program.py:api", "package.module:attribute"),
        ("peek a --limiter os:sep", "is a str, not an AsyncLimiter or a Limiter"),
        ("peek a --limiter program:api --rate 5/s", "leave out --rate"),
        ("run a true --name api --rate 5/s", "after '--'"),
        ("run --name api --rate 5/s -- echo true", "Missing argument 'KEY'"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(cli, server, arguments, cause):
    assert cause in cli.error(*arguments.split(), status=2)
    assert server.cli("DBSIZE") == 0


def test_no_server_is_assumed():
    assert "DISTLIMIT_REDIS_URL" in Cli().error("peek", "a", *API, status=2)


def test_a_limiter_in_memory_is_refused(cli):
    result = cli("block", "a", "1h", "--limiter", "program:local")
    assert result.returncode == 2 and "is on a MemoryBackend" in result.stderr


def test_a_password_is_never_printed(tmp_path):
    with Server("--requirepass", "right") as server:
        url, cli = f"redis://:s3cret@{server.address}", Cli(cwd=tmp_path)
        (tmp_path / "broken.py").write_text(f"raise OSError('no\\n{url}')")
        for arguments in [
            ["peek", "a", *API, "--redis", url],
            ["doctor", "--redis", url],
            ["doctor", url],
            ["doctor", f"redis://{server.address}?password=s3cret"],
            ["doctor", "--redis", url.replace("redis", "reids")],
            ["doctor", "--redis", url.replace("s3cret", "s3cret/x")],
            ["doctor", "--redis", f"redis://127.0.0.1:{server.port}#s3cret@{server.address}"],
            ["doctor", "--limiter", "broken:api"],
        ]:
            result = cli(*arguments)
            assert result.returncode and "s3cret" not in result.stdout + result.stderr
            assert len(result.stderr.splitlines()) == (not result.stdout)
        assert "right" not in Cli(server.url).ok("doctor")


def test_a_server_that_is_silent_or_gone():
    with Server() as server:
        cli = Cli(server.url)
        server.pause()
        assert "within 0.2 s" in cli.error("top", *API, "--timeout", "200ms", status=1)
        server.stop()
        assert f"{server.address} is unavailable" in cli.error("reset", "a", *API, status=1)


@pytest.mark.parametrize("command", [["top"], ["peek", "a", "--json"]])
async def test_a_closed_pipe_is_no_error_to_report(cli, api, command):
    await api.acquire("a")
    reader, writer = os.pipe()
    os.close(reader)
    with cli.started(*command, *API, stdout=writer) as process:
        os.close(writer)
        assert process.stderr.read() == ""


def test_without_the_extra_it_says_what_to_install():
    code = "import sys; sys.modules['rich'] = None; from distlimit_async.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "needs rich" in line and '".[cli]"' in line


def test_help():
    assert "doctor" in Cli()().stderr
    assert "KEY -- COMMAND..." in Cli().ok("run", "--help")


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "90": 90,
        ".5": 0.5,
        "15m": 900,
        "1h30m": 5400,
        " 1H  30 Min ": 5400,
        "1.5h": 5400,
        "2 days": 172_800,
        "250ms": 0.25,
        "forever": math.inf,
    }.items(),
)
def test_durations(text, seconds):
    assert duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5", "nan", "1h30", "1:30", "1,5h", "1mo", "1e3", "99999w"])
def test_what_is_not_a_duration(text):
    with pytest.raises(click.BadParameter, match=repr(text)):
        duration(text)


def test_durations_are_spelled_without_a_carry_left_over():
    seconds = [0, 0.0001, 0.9999, 12.54, 59.99, 90, 3599.9, 5400, 86399, 90000]
    assert " ".join(map(spell, seconds)) == "- 1ms 1s 12.5s 1m 1m30s 1h 1h30m 1d 1d1h"


def test_a_limiters_module_may_import_djangos_models(tmp_path, redis_url):
    (tmp_path / "conf.py").write_text(
        "INSTALLED_APPS = ['django.contrib.auth', 'django.contrib.contenttypes']"
    )
    (tmp_path / "shop.py").write_text(
        "from django.contrib.auth.models import User\nfrom distlimit_async import *\n"
        f"api = Limiter('5/hour', RedisBackend({redis_url!r}), name='api')"
    )
    cli = Cli(cwd=tmp_path)
    cli.settings["env"]["DJANGO_SETTINGS_MODULE"] = "conf"
    assert cli("peek", "k", "--limiter", "shop:api").returncode == 0
