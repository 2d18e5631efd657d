"""The verbs on Redis: each makes a request, and gives it to the running loop's link."""

from asyncio import Future
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial

from distlimit_async._core.cache import Cache
from distlimit_async._core.changes import Change, Changes, Result, may_free_quota, only_withdraw
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.redis import spread
from distlimit_async.backends.redis.denials import Denials, Question
from distlimit_async.backends.redis.script.codec import (
    JUDGE,
    PEEK,
    TAKE,
    Codec,
    RedisRequest,
    adjustment,
)
from distlimit_async.backends.redis.topology.link import Link
from distlimit_async.backends.redis.topology.links import Links
from distlimit_async.calls import Answer, Call, Keys, Limit, StoredKey
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable

_MOST_PARTS = 256  # sets of limits that are kept for the pieces of calls


class RedisCounts(Counts):
    """A call is one run of the script, unless its keys lie in several shards: see spread.py."""

    def __init__(self, limits: Sequence[Limit], prefix: str, links: Links) -> None:
        self.limits = limits
        self._prefix, self._links, self._current = prefix, links, links.current
        self._codec = Codec(prefix, limits)
        self._parts: Cache[RedisCounts] | None = None

    def take(self, call: Call) -> Awaitable[Answer]:
        link = self._current()
        if link.is_sharded and (pieces := self._pieces(link, call.keys)):
            return spread.take(pieces, call)
        return self._send(link, TAKE, call)

    def peek(self, call: Call) -> Awaitable[Answer]:
        link = self._current()
        if link.is_sharded and (pieces := self._pieces(link, call.keys)):
            return spread.peek(pieces, call)
        return self._send(link, PEEK, call)

    def judge(self, call: Call) -> Awaitable[Answer]:
        """`take`, for a call in one shard that may be held up elsewhere even if it fits here."""
        return self._send(self._current(), JUDGE, call)

    def adjust(self, changes: Sequence[Change[Result]]) -> Awaitable[list[Result]]:
        link = self._current()
        if link.is_sharded and (groups := self._groups(link, [each.key for each in changes])):
            return spread.adjust(partial(self._adjust_shard, link), groups, changes)
        return self._adjust_shard(link, changes)

    def post(self, changes: Changes) -> None:
        if only_withdraw(changes) and not self._links.if_open():
            return
        with suppress(BackendMisconfigured):  # there is no loop to send it on
            link, keys = self._current(), [change.key for change in changes]
            groups = self._groups(link, keys) if link.is_sharded else []
            for group in groups or [tuple(range(len(changes)))]:
                link.post(self._codec, [changes[index] for index in group])

    def is_down(self, keys: Keys) -> bool:
        if not self._links.settings.breaker.down:
            return False
        link, is_down = self._current(), False
        for key in set(keys):
            free_call = Call((key,) * len(keys), (0,) * len(keys))
            probe = RedisRequest(link.loop.create_future(), self._codec, PEEK, free_call)
            if link.is_down(probe):
                is_down = True
                with suppress(BackendUnavailable):  # it is too soon for another probe
                    link.submit(probe)
                    probe.future.add_done_callback(Future.exception)  # which asyncio would log
        return is_down

    def _send(self, link: Link, verb: int, call: Call) -> Future[Answer]:
        future: Future[Answer] = Future(loop=link.loop)
        link.submit(RedisRequest(future, self._codec, verb, call))
        return future

    def _adjust_shard(self, link: Link, changes: Sequence[Change[Result]]) -> Future[list[Result]]:
        future: Future[list[Result]] = Future(loop=link.loop)
        link.submit(adjustment(future, self._codec, changes))
        return future

    def _groups(self, link: Link, keys: Sequence[StoredKey]) -> list[tuple[int, ...]]:
        """The indexes of the keys, by shard; or nothing if they are all in one."""
        if keys.count(keys[0]) == len(keys):
            return []
        groups = defaultdict(list)
        for index, key in enumerate(keys):
            groups[link.shard_of(self._codec.hash_tag(key))].append(index)
        return list(map(tuple, groups.values())) if len(groups) > 1 else []

    def _pieces(self, link: Link, keys: Keys) -> list[spread.Piece]:
        return [spread.Piece(self._part(group), group) for group in self._groups(link, keys)]

    def _part(self, indexes: tuple[int, ...]) -> "RedisCounts":
        """The counts under some of the limits."""
        if self._parts is None:
            self._parts = Cache(_MOST_PARTS)
        return self._parts.get(indexes) or self._parts.add(
            indexes, RedisCounts([self.limits[i] for i in indexes], self._prefix, self._links)
        )


class RememberingCounts(RedisCounts):
    """Repeats recent denials, for `remember_denials`."""

    def __init__(
        self, limits: Sequence[Limit], prefix: str, links: Links, denials: Denials
    ) -> None:
        super().__init__(limits, prefix, links)
        self._denials = denials

    def take(self, call: Call) -> Awaitable[Answer]:
        if call.terms.waits:
            return super().take(call)
        question = Question(tuple(self.limits), call.keys, call.costs, call.terms.priority)
        asked = self._denials.moment()
        if (denial := self._denials.recall(question, asked.time)) is not None:
            return _at_once(denial)
        reply = super().take(call)

        async def remembered() -> Answer:
            answer = await self.wait_for(call, reply)
            if not answer.allowed:
                self._denials.remember(question, answer, asked)
            return answer

        return remembered()

    def post(self, changes: Changes) -> None:
        super().post(changes)
        if may_free_quota(changes):
            self._denials.forget()

    def _adjust_shard(self, link: Link, changes: Sequence[Change[Result]]) -> Future[list[Result]]:
        future = super()._adjust_shard(link, changes)
        if may_free_quota(changes):
            self._denials.forget()
            # Another event loop's call may be sent later than this, and yet run before it.
            future.add_done_callback(lambda _: self._denials.forget())
        return future


async def _at_once(answer: Answer) -> Answer:
    return answer
