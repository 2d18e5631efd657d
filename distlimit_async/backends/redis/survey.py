"""Finds out whether a plain address leads to one whole server.

What an endpoint says of itself is no guide: a proxy may pass on one shard's INFO, or hang up, and
the smallest ACL may not ask. So this tries it, with only the commands that a limiter needs.

1. Marks are written under many hash tags, each by a script of its own. One script must then see
   them all. Over two equal shards, the chance of that is one in eight million.
2. A script with no keys must run. twemproxy and Envoy have no shard for one, so they are found out
   even while they have a single server, to which they could add under an open connection.
"""

import secrets
from collections.abc import Sequence
from enum import Enum
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError, ResponseError

from distlimit_async.backends.redis.transport.failures import code_of, says_not_run
from distlimit_async.errors import BackendMisconfigured

_MARKS = 24
_WRITE = "return redis.call('SET', KEYS[1], '', 'PX', '10000')"
_REMOVE = "return redis.call('DEL', KEYS[2])"
_REMOVE_IF_ALL_HERE = """
for _, mark in ipairs(redis.call('MGET', (unpack or table.unpack)(KEYS))) do
  if not mark then return 0 end
end
return redis.call('DEL', (unpack or table.unpack)(KEYS))
"""
_NO_KEYS = "return 'survey'"


class Kind(Enum):
    WHOLE = "one whole server"
    SLOTS = "an endpoint that keeps slots apart"
    PROXY = "a sharding proxy"
    HUNG_UP = "probably a proxy, as it hangs up on a script with no keys"
    UNKNOWN = "not known, as it refused the test"


async def survey(connection: AbstractConnection, head: str, node: str) -> Kind:
    """Try an endpoint, in two round trips, with names that begin with `head`.

    After `HUNG_UP` or an error, the connection is of no more use.

    Raises:
        BackendMisconfigured: It is a proxy that parts the names of one hash tag.
    """
    marks = [f"{head}{secrets.token_hex(8)}}}:survey" for _ in range(_MARKS)]
    writes = [("EVAL", _WRITE, 1, mark) for mark in marks]
    *written, seen = await _exchange(
        connection, [*writes, ("EVAL", _REMOVE_IF_ALL_HERE, _MARKS, *marks)]
    )
    if seen == _MARKS:
        try:
            (reply,) = await _exchange(connection, [("EVAL", _NO_KEYS, 0)])
        except ConnectionError:
            return Kind.HUNG_UP
        if not isinstance(reply, ResponseError):
            return Kind.WHOLE
        return Kind.UNKNOWN if says_not_run(reply) else Kind.PROXY

    # Each script's first key is another name of the mark's tag, which must lead to the same shard.
    left = [mark for mark, reply in zip(marks, written, strict=True) if reply == b"OK"]
    removed = await _exchange(connection, [("EVAL", _REMOVE, 2, f"{m}:twin", m) for m in left])
    if 1 in removed and removed.count(0) > 1:
        raise BackendMisconfigured(
            f"the proxy at {node} sends names with one hash tag to different shards, so a key's "
            'counts and blocks would not meet; set hash_tag: "{}" in twemproxy, or '
            "enable_hashtagging in Envoy"
        )
    if isinstance(seen, ResponseError) and code_of(seen) == "CROSSSLOT":
        return Kind.SLOTS
    # A whole server also lacks marks if it is full, busy or a replica.
    refusals = [reply for reply in (*written, seen) if isinstance(reply, ResponseError)]
    return Kind.UNKNOWN if 1 not in removed or any(map(says_not_run, refusals)) else Kind.PROXY


async def _exchange(connection: AbstractConnection, commands: Sequence[Any]) -> list[Any]:
    """Send the commands together. Error replies are returned among the others."""
    await connection.send_packed_command(connection.pack_commands(commands), check_health=False)
    replies = []
    for _ in commands:
        try:
            replies.append(await connection.read_response(disable_decoding=True))
        except ResponseError as refusal:
            replies.append(refusal)
    return replies
