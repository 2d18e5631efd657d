"""Runs the load in several processes, and feeds their reports to the tally."""

import asyncio
import gc
import itertools
import logging
import multiprocessing
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from functools import partial

import psutil

from distlimit_async import AsyncLimiter, BlockingPermit, Limiter, backend_from_url
from scripts.chaos.load import SLOTS, Caller, ReleaseFailures, Report

# The bulk has processes to itself, where no other thread slows it and it delays no timer.
BULK_PROCESSES, PACED_PROCESSES = 2, 2
PROCESSES = BULK_PROCESSES + PACED_PROCESSES
TIMEOUT = 1.0  # seconds, of each backend
# The rest is for each store, in each process.
BULK_METERS, BULK_TASKS = 2, 64  # tasks for each meter
PACED = [  # a task for each line: its call, and the seconds between two of them
    (Caller.call_shared, 0.25),
    (Caller.call_several, 0.5),
    (Caller.call_under_changes, 0.5),
    (Caller.call_any_of, 0.5),
    (Caller.call_and_settle, 0.5),
    (Caller.call_with_ticket, 0.5),
    (Caller.call_with_foreign_tickets, 0.2),
    (Caller.call_and_release, 1),
    *[(Caller.call_and_wait, 0.01)] * 3,
    *[(Caller.call_for_a_job, 0.01)] * 3,
]
THREADS, THREAD_PAUSE = 2, 0.4  # Each thread makes all of the paced calls in turn.


class Awaited:
    """A blocking limiter or permit whose verbs can be awaited, so that calls are written once.

    They still block, so each caller that uses this has a thread to itself.
    """

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        member = getattr(self._target, name)

        async def verb(*args, **options):
            result = member(*args, **options)
            return Awaited(result) if isinstance(result, BlockingPermit) else result

        return verb if callable(member) else member


def _blocking_limiter(*args, **options):
    return Awaited(Limiter(*args, **options))


class Process:
    """What the callers of one process share.

    `inbox` and `outbox` are queues of tickets, by store. A process without them calls in bulk.
    """

    def __init__(self, name, inbox=None, outbox=None):
        self.name, self._inbox, self._outbox = name, inbox, outbox
        self.is_stopping = False
        self.release_failures = ReleaseFailures()
        self._report, self._lock = Report(), threading.Lock()
        self._report_numbers = itertools.count()

    @contextmanager
    def reporting(self):
        with self._lock:
            yield self._report

    def pass_on(self, store, ticket):
        self._outbox[store].put(ticket)

    def received(self, store):
        while True:
            try:
                yield self._inbox[store].get_nowait()
            except queue.Empty:
                return

    async def run(self, urls, make, stop, reports):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS * len(urls) + 8))
        async with AsyncExitStack() as stack:
            tasks = []
            for store, url in urls.items():
                backend = await stack.enter_async_context(backend_from_url(url, timeout=TIMEOUT))
                tasks += map(asyncio.create_task, self._callers(store, backend, make))
            try:
                while tasks:
                    done, tasks = await asyncio.wait(tasks, timeout=1)
                    for task in done:
                        task.result()
                    self.is_stopping = bool(stop.value)
                    reports.put((self.name, self._take_report(is_last=not tasks)))
            finally:
                self.is_stopping = True
            # It lives on until it is ended, so that a leaked lease would still be renewed.
            await asyncio.to_thread(multiprocessing.parent_process().join)

    def _callers(self, store, backend, make):
        caller = partial(Caller, self, store, backend)
        if self._inbox is None:
            for _ in range(BULK_METERS):
                yield caller(make).keep_calling([partial(Caller.call_in_bulk, tasks=BULK_TASKS)], 0)
            return
        for call, pause in PACED:
            yield caller(make).keep_calling([call], pause)
        calls = list(dict(PACED))
        for _ in range(THREADS):
            blocking = caller(_blocking_limiter, is_blocking=True)
            yield asyncio.to_thread(asyncio.run, blocking.keep_calling(calls, THREAD_PAUSE))

    def _take_report(self, is_last):
        with self._lock:
            report, self._report = self._report, Report()
        if next(self._report_numbers) % 10 == 0:
            gc.collect()  # An outage's tracebacks are cycles, which would pass for growth.
        report.resident = psutil.Process().memory_info().rss
        report.blocks = sys.getallocatedblocks()
        report.cpu_seconds, report.is_last = time.process_time(), is_last
        return report


def _work(name, boxes, *arguments):
    process, log = Process(name, *boxes), logging.getLogger("distlimit_async")
    log.addHandler(process.release_failures)  # With a handler, expected outages are not printed.
    if not boxes:  # In bulk, the calls in flight would start a collection for each batch.
        gc.set_threshold(20_000)
    asyncio.run(process.run(*arguments))


@contextmanager
def loaded(urls, tally, seed, make=AsyncLimiter):
    """Load the stores inside a `with` statement, and then have the tally look for leaked slots.

    `make` builds the async limiters. It gives a function that raises if a process has failed.
    """
    context = multiprocessing.get_context("spawn")
    stop, reports = context.RawValue("b", False), context.SimpleQueue()
    inboxes = [{store: context.Queue() for store in urls} for _ in range(PACED_PROCESSES)]
    boxes = [(inbox, inboxes[n - 1]) for n, inbox in enumerate(inboxes)] + [()] * BULK_PROCESSES
    workers = [
        context.Process(target=_work, args=(f"{seed}-{n}", each, urls, make, stop, reports))
        for n, each in enumerate(boxes)
    ]

    def collect():
        while tally.finished < PROCESSES:
            tally.add(*reports.get())

    def check():
        if any(worker.exitcode is not None for worker in workers):
            raise RuntimeError("a process failed; its traceback is above")

    def wait_for(condition, what):
        deadline = time.monotonic() + 120
        while not condition():
            check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"the processes took over two minutes to {what}")
            time.sleep(0.05)

    threading.Thread(target=collect, daemon=True).start()
    try:
        for worker in workers:
            worker.start()
        wait_for(lambda: len(tally.sizes) == PROCESSES, "start")
        yield check
        stop.value = True
        wait_for(lambda: tally.finished == PROCESSES, "stop")
        time.sleep(SLOTS.lease + TIMEOUT)  # A last renewal may have been on its way.
        tally.look_for_leaks(urls)
    finally:
        for worker in filter(context.Process.is_alive, workers):
            worker.kill()
            worker.join()
