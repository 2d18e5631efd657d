"""Where the time of a call that comes alone goes: Redis's script, the system, and Python."""

import select
import socket
from collections.abc import Iterator
from functools import cache
from random import getrandbits
from urllib.parse import urlsplit

from .contenders import (
    OURS,
    THROTTLED,
    Calls,
    Contender,
    Rule,
    blocking_calls,
    our_limiter,
)
from .load import count_in_threads
from .race import Options, race, roomy
from .report import micros, table, times


async def bare_socket(rule: Rule, url: str, *, script: str | None, stays_awake: bool) -> Calls:
    """No limiter: commands that were packed beforehand, and replies that are never parsed.

    With no `script` they are this library's own, for the rule.
    """
    import hiredis
    from redis import Redis

    from distlimit_async.backends.redis.script.codec import Codec, Heading
    from distlimit_async.calls import NO_WAIT

    policy = our_limiter(rule.strategy(), None)._policy
    codec, heading = Codec("bare", policy.limits), Heading(getrandbits, True, int, "wake sender")
    with Redis.from_url(url) as client:
        sha = client.script_load(script or codec.script.text)

    @cache
    def command(key: str) -> bytes:
        words = ["0"] if script else codec.encode_lone(policy.call(key, 1, NO_WAIT), heading)
        return hiredis.pack_command(("EVALSHA", sha, *words))

    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    poller = select.poll()
    poller.register(connection, select.POLLIN)

    def call(key: str) -> bytes:
        connection.send(command(key))
        while stays_awake and not poller.poll(0):
            pass
        return connection.recv(4096)

    return blocking_calls(call, denied=lambda reply: reply.startswith(b"-"))


def bare(url: str, options: Options) -> Iterator[str]:
    """What bounds a lone blocking call."""
    base = Contender("", bare_socket, peer=False)
    contenders = [
        OURS.using(sync=True)._replace(name="`Limiter`"),
        *(
            base.using(script=script, stays_awake=awake)._replace(name=f"A bare socket, {name}")
            for script, awake, name in [
                (None, True, "awake, with our script"),
                (None, False, "asleep, with our script"),
                ("return 1", True, "awake, with an empty script"),
            ]
        ),
        THROTTLED.using(using="fixed_window", sync=True),
    ]
    results = race(contenders, roomy("fixed", options), options, url=url, count=count_in_threads)
    rows = [
        [each.name, micros(1 / each.rate), "" if options.alone else times(each.over(results[-1]))]
        for each in results
    ]
    yield table(["Caller", "µs a call", "Ratio to throttled-py"], rows)
