"""Four processes of httpx on one Redis, against a real nginx with `limit_req`."""

import asyncio
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distlimit_async import AsyncLimiter, LearnedRate, Limiter, RedisBackend
from scripts.benchmark import report
from scripts.benchmark.worker import Worker
from tests.support.servers import HOST, Server, free_port, wait_until

LIMIT, PROCESSES, TASKS = 100, 4, 8
SETTLING, MEASURED = 60, 60  # seconds
CONFIG = """daemon off; pid nginx.pid; error_log /dev/null; master_process off; events {}
http { access_log off; limit_req_zone $server_port zone=all:1m rate=%dr/s; limit_req_status 429;
  server { listen %s:%d; location / { limit_req zone=all %s; empty_gif; } } }"""
CASES = [("burst=100 nodelay", 0.1), ("burst=100 nodelay", 10), ("burst=5 nodelay", 0.1)]


@contextmanager
def nginx(burst):
    def listens():
        with suppress(OSError), socket.create_connection((HOST, port)):
            return True

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(CONFIG % (LIMIT, HOST, port := free_port(), burst))
        command = [shutil.which("nginx") or "/usr/sbin/nginx", "-p", folder, "-c", "nginx.conf"]
        with subprocess.Popen(command) as process:
            try:
                wait_until(listens, "nginx to listen")
                yield f"http://{HOST}:{port}/"
            finally:
                process.terminate()


async def fetcher(url, redis_url, name, guess):
    """A job: it is sent the time to start, and yields the statuses that it got once settled."""
    import httpx

    from distlimit_async.integrations.httpx import limit

    limiter = AsyncLimiter(LearnedRate(guess, 1), RedisBackend(redis_url, timeout=10), name=name)
    client, statuses = limit(httpx.AsyncClient(trust_env=False), limiter), []

    async def fetch():
        while True:
            response = await client.get(url)
            if (now := time.monotonic() - start) >= SETTLING + MEASURED:
                return
            statuses.extend([response.status_code] * (now >= SETTLING))

    start = yield
    await asyncio.gather(*(fetch() for _ in range(TASKS)))
    yield statuses


def measure():
    """The table, and the first case's rate for each second. The cases run side by side."""
    with ExitStack() as stack:
        server, teams, rates = stack.enter_context(Server()), [], []
        for number, (burst, guess) in enumerate(CASES):
            job = fetcher, stack.enter_context(nginx(burst)), server.url, f"{number}", LIMIT * guess
            teams.append([stack.enter_context(Worker(*job)) for _ in range(PROCESSES)])
        workers = [worker for team in teams for worker in team]
        for worker in workers:
            worker.step()
        start = time.monotonic()
        for worker in workers:
            worker.send(start)
        backend = stack.enter_context(RedisBackend(server.url, timeout=10))
        first = Limiter(LearnedRate(LIMIT * CASES[0][1], 1), backend, name="0")
        for second in range(SETTLING + MEASURED):
            time.sleep(max(start + second - time.monotonic(), 0))
            rates.append(first.usage(HOST)["1s"].rate)
        rows = []
        for (burst, guess), team in zip(CASES, teams, strict=True):
            statuses = [status for worker in team for status in worker.receive()]
            used, refused = (
                statuses.count(200) / (LIMIT * MEASURED),
                statuses.count(429) / len(statuses),
            )
            rows.append([f"`{burst}`", f"{LIMIT * guess:,.0f}", f"{used:.1%}", f"{refused:.1%}"])
        table = report.table([f"nginx at {LIMIT} a second", "First guess", "Used", "Refused"], rows)
        return table, rates
