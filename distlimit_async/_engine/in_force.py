"""Sends calls under the amounts that are in force, which overrides and scales may have changed.

A call goes with what this process last heard of the records. If the store has others it does
nothing and says so, and the call goes again. So a steady call takes one round trip.
"""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from distlimit_async._core.amounts import amounts_at
from distlimit_async._core.cache import Cache
from distlimit_async._core.changes import Change, Fetch, Result
from distlimit_async._core.clock import Clock
from distlimit_async._core.records import LIMITER, OF_THE_LIMITER, Factor, Outdated, RecordUnread
from distlimit_async._engine.tier import Tier
from distlimit_async._engine.tiers import Tiers
from distlimit_async.backends.background import started
from distlimit_async.calls import PLAIN, Answer, Basis, Call, Choice, Keys, Terms, Turn, Verdict
from distlimit_async.errors import BackendUnavailable
from distlimit_async.units import ENDLESS, FOREVER, MINUTE, NEVER, SECOND

Scales = tuple[tuple[str, Factor], ...]

_GOOD_FOR = SECOND  # the limiter's record, before a call compares it again
_GOOD_FOR_A_WAITER = SECOND // 4
_MOST_PERIODS = 16_384
_PERIODS_KEPT_FOR = MINUTE  # Each change of an amount makes new ones, and leaves the old unused.
_MOST_OFFERS = 3  # of this process's secret, by one call


@dataclass(slots=True, eq=False)
class Period(Basis):
    """A stretch of time, up to `until`, in which some keys' amounts stay as `tier` has them."""

    tier: Tier = field(kw_only=True)
    own_tier: Tier = field(kw_only=True)  # the caller's
    scales: Scales = field(kw_only=True)


@dataclass(slots=True, eq=False)
class Option(Choice):
    tier: Tier = field(kw_only=True)  # the caller's


def tier_behind(call: Call, own_tier: Tier) -> Tier:
    """The tier that the call was last sent under."""
    return call.basis.tier if type(call.basis) is Period else own_tier


