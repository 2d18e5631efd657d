"""Sends an SDK's request in its turn, with a key, a cost and a settlement of its own finding."""

import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, cast

from distlimit_async import Permit
from distlimit_async._core.stepping import run_blocking
from distlimit_async.calls import Estimate
from distlimit_async.integrations._http.body import Body
from distlimit_async.integrations._http.client import OutgoingRequest, Pacer
from distlimit_async.integrations._http.feedback import Follower, Settler
from distlimit_async.integrations._http.head import Head
from distlimit_async.integrations._http.quotas import Quota
from distlimit_async.integrations._http.runners import ASYNC, AnyLimiter, Runner
from distlimit_async.integrations._http.turn import Turn
from distlimit_async.integrations._llm.amounts import DEPLOYMENT, THEIRS, adopt, is_outdated
from distlimit_async.integrations._llm.estimate import Tokens, read_request
from distlimit_async.integrations._llm.meter import StreamMeter, tokens_in_reply
from distlimit_async.units import MAX_AMOUNT

_ESTIMATE, _TOKENS = "distlimit.estimate", "distlimit.tokens"  # extensions of a request, a response
_AROUND_A_NAME = re.compile(r"^project-|-(second|minute|hour|day)$")


class _UsualFollower(Follower):
    """Follows whichever of the usual names both the limiter and the provider have."""

    def check(self, limiter: AnyLimiter) -> None:
        pass

    def look_for_names(self, head: Head) -> None:
        pass

    def resources_of(self, cost: int | Mapping[str, int]) -> list[str]:
        return []

    def _is_named(self, quota: Quota, theirs: str) -> bool:
        return _usual_name(quota) == theirs


class _TokenSettler(Settler):
    async def _real_cost(self, permit: Permit, response: object) -> dict[str, int] | None:
        tokens: Tokens | None = self._function(response)
        return None if tokens is None else tokens.by_limit(permit._tier.policy.strategies) or None


class ModelPacer(Pacer):
    """`new_decoder` makes the SDK's decoder of server-sent events.

    With `adopts`, the limiter is one that takes its amounts from the replies.
    """

    def __init__(
        self,
        runner: Runner,
        limiter: Any,
        given: Mapping[str, Any],
        new_decoder: Callable[[], Any],
        adopts: bool,
    ) -> None:
        self._new_decoder, self._estimates = new_decoder, "cost" not in given
        self._adopts = adopts
        if "follow" not in given:
            self.follower_type = _UsualFollower
        super().__init__(runner, limiter, {"follow": THEIRS, **given})
        if "settle" not in given:
            self._settler = _TokenSettler(runner, _tokens_in)

    async def _arguments_for(
        self, request: OutgoingRequest[Any], limiter: AnyLimiter
    ) -> dict[str, Any]:
        model, estimate = read_request(request.native)
        request.native.extensions[_ESTIMATE] = estimate
        if deployment := DEPLOYMENT.search(request.native.url.path):
            model = deployment[1]
        arguments = await self._arguments.for_request(
            self._runner, request.native, lambda: model or request.host()
        )
        if self._estimates:
            tokens = (estimate or Tokens()).by_limit(limiter.limits)
            arguments["cost"] = {
                name: Estimate(min(tokens.get(name, 1), MAX_AMOUNT)) for name in limiter.limits
            }
        return arguments

    async def _heed(self, turn: Turn, head: Head) -> None:
        await super()._heed(turn, head)
        if self._adopts and head.quotas:
            await adopt(self._runner, self._limiter, turn.permit, partial(_named, head))

    async def _hand_over(
        self, request: OutgoingRequest[Any], turn: Turn, response: Any, head: Head
    ) -> Body:
        self._drop_outdated_floors(turn.permit)
        estimate = request.native.extensions[_ESTIMATE]
        is_events = "event-stream" in response.headers.get("content-type", "")
        if estimate is None or not is_events or head.status >= HTTPStatus.MULTIPLE_CHOICES:
            return await super()._hand_over(request, turn, response, head)
        meter = StreamMeter(self._new_decoder(), estimate)
        response.extensions[_TOKENS] = meter.tokens
        if is_whole := response.is_closed:  # It was made with all of its content.
            meter.feed(response.content)
            await _pause_if_refused(meter, turn)
        body = await super()._hand_over(request, turn, response, head)
        if not is_whole and self._runner is ASYNC:
            response.aiter_bytes = partial(_metered_async, response.aiter_bytes, meter, turn, body)
        elif not is_whole:
            response.iter_bytes = partial(_metered, response.iter_bytes, meter, turn, body)
        return body

    async def _settle_and_follow(
        self, permit: Permit, response: object, may_defer: bool = False
    ) -> bool:
        self._drop_outdated_floors(permit)
        return await super()._settle_and_follow(permit, response, may_defer)

    def _drop_outdated_floors(self, permit: Permit) -> None:
        if self._adopts and is_outdated(permit):
            permit._floors = None


def _usual_name(quota: Quota) -> str:
    return _AROUND_A_NAME.sub("", quota.name)


def _named(head: Head, theirs: str) -> list[Quota]:
    return [quota for quota in head.quotas if _usual_name(quota) == theirs]


def _tokens_in(response: Any) -> Tokens | None:
    if response.status_code >= HTTPStatus.MULTIPLE_CHOICES:
        return Tokens()
    if metered := response.extensions.get(_TOKENS):
        return cast(Tokens | None, metered())
    is_read, runs_a_model = hasattr(response, "_content"), response.request.extensions[_ESTIMATE]
    return tokens_in_reply(response.content) if is_read and runs_a_model else None


async def _pause_if_refused(meter: StreamMeter, turn: Turn) -> None:
    if meter.is_refused:
        meter.is_refused = False
        await turn.pause(Head.read(HTTPStatus.TOO_MANY_REQUESTS, ()))


def _metered(
    read: Callable[..., Any], meter: StreamMeter, turn: Turn, body: Body, *args: Any, **kwargs: Any
) -> Iterator[bytes]:
    for chunk in body.to_its_end(read(*args, **kwargs), body.gathering):
        meter.feed(chunk)
        if meter.is_refused:
            run_blocking(_pause_if_refused(meter, turn))
        yield chunk


async def _metered_async(
    read: Callable[..., Any], meter: StreamMeter, turn: Turn, body: Body, *args: Any, **kwargs: Any
) -> AsyncIterator[bytes]:
    async for chunk in body.to_its_end_async(read(*args, **kwargs), body.gathering):
        meter.feed(chunk)
        if meter.is_refused:
            await _pause_if_refused(meter, turn)
        yield chunk
