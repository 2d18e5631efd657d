"""A waiter's loop of sleeping and asking. It runs in the caller's own task or thread."""

import logging
import threading
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from distlimit_async._core.records import LIMITER
from distlimit_async._core.rules.standing import OVERDUE
from distlimit_async._core.threads import gevent_hub
from distlimit_async._engine.gate import Unanswered
from distlimit_async._engine.in_force import Period
from distlimit_async._engine.tier import Tier
from distlimit_async._engine.waiting.scheduler import Scheduler
from distlimit_async._engine.waiting.waiter import ADMITTED, BOOKED, SLEEPING, Waiter
from distlimit_async.calls import Answer, Call, Terms
from distlimit_async.errors import BackendUnavailable, Deadlock
from distlimit_async.events import Queued, Waited
from distlimit_async.units import FOREVER, SECOND

_TIME_TO_CATCH_UP = SECOND  # for which a waiter that has slept past its deadline may stay
_LOOK_AHEAD_EVERY = 2 * SECOND

_log = logging.getLogger("distlimit_async")


class _GivesUp(Exception):
    """A waiter can wait no longer. It carries the backend's denial, if there is one."""

    def __init__(self, denial: Answer | None = None) -> None:
        self.denial = denial


async def deny_behind_waiters(scheduler: Scheduler, tier: Tier, call: Call) -> Answer:
    """Deny a call because of the waiters before it, with an estimate that counts them."""
    ahead = scheduler.owed_before(tier.policy, call)
    terms = Terms(call.terms.priority, scheduler.owner, ahead=ahead)
    estimate = await scheduler.in_force.ask(tier, call.with_terms(terms), write=False)
    if isinstance(estimate, Unanswered):
        return estimate  # In an outage it is for `on_outage` to say, whoever waits.
    denial = estimate.as_verdict()
    denial.allowed, denial.statuses = False, [replace(s, remaining=0) for s in estimate.statuses]
    if not denial.wait:
        denial.statuses[0].wait = 1  # the least that can be said
    return denial


async def wait(scheduler: Scheduler, waiter: Waiter, answer: Answer | None) -> Answer:
    """Wait until the call is admitted or gives up. `answer` is the backend's first, if any."""
    try:
        try:
            if not scheduler.enter(waiter, answer):
                raise _GivesUp(answer)
            return await _until_admitted(scheduler, waiter, answer)
        finally:
            scheduler.leave(waiter)
    except _GivesUp as giving_up:
        denial = giving_up.denial
    except BaseException:
        scheduler.leave(waiter)  # An interrupt may have come just as it was leaving.
        raise
    return denial or await deny_behind_waiters(scheduler, waiter.tier, waiter.call)


async def with_events(tier: Tier, call: Call, waiting: Awaitable[Answer]) -> Answer:
    """A wait, with the events before and after it."""
    reporter, clock, admitted = tier.reporter, tier.gate.backend.clock, False
    key, priority, tenant, since = call.key, call.terms.priority, call.tenant, clock.steady()
    reporter.publish(Queued(reporter.name, key, priority, tenant))
    try:
        answer = await waiting
        admitted = answer.allowed
        return answer
    finally:
        seconds = (clock.steady() - since) / SECOND
        reporter.publish(Waited(reporter.name, key, seconds, admitted, priority, tenant))


async def _until_admitted(scheduler: Scheduler, waiter: Waiter, answer: Answer | None) -> Answer:
    """Act on each answer and ask again. There is none before its first ask, or in an outage."""
    call = waiter.call
    while True:
        if answer is not None and answer.allowed:
            if await _until_due(scheduler, waiter, answer):
                return answer
        elif answer is not None:
            # A test may have moved its clock since the answer, whose wait counts from before that.
            clock = scheduler.clock
            if _is_out_of_reach(waiter, answer, clock.steady() if clock.is_real else waiter.ask_at):
                raise _GivesUp(answer)
            if answer.blocked and answer.known_wait > waiter.longest_block:
                raise _GivesUp(answer)
            scheduler.refused(waiter, answer, call.terms)
            waiter.loose_answer = None
        _log_if_long(scheduler, waiter, answer)
        call, tier = await _until_next_ask(scheduler, waiter), waiter.tier
        answer = await scheduler.in_force.ask(tier, call, signs=True, in_turn=True)
        gate = (call.basis.tier if type(call.basis) is Period else tier).gate
        waiter.loose_answer, waiter.sent = (gate, call, answer), call
        waiter.check_process()
        if not isinstance(answer, Unanswered):
            scheduler.answered(waiter)
        elif scheduler.rides_out(waiter, answer.outage):
            answer = None


