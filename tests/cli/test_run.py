import json
import signal

from distlimit_async import SlidingWindowLog
from tests.cli.process import API, Cli
from tests.support.servers import Server, wait_until


def wait_for_claim(server):
    """A waiter leaves its claim on the count."""
    count = "dl:v1:{api:job}:sl-1h"
    fields = len(SlidingWindowLog.blank) + 3
    wait_until(lambda: len(json.loads(server.cli("GET", count))) > fields, "the command to wait")


async def test_it_charges_and_runs_with_no_shell(cli, api):
    words = ["$HOME; *", "--name", "--", "--help"]
    result = cli("run", "job", *API, "--cost", "3", "--", "printf", "%s\\n", *words)
    assert (result.returncode, result.stdout.splitlines()) == (0, words)
    assert (await api.peek("job")).remaining == 7


async def test_streams_and_status_are_the_commands(cli, api):
    result = cli("run", *API, "--", "-1", "--", "sh", "-c", "cat; exit 3", input="fed")
    assert (result.returncode, result.stdout, result.stderr) == (3, "fed", "")
    assert (await api.peek("-1")).remaining == 9


def test_a_command_dies_of_a_signal_that_python_ignores(cli):
    result = cli("run", "job", *API, "--", "sh", "-c", "kill -PIPE $$")
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")


async def test_no_turn(cli, api):
    await api.charge("job", cost=10)
    line = cli.error("run", "--max-wait", "5m", "job", *API, "--", "echo", "ran", status=75)
    assert "over limit '1h'" in line


def test_an_outage_is_no_turn():
    with Server() as server:
        server.stop()
        assert "unavailable" in Cli(server.url).error("run", "job", *API, "--", "true", status=75)


async def test_it_waits_for_its_turn(cli, api, server):
    await api.charge("job", cost=10)
    with cli.started("run", "job", *API, "--", "echo", "ran") as process:
        wait_for_claim(server)
        assert process.poll() is None
        await api.refund("job", cost=1)
        assert process.communicate(timeout=30) == ("ran\n", "")


async def test_ctrl_c_ends_the_wait(cli, api, server):
    await api.charge("job", cost=10)
    with cli.started("run", "job", *API, "--", "echo", "ran") as process:
        wait_for_claim(server)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out, err.strip()) == (-signal.SIGINT, "", "")


def test_a_command_that_cannot_be_found_or_run_costs_no_turn(cli, server):
    assert "no shell" in cli.error("run", "job", *API, "--", "echo ran", status=127)
    assert "not an executable" in cli.error("run", "job", *API, "--", "./program.py", status=126)
    assert server.cli("DBSIZE") == 0


def test_a_script_with_no_interpreter(cli, tmp_path):
    (tmp_path / "program.py").chmod(0o755)
    assert "#!" in cli.error("run", "job", *API, "--", "./program.py", status=126)
