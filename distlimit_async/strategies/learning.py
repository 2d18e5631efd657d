"""How a rate is learned from refusals. learned_rate.lua has the twin of this rule.

Nobody reports a call that got through, so the rule goes by admissions less refusals.

1. The rate rises with each call that it has held up: quickly at first, and after an overload
   slowly and then ever faster.
2. A stray refusal trims the rate. It takes a run of them to make an *overload*.
3. In an overload the way is *shut*. Only a probe goes now and then, ever more rarely.
4. Once a probe has not been refused, the rate starts again just under what has lately got
   through. It regrows more slowly the longer the way was shut.

To go on cutting while the way is shut, as TCP does, would waste most of a one-minute window.
Times are in microseconds. Floats are only added, multiplied and divided, so the twins agree.
"""

from dataclasses import dataclass
from math import ceil, floor
from typing import NamedTuple

from distlimit_async.units import CENTURY, DAY, MAX_USED, MILLISECOND, MINUTE, SECOND

CALL = 1_000_000  # A rate is in millionths of a call for each period.
KEPT_FOR = DAY  # after the next call could have gone

FASTEST, MOST_AT_ONCE = 0.2, 0.1  # growth: for each second, and for one call
REGROWTH = 0.05  # roughly, over the first `patience` after an overload
TRIM, CUT = 0.98, 0.9  # for a stray refusal, and for an overload
MARGIN, DEEPEST = 0.95, 0.05  # under what has got through; and of the rate before, at the least
FULL_TRUST, DISTRUST = 120, 40  # Each admission adds 1, and each refusal takes the latter away.
TRUSTED_FOR = 200 * MILLISECOND  # Fast calls meet more runs of stray refusals, so earn more trust.
LEAST_PATIENCE, MOST_PATIENCE = 20 * SECOND, 3 * MINUTE
LEAST_PAUSE, LONGEST_PAUSE = 20 * MILLISECOND, MINUTE  # before a probe
LEEWAY = 150 * MILLISECOND  # for a probe's refusal, since the next call may be booked ahead
MEMORY = 45 * SECOND  # of what has got through
KEPT_CALLS = 20  # of that, after a brief overload
CALM = 3 * SECOND  # An overload after so long with none cuts only as deep as it is long.


class Bounds(NamedTuple):
    initial: int
    least: int
    most: int
    span: int


@dataclass(slots=True)
class Pace:
    """What is known of one key."""

    free_at: int  # when the next call may go
    rate: int  # 0 on a fresh key
    passed: int  # the cost that has lately been admitted and not refused
    busy: int  # the time that those admissions took at their rates, and any for which it was shut
    age: int  # the same of the admissions since the last overload
    trust: int
    patience: int  # 0 until the first overload
    trimmed_at: int
    shut_for: int  # 0 while the way is open
    lag: int  # from an admission to its refusal
    era: int  # how often the way has reopened
    probe_at: int  # when the probe went that has yet to be refused; or 0


class Refusal(NamedTuple):
    cost: int
    admitted_at: int
    then: Pace  # as its admission left it
    retry_after: int  # 0 if it named no time


def rate_of(pace: Pace, bounds: Bounds) -> int:
    return min(max(pace.rate or bounds.initial, bounds.least), bounds.most)


def time_for(cost: int, rate: int, bounds: Bounds) -> int:
    return ceil(min(float(cost) * bounds.span * CALL / rate, CENTURY))


def admit(pace: Pace, now: int, cost: int, bounds: Bounds) -> None:
    if pace.probe_at:
        _reopen(pace, bounds)
    rate = rate_of(pace, bounds)
    step = time_for(cost, rate, bounds)
    if pace.shut_for:  # The next call waits to hear what became of this one.
        pace.probe_at, step = now, max(step, floor(1.25 * pace.lag) + LEEWAY)
    else:
        if pace.rate and 4 * (now - pace.free_at) <= step:  # The rate has held it up.
            rate = min(rate + ceil(rate * min(_growth(pace) * step, MOST_AT_ONCE)), bounds.most)
        if pace.busy > max(MEMORY, 50 * step):  # An eighth is forgotten.
            pace.passed, pace.busy = pace.passed - pace.passed // 8, pace.busy - pace.busy // 8
        pace.passed, pace.busy = min(pace.passed + cost, MAX_USED), min(pace.busy + step, CENTURY)
        pace.age = min(pace.age + step, CENTURY)
        pace.trust = min(pace.trust + 1, max(FULL_TRUST, TRUSTED_FOR // max(step, MILLISECOND)))
    pace.rate, pace.free_at = rate, min(max(pace.free_at, now) + step, now + CENTURY - KEPT_FOR)


def refuse(pace: Pace, now: int, refusal: Refusal, bounds: Bounds) -> None:
    rate = rate_of(pace, bounds)
    if refusal.retry_after:
        pace.free_at = max(pace.free_at, now + refusal.retry_after)
    if refusal.then.era != pace.era:
        return  # Its overload is over.
    if refusal.then.probe_at == pace.probe_at > 0:
        return _shut(pace, now, refusal, max(pace.shut_for // 2, time_for(1, rate, bounds)))
    pace.passed = max(pace.passed - refusal.cost, 0)
    if pace.shut_for:
        return  # It was on its way as the overload began.
    if pace.trust < DISTRUST or refusal.retry_after:
        pace.rate, pace.trust = ceil(rate * CUT), 0
        return _shut(pace, now, refusal, 0)
    pace.trust -= DISTRUST
    if refusal.admitted_at > pace.trimmed_at + SECOND:
        pace.rate, pace.trimmed_at = ceil(rate * TRIM), now


def _growth(pace: Pace) -> float:
    """For each microsecond."""
    if not pace.patience:
        return FASTEST / SECOND
    age = pace.age / pace.patience
    return min(REGROWTH / pace.patience * (1 + 2 * age * age * age), FASTEST / SECOND)


def _shut(pace: Pace, now: int, refusal: Refusal, pause: int) -> None:
    lag = now - refusal.admitted_at
    pause = max(min(pause, LONGEST_PAUSE), LEAST_PAUSE, refusal.retry_after)
    pace.free_at, pace.probe_at = max(pace.free_at, now + pause), 0
    pace.shut_for = min(pace.shut_for + (lag if pace.shut_for else 0) + pause, CENTURY)
    pace.lag = min(lag, LONGEST_PAUSE)


def _reopen(pace: Pace, bounds: Bounds) -> None:
    rate, pace.busy = rate_of(pace, bounds), min(pace.busy + pace.shut_for, CENTURY)
    through = float(pace.passed) * bounds.span * CALL / pace.busy
    lowest = rate * (CALM / (CALM + pace.shut_for) if pace.age > CALM else DEEPEST)
    pace.rate = ceil(min(rate, max(through * MARGIN, lowest)))
    kept = time_for(KEPT_CALLS, pace.rate, bounds)
    if pace.age > CALM and pace.shut_for < SECOND and pace.busy > kept:
        # The other side has a short memory, so the slow calls before tell little of its limit.
        pace.passed, pace.busy = floor(float(pace.passed) * kept / pace.busy), kept
    remembered = min(max(floor(pace.patience * 0.75), 10 * pace.shut_for), MOST_PATIENCE)
    pace.patience = max(remembered, LEAST_PATIENCE, time_for(50, rate_of(pace, bounds), bounds))
    pace.age, pace.shut_for, pace.probe_at, pace.era = 0, 0, 0, pace.era + 1
