"""A real gunicorn with two workers and a real Celery worker, on one Redis."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import pytest
import requests
from celery import Celery

from distlimit_async import Limiter, RedisBackend
from distlimit_async.integrations.requests import RateLimitedAdapter
from tests.support.servers import HOST, wait_until
from tests.web.live import celery_worker, gunicorn

LIMIT = 20
RATE = f"{LIMIT}/hour"


@pytest.fixture(scope="module", params=["flask_site", "django_site"])
def url(request, server):
    factory = f"tests.web.shop:{request.param}"
    with gunicorn(factory, workers=2, REDIS_URL=server.url, RATE=RATE) as url:
        yield url


def new_session():
    session = requests.Session()
    session.trust_env = False
    return session


def test_the_workers_share_one_count(url):
    with ExitStack() as stack:
        sessions, key = {}, uuid4()  # One open connection to each worker.

        def both_connected():
            session = stack.enter_context(new_session())
            pid = session.get(f"{url}/worker", timeout=30).json()
            if sessions.setdefault(pid, session) is not session:
                session.close()
            return len(sessions) == 2

        wait_until(both_connected, "a connection to each worker", timeout=60)

        def flood(session, times=LIMIT):
            return [session.get(f"{url}/page?{key}", timeout=30) for _ in range(times)]

        replies = [reply for session in sessions.values() for reply in flood(session, 1)]
        with ThreadPoolExecutor(2) as pool:
            replies += [reply for each in pool.map(flood, sessions.values()) for reply in each]
    allowed = [reply for reply in replies if reply.status_code == 200]
    left = [int(re.search(r"r=(\d+)", reply.headers["ratelimit"])[1]) for reply in allowed]
    assert sorted(left) == list(range(LIMIT))
    assert sum(reply.status_code == 429 for reply in replies) == LIMIT + 2
    assert {reply.json() for reply in allowed} == sessions.keys()


def test_the_adapter_stops_when_the_site_says_nothing_is_left(url):
    limiter, page = Limiter("1000/second"), f"{url}/page?{uuid4()}"
    with new_session() as session:
        session.mount("http://", RateLimitedAdapter(limiter))
        for _ in range(LIMIT):
            assert not limiter.peek(HOST).blocked
            assert session.get(page, timeout=30).status_code == 200
    assert limiter.peek(HOST).blocked


@pytest.mark.parametrize("url", ["flask_site"], indirect=True)
def test_a_denied_task_leaves_its_worker_free_and_is_retried(url, server):
    limiter = Limiter(RATE, RedisBackend(server.url, timeout=30), name="shop")
    busy, idle = str(uuid4()), str(uuid4())
    with (
        celery_worker("tests.web.shop:jobs", processes=1, REDIS_URL=server.url, RATE=RATE),
        Celery(broker=server.url, backend=server.url, set_as_current=False) as jobs,
        new_session() as session,
    ):
        assert jobs.send_task("job", [busy]).get(timeout=60) == 0
        statuses = [session.get(f"{url}/page?{busy}", timeout=30).status_code for _ in range(LIMIT)]
        assert statuses == [200] * (LIMIT - 1) + [429]

        denied = jobs.send_task("job", [busy])
        assert jobs.send_task("job", [idle]).get(timeout=60) == 0
        assert not denied.ready()
        limiter.reset(busy)
        assert denied.get(timeout=60) > 0
    assert limiter.peek(busy).remaining == LIMIT - 1


def test_the_example_drf_project_on_four_workers(redis_url, tmp_path):
    environment = {"REDIS_URL": redis_url, "DATABASE": str(tmp_path / "shop.db")}
    with (
        gunicorn("examples.drf_service:application", workers=4, **environment) as url,
        ThreadPoolExecutor(16) as pool,
    ):

        def send(method, path, **options):
            with new_session() as session:
                return session.request(method, f"{url}/{path}", timeout=60, **options)

        def log_in(name, password):
            return send("POST", "login", json={"username": name, "password": password})

        def statuses(times, call):
            return Counter(pool.map(lambda _: call().status_code, range(times)))

        ann, bob = (
            {"Authorization": f"Token {log_in(name, 'right').json()['token']}"}
            for name in ("ann", "bob")
        )
        assert statuses(20, lambda: log_in("ann", "wrong")) == {400: 3, 429: 17}
        assert [send("POST", "orders", headers=ann).status_code for _ in range(3)] == [
            200,
            429,
            429,
        ]
        assert send("GET", "orders", headers=ann).json() == 1
        assert statuses(20, lambda: send("GET", "orders", headers=ann)) == {200: 3, 429: 17}
        assert statuses(80, lambda: send("GET", "orders", headers=bob)) == {200: 50, 429: 30}
