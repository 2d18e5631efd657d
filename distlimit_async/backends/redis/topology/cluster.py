"""Routes calls to a cluster's nodes by hash slot, and follows its redirects."""

import asyncio
from binascii import crc_hqx
from typing import Any

from redis.exceptions import ResponseError

from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.topology.directory import Directory
from distlimit_async.backends.redis.topology.sources import Source, ask_all, query
from distlimit_async.backends.redis.transport.command import Command, fail
from distlimit_async.backends.redis.transport.failures import code_of
from distlimit_async.backends.redis.transport.pipe import Pipe
from distlimit_async.backends.redis.transport.target import Address
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable

_SLOTS = 16384
_MIGRATION_PAUSE = 0.01
_UNKNOWN_HOST = "?"  # of a node that is set to announce a host name, and has none

Ranges = list[tuple[int, int, Address]]


class ClusterLink(Directory):
    """Every request's keys are in one hash slot: see spread.py for calls whose keys are not."""

    is_sharded = True

    def _connect(self) -> None:
        super()._connect()
        self._owners: list[Pipe] = []
        self._known: set[Address] = set()
        self._pauses: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        await super().aclose()
        while self._pauses:
            await asyncio.wait(self._pauses)
            await super().aclose()

    def shard_of(self, hash_tag: str) -> int:
        return crc_hqx(hash_tag.encode(), 0) % _SLOTS

    def redirect(self, command: Command, reply: ResponseError, pipe: Pipe) -> None:
        now, slot = self.loop.time(), command.requests[0].shard
        command.give_up_at = command.give_up_at or now + self.settings.timeout
        code, was_asking = code_of(reply), command.asking
        command.asking, command.load = code == "ASK", False
        host, _, port = str(reply).split()[-1].rpartition(":")
        if host == _UNKNOWN_HOST:
            self.suspect()  # as only a look-up can tell which node is meant
        if now >= command.give_up_at:
            fail(command.requests, BackendUnavailable(f"slot {slot} is still being migrated"))
        elif code == "TRYAGAIN" or was_asking or host == _UNKNOWN_HOST:
            # Some of the keys are absent or have moved. Nothing runs until their move ends.
            pause = asyncio.Task(self._resend_later(command, slot))
            self._pauses.add(pause)
            pause.add_done_callback(self._pauses.discard)
        else:
            node = self._pipe(self._address(host or pipe.node.rpartition(":")[0], int(port)))
            if code == "MOVED":
                self._owners[slot] = node
                self.suspect()
            node.resend(command)

    async def _resend_later(self, command: Command, slot: int) -> None:
        await asyncio.sleep(_MIGRATION_PAUSE)
        command.asking = False
        self._owners[slot].resend(command)

    async def _find_view(self) -> Ranges:
        nodes = await self._keep_sources({*self.target.seeds, *self._known}, self._ask_slots)
        view: Ranges = (await ask_all(nodes, self.settings.timeout))[0]
        return view

    async def _ask_slots(self, source: Source) -> Ranges:
        ranges = []
        for first, last, primary, *_ in await query(source.pool, "CLUSTER", "SLOTS"):
            endpoint, port, *more = primary
            host = (endpoint or b"").decode()
            if host == _UNKNOWN_HOST:
                host = _ip_among(more)
            # No host at all means the one that was asked.
            ranges.append((first, last, self._address(host or source.address[0], port)))
        if not ranges:
            raise BackendUnavailable(f"the cluster at {self.target} has no slots assigned")
        return ranges

    def _adopt(self, view: Ranges) -> set[Pipe]:
        self._known = {address for _, _, address in view}
        self._owners = [self._pipe(view[0][2])] * _SLOTS  # which reports any that nobody serves
        for first, last, address in view:
            self._owners[first : last + 1] = [self._pipe(address)] * (last + 1 - first)
        return {self._pipe(address) for address in self._known}

    def _pipe_for(self, request: RedisRequest) -> Pipe:
        request.shard = self.shard_of(request.codec.hash_tag(request.call.keys[0]))
        return self._owners[request.shard]


def _ip_among(fields: list[Any]) -> str:
    """A node's IP address, from what follows its port in CLUSTER SLOTS: its id and its metadata."""
    metadata = fields[1] if len(fields) > 1 else []
    ip: bytes | None = dict(zip(metadata[::2], metadata[1::2], strict=True)).get(b"ip")
    if ip is None:
        raise BackendMisconfigured(
            f"a cluster node gives {_UNKNOWN_HOST!r} as its address; set its "
            "cluster-announce-hostname, or set cluster-preferred-endpoint-type to ip"
        )
    return ip.decode()
