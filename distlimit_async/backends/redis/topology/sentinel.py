"""Follows the primary of a Sentinel service.

1. A sentinel that is cut off from the others goes on naming an old primary, so all are asked. The
   newest epoch wins; where the user may not read epochs, the most votes.
2. A server that says that it is a replica is passed over, whoever names it.
3. In a planned failover the old primary takes writes for about 10 s more, and loses them. The
   sentinels name its successor up to a second after they promote it, but announce their choice
   just before. So calls are held from that announcement, and go to the successor once promoted.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from redis.exceptions import ResponseError

from distlimit_async.backends.redis.topology.directory import Directory
from distlimit_async.backends.redis.topology.sources import Source, ask_all, query
from distlimit_async.backends.redis.transport.failures import remedy_for
from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.subscriber import Subscriber
from distlimit_async.backends.redis.transport.target import Address, node_name
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

# All in seconds.
_GRACE = 0.05  # for the other sentinels, once most have answered
_PROMOTION_POLL = 0.01
_LONGEST_PROMOTION = 1.0  # from the choice of a successor; it usually takes 0.1
_LONGEST_NAMING = 3.0  # from its promotion until the sentinels name it

_CHOSEN, _SWITCHED = "+selected-slave", "+switch-master"
_NO_EPOCH = -1


class Report(NamedTuple):
    """What one sentinel says."""

    primary: Address
    epoch: int


class Promotion(NamedTuple):
    """A successor that was seen to be promoted. For a while it outranks what sentinels say."""

    primary: Address
    expires_at: float


class SentinelLink(Directory):
    view: Address | None  # the primary

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._reports: dict[Address, Report] = {}  # by sentinel
        self._promotion: Promotion | None = None
        self._handover: asyncio.Task[None] | None = None
        self._without_epochs: set[Address] = set()
        options = self.target.sentinel_options
        template = Pool(options)
        self._sentinels = [
            Source(seed, Pool(options, seed, like=template), self._ask_sentinel)
            for seed in dict.fromkeys(self.target.seeds)
        ]
        self._subscribers = [
            Subscriber(sentinel.pool, [_CHOSEN, _SWITCHED], self._announced)
            for sentinel in self._sentinels
        ]

    async def aclose(self) -> None:
        await asyncio.gather(*(subscriber.aclose() for subscriber in self._subscribers))
        if self._handover:
            self._handover.cancel()
            await asyncio.wait([self._handover])
        await super().aclose()
        await asyncio.gather(*(sentinel.aclose() for sentinel in self._sentinels))

    async def _find_view(self) -> Address:
        if self.view and node_name(self.view) in self.settings.breaker.down:
            self._reports.clear()
        majority = len(self._sentinels) // 2 + 1
        await ask_all(self._sentinels, self.settings.timeout, enough=majority, grace=_GRACE)
        promotion, reports = self._promotion, self._reports.copy()
        primary = await self._choose(list(reports.values()))
        # A sentinel that falls silent keeps its vote for a primary that works. Otherwise a stale
        # one would win whenever it alone answers.
        for sentinel, report in reports.items():
            if report.primary != primary and self._reports[sentinel] is report:
                del self._reports[sentinel]
        if self._promotion and self._promotion is not promotion:
            return self._promotion.primary  # which came about during this look-up
        return primary

    async def _choose(self, reports: list[Report]) -> Address:
        votes = Counter(report.primary for report in reports)
        ranks = {
            address: (False, max(r.epoch for r in reports if r.primary == address), count)
            for address, count in votes.items()
        }
        if self._promotion and self.loop.time() < self._promotion.expires_at:
            ranks[self._promotion.primary] = (True, _NO_EPOCH, 0)
        if self.view and list(ranks) == [self.view]:
            await self._keep_sources([], _is_primary)
            return self.view
        servers = await self._keep_sources(ranks, _is_primary)
        servers.sort(key=lambda s: (ranks[s.address], s.address == self.view), reverse=True)
        silent: Address | None = None
        for server in servers:
            # A primary that is only slow must not lose its calls to one of a lower rank.
            if silent and ranks[server.address] < ranks[silent]:
                break
            if is_primary := await self._confirm(server):
                return server.address
            if is_primary is None:
                silent = silent or server.address
        if silent:
            return silent
        names = " and ".join(map(node_name, ranks))
        raise BackendUnavailable(
            f"the sentinels at {self.target} name only a replica ({names}) as the primary; "
            "if this lasts, check that they can reach the servers and each other"
        )

    async def _confirm(self, server: Source) -> bool | None:
        """Whether the server is a primary. None if it does not tell."""
        with suppress(LimiterError):
            return all(await ask_all([server], self.settings.timeout / 2))
        return None

    async def _ask_sentinel(self, sentinel: Source) -> None:
        """Note its report, which counts in the next look-up if it is too late for this one."""
        service = self.target.service
        # The epoch is read first, so that an old address is never paired with a new epoch.
        epoch = await self._ask_epoch(sentinel)
        if not (
            reply := await query(sentinel.pool, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        ):
            raise BackendMisconfigured(
                f"the sentinel at {node_name(sentinel.address)} has no {service!r}; "
                "use a name that SENTINEL MASTERS lists"
            )
        primary = self.target.reach(reply[0].decode(), int(reply[1]))
        self._reports[sentinel.address] = Report(primary, epoch)

    async def _ask_epoch(self, sentinel: Source) -> int:
        if sentinel.address in self._without_epochs:
            return _NO_EPOCH
        try:
            fields = await query(sentinel.pool, "SENTINEL", "MASTER", self.target.service)
        except ResponseError as refusal:
            if remedy_for(refusal):
                self._without_epochs.add(sentinel.address)
            return _NO_EPOCH
        return int(_by_name(fields).get(b"config-epoch", _NO_EPOCH))

    def _announced(self, channel: bytes, message: bytes) -> None:
        words = message.decode(errors="replace").split()
        if channel.decode() == _SWITCHED:
            if words[0] == self.target.service:
                self.suspect()
            return
        _, _, host, port, _, service, old_host, old_port = words  # "slave NAME IP PORT @ ..."
        replaced = self.target.reach(old_host, int(old_port))
        is_ours = service == self.target.service and replaced == self.view
        if is_ours and (self._handover is None or self._handover.done()):
            self._handover = asyncio.Task(self._hand_over(self.target.reach(host, int(port))))

    async def _hand_over(self, address: Address) -> None:
        """Hold calls, so that the successor has all the writes, and move once it is promoted."""
        successor = Source(address, self._pool(address), _is_primary)
        deadline = self.loop.time() + _LONGEST_PROMOTION
        self._pause()
        longest_hold = min(self.settings.timeout / 2, _LONGEST_PROMOTION)
        latest_resume = self.loop.call_later(longest_hold, self._resume)
        try:
            while not (is_promoted := await self._confirm(successor)):
                if self.loop.time() >= deadline:
                    break
                await asyncio.sleep(_PROMOTION_POLL)
            if is_promoted:
                self._promotion = Promotion(address, self.loop.time() + _LONGEST_NAMING)
                self._use(address)
        finally:
            latest_resume.cancel()
            self._resume()
            await successor.aclose()


async def _is_primary(server: Source) -> bool:
    """HELLO tells the role as ROLE does, and no ACL can forbid it."""
    return _by_name(await query(server.pool, "HELLO", 2)).get(b"role", b"master") == b"master"


def _by_name(fields: list[bytes]) -> dict[bytes, bytes]:
    return dict(zip(fields[::2], fields[1::2], strict=True))
