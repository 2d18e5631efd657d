"""The verbs on Redis: each makes a request, and gives it to the caller's link."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from distlimit_async._core.cache import Cache
from distlimit_async._core.changes import (
    Change,
    Changes,
    Fetch,
    Put,
    Result,
    Stored,
    may_free_quota,
    only_withdraw,
)
from distlimit_async._core.records import LIMITER, OF_THE_LIMITER, OVERRIDE, Outdated, RecordUnread
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.listing import Kind, Page, Scope
from distlimit_async.backends.redis import layout, spread
from distlimit_async.backends.redis.denials import Denials, Question
from distlimit_async.backends.redis.links.link import Link, Links
from distlimit_async.backends.redis.listing import Lister
from distlimit_async.backends.redis.script.codec import ADJUST, CHOOSE, JUDGE, PEEK, TAKE, Codec
from distlimit_async.backends.request import keys_of, own_copy
from distlimit_async.calls import UNCHECKED, Answer, Basis, Call, Keys, Limit, StoredKey
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable

_MOST_PARTS = 256  # sets of limits that are kept for the pieces of calls


class RedisCounts(Counts):
    """A call is one run of the script, unless its keys lie in several shards: see spread.py.

    `for_leases` are the same counts on event loops, if these are for blocking callers with slots.
    """

    def __init__(
        self, limits: Sequence[Limit], links: Links, for_leases: Counts | None = None
    ) -> None:
        self.limits, self.suspends = limits, links.suspends
        self._links, self._current, self._for_leases = links, links.current, for_leases
        self.plan = self._codec = Codec(links.settings.prefix, limits)
        self._parts: Cache[RedisCounts] | None = None

    @property
    def on_background_loop(self) -> Counts:
        return self._for_leases or self

    def take(self, call: Call) -> Awaitable[Answer]:
        link = self._current()
        if link.router.is_sharded:
            if call.basis.record is not None:
                return self._after_record(call, write=True)
            if pieces := self._pieces(link, call.keys):
                return spread.take(pieces, call, link.send_all)
            return link.send(self._codec, TAKE, call)
        is_to_choose = call.choices and call.choices[0].counts is self
        return link.send(self._codec, CHOOSE if is_to_choose else TAKE, call)

    def peek(self, call: Call) -> Awaitable[Answer]:
        link = self._current()
        if link.router.is_sharded:
            if call.basis.record is not None:
                return self._after_record(call, write=False)
            if pieces := self._pieces(link, call.keys):
                return spread.peek(pieces, call, link.send_all)
        return link.send(self._codec, PEEK, call)

    def judge(self, call: Call) -> Awaitable[Answer]:
        """`take`, for a call in one shard that may be held up elsewhere even if it fits here."""
        return self._current().send(self._codec, JUDGE, call)

    def adjust(
        self, changes: Sequence[Change[Result]], basis: Basis = UNCHECKED
    ) -> Awaitable[list[Result]]:
        link, call = self._current(), keys_of(changes, basis)
        if link.router.is_sharded:
            groups = self._groups(link, call.keys)
            if basis.record is not None or (groups and basis is not UNCHECKED):
                return self._adjust_after_check(changes, basis)
            if groups:
                send = partial(self._adjust_shard, link)
                return spread.adjust(send, groups, changes, link.send_all)
        return link.send(self._codec, ADJUST, call, changes)

    async def page(self, scope: Scope, cursor: object) -> Page:
        return await Lister(self._codec, self.adjust, self._current).page(scope, cursor)

    async def erase(self, key: StoredKey) -> None:
        await Lister(self._codec, self.adjust, self._current).erase(key)

    def kind_of(self, limit: Limit) -> Kind:
        return layout.kind(limit.name, limit.strategy)

    def post(self, changes: Changes) -> None:
        if only_withdraw(changes) and not self._links.if_open():
            return
        with suppress(BackendMisconfigured):  # there is no loop to send it on
            link, keys = self._current(), [change.key for change in changes]
            groups = self._groups(link, keys) if link.router.is_sharded else []
            for group in groups or [tuple(range(len(changes)))]:
                link.post(self._codec, [changes[index] for index in group])

    def is_down(self, keys: Keys) -> bool:
        if not self._links.settings.breaker.down:
            return False
        link = self._current()
        return any(link.settings.breaker.is_open(link.node_for(self._codec, key)) for key in keys)

    async def _after_record(self, call: Call, write: bool) -> Answer:
        """The limiter's record is in a shard of its own, so it is compared before the call."""
        await self._check_record(call.basis, call.keys)
        call = replace(call, basis=Basis(call.basis.overrides, call.basis.until))
        send = RedisCounts.take if write else RedisCounts.peek  # A subclass has had its turn.
        return await self.wait_for(call, send(self, call))

    async def _adjust_after_check(
        self, changes: Sequence[Change[Result]], basis: Basis
    ) -> list[Result]:
        """Each shard makes its own changes, so the basis is checked before any is made."""
        await self._check_record(basis, keys_of(changes).keys)
        found = await self.adjust([Fetch(each.index, each.key, OVERRIDE) for each in changes])
        pairs = [*zip(changes, found, strict=True)]
        if any(now >= basis.until or text != basis.overrides[c.index] for c, (now, text) in pairs):
            now = max(stored.now for stored in found)
            raise Outdated(now, None, {change.key: stored.text for change, stored in pairs})
        return await self.adjust(changes)

    async def _check_record(self, basis: Basis, keys: Keys) -> None:
        if basis.record is None:
            return
        change: Change[Stored] = Fetch(0, LIMITER, OF_THE_LIMITER)
        if basis.offer:
            change = Put(0, LIMITER, OF_THE_LIMITER, basis.offer, basis.offer_lasts, basis.record)
        try:
            ((now, text),) = await RedisCounts.adjust(self, [change])
        except BackendUnavailable as outage:
            # If the keys' own node has failed, to try them would be in vain.
            link = self._current()
            if any(link.node_for(self._codec, key) in link.settings.breaker.down for key in keys):
                raise own_copy(outage, may_have_run=False) from outage.__cause__
            raise RecordUnread from outage
        if text != (basis.offer or basis.record):
            raise Outdated(now, text, {})

    def _adjust_shard(self, link: Link[Any], changes: Changes) -> Awaitable[Any]:
        return link.send(self._codec, ADJUST, keys_of(changes), changes)

    def _groups(self, link: Link[Any], keys: Sequence[StoredKey]) -> list[tuple[int, ...]]:
        """The indexes of the keys, by shard; or nothing if they are all in one."""
        if keys.count(keys[0]) == len(keys):
            return []
        groups = defaultdict(list)
        for index, key in enumerate(keys):
            groups[link.router.shard_of(self._codec.hash_tag(key))].append(index)
        return list(map(tuple, groups.values())) if len(groups) > 1 else []

    def _pieces(self, link: Link[Any], keys: Keys) -> list[spread.Piece]:
        return [spread.Piece(self._part(group), group) for group in self._groups(link, keys)]

    def _part(self, indexes: tuple[int, ...]) -> "RedisCounts":
        """The counts under some of the limits."""
        if self._parts is None:
            self._parts = Cache(_MOST_PARTS)
        return self._parts.get(indexes) or self._parts.add(
            indexes, RedisCounts([self.limits[i] for i in indexes], self._links)
        )


class RememberingCounts(RedisCounts):
    """Repeats recent denials, for `remember_denials`."""

    def __init__(self, limits: Sequence[Limit], links: Links, denials: Denials) -> None:
        super().__init__(limits, links)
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

    def adjust(
        self, changes: Sequence[Change[Result]], basis: Basis = UNCHECKED
    ) -> Awaitable[list[Result]]:
        """It forgets denials afterwards too, as another's call may leave later and run first."""
        reply = super().adjust(changes, basis)
        if not may_free_quota(changes):
            return reply
        self._denials.forget()
        if not self.suspends:
            return self._then_forget(reply)
        sent = asyncio.ensure_future(reply)
        sent.add_done_callback(lambda _: self._denials.forget())
        return sent

    async def _then_forget(self, reply: Awaitable[list[Result]]) -> list[Result]:
        try:
            return await reply
        finally:
            self._denials.forget()


async def _at_once(answer: Answer) -> Answer:
    return answer
