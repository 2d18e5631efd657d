"""Bringing what a call was charged to its real total, however often that is tried."""

import logging
from collections.abc import Mapping
from operator import attrgetter

from distlimit_async._core.account import Account, Debit, Step, as_numbers
from distlimit_async._core.changes import Read
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.memory.backend import MemoryCounts
from distlimit_async.calls import Answer, Call, Receipt
from distlimit_async.errors import BackendUnavailable, has_not_run

_change_of = attrgetter("change")
_log = logging.getLogger("distlimit_async")


class Settlement:
    """A call's accounts with the backend and, under a `LocalFallback`, with that.

    What the backend was never charged because of an outage stays uncharged there. The fallback
    counts whatever of the total the backend does not.
    """

    __slots__ = (
        *("_answer", "_call", "_calls", "_local", "_shared", "_tier", "_totals"),
        *("in_doubt", "in_flight"),
    )

    def __init__(self, tier: Tier, call: Call, answer: Answer) -> None:
        self._tier, self._call, self._answer = tier, call, answer
        # All three are by the limit's index.
        self._totals: dict[int, int] = {}
        self._shared: dict[int, Account] = {}
        self._local: dict[int, Account] = {}
        self._calls = 0  # to `settle`, so far
        self.in_flight = 0  # how many calls are waiting for the backend
        self.in_doubt = False  # a reply was lost, so what the backend holds is unknown for good

    async def settle(self, totals: Mapping[int, int]) -> bool:
        """Return whether the totals are known to be stored."""
        self._totals.update(totals)
        self._calls += 1
        gate, seen = self._tier.gate, None
        try:
            # Another call may change the totals while this one waits, and then it looks again.
            while seen != self._calls and (steps := self._next_steps()):
                seen = self._calls
                self.in_flight += 1
                try:
                    receipts = await gate.counts.adjust([*map(_change_of, steps)])
                except Exception as error:
                    self._failed(steps, error)
                    raise
                finally:
                    self.in_flight -= 1
                if any(receipts):
                    self._commit(steps, receipts)
            if self.in_flight:  # Another call has sent the steps. A read is answered after them.
                await gate.counts.adjust([Read(0, self._call.keys[0])])
            return not self.in_doubt and not self.in_flight
        except BackendUnavailable as outage:
            _log.warning("could not settle a call to %r: %s", self._tier.reporter.name, outage)
            return False
        finally:
            if gate.fallback:
                self._settle_locally(gate.fallback)

    def debits_for_ticket(self, index: int) -> list[int]:
        """One limit's debits so far. What an outage let through has no receipt."""
        debits = self._account(self._shared, index).debits
        if self._answer.degraded:
            debits = [Debit(self._call.costs[index], None), *debits]
        return as_numbers(debits, self._tier.policy.limits[index].strategy)

    def _next_steps(self) -> list[Step]:
        steps = []
        for index, total in self._totals.items():
            if self._answer.degraded:
                total = max(total - self._call.costs[index], 0)
            account = self._account(self._shared, index)
            if len(account.debits) > 1 and not self.in_flight:
                account.compact()
            steps += account.begin(total)
        return steps

    def _commit(self, steps: list[Step], receipts: list[Receipt | None]) -> None:
        for step, receipt in zip(steps, receipts, strict=True):
            if receipt is not None:
                index, key, cost = step.change.index, step.change.key, step.change.cost
                self._shared[index].commit(step, receipt)
                self._tier.reporter.charged(index, key, cost, receipt)

    def _failed(self, steps: list[Step], error: Exception) -> None:
        if has_not_run(error):
            for step in steps:
                self._shared[step.change.index].roll_back(step)
        else:
            self.in_doubt = True

    def _settle_locally(self, fallback: MemoryCounts) -> None:
        for index, total in self._totals.items():
            account = self._account(self._local, index)
            for step in account.begin(max(total - self._account(self._shared, index).held, 0)):
                (receipt,) = fallback.adjust_now([step.change])
                if receipt is not None:
                    account.commit(step, receipt)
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
