"""The limiter's verbs. `Limiter` runs these too, so they use only what `BaseLimiter` has."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import closing

import anyio.lowlevel

from distlimit_async._api.adaptive import AdaptiveCost
from distlimit_async._api.base import BaseLimiter
from distlimit_async._api.context import AsyncContext
from distlimit_async._api.throttle import Async, P, Throttle
from distlimit_async._core.changes import Charge, Read, Refund, Reset
from distlimit_async._core.policy import Amounts
from distlimit_async._core.ticket import read as read_ticket
from distlimit_async._core.usage import Usage, usage_from
from distlimit_async._engine import choices, steering, survey, tickets
from distlimit_async._engine.choices import AnyOf
from distlimit_async._engine.in_force import tier_behind
from distlimit_async._engine.nesting import Form
from distlimit_async._engine.permit import Permit
from distlimit_async._engine.survey import Override, Scan, key_as_text
from distlimit_async._engine.terms import without_waiting
from distlimit_async.calls import Cost, Key
from distlimit_async.decision import Decision
from distlimit_async.units import CENTURY, Duration, microseconds


class AsyncLimiter(BaseLimiter, AsyncContext):
    """Decides, key by key, whether calls fit within one or more limits.

    Nothing ties it to an event loop, a thread or a process, so it can be made at module level.

    Args:
        limits: A strategy, a rate like `"100/minute"`, a list of those, or a mapping by name.
        backend: Where counts are kept; by default, in this process. The limiter never closes it.
        name: The namespace of the keys. Required with a backend.
        strategy: What a rate string becomes: any function of `(limit, period)`.
        max_wait: How long `acquire` and `throttle` may wait. 0 raises instead of waiting.
        max_waiters: How many calls of one priority and tenant may wait on a key, in this process.
        on_outage: What to do when the backend cannot answer: "raise", "allow", "deny", or a
            `LocalFallback`.
        shadow: Decide and count as usual, but let every call through at once.
        observers: Functions that are called with each event.
        warn_at: The share of capacity, or shares by limit name, at which observers get a
            `ThresholdCrossed`.

    Raises:
        TypeError, ValueError: An argument is not valid. The message gives the value and the rule.

    Example:
        limiter = AsyncLimiter("100/minute", RedisBackend("redis://localhost"), name="api")
        await limiter.acquire("user:42")  # waits for its turn
        if not await limiter.try_acquire("user:42"):  # never waits
            ...
    """

    async def try_acquire(
        self, key: Key | AnyOf = "", *, cost: Cost = 1, priority: int = 0
    ) -> Decision:
        """Charge the call if it fits now. This never waits for quota.

        Args:
            key: Whose quota to use, such as a user id; a key for each named limit; or an `AnyOf`.
            cost: How much to charge; or a cost for each named limit, which is otherwise 1.
            priority: From -100 to 100. The call passes waiters of a lower priority only.

        Returns:
            The decision, which is true if the call may go ahead.

        Raises:
            CostTooLarge: The cost is more than a limit holds.
            TypeError: The call would take a slot, which needs `acquire(max_wait=0)`.
            BackendUnavailable: There is an outage, and `on_outage` is "raise".

        Example:
            if not (decision := await limiter.try_acquire(user.id)):
                return f"Try again in {decision.retry_after} s"
        """
        engine, tier = self._engine, self._tier
        if isinstance(key, AnyOf):
            return await choices.decide(engine, self, key, cost, priority, write=True)
        call = tier.policy.call(key, cost, without_waiting(priority))
        if tier.policy.slot_limits:  # A decision cannot be released.
            tier.policy.refuse_slots("try_acquire", (i for i, n in enumerate(call.costs) if n))
        answer = await engine.ask(tier, call)
        try:
            return engine.decide(tier, call, answer)
        except BaseException:  # An interrupt, such as Ctrl-C, must not leave it charged.
            tier_behind(call, tier).gate.undo(call, answer)
            raise

    async def acquire(
        self,
        key: Key | AnyOf = "",
        *,
        cost: Cost = 1,
        max_wait: Duration | None = None,
        priority: int = 0,
        tenant: str | None = None,
        weight: float = 1,
    ) -> Permit:
        """Wait until the call fits, then charge it.

        A call that is cancelled while it waits, for its turn or for the backend, is not charged.
        In process, a call that fits at once need not yield to the event loop, so a cancellation
        that is already pending may take effect only at the caller's next `await`.

        Args:
            key: Whose quota to use, such as a user id; a key for each named limit; or an `AnyOf`.
            cost: How much to charge; or a cost for each named limit, which is otherwise 1.
            max_wait: The most seconds to wait. None uses the limiter's; 0 never waits.
            priority: From -100 to 100. A higher one goes first, in every process.
            tenant: Whom the call is for. Tenants that are waiting share the limit by weight.
            weight: The tenant's share, relative to the others of its priority.

        Returns:
            The permit, with which to `settle` the real cost or `release` any slots.

        Raises:
            RateLimitExceeded: It cannot fit within `max_wait`, which is raised as soon as that is
                clear; or `max_waiters` are waiting. Nothing was charged.
            CostTooLarge: The cost is more than a limit holds.
            Deadlock: The slots that it would wait for are held by its own caller.
            BackendUnavailable: There is an outage, and `on_outage` is "raise" or "deny".

        Example:
            permit = await llm.acquire("gpt", cost={"tokens": 4_000}, max_wait=30)
            await permit.settle({"tokens": 1_250})
        """
        engine, tier = self._engine, self._tier
        if isinstance(key, AnyOf):
            return await choices.acquire(
                engine, self, key, cost, (max_wait, priority, tenant, weight)
            )
        terms = engine.terms.read(tier.policy, key, max_wait, priority, tenant, weight)
        acquire = engine.acquire_slots if tier.policy.slot_limits else engine.acquire
        return await acquire(self, tier, tier.policy.call(key, cost, terms, tenant), cost)

    async def peek(self, key: Key | AnyOf = "", *, cost: Cost = 1, priority: int = 0) -> Decision:
        """Say what `try_acquire` would. Nothing is charged, so `remaining` is what is there.

        Args:
            key: Whose quota to use, such as a user id; a key for each named limit; or an `AnyOf`.
            cost: The cost to ask about; or a cost for each named limit, which is otherwise 1.
            priority: From -100 to 100. Waiters of a lower priority are not in the call's way.

        Raises:
            CostTooLarge: The cost is more than a limit holds.
            BackendUnavailable: There is an outage, and `on_outage` is "raise".
        """
        engine, tier = self._engine, self._tier
        if isinstance(key, AnyOf):
            return await choices.decide(engine, self, key, cost, priority, write=False)
        call = tier.policy.call(key, cost, without_waiting(priority))
        answer = await engine.ask(tier, call, write=False)
        return engine.decide(tier, call, answer, is_peek=True)

    def throttle(
        self,
        key: Key | AnyOf | Callable[..., Key | AnyOf] = "",
        *,
        cost: Cost | Callable[..., Cost] | AdaptiveCost = 1,
        max_wait: Duration | None = None,
        priority: int | Callable[..., int] = 0,
        tenant: str | Callable[..., str | None] | None = None,
        weight: float | Callable[..., float] = 1,
    ) -> Throttle:
        """`acquire` as an async context manager, or as a decorator.

        Leaving releases any slots, and never refunds a rate. One inside another, in the same task,
        uses the slots that it is in. In a decorator, each argument but `max_wait` may be a function
        of the call's arguments. An async generator is charged at its first item, and holds its
        slots until it ends or is closed.

        Args:
            key: Whose quota to use, such as a user id; a key for each named limit; or an `AnyOf`.
            cost: How much to charge, a cost for each named limit, or an `AdaptiveCost`.
            max_wait: The most seconds to wait. None uses the limiter's; 0 never waits.
            priority: From -100 to 100. A higher one goes first, in every process.
            tenant: Whom the call is for. Tenants that are waiting share the limit by weight.
            weight: The tenant's share, relative to the others of its priority.

        Raises:
            TypeError: It decorates a plain function, which needs a `Limiter`.
            LimiterError: On entry, whatever `acquire` raises. The body is then not run.

        Example:
            async with limiter.throttle("user:42", cost=5) as permit:
                ...

            @limiter.throttle(lambda user, text: user.id, tenant=lambda user, text: user.org)
            async def translate(user, text): ...
        """
        return Throttle(self, key, cost, max_wait, priority, tenant, weight)

    def _acquire_on_entry(self) -> Awaitable[Permit]:
        return self._for_a(Form.STATEMENT, self.acquire)()

    def __call__(self, function: Callable[P, Async]) -> Callable[P, Async]:
        return self.throttle()(function)

    async def charge(self, key: Key = "", *, cost: Cost) -> None:
        """Charge whether or not it fits: a penalty, or a cost known afterwards. It may overdraw.

        Args:
            key: Whom to charge; or a key for any of the named limits, which leaves out the others.
            cost: How much; or a cost for any of the named limits.

        Raises:
            TypeError: It would charge slots, which only a permit can hold.
            BackendUnavailable: There is an outage, and `on_outage` is "raise" or "deny".
        """
        tier = self._tier
        charges = [Charge(*each) for each in tier.policy.adjustments("charge", key, cost)]
        tier, receipts = await self._engine.in_force.count(tier, charges)
        for charge, receipt in zip(charges, receipts, strict=False):
            tier.reporter.charged(charge.index, charge.key, charge.cost, receipt, key)

    async def refund(self, key: Key = "", *, cost: Cost) -> None:
        """Give back the most recent usage, never beyond a fresh key.

        To give back one particular call, `settle` its permit at 0 instead.

        Args:
            key: Whom to refund; or a key for any of the named limits, which leaves out the others.
            cost: How much; or a cost for any of the named limits.

        Raises:
            TypeError: It would refund slots, which only their permit can release.
            BackendUnavailable: There is an outage, and `on_outage` is "raise" or "deny".
        """
        tier = self._tier
        refunds = [Refund(*each) for each in tier.policy.adjustments("refund", key, cost)]
        await self._engine.in_force.count(tier, refunds)

    async def settle(self, ticket: str, cost: Cost) -> bool:
        """Make `cost` the real total of the ticket's call, by the rules of `Permit.settle`.

        A repeat of the same total changes nothing, whoever sends it, so it is always safe to try
        again.

        Args:
            ticket: What `permit.ticket` gave, in any process, on this limiter or one of its tiers.
            cost: The total, or totals by limit name. A limit that is left out keeps its cost.

        Returns:
            True once the total is stored; False if an outage kept that from being confirmed.

        Raises:
            ValueError: The ticket has been altered, is over 7 days old, or is another limiter's or
                another store's. Or a full `MemoryBackend` has had to forget an earlier
                settlement of it.
        """
        tier, issued = self._tier, read_ticket(ticket)
        totals = tickets.checked_totals(tier, issued, cost)
        if not await tickets.verify(tier, issued, self._engine.in_force):
            return False
        if amounts := tickets.changed_amounts(tier.policy, issued):
            tier = self._engine.tiers.with_amounts(tier, amounts)
        return await tickets.settle(tier, issued, totals)

    async def usage(self, key: Key = "") -> Mapping[str, Usage]:
        """What the key has used of each limit, by name, whatever blocks and waiters there are.

        Args:
            key: Whose usage; or a key for any of the named limits, which leaves out the others.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.
        """
        tier, by_name = self._tier, {}
        reads = [Read(*each) for each in tier.policy.named_keys(key).items()]
        tier, readings = await self._engine.in_force.adjust(tier, reads)
        for read, reading in zip(reads, readings, strict=True):
            limit = tier.policy.limits[read.index]
            by_name[limit.name] = usage_from(reading, limit.strategy)
        return by_name

    async def reset(self, key: Key = "") -> None:
        """Forget the key's usage, and free its slots. A block or an override stays.

        Args:
            key: Whose usage; or a key for any of the named limits, which leaves out the others.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.
        """
        tier = self._tier
        await tier.gate.administer([Reset(*each) for each in tier.policy.named_keys(key).items()])

    async def block(self, key: Key, seconds: Duration) -> None:
        """Deny the key for a time, in every process. It never shortens a longer block.

        Args:
            key: Whom to block; or a key for any of the named limits, to block it only there.
            seconds: For how long. Anything beyond 100 years, such as `math.inf`, is 100 years.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.
        """
        tier, duration = self._tier, min(microseconds("seconds", seconds), CENTURY)
        await tier.gate.administer(tier.policy.blocks(key, duration))

    async def unblock(self, key: Key) -> None:
        """Lift the key's block, if it has one.

        Args:
            key: Whom to unblock; or a key for any of the named limits, to lift only those blocks.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.
        """
        tier = self._tier
        await tier.gate.administer(tier.policy.unblocks(key))

    async def override(
        self, key: Key, amounts: Amounts, *, seconds: Duration | None = None
    ) -> None:
        """Give one key other amounts, in every process and whichever tier calls.

        They hold from the next call. Usage carries over, and waiters are judged again.

        Args:
            key: Whose amounts; or a key for any of the named limits.
            amounts: As for `with_amounts`. A limit that is left out keeps any override that it has.
            seconds: For how long. None is for good.

        Raises:
            TypeError, ValueError: An amount or the duration is not valid, or names no limit.
            BackendUnavailable: There is an outage, whatever `on_outage` says.

        Example:
            await api.override("acme", {"quota": 50_000}, seconds=timedelta(days=14))
        """
        await steering.override(self._tier, key, amounts, seconds)

    async def remove_override(self, key: Key) -> None:
        """End the key's override, if it has one.

        Args:
            key: Whose override; or a key for any of the named limits, to end it only there.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.
        """
        await steering.remove_override(self._tier, key)

    async def scale(
        self, factor: float, *, limits: Iterable[str] | None = None, seconds: Duration | None = None
    ) -> None:
        """Multiply every key's amounts, overrides included, in every process within a second.

        It rounds down, to at least 1, and leaves 0 and `math.inf` alone. It takes the place of any
        earlier scale of the same limits.

        Args:
            factor: From 0, which denies, to 1,000,000. 1 ends a scale.
            limits: Their names. None is all but calendar windows, and ends every earlier scale.
            seconds: For how long. None is for good.

        Raises:
            TypeError, ValueError: The factor or the duration is not valid, or a name is no limit's.
            BackendUnavailable: There is an outage, whatever `on_outage` says.

        Example:
            await api.scale(0.5, limits=["burst"], seconds=900)
        """
        await steering.scale(self._tier, factor, limits, seconds)

    async def overrides(self) -> list[Override]:
        """The scales and overrides that are in force. This goes over all of the limiter's keys.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.
        """
        return await survey.overrides(self._tier, self._engine.in_force)

    async def scan(self) -> AsyncIterator[tuple[str, Mapping[str, Usage]]]:
        """Each key that has a count, a block or an override, once, with its `usage`.

        A key of over 200 characters is stored by its hash, so comes as `sha256:` and that in hex.
        A key that is counted in a calendar cycle of its own is read in that.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.

        Example:
            async for key, usage in api.scan():
                print(key, usage["quota"].used)
        """
        with closing(Scan(self._tier, self._engine.in_force)) as scan:
            while not scan.is_over:
                for key, usage in await scan.next_page():
                    yield key_as_text(key), usage
                await anyio.lowlevel.checkpoint()  # In process, nothing else would let others run.

    async def forget(self, key: str) -> None:
        """Erase all that is stored for the key under this limiter's name, whatever limits wrote it.

        Args:
            key: Whose counts, blocks, override and records of tickets.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.
        """
        await steering.forget(self._engine, self._tier, key)
