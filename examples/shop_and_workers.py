"""A Flask site and Celery workers draw on one quota: three labels for each shop in any 3 s.

pip install ".[flask]" celery
python examples/shop_and_workers.py [REDIS_URL]

To be one program, it runs its worker in a thread. On Redis, the site and the workers can as well
be any number of processes under `gunicorn` and `celery worker`.
"""

import queue
import sys
import uuid

from celery import Celery
from celery.contrib.testing.worker import start_worker
from flask import Flask

from distlimit_async import (
    BackendUnavailable,
    Limiter,
    MemoryBackend,
    RateLimitExceeded,
    RedisBackend,
    TokenBucket,
)
from distlimit_async.integrations.flask import rate_limit

URL = sys.argv[1] if len(sys.argv) > 1 else None
RUN = uuid.uuid4().hex[:8]  # Each run starts with fresh counts and its own queue, also on Redis.

backend = RedisBackend(URL) if URL else MemoryBackend()
labels = Limiter("3 per 3 seconds", backend, name=f"labels-{RUN}")
LONGEST = 1800  # seconds to put a task off for: half of the broker's visibility timeout
# Denied tasks take places in this line, so that they come back one by one, at the rate.
line = Limiter(TokenBucket(3, 3, burst=LONGEST), backend, name=f"line-{RUN}")

site = Flask(__name__)
jobs = Celery(broker=URL or "memory://")
jobs.conf.task_default_queue = f"labels-{RUN}"
jobs.conf.broker_transport_options = {"polling_interval": 0.05}
log = queue.Queue()


@site.post("/shops/<shop>/label")
@rate_limit(labels, key=lambda request: request.view_args["shop"])
def print_one_label(shop):
    return {"printed": shop}


@jobs.task(bind=True, max_retries=None, autoretry_for=[BackendUnavailable], retry_backoff=True)
def print_label(task, shop):
    try:
        labels.acquire(shop, max_wait=0.2)
    except RateLimitExceeded as denial:
        log.put(f"worker: {shop} must wait")
        # Go back to the queue rather than sleep, so that the worker is free for other shops.
        behind_others = line.try_acquire(shop).reset_after
        raise task.retry(countdown=min(denial.retry_after + behind_others, LONGEST)) from None
    log.put(f"worker: printed for {shop}")


def main():
    with start_worker(jobs, perform_ping_check=False):  # It does one job at a time.
        browser = site.test_client()
        for _ in range(4):
            reply = browser.post("/shops/acme/label")
            print(f"site:   {reply.status_code} for acme  RateLimit: {reply.headers['ratelimit']}")
        assert reply.status_code == 429

        print_label.delay("acme")  # The site has used up this shop's quota.
        print_label.delay("zenith")
        lines = []
        while "worker: printed for acme" not in lines:
            lines.append(log.get(timeout=60))
            print(lines[-1])
    assert lines[:2] == ["worker: acme must wait", "worker: printed for zenith"]


if __name__ == "__main__":
    main()
