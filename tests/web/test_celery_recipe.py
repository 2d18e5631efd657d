"""The Celery recipe of the docs, on a real worker, with a shorter period."""

import importlib
import sys
from collections import Counter

import pytest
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


@pytest.fixture
def recipe(redis_url, tmp_path, monkeypatch):
    """Starts it with this rate, period and longest countdown, and gives its module."""

    def load(*numbers):
        source = AROUND + RECIPE.replace("= 10, 60, 1800", f"= {numbers}")
        (tmp_path / "labels.py").write_text(LOCAL_REDIS.sub(redis_url, source))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("labels")

    yield load
    module = sys.modules.pop("labels")
    for each in module.jobs, module.backend, module.log:
        each.close()


def worker(tmp_path):
    return celery_worker("labels:jobs", processes=2, PYTHONPATH=str(tmp_path))


def test_a_backlog_runs_each_task_about_twice_and_does_it_once(recipe, redis_url, tmp_path):
    labels = recipe(5, 2, 60)
    with worker(tmp_path), Redis.from_url(redis_url, decode_responses=True) as log:
        sent = [labels.print_label.delay("acme").id for _ in range(35)]
        wait_until(lambda: log.llen("done") >= len(sent), "the tasks", timeout=120)
        assert Counter(log.lrange("done", 0, -1)) == Counter(sent)
        assert int(log.get("runs")) < 100  # With `retry_after` alone it is 140.


def test_a_suspended_shops_task_is_kept_within_the_visibility_timeout(recipe, redis_url, tmp_path):
    labels = recipe(5, 1, 1)
    labels.labels.override("acme", 0)
    with worker(tmp_path), Redis.from_url(redis_url, decode_responses=True) as log:
        sent = labels.print_label.delay("acme").id
        wait_until(lambda: log.llen("countdowns") >= 2, "it to be put off twice", timeout=60)
        assert not log.exists("done")
        labels.labels.remove_override("acme")
        wait_until(lambda: log.exists("done"), "the task", timeout=60)
        assert log.lrange("done", 0, -1) == [sent]
        assert set(log.lrange("countdowns", 0, -1)) == {"1"}
