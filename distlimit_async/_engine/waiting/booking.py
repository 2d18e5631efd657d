"""When a waiter may be booked.

A booking shuts each of the call's counts until its instant. That harms nobody if the counts are
one key's own. Otherwise the count that binds must be the only one that others share, and the
evidence for that is another key queue that waits on it.
"""

from typing import NamedTuple

from distlimit_async._engine.waiting.key_queue import KeyQueue
from distlimit_async._engine.waiting.queues import Queues
from distlimit_async._engine.waiting.waiter import Waiter
from distlimit_async.calls import StoredKey


class Booking(NamedTuple):
    is_allowed: bool
    only_on: int | None = None  # the limit that must then be the one that binds


def booking_for(waiter: Waiter, queues: Queues) -> Booking:
    if waiter.tier.policy.slot_limits:
        return Booking(is_allowed=False)
    if isinstance(waiter.call.key, str) or len(waiter.call.keys) == 1:
        return Booking(is_allowed=True)
    queue, count_queue = queues.of(waiter)
    if (rival := count_queue.rival_of(queue)) is None:
        return Booking(is_allowed=False)
    return Booking(is_allowed=len(_counts(queue) & _counts(rival)) == 1, only_on=queue.index)


def _counts(queue: KeyQueue) -> set[tuple[str, StoredKey]]:
    return set(zip(queue.caller.policy.strategies, queue.keys, strict=True))
