"""An admitted call, and the settling of its real cost."""

import logging

from distlimit_async.calls import RECEIPT, WIDTH, Answer, Call, Part
from distlimit_async.decision import Decision
from distlimit_async.errors import BackendUnavailable
from distlimit_async.outage import Gate
from distlimit_async.policy import Cost, Key, Policy
from distlimit_async.units import SECOND

_log = logging.getLogger("distlimit_async")


class Permit(Decision):
    """The decision that let an `acquire` through, with how long it waited."""

    __slots__ = ("_call", "_charges", "_totals")

    _charges: list[Part]  # oldest first, each with its receipt and what it still holds
    _totals: dict[str, int]

    def __init__(self, answer: Answer, call: tuple[Gate, Policy, Key, Cost, int]) -> None:
        """`call` ends with the time waited. It is unpacked only on demand: most never settle."""
        self._limits = call[0].limits(call[1].limits, answer) if answer[0] else call[1].limits
        self._answer = answer
        self._call = call

    @property
    def waited(self) -> float:
        """Seconds spent waiting for a turn."""
        return self._call[4] / SECOND

    async def settle(self, cost: Cost) -> None:
        """Make `cost` the call's real total.

        More is charged now, fit or not. Less gives back only what of this very charge still
        counts. It is safe in a cancelled task's `finally`, and an outage is logged, not raised.
        """
        gate, policy, key, asked, _ = self._call
        totals = policy.costs(cost)
        if self.shadowed:
            return  # it was never charged
        parts = policy.call(key, asked)
        if not hasattr(self, "_totals"):
            self._charges, self._totals = [], {part.limit.name: part.cost for part in parts}
            self._record(parts, self._answer)

        more, less = [], []
        for part in parts:
            name = part.limit.name
            change = totals.get(name, self._totals[name]) - self._totals[name]
            self._totals[name] += change
            if change > 0:
                more.append(part._replace(cost=change))
            less += self._release(name, -change)

        give_back = gate.settle_local(Call("settle", less))
        try:
            if more:
                gate.post(give_back)  # on its way before the first await, which may be cancelled
                self._record(more, await gate.run(Call("charge", more)))
            elif give_back:
                await gate.backend.run(give_back)
        except BackendUnavailable as outage:
            _log.warning("could not settle a call to %r: %s", parts[0].limit.namespace, outage)

    def _record(self, parts: list[Part], answer: Answer) -> None:
        for part, receipt in zip(parts, answer[RECEIPT::WIDTH], strict=True):
            self._charges.append(part._replace(receipt=receipt, held=part.cost))

    def _release(self, name: str, amount: int) -> list[Part]:
        """Take `amount` off one limit's charges, newest first. Return the parts to give back."""
        released = []
        for index, charge in reversed(list(enumerate(self._charges))):
            if charge.limit.name == name and (share := min(amount, charge.held)) > 0:
                released.append(charge._replace(cost=share))
                self._charges[index] = charge._replace(held=charge.held - share)
                amount -= share
        return released
