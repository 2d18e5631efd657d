"""The Celery recipe of the docs, on a real worker, with a shorter period."""

import subprocess
import sys
from collections import Counter

from redis import Redis

from tests.support.servers import wait_until
from tests.test_docs import LOCAL_REDIS, python_blocks
from tests.web.live import celery_worker

[RECIPE] = (block for block in python_blocks("docs/recipes.md") if "Celery(" in block)
AROUND = """
from celery.signals import task_prerun, task_retry, task_success
from redis import Redis

from distlimit_async import Limiter, RedisBackend

backend, log = RedisBackend("redis://localhost", timeout=30), Redis.from_url("redis://localhost")
task_prerun.connect(lambda **_: log.incr("runs"), weak=False)
task_retry.connect(lambda reason, **_: log.rpush("countdowns", reason.when), weak=False)
task_success.connect(lambda sender, **_: log.rpush("done", sender.request.id), weak=False)
"""


class Project:
    """The recipe as a module, for processes of its own."""

    def __init__(self, folder, url, *, rate, period, longest):
        source = AROUND + RECIPE.replace("= 10, 60, 1800", f"= {rate}, {period}, {longest}")
        (folder / "shop.py").write_text(LOCAL_REDIS.sub(url, source))
        self._folder = folder

    def run(self, code):
        command = [sys.executable, "-c", f"from shop import *\n{code}"]
        return subprocess.check_output(command, cwd=self._folder, text=True).split()

    def send(self, count):
        return self.run(f"for _ in range({count}): print(print_label.delay('acme').id)")

    def worker(self):
        return celery_worker("shop:jobs", processes=2, PYTHONPATH=str(self._folder))


def test_a_backlog_runs_each_task_about_twice_and_does_it_once(redis_url, tmp_path):
    project = Project(tmp_path, redis_url, rate=5, period=2, longest=60)
    sent = project.send(35)
    with project.worker(), Redis.from_url(redis_url, decode_responses=True) as log:
        wait_until(lambda: log.llen("done") >= len(sent), "the tasks", timeout=120)
        assert Counter(log.lrange("done", 0, -1)) == Counter(sent)
        assert int(log.get("runs")) < 100  # With `retry_after` alone it is 140.


def test_a_suspended_shops_task_is_kept_within_the_visibility_timeout(redis_url, tmp_path):
    project = Project(tmp_path, redis_url, rate=5, period=1, longest=1)
    project.run("labels.override('acme', 0)")
    sent = project.send(1)
    with project.worker(), Redis.from_url(redis_url, decode_responses=True) as log:
        wait_until(lambda: log.llen("countdowns") >= 2, "it to be put off twice", timeout=60)
        assert not log.exists("done")
        project.run("labels.remove_override('acme')")
        wait_until(lambda: log.exists("done"), "the task", timeout=60)
        assert log.lrange("done", 0, -1) == sent
        assert set(log.lrange("countdowns", 0, -1)) == {"1"}
