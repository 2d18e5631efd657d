"""Routes calls to a cluster's nodes by hash slot, and follows its redirects."""

from binascii import crc_hqx
from itertools import count
from typing import Any

from redis.exceptions import ResponseError

from distlimit_async.backends.redis.routing.router import Router
from distlimit_async.backends.redis.script.codec import Codec, RedisRequest
from distlimit_async.backends.redis.transport.command import Command, commands_for, fail
from distlimit_async.backends.redis.transport.failures import code_of
from distlimit_async.backends.redis.transport.pipe import Pipe
from distlimit_async.backends.redis.transport.target import Address, Target
from distlimit_async.calls import StoredKey
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable

_SLOTS = 16384
_MIGRATION_PAUSE = 0.01
_UNKNOWN_HOST = "?"  # of a node that is set to announce a host name, and has none

Ranges = list[tuple[int, int, Address]]  # a view: each run of slots, and its primary


class ClusterRouter(Router):
    """Every request's keys are in one hash slot: see spread.py for calls whose keys are not."""

    is_sharded = True
    _owners: list[Pipe]  # by slot

    def adopt(self, view: Ranges) -> set[Pipe]:
        pipe_to = self._link.pipe_to
        owners = [pipe_to(view[0][2])] * _SLOTS  # which reports any that nobody serves
        for first, last, address in view:
            owners[first : last + 1] = [pipe_to(address)] * (last + 1 - first)
        self._owners = owners
        return {pipe_to(address) for _, _, address in view}

    def pipe_for(self, request: RedisRequest) -> Pipe:
        request.shard = self.shard_of(request.codec.hash_tag(request.call.keys[0]))
        return self._owners[request.shard]

    def shard_of(self, hash_tag: str) -> int:
        return crc_hqx(hash_tag.encode(), 0) % _SLOTS

    def a_key_for_each_node(self, codec: Codec) -> list[StoredKey]:
        keys: dict[Pipe, StoredKey] = {}
        owners, candidates = self._owners.copy(), map(str, count())
        nodes = len(set(owners))
        while len(keys) < nodes:
            key = next(candidates)
            keys[owners[self.shard_of(codec.hash_tag(key))]] = key
        return [*keys.values()]

    def split(self, batch: list[RedisRequest]) -> list[Command]:
        by_slot: dict[int, list[RedisRequest]] = {}
        for request in batch:
            by_slot.setdefault(request.shard, []).append(request)
        return [command for requests in by_slot.values() for command in commands_for(requests)]

    def redirect(self, command: Command, reply: ResponseError, pipe: Pipe) -> None:
        link, slot = self._link, command.requests[0].shard
        command.give_up_at = command.give_up_at or link.time() + self._settings.timeout
        code, was_asking = code_of(reply), command.asking
        command.asking = command.load = False
        host, _, port = str(reply).split()[-1].rpartition(":")
        if host == _UNKNOWN_HOST:
            link.suspect()  # as only a look-up can tell which node is meant
        if link.time() >= command.give_up_at:
            fail(command.requests, BackendUnavailable(f"slot {slot} is still being migrated"))
        elif code == "TRYAGAIN" or was_asking or host == _UNKNOWN_HOST:
            # Some of the keys are absent or have moved. Nothing runs until their move ends.
            self._owners[slot].resend(command, after=_MIGRATION_PAUSE)
        else:
            host = host or pipe.node.rpartition(":")[0]
            node = link.pipe_to(self._settings.target.reach(host, int(port)))
            command.asking = code == "ASK"
            if code == "MOVED":
                self._owners[slot] = node
                link.suspect()
            node.resend(command)


def read_slots(reply: list[Any], asked: Address, target: Target) -> Ranges:
    """The view in a node's reply to CLUSTER SLOTS."""
    ranges = []
    for first, last, primary, *_ in reply:
        endpoint, port, *more = primary
        host = (endpoint or b"").decode()
        if host == _UNKNOWN_HOST:
            host = _ip_among(more)
        # No host at all means the one that was asked.
        ranges.append((first, last, target.reach(host or asked[0], port)))
    if not ranges:
        raise BackendUnavailable(f"the cluster at {target} has no slots assigned")
    return ranges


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
