"""One run of the script, and how a batch of requests divides into such runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import hiredis

from distlimit_async.backends.redis.script.assembly import Script
from distlimit_async.backends.redis.script.codec import TAKE, Heading, RedisRequest, encode
from distlimit_async.calls import StoredKey
from distlimit_async.errors import LimiterError

# Its stub allows one word only. No word may be a number: a signal while it formats one crashes it.
_pack: Callable[[Any], bytes] = hiredis.pack_command
_ASKING = _pack(("ASKING",))


@dataclass(slots=True)
class Command:
    requests: list[RedisRequest]  # with one script, and in one shard
    script: Script
    load: bool = False  # send the script's text
    asking: bool = False  # follow a cluster's ASK
    probe: bool = False  # of a node that is down
    give_up_at: float | None = None  # on redirects

    def pack(self, heading: Heading) -> bytes:
        first = self.requests[0]
        is_lone = len(self.requests) == 1 and first.verb == TAKE and not self.probe
        if is_lone and first.call.terms.tenant is None:
            words = first.codec.encode_lone(first.call, heading)
        else:
            words = encode(self.requests, heading, self.probe)
        if self.load:
            packed = _pack((b"EVAL", self.script.text, *words))
        else:
            packed = _pack((b"EVALSHA", self.script.sha, *words))
        return _ASKING + packed if self.asking else packed


def commands_for(requests: list[RedisRequest]) -> list[Command]:
    """The runs for the requests of one shard. Calls that have a key in common stay in order."""
    script = requests[0].codec.script
    for request in requests:
        if request.codec.script is not script:
            return _by_script(requests)
    return [Command(requests, script)]


def _by_script(requests: Sequence[RedisRequest]) -> list[Command]:
    commands: list[Command] = []
    last_for_script: dict[Script, int] = {}
    last_for_key: dict[tuple[str, StoredKey], int] = {}
    for request in requests:
        script = request.codec.script
        keys = [(request.codec.head, key) for key in request.call.keys]
        number = last_for_script.get(script, -1)
        if number < max(last_for_key.get(key, 0) for key in keys):
            number = last_for_script[script] = len(commands)
            commands.append(Command([], script))
        commands[number].requests.append(request)
        last_for_key.update(dict.fromkeys(keys, number))
    return commands


def fail(requests: Iterable[RedisRequest], error: LimiterError, may_have_run: bool = False) -> None:
    for request in requests:
        request.fail(error, may_have_run)
