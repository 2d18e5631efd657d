import gc

import pytest
from django.core.management import call_command
from django.db import connections

from distlimit_async import AsyncLimiter, MemoryBackend, RedisBackend
from tests.support.servers import Server
from tests.web.clients import CLIENTS, Provider
from tests.web.sites import SITES


@pytest.fixture
def limited(clock):
    """Makes limiters in this process, on the manual clock."""
    return lambda limits, **options: AsyncLimiter(
        limits, MemoryBackend(clock=clock), name="web", **options
    )


@pytest.fixture(params=SITES)
async def site(request, clock):
    site = SITES[request.param](clock)
    async with site.stack:
        yield site


@pytest.fixture(scope="session")
def django_tables():
    call_command("migrate", verbosity=0)


@pytest.fixture
def database(django_tables, monkeypatch):
    """Django's, with no users, and with a transaction around each view."""
    call_command("flush", interactive=False, verbosity=0)
    monkeypatch.setitem(connections.settings["default"], "ATOMIC_REQUESTS", True)
    yield
    connections.close_all()


@pytest.fixture
async def dead_backend():
    with Server() as server:
        server.stop()
        async with RedisBackend(server.url) as backend:
            yield backend


@pytest.fixture(scope="module")
def running_provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def provider(running_provider):
    running_provider.reset()
    return running_provider


@pytest.fixture(params=CLIENTS)
async def client(request, provider, clock):
    client = CLIENTS[request.param](provider.url, clock)
    async with client.stack:
        yield client


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()
