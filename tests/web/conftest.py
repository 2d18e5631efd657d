import pytest

from distlimit_async import AsyncLimiter, MemoryBackend, RedisBackend
from tests.support.servers import Server


@pytest.fixture
def limited(clock):
    """Makes limiters in this process, on the manual clock."""
    return lambda limits, **options: AsyncLimiter(
        limits, MemoryBackend(clock=clock), name="web", **options
    )


@pytest.fixture
async def dead_backend():
    with Server() as server:
        server.stop()
        async with RedisBackend(server.url) as backend:
            yield backend