class InForce:
    """One for each engine."""

    def __init__(self, tiers: Tiers, clock: Clock) -> None:
        self.tiers, self._steady = tiers, clock.steady
        self._periods: Cache[Period] = Cache(_MOST_PERIODS)
        self._periods_since = self._steady()

    def known(self, tier: Tier, keys: Keys) -> Period:
        """The amounts of these keys, as far as this process has heard."""
        overrides = tier.register.overrides
        return self.under(tier, tuple([overrides.get(key, "") for key in keys]))

    def under(self, tier: Tier, overrides: tuple[str, ...]) -> Period:
        """The amounts of keys that have these records, one for each limit."""
        period = self._period(tier, overrides, tier.register.scales, 0)
        while period.until < ENDLESS and period.until <= tier.register.now():
            period = self._after(period)
        return period

    def from_now_on(self, period: Period) -> Iterator[Period]:
        """This period, and each that follows it."""
        yield period
        while period.until < ENDLESS:
            yield (period := self._after(period))

    def check_size(self, period: Period, call: Call) -> None:
        """Raise `CostTooLarge` unless the call can fit at some time."""
        policies = (each.tier.policy for each in self.from_now_on(period))
        if all(each.too_small_for(each.cut_to_size(call.costs)) for each in policies):
            raise period.tier.policy.cost_too_large(call.costs)

    async def ask(
        self, tier: Tier, call: Call, write: bool = True, signs: bool = False, in_turn: bool = False
    ) -> Answer:
        """`Gate.ask`. With `signs`, the store also learns the secret of the call's ticket."""
        register, offers = tier.register, _MOST_OFFERS * signs
        while True:
            now = self._steady()
            if call.choices:
                call.choices = [*self._prepared(cast(Sequence[Option], call.choices))]
            is_offer = offers > 0 and now >= register.offer_at
            is_due = now - register.checked_at >= (_GOOD_FOR_A_WAITER if in_turn else _GOOD_FOR)
            try:
                if is_offer or is_due:
                    period = self.known(tier, call.keys)
                    return await self._ask_and_compare(period, call, write, in_turn, is_offer)
                overrides = register.overrides
                is_changed = register.scales or (overrides and overrides.keys() & call.keys)
                if is_changed or call.is_oversized:
                    return await self._ask_in(self.known(tier, call.keys), call, write, in_turn)
                call.basis = PLAIN
                return await tier.gate.ask(call, write, in_turn)
            except Outdated as news:
                register.learn(news, asked_at=now)
                offers -= 1
            except RecordUnread:
                register.checked_at, offers = self._steady(), 0

    async def adjust(
        self, tier: Tier, changes: Sequence[Change[Result]]
    ) -> tuple[Tier, list[Result]]:
        """Make changes, at most one for each limit. Give the tier in force, and their results."""
        if not (changes and tier.gate.backend.may_have_records):
            return tier, await tier.gate.counts.adjust(changes) if changes else []
        register = tier.register
        while True:
            period, now = self.known(tier, _keys_of(tier, changes)), self._steady()
            if now - register.checked_at >= _GOOD_FOR:
                period = replace(period, record=register.text)
            try:
                results = await self._adjust_in(period, changes)
            except Outdated as news:
                register.learn(news, asked_at=now)
            except RecordUnread:
                register.checked_at = self._steady()
            else:
                register.confirm(period, asked_at=now)
                return period.tier, results

    async def count(
        self, tier: Tier, changes: Sequence[Change[Result]]
    ) -> tuple[Tier, list[Result]]:
        """Charge or refund. In an outage that calls go ahead in, there are no results."""
        try:
            return await self.adjust(tier, changes)
        except BackendUnavailable:
            tier = self.known(tier, _keys_of(tier, changes)).tier
            if not await tier.gate.count_in_outage(changes):
                raise
            return tier, []

    async def refresh(self, tier: Tier) -> None:
        """Read the limiter's record."""
        asked_at = self._steady()
        ((now, text),) = await tier.gate.counts.adjust([Fetch(0, LIMITER, OF_THE_LIMITER)])
        tier.register.learn(Outdated(now, text, {}), asked_at)

    async def review(self, call: Call, answer: Answer) -> Answer:
        """The answer of a choice that was tried along with another, as `ask` would give it."""
        period = cast(Period, call.basis)
        if answer.allowed or period.until == ENDLESS:
            return answer
        return await self._as_amounts_change(period, call, answer)

    def _prepared(self, options: Sequence[Option]) -> Iterator[Option]:
        """Those that can be tried in one step, under the amounts that are known."""
        for option in options:
            period = option.call.basis = self.known(option.tier, option.call.keys)
            if period.tier.policy.too_small_for(option.call.costs):
                return
            option.counts, option.answer = period.tier.gate.counts, None
            yield option

    async def _ask_and_compare(
        self, period: Period, call: Call, write: bool, in_turn: bool, is_offer: bool
    ) -> Answer:
        register, asked_at = period.own_tier.register, self._steady()
        if period.tier.gate.backend.may_have_records:
            offer, lasts = register.offer() if is_offer else ("", 0)
            period = replace(period, record=register.text, offer=offer, offer_lasts=lasts)
        answer = await self._ask_in(period, call, write, in_turn)
        try:
            if not (answer.degraded or answer.remembered):
                register.confirm(period, asked_at)
            return answer
        except BaseException:  # An interrupt, such as Ctrl-C, must not leave it charged.
            period.tier.gate.undo(call, answer)
            raise

    async def _ask_in(self, period: Period, call: Call, write: bool, in_turn: bool) -> Answer:
        tier, call.basis = period.tier, period
        if tier.policy.too_small_for(call.costs):
            answer = await self._ask_if_cut_to_size(period, call, write, in_turn)
        else:
            answer = await tier.gate.ask(call, write, in_turn)
        if period.until == ENDLESS or answer.allowed:
            return answer
        try:
            return await self._as_amounts_change(period, call, answer)
        except BaseException:
            tier.gate.undo(call, answer)  # which withdraws its claim
            raise

    async def _ask_if_cut_to_size(
        self, period: Period, call: Call, write: bool, in_turn: bool
    ) -> Answer:
        """An estimate is cut to what the limit holds. Any other cost is denied, or is an error."""
        policy, gate = period.tier.policy, period.tier.gate
        costs = policy.cut_to_size(call.costs)
        if not (too_small := policy.too_small_for(costs)):
            estimate, call.costs = call.costs, costs
            try:
                return await gate.ask(call, write, in_turn)
            except (Outdated, RecordUnread):
                call.costs = estimate
                raise
        rest = tuple(0 if index in too_small else cost for index, cost in enumerate(costs))
        seen = await gate.ask(replace(call, costs=rest), write=False)  # The amounts may be others.
        self.check_size(period, call)
        statuses = [
            replace(status, wait=NEVER) if index in too_small else status
            for index, status in enumerate(seen.statuses)
        ]
        turn = Turn([None] * len(rest), NEVER, too_small[0], SECOND) if call.terms.waits else None
        return Verdict(statuses, False, seen.blocked, turn, degraded=seen.degraded)

    async def _as_amounts_change(self, period: Period, call: Call, denial: Answer) -> Answer:
        """The denial, with its true wait if that is longer than its amounts hold."""
        now, statuses = period.tier.register.now(), denial.statuses
        waits = [each.wait for each in statuses]
        time_left = starts_in = max(period.until - now, 1)
        if max(waits) < time_left or (denial.degraded and max(waits) < FOREVER):
            return denial
        for later in self.from_now_on(self._after(period)):
            own_waits = await self._waits_in(later, call, denial.degraded)
            waits = [
                max(own, starts_in if wait >= starts_in else 0)
                for wait, own in zip(waits, own_waits, strict=True)
            ]
            if max(waits) < (starts_in := later.until - now):
                break
        verdict = denial.as_verdict()
        verdict.statuses = [
            replace(each, wait=wait) for each, wait in zip(statuses, waits, strict=True)
        ]
        if call.terms.waits:  # It sleeps even if the store thought its turn too far for a claim.
            turn = denial.turn or Turn([None] * len(waits), time_left, renew_in=SECOND)
            claim = turn.claim or call.terms.claim
            verdict.turn = turn._replace(delay=min(turn.delay, time_left), claim=claim)
        return verdict

    @staticmethod
    async def _waits_in(later: Period, call: Call, is_outage: bool) -> list[int]:
        """For each limit, how long from now the call would wait under a later period's amounts."""
        policy = later.tier.policy
        costs = policy.cut_to_size(call.costs)
        never = {*policy.too_small_for(costs), *(i for i in policy.suspended if costs[i])}
        if never or is_outage:
            return [NEVER if index in never else 0 for index in range(len(costs))]
        terms = Terms(call.terms.priority, call.terms.owner, ahead=call.terms.ahead)
        estimate = await later.tier.gate.ask(Call(call.keys, costs, terms), write=False)
        return [each.wait for each in estimate.statuses]

    async def _adjust_in(self, period: Period, changes: Sequence[Change[Result]]) -> list[Result]:
        counts = period.tier.gate.counts
        reply: Awaitable[list[Result]] = counts.adjust(changes, period)
        if not counts.suspends:
            return await reply
        sent = asyncio.ensure_future(reply)
        try:
            return await asyncio.shield(sent)
        except asyncio.CancelledError:  # The changes are to be made all the same.
            sent.add_done_callback(partial(self._again_if_outdated, period.own_tier, changes))
            raise

    def _again_if_outdated(
        self, tier: Tier, changes: Sequence[Change[Any]], sent: asyncio.Future[Any]
    ) -> None:
        if not sent.cancelled() and isinstance(sent.exception(), Outdated | RecordUnread):
            again = started(partial(self.adjust, tier, changes))
            _unawaited.add(again)
            again.add_done_callback(_finished)

    def _after(self, period: Period) -> Period:
        return self._period(period.own_tier, period.overrides, period.scales, period.until)

    def _period(self, tier: Tier, overrides: tuple[str, ...], scales: Scales, start: int) -> Period:
        identity = tier, overrides, scales, start
        if known := self._periods.get(identity):
            return known
        if (now := self._steady()) - self._periods_since > _PERIODS_KEPT_FOR:
            self._periods, self._periods_since = Cache(_MOST_PERIODS), now
        amounts, until = amounts_at(start, tier.policy, overrides, dict(scales))
        in_force = self.tiers.with_amounts(tier, amounts) if amounts else tier
        period = Period(overrides, until, tier=in_force, own_tier=tier, scales=scales)
        return self._periods.add(identity, period)


_unawaited: set[asyncio.Future[Any]] = set()  # A loop keeps only weak references to its tasks.


def _finished(task: asyncio.Future[Any]) -> None:
    _unawaited.discard(task)
    if not task.cancelled():
        task.exception()  # Nobody is left to hear of it.


def _keys_of(tier: Tier, changes: Sequence[Change[Any]]) -> Keys:
    """A limit that has no change gets a key that has no override."""
    keys = {change.index: change.key for change in changes}
    return tuple(keys.get(index, LIMITER) for index in range(len(tier.policy.limits)))
