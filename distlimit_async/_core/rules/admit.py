"""Admission: a call is charged to all of its counts, or to none.

1. If the call fits every count, and none has a block, a booking or a queue, it is charged.
2. Otherwise it is judged on each count (standing.py), which gives its wait.
3. A wait that is within the call's horizon is booked: the call is charged as of that instant.
4. Any other wait is a denial, and a call that is willing to wait leaves a claim (claims.py).
"""

from collections.abc import Sequence
from typing import Any

from distlimit_async._core.changes import Change, Result, undoing
from distlimit_async._core.rules import claims
from distlimit_async._core.rules.adjust import Adjustment
from distlimit_async._core.rules.count import Count, StoredLimit, save_all
from distlimit_async._core.rules.standing import Standing
from distlimit_async._core.rules.transaction import Transaction
from distlimit_async.calls import Answer, Call, Limit, Receipt, Status, Terms, Turn, Verdict
from distlimit_async.strategies import State
from distlimit_async.strategies.base import LAPSE, STAMP


class Admitted(Answer):
    """A call that fitted outright."""

    __slots__ = ("charges", "limits")

    limits: Sequence[Limit]
    charges: list[tuple[State, int]]  # for each limit: its new state, and what remains

    @property
    def statuses(self) -> list[Status]:
        statuses = []
        for index, (state, remaining) in enumerate(self.charges):
            statuses.append(Status(self.limits[index], 0, remaining, state[LAPSE] - state[STAMP]))
        return statuses

    def receipt(self, index: int) -> Receipt:
        state, _ = self.charges[index]
        return state

    def scarcest(self) -> tuple[Limit, int]:
        (_, least), scarcest = self.charges[0], 0
        if len(self.charges) > 1:
            for index, (_, remaining) in enumerate(self.charges):
                if remaining < least:
                    scarcest, least = index, remaining
        return self.limits[scarcest], least


class Rules:
    """The verbs for one set of limits. The caller has sole use of the counts that a call names."""

    def __init__(self, limits: Sequence[Limit], transaction: Transaction) -> None:
        self._limits, self._transaction = limits, transaction
        self._stored = [StoredLimit(index, each, transaction) for index, each in enumerate(limits)]

    def take(self, call: Call, now: int) -> Answer:
        """Charge the call if it may go. This is step 1, whose twin is outright.lua."""
        keys, costs, charges = call.keys, call.costs, []
        for stored in self._stored:
            key, cost = keys[stored.index], costs[stored.index]
            if (
                not cost
                or key in stored.queues
                or key in stored.block_rows
                or key in stored.key_block_rows
            ):
                return self.judge(call, now, write=True)
            state = stored.states.get(key)
            if state is None or not state[STAMP] <= now < state[LAPSE]:
                at, state = stored.current(state, now)
                if at > now:
                    return self.judge(call, now, write=True)
            _, remaining = charge = stored.charger.charge(state, now, cost)
            if remaining < 0:
                return self._deny(call, now)
            charges.append(charge)

        answer = Admitted()
        answer.limits, answer.charges = self._limits, charges
        try:
            for stored in self._stored:
                key, (state, _) = keys[stored.index], charges[stored.index]
                if key in stored.states:
                    stored.states[key] = state
                else:
                    stored.counts.save(key, state)
        except BaseException:  # After an interrupt, such as Ctrl-C, no count stays charged.
            for stored, key, (state, _) in zip(self._stored, keys, charges, strict=True):
                stored.counts.save(key, state)
            self.adjust(undoing(call, answer), now)
            raise
        return answer

    def _deny(self, call: Call, now: int) -> Answer:
        """Deny quickly, as a flood needs, if the call is simply over a limit. Else judge it."""
        statuses, longest = [], 0
        for stored in () if call.terms.waits else self._stored:
            key = call.keys[stored.index]
            at, state = stored.current(stored.states.get(key), now)
            if (
                at > now
                or key in stored.queues
                or key in stored.block_rows
                or key in stored.key_block_rows
            ):
                return self.judge(call, now, write=True)
            wait, remaining = stored.strategy.check(state, now, call.costs[stored.index], 0)
            rate = stored.strategy.rate(state) if stored.strategy.is_learned else None
            statuses.append(Status(stored.limit, wait, remaining, state[LAPSE] - now, rate))
            longest = wait if wait > longest else longest
        return Verdict(statuses) if longest else self.judge(call, now, write=True)

    def judge(self, call: Call, now: int, write: bool) -> Answer:
        """Decide a call that has something in its way. Without `write`, change nothing."""
        terms, standings, statuses = call.terms, [], []
        wait, blocked = terms.elsewhere, False
        for stored in self._stored:
            count = Count(stored, call.keys[stored.index], now, terms.late)
            standings.append(each := Standing(count, call.costs[stored.index], terms))
            rate = stored.strategy.rate(count.state)
            statuses.append(Status(stored.limit, each.wait, each.remaining, each.reset, rate))
            wait, blocked = max(wait, each.wait), blocked or each.blocked_for > 0

        if wait and not _may_book(standings, wait, terms):
            for each in standings if write else ():
                claims.challenge(each, terms.horizon, self._transaction)
            turn = (
                claims.refuse(standings, terms, self._transaction, write) if terms.waits else None
            )
            return Verdict(statuses, allowed=False, blocked=blocked, turn=turn)

        for status in statuses:
            status.wait = 0
        if write:
            return self._admit(standings, statuses, terms, wait)
        turn = Turn([None] * len(standings), wait) if terms.waits else None
        return Verdict(statuses, allowed=True, turn=turn)

    def adjust(self, changes: Sequence[Change[Result]], now: int) -> list[Result]:
        """Make all of the changes, or none."""
        adjustment = Adjustment(self._stored, now, self._transaction)
        results: list[Any] = []  # The type of each change names that of its result.
        for change in changes:
            results.append(adjustment.make(change))
        save_all(adjustment.changed, adjustment.rows)
        return results

    def _admit(
        self, standings: Sequence[Standing], statuses: Sequence[Status], terms: Terms, lead: int
    ) -> Answer:
        """Charge a call that has been judged, as of `lead` from now."""
        receipts: list[Receipt | None] = []
        for each, status in zip(standings, statuses, strict=True):
            count = each.count
            if each.cost:
                if lead and count.stored.strategy.can_be_booked:
                    count.move_to(count.now + lead)
                    count.booked = True
                count.state, remaining = count.stored.charger.charge(
                    count.state, count.at, each.cost
                )
                status.remaining = max(remaining, 0)
                status.reset = max(count.state[LAPSE] - count.now - lead, 0)
            receipts.append(count.state if each.cost else None)

        tags = []
        for each in standings if terms.waits else ():
            tags.append(claims.serve(each, terms, lead))
            claims.wake_front(each.count, self._transaction)
        save_all([each.count for each in standings if each.cost or (tags and each.had_queue)])
        turn = Turn(tags, lead) if terms.waits else None
        return Verdict(statuses, allowed=True, turn=turn, receipts=receipts)


def _may_book(standings: Sequence[Standing], wait: int, terms: Terms) -> bool:
    """Whether a call that must wait this long may be charged now, as of then."""
    return (
        wait <= terms.horizon
        and not any(each.behind or each.blocked_for for each in standings)
        and (terms.book_on is None or standings[terms.book_on].wait == wait)
    )
