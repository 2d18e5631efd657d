"""Looking at a backend from outside, for the command line: its servers, and what they hold.

Nothing here is on the path of a call.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import unquote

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
from distlimit_async.calls import Call, Limit, StoredKey, stored_key
from distlimit_async.decision import Decision, decision_from
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable
from distlimit_async.units import SECOND

_PAGE = 1000  # names that one SCAN looks at
_HANGS_UP = "it hangs up on"
_NAME = re.compile(
    r"(?P<namespace>[^:{}]+):(?P<text>[^}]*)\}"
    r"(?::(?P<limit>[^:]+))?:(?:block|(?P<shape>[^:]+-[^:]+))"
)


class Entry(NamedTuple):
    """A stored count, or with no `shape` a block."""

    namespace: str
    text: str  # the key as it stands in the name
    limit: str | None
    shape: str | None


class Page(NamedTuple):
    """One step of a scan."""

    entries: list[Entry]
    progress: float  # an estimate, from 0 to 1, which only the last page reaches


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
        return ResponseError(f"{_HANGS_UP} {words[0]}")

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


def user_key(text: str) -> str | None:
    """The key that `layout.key_text` made this of; None if only its hash is stored."""
    return None if text.startswith("%#") else _unescaped(text)


def scratch_name(backend: RedisBackend, namespace: str, key: str) -> str:
    """A name beside a key's own, which no limiter reads and no scan reports."""
    return _stem(backend, namespace, key) + "}:scratch"


def pattern(backend: RedisBackend, namespace: str | None = None) -> str:
    """A glob for one limiter's names, or for all of the backend's."""
    start = f"{backend.prefix}:" if namespace is None else layout.head(backend.prefix, namespace)
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", start) + "*"


async def scan(backend: RedisBackend, namespace: str | None) -> AsyncIterator[Page]:
    """Walk every primary for one limiter's entries, or for anybody's. Some may come twice."""
    root, glob = _root(backend), pattern(backend, namespace)
    cursors = dict.fromkeys(await primaries(backend), 0)
    total = sum([await _size(node) for node in cursors])
    for node in () if is_cluster(backend) else cursors:
        await _check_is_whole(node)
    pages = count(1)
    while cursors:
        for node in list(cursors):  # in turn, so that the first pages are a fair sample
            cursor, names = await node.ask("SCAN", cursors[node], "MATCH", glob, "COUNT", _PAGE)
            cursors[node] = int(cursor)
            if not cursors[node]:
                del cursors[node]
            entries = [entry for name in names if (entry := _entry(name, root))]
            yield Page(entries, min(next(pages) * _PAGE / (total + 1), 0.99) if cursors else 1)


async def holds(backend: RedisBackend, namespace: str, key: str, kind: layout.Kind) -> bool:
    """Whether the key has a count of this kind."""
    name = _stem(backend, namespace, key) + layout.tail(*kind)
    for node in await primaries(backend):
        reply = await node.attempt("EXISTS", name)
        if not isinstance(reply, ResponseError):
            return bool(reply)
        if not (is_redirect(reply) and is_cluster(backend)):
            raise translate(reply, node.address)
    return False  # its hash slot is on the move


async def peek_all(
    backend: RedisBackend, limits: Sequence[Limit], texts: Sequence[str]
) -> list[Decision]:
    """Peek at keys by their stored text, which also reaches those that are stored by hash."""
    counts, costs = backend.prepare(limits), (1,) * len(limits)
    keys = [(_stored_key(text),) * len(limits) for text in texts]
    answers = await asyncio.gather(*(counts.peek(Call(each, costs)) for each in keys))
    return list(map(decision_from, answers))


async def _check_is_whole(node: Node) -> None:
    """To list one node of several as if it had all the keys would mislead."""
    info = await node.attempt_optional("CLUSTER", "INFO")
    size = re.search(rb"cluster_size:(\d+)", info) if isinstance(info, bytes) else None
    if size and int(size[1]) > 1:
        raise BackendMisconfigured(
            f"{node.address} has only a part of a cluster's keys; use a redis+cluster:// URL"
        )


async def _size(node: Node) -> int:
    """How many keys a server has. One that does not tell cannot be scanned either."""
    size: int | ResponseError = await node.attempt_optional("DBSIZE")
    if not isinstance(size, ResponseError):
        return size
    if str(size).startswith(_HANGS_UP):
        raise BackendMisconfigured(
            f"the keys at {node.address} cannot be listed, as {size}; if it is a proxy, name the "
            "servers behind it, one at a time"
        ) from size
    raise translate(size, node.address)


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


def _stored_key(text: str) -> StoredKey:
    """What `layout.key_text` made this of."""
    return bytes.fromhex(text[2:]) if text.startswith("%#") else _unescaped(text)


def _stem(backend: RedisBackend, namespace: str, key: str) -> str:
    """How the names of all that belongs to a user's key begin."""
    return layout.head(backend.prefix, namespace) + layout.key_text(stored_key(key))


def _root(backend: RedisBackend) -> str:
    """What comes before the limiter's name."""
    return layout.head(backend.prefix, "").removesuffix(":")


def _unescaped(text: str) -> str:
    return unquote(text, errors="surrogatepass")


def _entry(name: bytes, root: str) -> Entry | None:
    """None for a log's list, and for whatever no limiter wrote."""
    try:
        whole = name.decode()
        if not whole.startswith(root) or not (found := _NAME.fullmatch(whole, len(root))):
            return None
        namespace, text, limit, shape = found.groups()
        _stored_key(text)  # raises on escapes that are not ours
        return Entry(_unescaped(namespace), text, limit and _unescaped(limit), shape)
    except ValueError:
        return None
