"""The commands, on limits of slots."""

import json
import signal
import subprocess
import time

import pytest

from distlimit_async import AsyncLimiter, Concurrency, RedisBackend
from tests.cli.process import Cli

JOBS = ["--name", "jobs", "--slots", "3"]
BOTH = ["--name", "jobs", "--rate", "rate=2/hour", "--slots", "running=3"]


async def test_peek_and_top_show_the_slots_in_use(cli, backend):
    limiter = AsyncLimiter({"rate": "2/hour", "running": Concurrency(3)}, backend, name="jobs")
    async with limiter.throttle("ann", cost={"rate": 2, "running": 2}):
        assert "1 of 3 (2 in use)" in cli.ok("top", *BOTH)  # though the rate is fuller
        status = cli.json("peek", "ann", *BOTH)["limits"]["running"]
        assert (status["in_use"], status["overdue"]) == (2, 0)


async def test_peek_tells_of_a_lease_that_is_not_being_renewed(cli, backend, redis_url):
    slots = Concurrency(3, lease=600)
    async with RedisBackend(redis_url, clock=lambda: time.time() - 400, timeout=30) as earlier:
        with pytest.warns(ResourceWarning):
            await AsyncLimiter(slots, earlier, name="jobs").acquire("ann")
    async with AsyncLimiter(slots, backend, name="jobs").throttle("ann", cost=2):
        shown = cli.ok("peek", "ann", *JOBS, "--lease", "10m")
        assert "denied by limit concurrent for as long as its slots are in use" in shown
        assert "concurrent: 1 in use but not renewed" in shown
        mistake = cli.error("peek", "ann", *JOBS, status=1)
        assert "slots with a lease of 10m" in mistake
        assert "check --slots and --lease" in mistake


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--slots", "few"], "--slots must be a whole number"),
        (["--slots", "3", "--lease", "2d"], "lease must be from 0.1 s to a day"),
        (["--rate", "1/s", "--lease", "5"], "--lease is the lease of --slots"),
        (["--rate", "a=1/s", "--slots", "a=3"], "both name 'a'"),
    ],
)
def test_mistakes(cli, options, message):
    assert message in cli.error("peek", "ann", "--name", "jobs", *options, status=2)


@pytest.mark.parametrize(("ending", "status"), [("exit", 3), ("signal", -signal.SIGTERM)])
async def test_run_holds_its_slot_until_the_command_ends(cli, backend, ending, status):
    limiter = AsyncLimiter(Concurrency(3), backend, name="jobs")
    command = "run", "k", *JOBS, "--", "sh", "-c", "echo started; read line; exit 3"
    with cli.started(*command, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "started\n"
        assert (await limiter.peek("k")).remaining == 2
        if ending == "signal":
            process.terminate()
            process.wait(30)
        assert (process.communicate("\n", timeout=30), process.returncode) == (("", ""), status)
    assert (await limiter.peek("k")).remaining == 3


async def test_run_says_when_its_lease_is_lost_and_lets_the_command_finish(cli, backend):
    command = "run", "k", *JOBS, "--lease", "1", "--", "sh", "-c", "echo started; cat"
    with cli.started(*command, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "started\n"
        await AsyncLimiter(Concurrency(3, lease=1), backend, name="jobs").reset("k")
        assert "the lease on k was lost" in process.stderr.readline()
        assert (process.communicate("on", timeout=30), process.returncode) == (("on", ""), 0)


def test_behind_a_proxy_peek_leaves_out_what_it_cannot_tell(hosted):
    status = json.loads(Cli(hosted("twemproxy").url)("peek", "k", *JOBS, "--json").stdout)
    assert status["limits"]["concurrent"]["in_use"] == 0
    assert "overdue" not in status["limits"]["concurrent"]
