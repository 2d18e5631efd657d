"""A polite crawler in four processes, which learn together how fast each site may be fetched.

Three sites run on this machine. Two refuse what is over a limit that they do not publish, and one
asks in its robots.txt for a pace, which becomes the ceiling of the same learned rate.

python examples/crawler.py [REDIS_URL]      It needs the package httpx.
"""

import asyncio
import multiprocessing
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.robotparser import RobotFileParser

import httpx

from distlimit_async import AsyncLimiter, LearnedRate, Limiter, backend_from_url
from distlimit_async.integrations.httpx import limit

PROCESSES, GUESS = 4, 10  # requests a second, until a site shows otherwise


class Site(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, name, pages, hidden_limit, robots=""):
        super().__init__(("127.0.0.1", 0), Page)
        self.name, self.pages, self.hidden_limit, self.robots = name, pages, hidden_limit, robots
        self.host, self.served, self.refused = f"127.0.0.1:{self.server_port}", [], 0
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def admits(self):
        with self._lock:
            now = time.monotonic()
            fits = sum(at > now - 1 for at in self.served) < self.hidden_limit
            self.served += [now] * fits
            self.refused += not fits
            return fits


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        is_robots = self.path == "/robots.txt"
        self.send_response_only(200 if is_robots or self.server.admits() else 429)
        self.end_headers()
        self.wfile.write(self.server.robots.encode() if is_robots else b"A page.")


async def crawl(url, name, pages_by_host):
    polite = AsyncLimiter(LearnedRate(GUESS, 1), backend_from_url(url, timeout=10), name=name)
    ceilings = {}

    def host_of(request):
        return request.url.netloc.decode()

    def limiter_for(request):
        return None if request.url.path == "/robots.txt" else ceilings.get(host_of(request), polite)

    client = limit(httpx.AsyncClient(trust_env=False), limiter_for, key=host_of, retries=20)

    async def fetch_all(host, pages):
        robots = RobotFileParser()
        robots.parse((await client.get(f"http://{host}/robots.txt")).text.splitlines())
        if asked := robots.request_rate("*"):
            most = asked.requests / asked.seconds
            ceilings[host] = polite.with_limits(LearnedRate(min(GUESS, most), 1, maximum=most))
        for page in pages:
            (await client.get(f"http://{host}/{page}")).raise_for_status()

    async with polite.backend, client:
        await asyncio.gather(*(fetch_all(*each) for each in pages_by_host.items()))


def worker(*arguments):
    asyncio.run(crawl(*arguments))


def show(url):
    name = f"crawler-{uuid.uuid4().hex[:8]}"  # Each run starts with nothing learned.
    sites = small, large, asking = (
        Site("small", pages=24, hidden_limit=4),
        Site("large", pages=120, hidden_limit=20),
        Site("asking", pages=24, hidden_limit=99, robots="User-agent: *\nRequest-rate: 4/1"),
    )
    began = time.monotonic()
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        shares = ({s.host: range(n, s.pages, PROCESSES) for s in sites} for n in range(PROCESSES))
        for job in [pool.submit(worker, url, name, share) for share in shares]:
            job.result()

    with backend_from_url(url, timeout=10) as backend:
        polite = Limiter(LearnedRate(GUESS, 1), backend, name=name)
        learned = {site: polite.usage(site.host)["1s"].rate for site in sites}
    for site in sites:
        print(
            f"{site.name:6}  hides a limit of {site.hidden_limit:2}/s.  Learned: "
            f"{learned[site]:4.1f}/s.  {len(site.served):3} pages, {site.refused} refusals."
        )
        assert len(site.served) == site.pages
    # A busy machine may make a request late, but nothing may make it early.
    assert learned[asking] == 4 and asking.served[-1] - began >= (asking.pages - 1) / 4
    assert learned[small] < learned[large]


def main(url=None):
    with tempfile.TemporaryDirectory() as folder:
        show(url or f"sqlite:///{folder}/limits.db")


if __name__ == "__main__":
    main(*sys.argv[1:])
