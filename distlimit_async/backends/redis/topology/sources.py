"""The servers that a look-up asks. Their connections are kept from one look-up to the next."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from redis.exceptions import ResponseError

from distlimit_async.backends.redis.transport.failures import no_answer, translate
from distlimit_async.backends.redis.transport.overdue import Overdue
from distlimit_async.backends.redis.transport.pool import Lender, Pool, on_progress
from distlimit_async.backends.redis.transport.target import Address, node_name
from distlimit_async.backends.redis.transport.watchdog import ITERATIONS_TO_CONNECT, Watchdog
from distlimit_async.errors import BackendMisconfigured, LimiterError

T = TypeVar("T")
Question = Callable[["Source"], Coroutine[Any, Any, T]]


async def query(pool: Lender, *words: object) -> Any:
    """Send one command, and return its reply undecoded."""
    connection = await pool.get_connection()
    try:
        await connection.send_command(*words)
        return await connection.read_response(disable_decoding=True)
    except ResponseError:
        raise
    except BaseException:
        await connection.disconnect(nowait=True)  # or its next user might get this reply
        raise
    finally:
        await pool.release(connection)


class Source:
    """One server, which is always asked the same question."""

    def __init__(self, address: Address, pool: Pool, question: Question[Any]) -> None:
        self.address, self.pool, self._question = address, pool, question
        self._asking: asyncio.Task[Any] | None = None
        self._heard_at = 0.0  # or asked, if that was later
        self.on_progress: Callable[[], None] = lambda: None
        self._overdue = Overdue()

    def ask(self, timeout: float) -> "asyncio.Task[Any]":
        """Ask, unless the last question is unanswered and still has time."""
        now = asyncio.get_running_loop().time()
        if now >= self._heard_at + timeout:
            self.give_up()
        if self._asking is None or self._asking.done():
            self._asking = asyncio.Task(self._ask(), context=contextvars.Context())
            # The look-up may be over before this fails, and asyncio would log the error.
            self._asking.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._heard_at = now
        return self._asking

    def give_up(self) -> None:
        if self._asking and not self._asking.done():
            self._overdue.keep(self._asking)
        self._asking = None

    async def aclose(self) -> None:
        self._overdue.stop(self._asking)
        await self._overdue.aclose()
        await self.pool.disconnect()

    async def _ask(self) -> Any:
        self._overdue.raise_misconfiguration()
        on_progress.set(self._progressed)
        return await self._question(self)

    def _progressed(self) -> None:
        if asyncio.current_task() is self._asking:
            self._heard_at = asyncio.get_running_loop().time()
            self.on_progress()


async def ask_all(
    sources: Iterable[Source], timeout: float, *, enough: int = 1, grace: float = 0
) -> list[Any]:
    """Ask every source at once, so that a dead one costs no time, and return the answers.

    Once `enough` have answered, the rest get `grace` seconds more. They are not interrupted after
    that, which would cost them their connections.

    Raises:
        LimiterError: None answered. A misconfiguration comes before an outage.
    """
    pending = {source.ask(timeout): source for source in sources}
    silence = asyncio.get_running_loop().create_future()
    watchdog = Watchdog(timeout, silence.cancel)
    watchdog.start(ITERATIONS_TO_CONNECT)
    for source in pending.values():
        source.on_progress = watchdog.postpone
    answers: list[Any] = []
    errors: list[LimiterError] = []

    def collect() -> None:
        for task in [task for task in pending if task.done()]:
            node = node_name(pending.pop(task).address)
            if task.cancelled():
                errors.append(no_answer(node, timeout))
            elif error := task.exception():
                errors.append(translate(error, node))
            else:
                answers.append(task.result())

    try:
        while pending and len(answers) < enough and not silence.done():
            await asyncio.wait([*pending, silence], return_when=asyncio.FIRST_COMPLETED)
            collect()
    finally:
        watchdog.close()
    if silence.done():
        for source in pending.values():
            source.give_up()
            errors.append(no_answer(node_name(source.address), timeout))
    elif pending and grace:
        await asyncio.wait(pending, timeout=grace)
        collect()
    if not answers:
        raise next((e for e in errors if isinstance(e, BackendMisconfigured)), errors[0])
    return answers
