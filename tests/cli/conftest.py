import pytest

from distlimit_async import AsyncLimiter, RedisBackend

pytest.register_assert_rewrite("tests.cli.process")
from tests.cli.process import Cli  # noqa: E402

PROGRAM = """
import os
from distlimit_async import *

print("starting up")
backend = RedisBackend(os.environ["DISTLIMIT_REDIS_URL"], timeout=30)
api = AsyncLimiter("10/hour", backend, name="api")
lenient = AsyncLimiter("10/hour", backend, name="trial", shadow=True, on_outage="allow")
named = AsyncLimiter({"org": "100/hour", "user": "10/hour"}, backend, name="api")
monthly = AsyncLimiter(CalendarWindow(10, "month", tz="Europe/Paris"), backend, name="api")
unlimited, suspended = api.with_amounts(float("inf")), api.with_amounts(0)
blocking = Limiter("1/hour", backend, name="api", max_wait=0)
local = AsyncLimiter("10/hour")
"""


@pytest.fixture
def cli(redis_url, tmp_path):
    """Runs in a folder that has a module `program`, with limiters."""
    (tmp_path / "program.py").write_text(PROGRAM)
    return Cli(redis_url, tmp_path)


@pytest.fixture
async def backend(redis_url):
    """On the server's clock, as the command is."""
    async with RedisBackend(redis_url, timeout=30) as backend:
        yield backend


@pytest.fixture
def api(backend):
    return AsyncLimiter("10/hour", backend, name="api")
