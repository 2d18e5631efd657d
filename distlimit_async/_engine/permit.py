"""An admitted call."""

import logging

from distlimit_async._core.changes import Change, Refuse
from distlimit_async._core.ticket import Ticket, write
from distlimit_async._engine import tickets
from distlimit_async._engine.floors import Floors
from distlimit_async._engine.settlement import Settlement
from distlimit_async._engine.slots import Slots
from distlimit_async._engine.tier import Tier
from distlimit_async.calls import Answer, Call, Cost
from distlimit_async.decision import Decision
from distlimit_async.errors import BackendUnavailable
from distlimit_async.units import DAY, SECOND, Duration, microseconds

_YEAR = 366 * DAY

_log = logging.getLogger("distlimit_async")


class Permit(Decision):
    """The decision that let an `acquire` through, with which to `settle` and `release` that call.

    Unlike a `Decision`, it equals only itself.
    """

    __slots__ = (
        "__weakref__",
        "_call",
        "_floors",
        "_is_refused",
        "_settlement",
        "_slots",
        "_tier",
        "_waited",
    )

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self, tier: Tier, call: Call, answer: Answer, waited: int, slots: Slots | None
    ) -> None:
        self._tier, self._call, self._answer, self._key = tier, call, answer, call.key
        self._waited, self._slots = waited, slots
        self._floors: Floors | None = None  # from its provider's reply
        # Most calls never settle. Once the ticket has been read, the store keeps the account.
        self._settlement: Settlement | Ticket | None = None

    @property
    def waited(self) -> float:
        """Seconds spent waiting for a turn."""
        return self._waited / SECOND

    @property
    def lost(self) -> bool:
        """Whether its slots may have been given to another call, since a lease was not renewed.

        The work is not cancelled: test this before a step that must not run beside others.
        """
        return self._slots is not None and self._slots.lost

    async def release(self) -> None:
        """Free the call's slots, if it has any. A rate is not refunded, and twice is harmless.

        It is safe in a cancelled task's `finally`. An outage is logged, not raised: the release
        is tried again in the background if it is known not to have run, and at worst the slots
        are free when their lease ends.
        """
        if self._slots is not None:
            await self._slots.release()

    async def refused(self, retry_after: Duration | None = None) -> None:
        """Say that the other side refused this call, so that a `LearnedRate` learns from that.

        Many refusals of one overload count once, whoever reports them. It is safe in a cancelled
        task's `finally`. An outage is logged, not raised.

        Args:
            retry_after: The seconds for which it asked callers to stay away, which the key then
                does. Where there is no `LearnedRate`, that is a `block`.

        Raises:
            TypeError, ValueError: `retry_after` is not a duration.
        """
        pause = 0 if retry_after is None else min(microseconds("retry_after", retry_after), _YEAR)
        tier, call, changes = self._tier, self._call, list[Change[None]]()
        if not tier.policy.learns:
            changes += tier.policy.blocks(call.key, pause) if pause else ()
        elif not hasattr(self, "_is_refused"):
            self._is_refused = True
            for index, limit in enumerate(tier.policy.limits):
                if limit.strategy.is_learned and (receipt := self._answer.receipt(index)):
                    changes.append(
                        Refuse(index, call.keys[index], call.costs[index], receipt, pause)
                    )
        try:
            if changes and (counts := tier.gate.counts_behind(self._answer)):
                await counts.adjust(changes)
        except BackendUnavailable as outage:
            _log.warning("could not report a refusal to %r: %s", tier.reporter.name, outage)

    @property
    def ticket(self) -> str:
        """Text with which any process can settle this call for 7 days: see `AsyncLimiter.settle`.

        It is safe in JSON and in a URL. It is signed, so it cannot be altered or forged; but it is
        not encrypted, and shows the call's keys.
        """
        if isinstance(account := self._account(), Settlement):
            account = tickets.issue(self._tier, self._call, self._answer, account)
            self._settlement = account
        return write(account, self._tier.register.secret_for_signing())

    async def settle(self, cost: Cost) -> bool:
        """Make `cost` the call's real total.

        More is charged now, fit or not. Less gives back only what of this very charge still
        counts. It is safe in a cancelled task's `finally`. An outage is logged, not raised, and
        to settle again afterwards never charges twice. A `refund` names no call, so it
        comes on top of this.

        Args:
            cost: The total, or totals by limit name. A limit that is left out keeps its cost.

        Returns:
            True once the total is stored; False if an outage kept that from being confirmed.
            After a lost reply it stays False, unless `ticket` had been read.

        Raises:
            TypeError: A cost is not a whole number.
            ValueError: A cost is out of range, or names no limit. Or `ticket` has been read, and
                has expired.
        """
        totals = self._tier.policy.totals(cost)
        if self._answer.shadowed:
            return True  # It was never charged.
        if isinstance(account := self._account(), Settlement):
            return await account.settle(totals, self._floors)
        is_stored = await tickets.settle(self._tier, account, totals)
        if self._floors:
            await self._floors.apply()
        return is_stored

    def _account(self) -> Settlement | Ticket:
        if self._settlement is None:
            self._settlement = Settlement(self._tier, self._call, self._answer)
        return self._settlement


def holds_slots(acquired: object) -> bool:
    """Whether there is something to release. A test double's `acquire` may return anything."""
    return isinstance(acquired, Permit) and acquired._slots is not None
