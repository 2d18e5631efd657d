"""A call whose keys lie in several shards, where it cannot be one atomic step.

1. Every shard is asked first, without writing.
2. If all have room they are charged one by one, the least likely first, and a denial gives back
   what the others took. Each charge is checked in its own shard, so too much is never admitted;
   at worst another call is denied by a charge that is about to be given back.
3. If not, a waiter claims in the shard that holds it up, and then renews its claims in the others,
   telling each how long it must wait elsewhere.

Such a call is never booked. On an event loop, its first requests leave before it is awaited.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, NamedTuple, Protocol, TypeVar

from distlimit_async._core.changes import Change, Result
from distlimit_async._core.records import Outdated
from distlimit_async.calls import (
    NO_WAIT,
    UNCHECKED,
    Answer,
    Basis,
    Call,
    Receipt,
    Status,
    Terms,
    Turn,
    Verdict,
)
from distlimit_async.errors import BackendUnavailable

T = TypeVar("T")
SendAll = Callable[[Iterable[Callable[[], Awaitable[Any]]]], Awaitable[list[Any]]]  # a link's


class ShardCounts(Protocol):
    """The counts under those of a call's limits whose keys are in one shard."""

    def take(self, call: Call) -> Awaitable[Answer]: ...
    def peek(self, call: Call) -> Awaitable[Answer]: ...
    def judge(self, call: Call) -> Awaitable[Answer]: ...
    def undo(self, call: Call, answer: Answer) -> None: ...
    async def wait_for(self, call: Call, reply: Awaitable[Answer]) -> Answer: ...


class Piece(NamedTuple):
    counts: ShardCounts
    indexes: tuple[int, ...]  # of its limits, among the call's


class _Part:
    """The part of a call that falls in one shard, with the latest answer to it."""

    answer: Answer

    def __init__(self, piece: Piece, whole: Call) -> None:
        self.counts, self.indexes = piece
        if (terms := whole.terms) is not NO_WAIT:
            places, ahead = self._own(terms.places), self._own(terms.ahead)
            terms = terms._replace(horizon=0, book_on=None, places=places, ahead=ahead)
        self.call = Call(self._own(whole.keys), self._own(whole.costs), terms)
        if whole.basis is not UNCHECKED:
            self.call.basis = Basis(self._own(whole.basis.overrides), whole.basis.until)
        self.has_written = False

    def peek(self) -> Awaitable[Answer]:
        return self.counts.peek(self.call)

    async def write(self, reply: Awaitable[Answer]) -> Answer:
        self.answer, self.has_written = await self.counts.wait_for(self.call, reply), True
        return self.answer

    def undo(self) -> None:
        if self.has_written:
            self.has_written = False
            self.counts.undo(self.call, self.answer)

    @property
    def turn(self) -> Turn:
        return self.answer.turn or Turn([None] * len(self.indexes))

    def waits(self) -> tuple[int, int]:
        """Of a call's parts, that with the greatest holds it up."""
        return self.turn.delay, self.answer.wait

    def chance(self) -> float:
        """How many such calls would fit."""
        pairs = zip(self.answer.statuses, self.call.costs, strict=True)
        return min(status.remaining / cost if cost else inf for status, cost in pairs)

    def _own(self, values: Sequence[T]) -> tuple[T, ...]:
        return tuple([values[index] for index in self.indexes]) if values else ()


def take(pieces: list[Piece], call: Call, send_all: SendAll) -> Awaitable[Answer]:
    parts = [_Part(piece, call) for piece in pieces]
    return _take(parts, send_all(part.peek for part in parts), call.terms)


def peek(pieces: list[Piece], call: Call, send_all: SendAll) -> Awaitable[Answer]:
    parts = [_Part(piece, call) for piece in pieces]
    return _peek(parts, send_all(part.peek for part in parts), call.terms)


def adjust(
    send: Callable[[Sequence[Change[Result]]], Awaitable[list[Result]]],
    groups: Sequence[Sequence[int]],
    changes: Sequence[Change[Result]],
    send_all: SendAll,
) -> Awaitable[list[Result]]:
    """Make the changes, which by index fall in these groups."""
    sent = send_all(partial(send, [changes[index] for index in group]) for group in groups)

    async def in_order() -> list[Result]:
        by_index: dict[int, Result] = {}
        for group, own in zip(groups, await _results(sent), strict=True):
            by_index.update(zip(group, own, strict=True))
        return [by_index[index] for index in range(len(changes))]

    return in_order()


