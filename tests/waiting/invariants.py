"""Checks the invariants at the top of scheduler.py, each time that a step lets go of its lock."""

import inspect
import threading
from collections import Counter
from itertools import pairwise

from distlimit_async._engine.waiting.count_queue import CountId
from distlimit_async._engine.waiting.scheduler import Scheduler
from distlimit_async._engine.waiting.waiter import ADMITTED, ASKING, BOOKED, QUEUED, SLEEPING

FEW = 40  # With more waiters than this, only a sample of the steps is checked.


def check_every_step(monkeypatch):
    """Returns a list that gains each failure, since a waiter's task may swallow the error."""
    failures, start_afresh = [], Scheduler._start_afresh

    def with_a_checking_lock(scheduler):
        start_afresh(scheduler)
        scheduler._lock = CheckingLock(scheduler._queues, failures)

    monkeypatch.setattr(Scheduler, "_start_afresh", with_a_checking_lock)
    return failures


class CheckingLock:
    def __init__(self, queues, failures):
        self._queues, self._failures = queues, failures
        self._lock, self._depth, self._steps = threading.RLock(), 0, 0

    def __enter__(self):
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *exc_info):
        self._depth -= 1
        self._steps += 1
        try:
            if not self._depth and self._steps % (len(self._queues.waiters) // FEW + 1) ** 2 == 0:
                check(self._queues)
        except AssertionError as failure:
            self._failures.append(failure)
            raise
        finally:
            self._lock.release()


def check(queues):
    groups = [group for by_caller in queues.by_keys.values() for group in by_caller.values()]
    key_queues = [queue for group in groups for queue in group.by_tenant.values()]
    count_queues = [
        each for by_priority in queues.by_count.values() for each in by_priority.values()
    ]
    members = {each: [] for each in count_queues}

    listed = [(waiter, queue) for queue in key_queues for waiter in waiters_of(queue)]
    assert len(listed) == len(queues.waiters) and dict(listed) == queues.waiters, "1"
    assert queues.count_queues.keys() == set(key_queues), "2"
    for queue in key_queues:
        check_key_queue(queue)
        count_queue = queues.count_queues[queue]
        assert count_queue.count == CountId.of(queue.limit, queue.keys[queue.index]), "2"
        assert count_queue.priority == queue.caller.priority, "2"
        members[count_queue].append(queue)
    for count_queue, its_queues in members.items():
        check_count_queue(count_queue, its_queues)
    for waiter in queues.waiters:
        if waiter.claim:
            assert waiter.phase in (ASKING, SLEEPING), "4"
            assert queues._backend.claimants[waiter.claim] == waiter.notify, "4"
    for group in groups:
        owed = zip(*(queue.owed for queue in group.by_tenant.values()), strict=True)
        assert group.owed == tuple(map(sum, owed)), "6"
    assert all(queues.by_keys.values()) and all(queues.by_count.values()), "7"
    assert dict(queues.sizes) == dict(Counter(each.tier.policy for each in queues.waiters)), "7"
    assert queues.sleepers == sum(each.phase is SLEEPING for each in queues.waiters), "3"


def waiters_of(queue):
    return queue.admitted + queue.active + queue.queued


def check_key_queue(queue):
    assert len(queue), "7"
    lists = [queue.queued, queue.active, queue.admitted]
    for waiters, phases in zip(
        lists, [[QUEUED], [ASKING, SLEEPING], [BOOKED, ADMITTED]], strict=True
    ):
        assert all(waiter.phase in phases for waiter in waiters), "1"
        assert all(first.arrival < second.arrival for first, second in pairwise(waiters)), "1"
    for waiter in waiters_of(queue):
        call = waiter.call
        assert (call.keys, call.terms.tenant) == (queue.keys, queue.tenant), "1"
        assert type(queue.caller).of(waiter.tier.policy, call) == queue.caller, "1"
        if waiter.phase is SLEEPING:
            assert all(each.phase is ASKING for each in queue.uncharged_before(waiter)), "1"
    uncharged = [waiter.call.costs for waiter in queue.active + queue.queued]
    assert list(queue.owed) == [
        sum(each[i] for each in uncharged) for i in range(len(queue.keys))
    ], "6"


def check_count_queue(count_queue, key_queues):
    assert count_queue.size == len(key_queues) > 0, "7"
    waiters = [waiter for queue in key_queues for waiter in waiters_of(queue)]
    front = {each for each in waiters if each.phase in (ASKING, SLEEPING, BOOKED)}
    assert count_queue.front.keys() == front, "3"
    assert count_queue.sleepers == {each for each in front if each.phase is SLEEPING}, "3"
    assert count_queue.backlog == sum(queue.owed[queue.index] for queue in key_queues), "6"
    if next_up := count_queue.next_up():
        assert not is_asleep(next_up), "5"
        if count_queue.sleepers:
            (queue,) = (each for each in key_queues if next_up in each.queued)
            assert queue.cost_of(next_up) <= count_queue.spare or queue.is_untried, "3"
    else:
        assert front or not any(queue.queued for queue in key_queues), "5"


def is_asleep(waiter):
    wakeup = waiter.wakeup
    if waiter.is_one_of_several:
        return not wakeup.is_woken and inspect.getcoroutinestate(wakeup._steps) == "CORO_SUSPENDED"
    return not wakeup.is_thread and wakeup._end_sleep is not None and not wakeup._woken
