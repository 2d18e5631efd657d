"""Support raises one customer's quota, and on-call halves everybody's burst, with no deploy.

Four processes serve requests throughout. They share a temporary SQLite file, or the Redis that you
name, and the changes come from the command line.

python examples/incident.py [REDIS_URL]
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from distlimit_async import Limiter, backend_from_url

PROCESSES = 4
LIMITS = {"burst": "40/hour", "quota": "60/day"}  # so slow that nothing refills meanwhile


def start_worker(url, name):
    global api
    api = Limiter(LIMITS, backend_from_url(url, timeout=10), name=name)


def serve(barrier, customers):
    """Each of these users sends this process 30 requests. Count those admitted, by customer."""
    barrier.wait()
    return Counter(
        customer
        for _ in range(30)
        for customer, user in customers
        if api.try_acquire({"quota": customer, "burst": user})
    )


def show(url):
    name = f"api-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts.
    spawn = multiprocessing.get_context("spawn")

    def distlimit(*words):
        print("$ distlimit", *words, flush=True)
        rates = [f"--rate={limit}={rate}" for limit, rate in LIMITS.items()]
        command = [sys.executable, "-m", "distlimit_async", "--url", url, "--name", name, *rates]
        subprocess.run([*command, *words], check=True)

    with (
        spawn.Manager() as manager,
        ProcessPoolExecutor(PROCESSES, spawn, start_worker, (url, name)) as pool,
    ):
        barrier = manager.Barrier(PROCESSES, timeout=60)

        def requests(*customers):
            return [pool.submit(serve, barrier, customers) for _ in range(PROCESSES)]

        def expect(jobs, **expected):
            admitted = sum((job.result() for job in jobs), Counter())
            print("Admitted:", dict(sorted(admitted.items())), flush=True)
            assert admitted == expected

        expect(requests(("acme", "ann"), ("zeta", "zoe")), acme=40, zeta=40)  # their bursts
        expect(requests(("acme", "bob"), ("zeta", "zak")), acme=20, zeta=20)  # their quotas' rest

        meanwhile = requests(("other", "oli"))
        distlimit("override", "acme", "quota=200", "--for", "14d")
        expect(meanwhile, other=40)
        expect(requests(("acme", "cy"), ("zeta", "zed")), acme=40)

        distlimit("scale", "0.5", "--limit", "burst", "--for", "15m")
        time.sleep(1)  # within which every process obeys
        expect(requests(("acme", "di"), ("new", "ned")), acme=20, new=20)

        distlimit("scale", "1")
        time.sleep(1)
        expect(requests(("acme", "di"), ("new", "ned")), acme=20, new=20)  # the other half
        distlimit("usage", "--all", "--limit", "quota")


def main(url=None):
    with tempfile.TemporaryDirectory() as folder:
        show(url or f"sqlite:///{folder}/limits.db")


if __name__ == "__main__":
    main(*sys.argv[1:])
