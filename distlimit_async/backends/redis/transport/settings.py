"""What all of a backend's links and pipes share."""

import random
from dataclasses import dataclass

from distlimit_async._core.clock import Clock
from distlimit_async._core.forks import restart_after_fork
from distlimit_async.backends.breaker import Breaker
from distlimit_async.backends.claimants import Claimants
from distlimit_async.backends.probes import Prober
from distlimit_async.backends.redis import layout
from distlimit_async.backends.redis.script.codec import Heading
from distlimit_async.backends.redis.transport.target import Target


class ScriptClock:
    """The time that the script goes by: the server's, unless the user gave a clock."""

    def __init__(self, clock: Clock, is_servers: bool) -> None:
        self._clock, self.is_servers = clock, is_servers
        self._skew = 0  # of the server's clock, once a calendar has had to ask

    def estimate(self) -> int:
        return self._clock.now() + (self._skew if self.is_servers else 0)

    def correct(self, server_time: int) -> None:
        self._skew = server_time - self._clock.now()


@dataclass(eq=False)
class Settings:
    target: Target
    prefix: str
    sharded: bool | None
    timeout: float
    clock: ScriptClock
    breaker: Breaker
    prober: Prober
    claimants: Claimants  # the backend's

    def __post_init__(self) -> None:
        self.channel = layout.wake_channel(self.prefix)
        self._start_afresh()
        restart_after_fork(self)

    def _start_afresh(self) -> None:
        random_bits = random.Random().getrandbits  # which leaves the user's seed alone
        self.sender = b"%x" % random_bits(48)  # by which it knows the wake-ups that it published
        sender = f"{self.channel} {self.sender.decode()}"
        self.heading = Heading(random_bits, self.clock.is_servers, self.clock.estimate, sender)