async def _peek(parts: list[_Part], peeks: Awaitable[list[Any]], terms: Terms) -> Answer:
    try:
        answers = await _results(peeks)
    except BackendUnavailable as outage:
        outage._may_have_run = False  # Nothing has been written, so a waiter can ask again.
        raise
    for part, answer in zip(parts, answers, strict=True):
        part.answer = answer
    return _joined(parts, max(parts, key=_Part.waits), terms)


async def _take(parts: list[_Part], peeks: Awaitable[list[Any]], terms: Terms) -> Answer:
    seen = await _peek(parts, peeks, terms)
    binding = max(parts, key=_Part.waits)
    try:
        if seen.allowed:
            binding = await _charge_in_turn(parts)
        elif terms.waits and seen.wait <= terms.max_wait:
            await _claim(parts, binding)
    except BaseException as error:
        # A waiter that is to ask again keeps the claim that it came with.
        keeps_claim = isinstance(error, BackendUnavailable | Outdated) and terms.claim
        for part in (each for each in parts if each.answer.allowed or not keeps_claim):
            part.undo()
        raise
    return _joined(parts, binding, terms)


async def _charge_in_turn(parts: list[_Part]) -> _Part:
    """Return the part that denies, having undone the others; or else the last."""
    for binding in sorted(parts, key=_Part.chance):
        if not (await binding.write(binding.counts.take(binding.call))).allowed:
            for part in parts:
                if part is not binding:
                    part.undo()
            break
    return binding


async def _claim(parts: list[_Part], binding: _Part) -> None:
    delays = {part: part.turn.delay for part in parts}

    async def refuse(part: _Part, terms: Terms) -> None:
        elsewhere = max(1, *(delay for other, delay in delays.items() if other is not part))
        call = replace(part.call, terms=terms._replace(elsewhere=elsewhere))
        await part.write(part.counts.judge(call))

    await refuse(binding, binding.call.terms)
    turn = binding.turn
    for part in parts if turn.claim else ():
        terms = part.call.terms
        if part is not binding and any(place and place.claimed for place in terms.places):
            await refuse(part, terms._replace(claim=turn.claim, rank=turn.rank))


async def _results(sent: Awaitable[list[Any]]) -> list[Any]:
    results = await sent
    errors = [result for result in results if isinstance(result, BaseException)]
    for error in errors:
        if not isinstance(error, BackendUnavailable):
            raise error
    if outages := [error for error in errors if isinstance(error, BackendUnavailable)]:
        partly_ran = len(outages) < len(results) or any(each._may_have_run for each in outages)
        outages[0]._may_have_run = partly_ran
        raise outages[0]
    return results


def _joined(parts: list[_Part], binding: _Part, terms: Terms) -> Answer:
    """The answer to the whole call, from those to its parts."""
    allowed = all(part.answer.allowed for part in parts)
    statuses: dict[int, Status] = {}
    receipts: dict[int, Receipt | None] = {}
    tags: dict[int, tuple[float, float] | None] = {}
    for part in parts:
        own_tags = part.turn.tags
        if not allowed and part is not binding and (part.answer.allowed or not part.has_written):
            # The waiter has here only the claims that it came with.
            places = part.call.terms.places or [None] * len(part.indexes)
            own_tags = [
                (place.tag or 0.0, place.virtual_time) if place and place.claimed else None
                for place in places
            ]
        for own, status in enumerate(part.answer.statuses):
            index, receipt = part.indexes[own], part.answer.receipt(own)
            if not allowed and receipt is not None:  # Its charge has been given back.
                remaining = status.remaining + part.call.costs[own]
                status, receipt = replace(status, remaining=remaining), None
            statuses[index], receipts[index], tags[index] = status, receipt, own_tags[own]
    turn, order = None, range(len(statuses))
    if terms.waits and (not allowed or any(tags.values())):
        turn = binding.turn._replace(
            tags=[tags[index] for index in order], binding=binding.indexes[binding.turn.binding]
        )
    return Verdict(
        statuses=[statuses[index] for index in order],
        allowed=allowed,
        blocked=any(part.answer.blocked for part in parts),
        turn=turn,
        receipts=[receipts[index] for index in order],
    )
