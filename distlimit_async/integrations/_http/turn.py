"""One outgoing request's turn: taking it, giving it back, and the pause that its reply asks for."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from distlimit_async import Permit, RateLimitExceeded
from distlimit_async._engine.terms import MOST_URGENT
from distlimit_async._engine.waiting.waiter import longest_block
from distlimit_async.integrations._http.feedback import Follower
from distlimit_async.integrations._http.head import Head
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.pauser import Pauser
from distlimit_async.integrations._http.pauses import (
    LIMITED,
    OVERLOADED,
    names_a_time,
    requested_pause,
)
from distlimit_async.integrations._http.runners import AnyLimiter, Runner
from distlimit_async.units import FOREVER, MILLISECOND, SECOND

_GOOD_FOR = 50 * MILLISECOND  # A request that a pool has held up for longer needs a new turn.


class Turn:
    """`arguments` are those of `acquire`."""

    permit: Permit
    hold: Hold | None = None
    _taken_at: int
    _streak: int  # of refusals, as the request left
    has_left = False

    def __init__(
        self,
        runner: Runner,
        limiter: AnyLimiter,
        arguments: Mapping[str, Any],
        pauser: Pauser,
        follower: Follower,
    ) -> None:
        self._runner, self._limiter, self._arguments = runner, limiter, arguments
        self._pauser, self._follower = pauser, follower
        self._key = arguments["key"]
        self._resources = follower.resources_of(arguments["cost"])

    async def take(self) -> None:
        """Wait for it, and for the end of any pause."""
        scopes = self._pauser.scopes(self._key, self._resources)
        while True:
            while scope := await self._first_paused(scopes):
                passed = await self._acquire(key=scope, cost=0)
                await self._runner.call(passed.release)
                if passed.shadowed or passed.degraded:
                    break
            self._begin(await self._acquire())
            self.hold = Hold.of(self.permit)
            if not (self.permit.waited and await self._first_paused(scopes)):
                return
            await self.give_back()
            await self.release()

    async def leave(self) -> None:
        """The request has a connection, and is about to be sent on it.

        It is charged anew if the library is repeating it. So it is if it has had to wait for the
        connection, or all those that a slow server has held up would leave at once. It keeps its
        slots, since whoever took them might be waiting for this very connection.
        """
        is_repeat, self.has_left = self.has_left, True
        is_late = self._limiter.backend.clock.steady() - self._taken_at > _GOOD_FOR
        if not (is_repeat or is_late) or not (rates := self._rates()):
            return
        if not is_repeat:
            await self.give_back()
        cost = {name: rates.get(name, 0) for name in self.permit.limits}
        priority = min(self._arguments["priority"] + 1, MOST_URGENT)  # It has waited once.
        self._begin(await self._acquire(cost=cost, priority=priority))

    async def give_back(self) -> None:
        """The request has not been sent, so it costs nothing."""
        if self._rates():
            await self._runner.call(self.permit.settle, 0)

    async def release(self) -> None:
        if self.hold:
            await self.hold.release(self._runner)

    async def pause(self, head: Head) -> bool:
        """Report a refusal, and pause if the response calls for it. Say whether to retry then."""
        cost_under = partial(self._follower.cost_under, cost=self._arguments["cost"])
        learns = self.permit._tier.policy.learns  # If so, that does the backing off.
        least = self._pauser.back_off(self._streak) if head.status in LIMITED and not learns else 0
        seconds = requested_pause(head.status, head.headers, head.quotas, cost_under, least)
        self._pauser.count_reply(self._key, self._streak, seconds > 0 and head.status in LIMITED)
        is_refusal = head.status in OVERLOADED or (head.status in LIMITED and seconds > 0)
        if is_reported := learns and is_refusal:
            retry_after = min(seconds, self._pauser.max_pause)
            await self._runner.call(self.permit.refused, retry_after)
        if seconds <= 0:
            return is_reported and not self._limiter.shadow
        is_spent = any(each.name == head.resource and each.remaining == 0 for each in head.quotas)
        is_narrow = is_spent and head.resource in self._resources and not names_a_time(head.headers)
        resource = head.resource if is_narrow else ""
        return await self._pauser.pause(self._limiter, self._key, seconds, resource)

    def _begin(self, permit: Permit) -> None:
        self.permit, self._streak = permit, self._pauser.streak(self._key)
        self._taken_at = self._limiter.backend.clock.steady()

    def _rates(self) -> dict[str, int]:
        """What the request costs under each limit that is not one of slots."""
        costs = zip(self.permit.limits.items(), self.permit._call.costs, strict=True)
        return {name: cost for (name, status), cost in costs if not status.strategy.is_leased}

    async def _first_paused(self, scopes: list[str]) -> str | None:
        for scope in scopes:
            if await self._pauser.time_left(self._limiter, scope):
                return scope
        return None

    async def _acquire(self, **changes: object) -> Permit:
        """As the limiter's own, but it does not wait out a pause of more than `max_pause`."""
        arguments, max_pause = {**self._arguments, **changes}, self._pauser.max_pause
        acquire = partial(self._runner.call, self._limiter.acquire, **arguments)
        token = longest_block.set(round(max_pause * SECOND) or FOREVER)
        try:
            return cast(Permit, await acquire())
        except RateLimitExceeded as error:
            # A short pause may have come on top of a long wait for the limit itself.
            if not (error.decision.blocked and 0 < max_pause < error.retry_after):
                raise
            if await self._pauser.time_left(self._limiter, arguments["key"]) > max_pause:
                raise
        finally:
            longest_block.reset(token)
        return cast(Permit, await acquire())
