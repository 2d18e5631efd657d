"""Bringing what a call was charged to its real total, however often that is tried."""

import logging
from asyncio import CancelledError, Future
from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from distlimit_async._core.account import Account, Debit, Step, as_numbers
from distlimit_async._core.changes import Change, GiveBack
from distlimit_async._engine.floors import Floors
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.background import started
from distlimit_async.backends.memory.backend import MemoryCounts
from distlimit_async.calls import Answer, Call
from distlimit_async.errors import BackendUnavailable, has_not_run

Outcome = Future[BaseException | None]  # of the request that has a caller's totals

_change_of = attrgetter("change")
_log = logging.getLogger("distlimit_async")


class Settlement:
    """A call's accounts with the backend and, under a `LocalFallback`, with that.

    One request is on its way at a time, and the totals that come meanwhile share the next. Its
    result is entered whether or not its caller still waits, so a cancellation loses no receipt.

    What the backend was never charged because of an outage stays uncharged there. The fallback
    counts whatever of the total the backend does not.
    """

    __slots__ = (
        *("_answer", "_call", "_callers", "_floors", "_local", "_shared", "_tier", "_totals"),
        *("in_doubt", "in_flight"),
    )

    def __init__(self, tier: Tier, call: Call, answer: Answer) -> None:
        self._tier, self._call, self._answer = tier, call, answer
        # All three are by the limit's index.
        self._totals: dict[int, int] = {}
        self._shared: dict[int, Account] = {}
        self._local: dict[int, Account] = {}
        self._callers: list[Outcome] = []  # whose totals have not been sent yet
        self._floors: Floors | None = None
        self.in_flight = False
        self.in_doubt = False  # a reply was lost, so what the backend holds is unknown for good

    async def settle(self, totals: Mapping[int, int], floors: Floors | None = None) -> bool:
        """Return whether the totals are known to be stored.

        The floors go in the same step, so that no waiter takes what the provider does not have.
        """
        self._floors = floors
        self._totals.update(totals)
        counts = self._tier.gate.counts
        steps = [] if self.in_flight else self._next_steps()
        error: BaseException | None = None
        if self.in_flight or (counts.suspends and any(map(_brings_receipt, steps))):
            outcome: Outcome = Future()
            self._callers.append(outcome)
            if not self.in_flight:
                self._send(steps)
            error = await outcome
        else:  # No cancellation can lose a receipt, so the caller awaits the reply itself.
            self.in_flight, results = True, []
            try:
                results = await counts.adjust(self._changes(steps)) if steps else []
            except BaseException as failure:
                error = failure
            self._enter(steps, results, None if isinstance(error, CancelledError) else error)
        if isinstance(error, BackendUnavailable):
            _log.warning("could not settle a call to %r: %s", self._tier.reporter.name, error)
        elif error is not None:
            raise error
        return error is None and not self.in_doubt

    def debits_for_ticket(self, index: int) -> list[int]:
        """One limit's debits so far. What an outage let through has no receipt."""
        debits = self._account(self._shared, index).debits
        if self._answer.degraded:
            debits = [Debit(self._call.costs[index], None), *debits]
        return as_numbers(debits, self._tier.policy.limits[index].strategy)

    def _send(self, steps: list[Step]) -> None:
        """Make the steps on behalf of the callers so far."""
        callers, self._callers = self._callers, []
        if not steps:
            return _tell(callers, None)
        self.in_flight = True
        reply = started(partial(self._tier.gate.counts.adjust, self._changes(steps)))
        reply.add_done_callback(partial(self._answered, steps, callers))

    def _answered(
        self, steps: list[Step], callers: list[Outcome], reply: Future[list[Any]]
    ) -> None:
        error = CancelledError() if reply.cancelled() else reply.exception()  # as its loop ends
        _tell(callers, error)
        self._enter(steps, [] if error else reply.result(), error)

    def _changes(self, steps: list[Step]) -> list[Change[Any]]:
        return [*map(_change_of, steps), *(self._floors.changes if self._floors else ())]

    def _next_steps(self) -> list[Step]:
        steps = []
        for index, total in self._totals.items():
            if self._answer.degraded:
                total = max(total - self._call.costs[index], 0)
            account = self._account(self._shared, index)
            if len(account.debits) > 1:
                account.compact()
            steps += account.begin(total)
        return steps

    def _enter(self, steps: list[Step], results: list[Any], error: BaseException | None) -> None:
        """Enter the outcome of a request in the accounts, and send any totals that came since."""
        self.in_flight = False
        if error is not None and has_not_run(error):
            for step in steps:
                self._shared[step.change.index].roll_back(step)
        elif error is not None:
            self.in_doubt = True
        for step, result in zip(steps, results, strict=False):
            change = step.change
            self._shared[change.index].commit(step, result)
            if _brings_receipt(step):
                self._tier.reporter.charged(change.index, change.key, change.cost, result)
        if self._floors and (lowered := results[len(steps) :]):
            self._floors.enter(lowered)
        if fallback := self._tier.gate.fallback:
            self._settle_locally(fallback)
        if self._callers:
            self._send(self._next_steps())

    def _settle_locally(self, fallback: MemoryCounts) -> None:
        for index, total in self._totals.items():
            account = self._account(self._local, index)
            for step in account.begin(max(total - self._account(self._shared, index).held, 0)):
                account.commit(step, *fallback.adjust_now([step.change]))
            account.compact()

    def _account(self, accounts: dict[int, Account], index: int) -> Account:
        """Open it if need be. The call's first charge is in the store that admitted it."""
        if index not in accounts:
            call, answer, debits = self._call, self._answer, []
            if answer.degraded == (accounts is self._local):
                debits.append(Debit(call.costs[index], answer.receipt(index)))
            strategy = self._tier.policy.limits[index].strategy
            accounts[index] = Account(index, call.keys[index], strategy, debits)
        return accounts[index]


def _brings_receipt(step: Step) -> bool:
    return not isinstance(step.change, GiveBack)


def _tell(callers: list[Outcome], error: BaseException | None) -> None:
    for outcome in callers:
        if not outcome.done():
            outcome.set_result(error)
