"""Lists and erases keys, on every shard.

The script runs each command, so it goes wherever a call does: through a proxy too, which would
refuse SCAN itself. A shard is reached by a *landmark*, which is any key that it holds.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from distlimit_async._core.changes import Changes
from distlimit_async._core.records import LIMITER
from distlimit_async.backends.listing import CommandRefused, Page, Scope
from distlimit_async.backends.redis import layout
from distlimit_async.backends.redis.links.link import Link
from distlimit_async.backends.redis.routing.cluster import ClusterRouter
from distlimit_async.backends.redis.script.codec import Codec, Run
from distlimit_async.calls import StoredKey

_PAGE = 1000  # names that one SCAN looks at, or one DEL removes
# Keys that are tried in order to find a proxy's shards. Of 50 equal shards, one is missed once in
# 20 million times.
_TRIES = 1024
_TRIES_ON_A_CLUSTER = 64  # These only show whether its map of slots is still true.


class _Cursor(NamedTuple):
    shards: list[tuple[StoredKey, str]]  # each landmark that is left, with its SCAN's cursor
    pages_in_all: float  # an estimate
    pages: int = 0


class Lister:
    def __init__(
        self,
        codec: Codec,
        adjust: Callable[[Changes], Awaitable[list[Any]]],
        link: Callable[[], Link[Any]],
    ) -> None:
        self._codec, self._adjust, self._link = codec, adjust, link
        self._root = layout.root(link().settings.prefix)

    async def page(self, scope: Scope, cursor: object) -> Page:
        names, cursor = await self._names(scope, cursor)
        entries = [entry for name in names if (entry := layout.entry(name, self._root))]
        return Page(entries, cursor, min(cursor.pages / cursor.pages_in_all, 0.99) if cursor else 1)

    async def erase(self, key: StoredKey) -> None:
        found, cursor = await self._names(Scope(key), None)
        while cursor:
            names, cursor = await self._names(Scope(key), cursor)
            found += names
        found.sort(key=len)  # so that a count goes with its list and its queue, before its tickets
        for start in range(0, len(found), _PAGE):
            await self._run([key], "DEL", *found[start : start + _PAGE])

    async def _names(self, scope: Scope, cursor: object) -> tuple[list[str], _Cursor | None]:
        """The shards take turns, so that the first pages are a fair sample."""
        if not isinstance(cursor, _Cursor):
            cursor = await self._begin() if scope.key is None else _Cursor([(scope.key, "0")], 1)
        (landmark, place), *others = cursor.shards
        start = self._root if scope.every_limiter else self._codec.head
        pattern = layout.glob(
            start if scope.key is None else f"{start}{layout.key_text(scope.key)}}}"
        )
        ((place, names),) = await self._run(
            [landmark], "SCAN", place, "MATCH", pattern, "COUNT", f"{_PAGE}"
        )
        shards = others if place == b"0" else [*others, (landmark, place.decode())]
        names = [name.decode(errors="replace") for name in names]
        return names, cursor._replace(shards=shards, pages=cursor.pages + 1) if shards else None

    async def _begin(self) -> _Cursor:
        landmarks, sizes = [LIMITER], await self._run([LIMITER], "DBSIZE")
        if self._link().router.is_sharded:  # which a first call has had to show
            landmarks = await self._landmarks()
            sizes = await self._run(landmarks, "DBSIZE")
        return _Cursor([(each, "0") for each in landmarks], sum(sizes) / _PAGE + len(sizes))

    async def _landmarks(self) -> list[StoredKey]:
        keys: list[StoredKey] = [*map(str, range(_TRIES))]
        if isinstance(router := self._link().router, ClusterRouter):
            await self._run(keys[:_TRIES_ON_A_CLUSTER], "DBSIZE")
            return router.a_key_for_each_node(self._codec)
        servers = map(_server_in, await self._run(keys, "INFO", "server"))
        return [*dict(zip(servers, keys, strict=True)).values()]

    async def _run(self, keys: Sequence[StoredKey], *words: str) -> list[Any]:
        """Run a command on the shard of each key."""
        outcomes = await self._adjust([Run(0, key, words) for key in keys])
        for has_run, reply in outcomes:
            if not has_run:
                raise CommandRefused(
                    f"Redis refuses {words[0]}, without which keys cannot be listed or erased; its "
                    "user needs +scan +dbsize, and behind a proxy +info: "
                    + reply.decode(errors="replace")
                )
        return [reply for _, reply in outcomes]


def _server_in(info: bytes) -> tuple[bytes, ...]:
    return tuple(re.findall(rb"(?:run_id|process_id|tcp_port):\w+", info))
