import random
from types import SimpleNamespace

import pytest

from distlimit_async._engine.waiting import scheduler
from distlimit_async.backends.redis.transport import settings
from distlimit_async.backends.sql import workspace
from distlimit_async.testing import ManualClock
from tests.support.timeline import START
from tests.waiting.crowd import Crowd
from tests.waiting.invariants import check_every_step


@pytest.fixture(autouse=True)
def invariants(monkeypatch):
    failures = check_every_step(monkeypatch)
    yield
    assert not failures


@pytest.fixture(autouse=True)
def seeded_claims(request, monkeypatch):
    """Claims of one instant are ordered by their ids, and in virtual time most share an instant."""
    if "crowd" in request.fixturenames:
        dice = random.Random(1)
        ids = SimpleNamespace(randbits=dice.getrandbits, randbelow=dice.randrange)
        monkeypatch.setattr(scheduler, "secrets", ids)
        for module in settings, workspace:
            monkeypatch.setattr(module, "random", SimpleNamespace(Random=lambda: dice))


@pytest.fixture
def clock(request):
    """A test may ask for another kind of clock, as an indirect parameter."""
    return getattr(request, "param", ManualClock)(START)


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


@pytest.fixture(params=["one process", "several processes"])
def process(request, make):
    """Gives the limiter of another process at each call; or, in its other form, always the same."""
    if request.param == "several processes":
        return make
    made = []

    def same(limits, **options):
        if not made:
            made.append(make(limits, **options))
        return made[0]

    return same
