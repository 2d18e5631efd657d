"""Processes full of callers who wait, and the instants at which they were let through."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from redis import Redis

from .contenders import Contender, Rule
from .worker import Worker

Ask = Callable[[], Awaitable[Any]]


class Callers(NamedTuple):
    """One process whose tasks all ask for one key, again and again."""

    contender: Contender
    rule: Rule
    tasks: int
    cost: int = 1
    joins: float = 0  # seconds after the start
    polls: bool = False  # ask every millisecond instead of waiting

    @property
    def peer(self) -> bool:
        return self.contender.peer

    async def prepare(self, url: str) -> list[Ask]:
        calls = await self.contender.build(self.rule, url)
        await calls.decide("warm-up")

        async def poll(key: str, cost: int) -> None:
            while calls.denied(await calls.decide(key)):
                await asyncio.sleep(0.001)

        return [partial(poll if self.polls else calls.wait, "key", self.cost)] * self.tasks


class Outcome(NamedTuple):
    admissions: list[list[float]]  # each process's, in seconds from the start
    backend_calls: int


def tap_pipes() -> list[Any]:
    """A list that gains each call that this library sends; the server sees only batches."""
    from distlimit_async.backends.redis.transport.loop_pipe import LoopPipe as Pipe

    sent, submit = [], Pipe.submit
    Pipe.submit = lambda pipe, request: sent.append(None) or submit(pipe, request)
    return sent


async def crowd(who: Callers, url: str) -> AsyncIterator[tuple[list[float], int] | None]:
    """A job: connect; then, given a start and a length, yield the admissions and our calls."""
    sent = [] if who.peer else tap_pipes()
    asks = await who.prepare(url)
    start, seconds = yield None
    admitted = []
    sent.clear()

    async def caller(ask: Ask) -> None:
        while True:
            await ask()
            admitted.append(time.time() - start)

    await asyncio.sleep(start + who.joins - time.time())
    await run_until(start + seconds, map(caller, asks))
    yield [instant for instant in admitted if instant < seconds], len(sent)


async def run_until(end: float, callers: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Raise any caller's error. The rest are left waiting, and end with their process."""
    done, _ = await asyncio.wait(map(asyncio.create_task, callers), timeout=end - time.time())
    for task in done:
        task.result()


def run(processes: Sequence[Callers], url: str, seconds: float) -> Outcome:
    """Run these processes side by side."""
    with Redis.from_url(url) as client, ExitStack() as stack:
        workers = [stack.enter_context(Worker(crowd, w, url, peer=w.peer)) for w in processes]
        for worker in workers:
            worker.step()
        client.flushall()
        client.config_resetstat()
        start = time.time() + 0.1
        for worker in workers:
            worker.send((start, seconds))
        admissions, sent = zip(*(worker.receive() for worker in workers), strict=True)
        scripts = client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)
        return Outcome(list(admissions), scripts if processes[0].peer else sum(sent))
