import pytest

from tests.waiting.crowd import Crowd


@pytest.fixture
async def crowd(backend):
    crowd = Crowd(backend)
    yield crowd
    await crowd.disperse()


@pytest.fixture
def drained(make):
    """Builds a limiter whose key "k" has nothing left."""

    async def build(strategy, **options):
        limiter = make(strategy, **options)
        await limiter.charge("k", cost=strategy.capacity)
        return limiter

    return build