async def _until_next_ask(scheduler: Scheduler, waiter: Waiter) -> Call:
    """Sleep until the waiter may ask, and return the call with which it does."""
    clock, last_moment = scheduler.clock, waiter.deadline
    while True:
        now = clock.steady()
        if call := scheduler.begin_asking(waiter, now):
            return call
        if waiter.error is not None:
            raise waiter.error
        if last_moment is not None and (late := -waiter.time_left(now)) > 0:
            # If time has leapt, its turn may have come before its deadline, unseen.
            if last_moment == waiter.deadline and (late > OVERDUE or not clock.is_real):
                last_moment = now + _TIME_TO_CATCH_UP
            if now > last_moment or not scheduler.is_catching_up(waiter, now):
                raise _GivesUp
        elif waiter.owed_at_entry is not None and waiter.phase is not SLEEPING:
            await _check_deadline(scheduler, waiter, waiter.owed_at_entry)
            continue
        if not clock.is_real and _is_alone(waiter):
            raise Deadlock(
                "this call would wait for ever: the clock is a ManualClock, and no other thread is "
                "there to advance it; advance it before the call, or pass max_wait=0"
            )
        until = None if last_moment is None else last_moment + 1
        if scheduler.spans_loops:  # Nothing tells it if the loop of one before it is closed.
            until = min(now + _LOOK_AHEAD_EVERY, until or now + FOREVER)
        until = waiter.ask_at if waiter.phase is SLEEPING else until
        look_at = scheduler.next_look(waiter)
        if look_at is not None and look_at <= now:
            await _look_out(scheduler, waiter)
        else:
            is_look_first = until is None or (look_at is not None and look_at < until)
            await waiter.wakeup.sleep(clock, look_at if is_look_first else until)
        waiter.check_process()


async def _look_out(scheduler: Scheduler, waiter: Waiter) -> None:
    """See whether another process has changed any amounts. If so, every sleeper is woken."""
    scheduler.looked_at = scheduler.clock.steady()
    if not waiter.tier.gate.counts.is_down((LIMITER,)):
        with suppress(BackendUnavailable):
            await scheduler.in_force.refresh(waiter.tier)


async def _until_due(scheduler: Scheduler, waiter: Waiter, answer: Answer) -> bool:
    """Wait for the instant of an admission. Return False if it had to be given back."""
    clock, is_kept = scheduler.clock, False
    due = clock.steady() + (answer.turn.delay if answer.turn else 0)
    try:
        make_way_at = scheduler.admitted(waiter, answer, due)
        while True:
            is_kept = scheduler.may_go(waiter, now := clock.steady(), make_way_at, due)
            if is_kept or waiter.phase not in (BOOKED, ADMITTED):
                return is_kept
            until = make_way_at if now < make_way_at else due if now < due else None
            await waiter.wakeup.sleep(clock, until)
            waiter.check_process()
    finally:
        if not is_kept:
            waiter.take_back()


async def _check_deadline(scheduler: Scheduler, waiter: Waiter, mark: list[int]) -> None:
    """Give up now if the calls before a queued waiter put its turn beyond its deadline."""
    ask = partial(scheduler.in_force.ask, waiter.tier, write=False)

    async def too_late_for(forecast: Call | None) -> Answer | None:
        estimate = await ask(forecast) if forecast else None
        waiter.check_process()
        if estimate is None or isinstance(estimate, Unanswered):  # It may yet ride out an outage.
            return None
        return estimate if _is_out_of_reach(waiter, estimate, scheduler.clock.steady()) else None

    first = scheduler.forecast(waiter, mark)
    if first and (denial := await too_late_for(first)):
        # Any before it that were charged meanwhile have been counted twice, and any that gave up
        # should not count at all. If there are such, a second estimate decides.
        second = scheduler.forecast(waiter, mark)
        if second and sum(second.terms.ahead) >= sum(first.terms.ahead):
            raise _GivesUp(denial)
        if second:
            scheduler.discount(waiter)
        if denial := await too_late_for(second):
            raise _GivesUp(denial)
    if waiter.owed_at_entry is mark:
        waiter.owed_at_entry = None


def _is_alone(waiter: Waiter) -> bool:
    """Whether no other task, thread, greenlet or process can end its sleep."""
    is_local = waiter.wakeup.is_thread and not waiter.tier.gate.backend.does_io
    has_news = waiter.has_news or waiter.phase is not SLEEPING
    return is_local and not has_news and threading.active_count() == 1 and gevent_hub() is None


def _log_if_long(scheduler: Scheduler, waiter: Waiter, answer: Answer | None) -> None:
    if not waiter.is_one_of_several and (long_wait := scheduler.newly_long_wait(waiter, answer)):
        limit, wait = long_wait
        how_long = f"about {timedelta(seconds=wait // SECOND)}" if wait else "over a minute so far"
        message = "a call to limiter %r is waiting for limit %r: %s; max_wait= would bound that"
        _log.warning(message, limit.namespace, limit.name, how_long)


def _is_out_of_reach(waiter: Waiter, answer: Answer, answered_at: int) -> bool:
    if answer.allowed:
        return False
    if answer.turn is None:
        return True  # `on_outage` has refused it.
    time_left = waiter.time_left(answered_at)
    return time_left <= 0 or answer.known_wait > time_left
