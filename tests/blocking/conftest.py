from concurrent.futures import ThreadPoolExecutor

import pytest

from distlimit_async import Limiter, MemoryBackend
from tests.support.servers import wait_until
from tests.support.stores import backend_on, url_of


@pytest.fixture(
    params=["memory", "redis", "sqlite", pytest.param("postgres", marks=pytest.mark.wide)]
)
def backend(request, clock):
    if request.param == "memory":
        backend = MemoryBackend(clock=clock)
    else:
        backend = backend_on(url_of(request, request.param), clock=clock)
    with backend:
        yield backend


@pytest.fixture
def make(backend):
    return lambda limits, name="test", **options: Limiter(limits, backend, name=name, **options)


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)  # Closing the backend ends the waits that a test has left.


@pytest.fixture
def queue_up(threads):
    """Calls `acquire` on another thread, and returns its future once it is waiting."""

    def start(limiter, *args, **kwargs):
        before = limiter.waiters
        future = threads.submit(limiter.acquire, *args, **kwargs)
        wait_until(lambda: limiter.waiters > before or future.done(), "a waiter")
        assert not future.done(), future.result()
        return future

    return start
