"""Under each real server, the workers use their database and together admit exactly the limit."""

import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
import requests
from celery import Celery

from distlimit_async import Concurrency, Limiter, backend_from_url
from tests.support.servers import wait_until
from tests.web.live import celery_worker, gunicorn, uwsgi

LIMIT, CALLS = 60, 90


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


SERVERS = {
    "uwsgi": uwsgi,
    **{
        f"{kind}{' preloaded' * preload}": partial(gunicorn, kind=kind, preload=preload)
        for kind in ("sync", "gthread", "gevent")
        for preload in (False, True)
    },
}
USUAL = [("uwsgi", "redis"), ("gevent", "redis"), ("gevent preloaded", "redis")]
FORMS = [
    (name, kind) if (name, kind) in USUAL else wide(name, kind)
    for name in SERVERS
    for kind in ("redis", "sqlite", "postgres")
    if kind == "redis" or name in ("uwsgi", "gevent")
]


class Shop:
    def __init__(self, store, broker, database):
        self._store, self._database = store, database
        self._query("CREATE TABLE orders (worker)")
        rate = f"{LIMIT}/hour"
        self.environment = {"STORE": store, "BROKER": broker, "DATABASE": database, "RATE": rate}

    def check(self, statuses):
        assert Counter(statuses) == {200: LIMIT, 429: CALLS - LIMIT}
        assert self._query("SELECT count(*) FROM orders") == [(LIMIT,)]
        with backend_from_url(self._store, timeout=30) as backend:
            limiter = Limiter({"running": Concurrency(100)}, backend, name="orders")
            wait_until(lambda: not limiter.usage("shop")["running"].used, "the slots to be free")

    def _query(self, sql):
        with closing(sqlite3.connect(self._database)) as database:
            return database.execute(sql).fetchall()


@pytest.fixture
def shop(request, kind, redis_url, tmp_path):
    store = f"sqlite:///{tmp_path}/limits.db"
    if kind != "sqlite":
        store = request.getfixturevalue(f"{kind}_url")
    return Shop(store, redis_url, str(tmp_path / "shop.db"))


@pytest.mark.parametrize(("name", "kind"), FORMS)
def test_a_web_server(shop, name):
    def status(_):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(f"{url}/order", timeout=60).status_code

    with (
        SERVERS[name]("tests.web.orders:site", workers=3, **shop.environment) as url,
        ThreadPoolExecutor(30) as clients,
    ):
        shop.check(list(clients.map(status, range(CALLS))))


@pytest.mark.parametrize("kind", [wide("redis")])
def test_celerys_prefork_pool(shop, redis_url):
    with (
        celery_worker("tests.web.orders:jobs", processes=3, **shop.environment),
        Celery(broker=redis_url, backend=redis_url, set_as_current=False) as jobs,
    ):
        results = [jobs.send_task("order") for _ in range(CALLS)]
        shop.check([result.get(timeout=60) for result in results])
