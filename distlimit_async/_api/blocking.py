"""The blocking limiter. Its verbs are `AsyncLimiter`'s own, run on an engine that blocks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing

from distlimit_async._api.adaptive import AdaptiveCost
from distlimit_async._api.base import BaseLimiter
from distlimit_async._api.context import BlockingContext
from distlimit_async._api.limiter import AsyncLimiter
from distlimit_async._api.throttle import BlockingThrottle, P, R
from distlimit_async._core.stepping import blocking, run_blocking
from distlimit_async._core.usage import Usage
from distlimit_async._engine.blocking import BlockingEngine, BlockingPermit
from distlimit_async._engine.choices import AnyOf
from distlimit_async._engine.nesting import Form, asking_for
from distlimit_async._engine.survey import Scan, key_as_text
from distlimit_async.calls import Cost, Key
from distlimit_async.decision import Decision
from distlimit_async.units import Duration


class Limiter(BaseLimiter, BlockingContext):
    """`AsyncLimiter` for code that is not async: the same arguments and verbs, but they block.

    Any number of threads may share one, and it may be made before a fork. With the same name and
    backend as an `AsyncLimiter`, it shares that one's counts.

    Args:
        limits: A strategy, a rate like `"100/minute"`, a list of those, or a mapping by name.
        backend: Where counts are kept; by default, in this process. The limiter never closes it.
        name: The namespace of the keys. Required with a backend.
        strategy, max_wait, max_waiters, on_outage, shadow, observers, warn_at: See `AsyncLimiter`.

    Raises:
        TypeError, ValueError: An argument is not valid. The message gives the value and the rule.

    Example:
        limiter = Limiter("100/minute", backend, name="api")
        with limiter.throttle("user:42") as permit:
            permit.settle(3)
    """

    _engine_type = BlockingEngine

    def try_acquire(self, key: Key | AnyOf = "", *, cost: Cost = 1, priority: int = 0) -> Decision:
        """Charge the call if it fits now. This blocks for the backend, but never for quota.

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
        """
        return run_blocking(AsyncLimiter.try_acquire(self, key, cost=cost, priority=priority))  # type: ignore[arg-type]

    def acquire(
        self,
        key: Key | AnyOf = "",
        *,
        cost: Cost = 1,
        max_wait: Duration | None = None,
        priority: int = 0,
        tenant: str | None = None,
        weight: float = 1,
    ) -> BlockingPermit:
        """Block until the call fits, then charge it, as `AsyncLimiter.acquire` does.

        A call that is interrupted while it waits, for its turn or for the backend, is not charged.
        That goes for Ctrl-C, for an exception from any signal handler, and for gevent's timeouts.

        Args:
            key: Whose quota to use, such as a user id; a key for each named limit; or an `AnyOf`.
            cost: How much to charge; or a cost for each named limit, which is otherwise 1.
            max_wait: The most seconds to wait. None uses the limiter's; 0 never waits.
            priority, tenant, weight: Who goes first: see `AsyncLimiter.acquire`.

        Raises:
            RateLimitExceeded: It cannot fit within `max_wait`, or `max_waiters` are waiting.
            CostTooLarge: The cost is more than a limit holds.
            Deadlock: What it would wait for cannot happen while it waits.
            BackendUnavailable: There is an outage, and `on_outage` is "raise" or "deny".
        """
        waiting = AsyncLimiter.acquire(
            self,  # type: ignore[arg-type]
            key,
            cost=cost,
            max_wait=max_wait,
            priority=priority,
            tenant=tenant,
            weight=weight,
        )
        return run_blocking(waiting)  # type: ignore[return-value]

    peek = blocking(AsyncLimiter.peek)
    charge = blocking(AsyncLimiter.charge)
    refund = blocking(AsyncLimiter.refund)
    settle = blocking(AsyncLimiter.settle)
    usage = blocking(AsyncLimiter.usage)
    reset = blocking(AsyncLimiter.reset)
    block = blocking(AsyncLimiter.block)
    unblock = blocking(AsyncLimiter.unblock)
    override = blocking(AsyncLimiter.override)
    remove_override = blocking(AsyncLimiter.remove_override)
    scale = blocking(AsyncLimiter.scale)
    overrides = blocking(AsyncLimiter.overrides)
    forget = blocking(AsyncLimiter.forget)

    def scan(self) -> Iterator[tuple[str, Mapping[str, Usage]]]:
        """Each key that has a count, a block or an override, as `AsyncLimiter.scan` gives them.

        Raises:
            BackendUnavailable: There is an outage, whatever `on_outage` says.
        """
        with closing(Scan(self._tier, self._engine.in_force)) as scan:
            while not scan.is_over:
                for key, usage in run_blocking(scan.next_page()):
                    yield key_as_text(key), usage

    def throttle(
        self,
        key: Key | AnyOf | Callable[..., Key | AnyOf] = "",
        *,
        cost: Cost | Callable[..., Cost] | AdaptiveCost = 1,
        max_wait: Duration | None = None,
        priority: int | Callable[..., int] = 0,
        tenant: str | Callable[..., str | None] | None = None,
        weight: float | Callable[..., float] = 1,
    ) -> BlockingThrottle:
        """`acquire` as a context manager, or as a decorator of plain functions and generators.

        Leaving releases any slots, and never refunds a rate. One inside another, in the same
        thread, uses the slots that it is in.

        Args:
            key, cost, max_wait, priority, tenant, weight: As for `acquire`. In a decorator, each
                but `max_wait` may be a function of the call's arguments.

        Raises:
            TypeError: It decorates an `async def`, which needs an `AsyncLimiter`.
            LimiterError: On entry, whatever `acquire` raises. The body is then not run.

        Example:
            @limiter.throttle(lambda user, text: user.id)
            def translate(user, text): ...
        """
        return BlockingThrottle(self, key, cost, max_wait, priority, tenant, weight)

    def _acquire_on_entry(self) -> BlockingPermit:
        try:
            return self._for_a(Form.STATEMENT, self.acquire)()
        except BaseException:
            asking_for.set(Form.PERMIT)
            raise

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        return self.throttle()(function)
