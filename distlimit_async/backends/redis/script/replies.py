"""How the script's reply is read.

It has the answers end to end, and then the ids of the claims to wake. An outright admission is,
for each limit, what remains and the receipt. Any other answer is a negative `Sort` and a value:

JUDGED       the flags, the turn, and for each limit: wait, remaining, reset, and the receipt or
             else any learned rate
ADJUSTED     for each change: a receipt, how much it freed, or nothing; for "total" and "lower", the
             cost that was charged and its receipt; for "read", the instant, the state and the end
             of any block; for "fetch" and "put", the time and the text
DAMAGED      the key, and Lua's message if that may be the cause
WRONG_DATES  the server's time, which a calendar's arguments did not cover
OUTDATED     the time, the limiter's record if it was read, and each key's override
SKIPPED      nothing
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from distlimit_async._core.changes import (
    Change,
    Changes,
    Charged,
    Fetch,
    Put,
    Read,
    Reading,
    Stored,
)
from distlimit_async._core.records import Outdated
from distlimit_async.backends.redis.script.assembly import BLOCKED, DENIED, Sort
from distlimit_async.backends.redis.script.codec import Codec, RedisRequest, Run
from distlimit_async.calls import Answer, Choice, Keys, Limit, Rank, Receipt, Status, Turn, Verdict
from distlimit_async.errors import BackendMisconfigured
from distlimit_async.strategies.base import LAPSE, STAMP

_JUDGED, _ADJUSTED, _DAMAGED, _WRONG_DATES, _OUTDATED, _SKIPPED = map(int, Sort)
_from_json = json.JSONDecoder().raw_decode


class Receiver(Protocol):
    """Deals with the parts of a reply that no caller can."""

    def post(self, codec: Codec, changes: Changes) -> None: ...
    def wake(self, claims: Sequence[int]) -> None: ...


class _Admitted(Answer):
    """An outright admission, as the reply has it."""

    __slots__ = ("fields", "limits")

    limits: Sequence[Limit]
    fields: list[Any]

    @property
    def statuses(self) -> list[Status]:
        statuses = []
        for index, limit in enumerate(self.limits):
            remaining, receipt = self.fields[2 * index], self.fields[2 * index + 1]
            statuses.append(Status(limit, 0, remaining, int(receipt.split(b",", 2)[1])))
        return statuses

    def receipt(self, index: int) -> Receipt:
        return _receipt(self.limits[index], self.fields[2 * index + 1])

    def scarcest(self) -> tuple[Limit, int]:
        remaining = self.fields[::2]
        return self.limits[remaining.index(least := min(remaining))], least


def deliver(
    requests: Sequence[RedisRequest],
    reply: list[Any],
    receiver: Receiver,
    out_of_date: Callable[[RedisRequest, int], None],
) -> None:
    """Give each request its result."""
    end = 0
    result: object
    for request in requests:
        start, sort, limits = end, reply[end], request.codec.limits
        end += 2 * len(limits) if sort >= 0 else 2
        if request.choices:
            answers, end = _of_choices(request.choices, reply, start)
        if request.choices and answers:
            chosen = request.choose(answers)
            request.codec, result = chosen.counts.plan, chosen.answer
        elif sort >= 0:
            result = admitted = _Admitted()
            admitted.limits, admitted.fields = limits, reply[start:end]
        elif sort == _JUDGED:
            result = _verdict(limits, *reply[start + 1])
        elif sort == _ADJUSTED:
            result = _results(limits, request.changes, reply[start + 1])
        elif sort == _WRONG_DATES:
            out_of_date(request, reply[start + 1])
            continue
        elif sort == _OUTDATED:
            request.fail(_outdated(request.call.keys, *reply[start + 1]))
            continue
        else:
            request.fail(_damage(*reply[start + 1]))
            continue
        if undoing := request.succeed(result):
            receiver.post(request.codec, undoing)
    if end < len(reply):
        receiver.wake(reply[end:])


def _of_choices(choices: Sequence[Choice], reply: list[Any], end: int) -> tuple[list[Answer], int]:
    """The answers of those that were decided, and where the next request's begins."""
    answers: list[Answer] = []
    for limits in (choice.counts.limits for choice in choices):
        start, sort = end, reply[end]
        end += 2 * len(limits) if sort >= 0 else 2
        if sort >= 0:
            answers.append(admitted := _Admitted())
            admitted.limits, admitted.fields = limits, reply[start:end]
        elif sort == _JUDGED:
            answers.append(_verdict(limits, *reply[start + 1]))
    return answers, end


def read_wake_up(message: bytes) -> tuple[bytes, list[int]]:
    """The sender of a published wake-up, and its claims."""
    sender, *words = message.split(b" ")
    return sender, [int(word) for word in words if word.isdigit() and len(word) < 20]


def _receipt(limit: Limit, text: bytes) -> Receipt:
    numbers, _ = _from_json(text.decode())
    numbers[LAPSE] += numbers[STAMP]
    return limit.strategy.state_from(numbers)


def _verdict(limits: Sequence[Limit], flags: int, turn: Any, *fields: Any) -> Verdict:
    statuses = list(map(Status, limits, fields[0::4], fields[1::4], fields[2::4]))
    verdict = Verdict(statuses, not flags & DENIED, bool(flags & BLOCKED), turn and _turn(*turn))
    if any(lasts := fields[3::4]):
        verdict.receipts = receipts = []
        for status, last in zip(statuses, lasts, strict=True):
            receipts.append(_receipt(status.limit, last) if type(last) is bytes else None)
            status.rate = last if type(last) is int else None
    return verdict


def _turn(tags: list[Any], rank: list[Any] | None, *figures: int) -> Turn:
    delay, binding, renew_in, spare, claim = figures
    own_rank = Rank(rank[0], float(rank[1])) if rank else None
    pairs = [(float(pair[0]), float(pair[1])) if pair else None for pair in tags]
    return Turn(pairs, delay, binding, renew_in, spare, claim, own_rank)


def _results(limits: Sequence[Limit], changes: Changes, values: list[Any]) -> list[object]:
    for position, value in enumerate(values):
        if value is not None:
            change = changes[position]
            values[position] = _result(limits[change.index], change, value)
    return values


def _result(limit: Limit, change: Change[object], value: Any) -> object:
    if isinstance(value, int):
        return value
    if isinstance(value, bytes):
        return _receipt(limit, value)
    if isinstance(change, Read):
        at, text, blocked_until = value
        state = _receipt(limit, text)
        used, rate = limit.strategy.used(state, at), limit.strategy.rate(state)
        return Reading(at, used, state[LAPSE], blocked_until, rate)
    if isinstance(change, Fetch | Put):
        now, text = value
        return Stored(now, _text(text))
    if isinstance(change, Run):
        return value
    cost, text = value
    return Charged(cost, text and _receipt(limit, text))


def _outdated(keys: Keys, now: int, record: bytes | None, *overrides: bytes | None) -> Outdated:
    by_key = dict(zip(keys, map(_text, overrides), strict=True))
    return Outdated(now, None if record is None else _text(record), by_key)


def _text(record: bytes | None) -> str:
    return record.decode(errors="replace") if record else ""


def _damage(key: bytes, lua_error: bytes | None) -> BackendMisconfigured:
    if lua_error:
        return BackendMisconfigured(
            f"the strategy's Lua failed on the Redis key {key.decode()!r}, which may be damaged: "
            + lua_error.decode(errors="replace")
        )
    return BackendMisconfigured(
        f"the Redis key {key.decode()!r} holds something that this limiter did not write; "
        "delete it, or choose another prefix"
    )
