import pytest

from distlimit_async import AsyncLimiter, PostgresBackend


@pytest.fixture
async def limiter_on():
    """Builds a limiter on a PostgreSQL backend of its own, which is closed after the test."""
    backends = []

    def make(url, limits="5/hour", **options):
        backends.append(PostgresBackend(url, **{"timeout": 30, **options}))
        return AsyncLimiter(limits, backends[-1], name="test")

    yield make
    for backend in backends:
        await backend.aclose()
