"""Looking at a backend from outside, for the command line: its servers, and their clock.

Nothing here is on the path of a call.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from redis.exceptions import ConnectionError, RedisError, ResponseError

from distlimit_async._core.clock import ManualClock
from distlimit_async.backends.redis import layout
from distlimit_async.backends.redis.backend import RedisBackend
from distlimit_async.backends.redis.counts import RedisCounts
from distlimit_async.backends.redis.links.links import LoopLinks
from distlimit_async.backends.redis.survey import Kind, survey
from distlimit_async.backends.redis.topology.sources import query
from distlimit_async.backends.redis.transport.failures import (
    REDIRECTS,
    code_of,
    no_answer,
    translate,
)
from distlimit_async.backends.redis.transport.pool import Pool, on_progress
from distlimit_async.backends.redis.transport.settings import ScriptClock
from distlimit_async.backends.redis.transport.wire import log_in
from distlimit_async.calls import Call, Limit, stored_key
from distlimit_async.errors import BackendUnavailable
from distlimit_async.units import SECOND


@dataclass(frozen=True)
class Node:
    """A server that holds keys."""

    address: str
    pool: Pool
    timeout: float

    async def connect(self) -> None:
        """Log in and select the database, so that a refusal of those is not taken for a reply."""
        async with self._guarded():
            connection = await log_in(self.pool)
            await self.pool.release(connection)

    async def attempt(self, *words: object) -> Any:
        """Send a command. An error reply is returned; any other failure is raised."""
        async with self._guarded():
            try:
                return await query(self.pool, *words)
            except ResponseError as refusal:
                return refusal

    async def attempt_optional(self, *words: object) -> Any:
        """`attempt`, for a command that a proxy may refuse by hanging up, as twemproxy does."""
        await self.connect()
        try:
            return await self.attempt(*words)
        except BackendUnavailable as outage:
            if not isinstance(outage.__cause__, ConnectionError):
                raise
        await self.connect()  # which raises if it has really gone
        return ResponseError(f"it hangs up on {words[0]}")

    async def survey(self, head: str) -> Kind:
        """What kind of endpoint this is, tried with names that begin with `head`."""
        async with self._guarded():
            connection = await log_in(self.pool)
            try:
                return await survey(connection, head, self.address)
            finally:
                self.pool.discard(connection)

    async def ask(self, *words: object) -> Any:
        """Send a command, which has to succeed."""
        if isinstance(reply := await self.attempt(*words), ResponseError):
            raise translate(reply, self.address)
        return reply

    @asynccontextmanager
    async def _guarded(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.timeout) as silence:
                now = asyncio.get_running_loop().time
                token = on_progress.set(lambda: silence.reschedule(now() + self.timeout))
                try:
                    yield
                finally:
                    on_progress.reset(token)
        except TimeoutError:
            raise no_answer(self.address, self.timeout) from None
        except (RedisError, OSError) as error:
            raise translate(error, self.address) from error


def is_redirect(reply: object) -> bool:
    """Whether a reply says that its key is on another node."""
    return isinstance(reply, ResponseError) and code_of(reply) in REDIRECTS


def is_cluster(backend: RedisBackend) -> bool:
    return bool(backend._target.seeds) and not backend._target.service


def is_plain(backend: RedisBackend) -> bool:
    """Whether it was given one address, rather than sentinels or a cluster."""
    return not backend._target.seeds


def sharded_setting(backend: RedisBackend) -> bool | None:
    setting: bool | None = backend._options["sharded"]
    return setting


def uses_server_time(backend: RedisBackend) -> bool:
    return backend._links.settings.clock.is_servers


def address(backend: RedisBackend) -> str:
    """Where the backend connects to; never with a password."""
    return str(backend._target)


async def primaries(backend: RedisBackend) -> list[Node]:
    link = backend._links.current()
    pools = await link.primaries()
    return [Node(name, pools[name], link.settings.timeout) for name in sorted(pools)]


def scratch_name(backend: RedisBackend, namespace: str, key: str) -> str:
    """A name beside a key's own, which no limiter reads and no scan reports."""
    return layout.head(backend.prefix, namespace) + layout.key_text(stored_key(key)) + "}:scratch"


def pattern(backend: RedisBackend) -> str:
    """A glob for all of the backend's names."""
    return layout.glob(f"{backend.prefix}:")


async def ending_within(backend: RedisBackend, limit: Limit, key: str, span: int) -> int | None:
    """How much of a key's usage expires within this time. None if the server hides its clock."""
    now = backend.clock.now()
    if uses_server_time(backend):
        time = await (await primaries(backend))[0].attempt_optional("TIME")
        if isinstance(time, ResponseError):
            return None
        seconds, microseconds = time
        now = int(seconds) * SECOND + int(microseconds)
    clock = ScriptClock(ManualClock((now + span) / SECOND), is_servers=False)
    settings = replace(backend._links.settings, clock=clock)
    later = LoopLinks(settings)

    async def free(links: LoopLinks) -> int:
        counts = RedisCounts([limit], links)
        (status,) = (await counts.peek(Call((stored_key(key),), (0,)))).statuses
        return status.remaining

    try:
        # It looks before and after, so that a call that comes or goes meanwhile is not counted.
        before, then, after = [await free(each) for each in (backend._links, later, backend._links)]
    finally:
        await later.aclose()
    return max(then - max(before, after), 0)
