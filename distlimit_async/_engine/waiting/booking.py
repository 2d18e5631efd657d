"""When a waiter may be booked.

A booking shuts each of the call's counts until its instant. That harms nobody if the counts are
one key's own. Otherwise the count that binds must be the only one that others share, and the
evidence for that is another key queue that waits on it.

A booked call takes its slots at once, so it is booked only while most of them are free.
"""

from typing import NamedTuple

from distlimit_async._engine.waiting.key_queue import KeyQueue
from distlimit_async._engine.waiting.queues import Queues
from distlimit_async._engine.waiting.waiter import Waiter
from distlimit_async.calls import Answer, StoredKey


class Booking(NamedTuple):
    is_allowed: bool
    only_on: int | None = None  # the limit that must then be the one that binds


def booking_for(waiter: Waiter, queues: Queues) -> Booking:
    queue, count_queue = queues.of(waiter)
    if queue.caller.needs_slots and not queue.has_spare_slots:
        return Booking(is_allowed=False)
    if isinstance(waiter.call.key, str) or len(waiter.call.keys) == 1:
        return Booking(is_allowed=True)
    if (rival := count_queue.rival_of(queue)) is None:
        return Booking(is_allowed=False)
    return Booking(is_allowed=len(_counts(queue) & _counts(rival)) == 1, only_on=queue.index)


def has_spare_slots(answer: Answer) -> bool:
    slots = (each for each in answer.statuses if each.limit.strategy.is_leased)
    return all(2 * each.remaining > each.limit.strategy.capacity > 1 for each in slots)


def _counts(queue: KeyQueue) -> set[tuple[str, StoredKey]]:
    pairs = zip(queue.caller.policy.limits, queue.keys, strict=True)
    return {(limit.name, key) for limit, key in pairs if limit.strategy.can_be_booked}
