"""Sends an outgoing request in its turn, for every HTTP client, async or blocking."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from contextvars import ContextVar
from functools import partial
from http import HTTPStatus
from typing import Any, Generic, TypeVar

from distlimit_async import AdaptiveCost, Permit
from distlimit_async.integrations._http.body import Body, ResponseNotRead
from distlimit_async.integrations._http.client_options import DEFAULTS
from distlimit_async.integrations._http.feedback import Follower, Settler
from distlimit_async.integrations._http.head import Head
from distlimit_async.integrations._http.options import (
    OF_A_CALL,
    AcquireOptions,
    check_names,
    is_function,
)
from distlimit_async.integrations._http.pauser import Pauser
from distlimit_async.integrations._http.pauses import LIMITED, OVERLOADED
from distlimit_async.integrations._http.runners import AnyLimiter, Runner
from distlimit_async.integrations._http.turn import Turn
from distlimit_async.units import whole

Response = TypeVar("Response")

# Each request that a layer outside has charged, with the limiter that it was charged to.
_being_sent: ContextVar[tuple[tuple[object, AnyLimiter], ...]] = ContextVar("sent", default=())

_log = logging.getLogger("distlimit_async")


class OutgoingRequest(ABC, Generic[Response]):
    """What the shared rules need of a request. Each client library has a subclass.

    Attributes:
        native: The library's own request, which users' functions are given.
        is_streamed: The caller has asked for the response as a stream. Only requests tells.
        tells_turn: It is sure to tell its turn before it leaves.
    """

    native: Any
    is_streamed = tells_turn = False

    @abstractmethod
    def host(self) -> str:
        """The default key: the URL's host, in lower case and without the port."""

    @abstractmethod
    def is_repeatable(self) -> bool:
        """Whether the body is all in memory, and so is sure to be the same a second time."""

    @abstractmethod
    async def send(self, turn: Turn | None) -> Response:
        """Send it. Tell the turn, if there is one, each time that it is about to `leave`."""

    @abstractmethod
    def was_never_sent(self, error: BaseException) -> bool:
        """Whether this error from `send` means that there was no connection to send it on."""

    def leave(self, permit: Permit, response: Any) -> None:
        """Leave the permit on the response, where the caller can find it."""
        response.permit = permit

    def without_body(self, response: Response) -> AbstractContextManager[None]:
        """Meanwhile, to read a body that the caller may want to stream raises `ResponseNotRead`."""
        return nullcontext()

    @abstractmethod
    def head(self, response: Response) -> tuple[int, Iterable[tuple[str, str]]]:
        """The response's status and headers."""

    @abstractmethod
    async def read_refusal(self, response: Response) -> None:
        """Read a response that the caller will not get. A broken body is not an error."""

    @abstractmethod
    async def watch(self, response: Response, body: Body) -> None:
        """Tell `body` of each read, and end it once it is read, fails, or is closed."""

    @abstractmethod
    async def discard(self, response: Response) -> None:
        """Close a response that the caller will not get, even in a cancelled task."""


class Pacer:
    """The options of one limited client, and what it does with each request.

    Args:
        runner: Says which limiters and functions the client can use.
        limiter, given: As for `httpx.limit`.
    """

    follower_type = Follower

    def __init__(self, runner: Runner, limiter: Any, given: Mapping[str, Any]) -> None:
        check_names(given, DEFAULTS)
        options: dict[str, Any] = {**DEFAULTS, **given}
        if isinstance(options["cost"], AdaptiveCost):
            raise TypeError("cost must be a number, a mapping or a function, not an AdaptiveCost")
        self._runner = runner
        self._arguments = AcquireOptions(
            runner, **{name: options[name] for name in ("max_wait", *OF_A_CALL)}
        )
        self._pauser = Pauser(runner, options["pause"], options["max_pause"])
        self._follower = self.follower_type(options["follow"], options["headroom"])
        self._settler = None if options["settle"] is None else Settler(runner, options["settle"])
        if (refused_if := options["refused_if"]) is not None:
            if not callable(refused_if):
                raise TypeError(
                    f"refused_if must be a function of the response, not {refused_if!r}"
                )
            runner.check_function("refused_if", refused_if)
        self._refused_if = refused_if
        self._retries = whole("retries", options["retries"], 0)
        self._limiter, self._chooses_limiter = limiter, is_function(limiter)
        if self._chooses_limiter:
            runner.check_function("limiter", limiter)
        else:
            self._checked(limiter)

    async def send(self, request: OutgoingRequest[Response]) -> Response:
        """Send the request in its turn, and again after each refusal while retries are left."""
        limiter = self._limiter
        if self._chooses_limiter:
            if (limiter := await self._runner.call(limiter, request.native)) is None:
                return await request.send(None)
            self._checked(limiter)
        if (request.native, limiter) in (outside := _being_sent.get()):
            return await request.send(None)  # The client has been limited twice.

        arguments = await self._arguments_for(request, limiter)
        retries = self._retries if request.is_repeatable() else 0
        token = _being_sent.set((*outside, (request.native, limiter)))
        try:
            while True:
                turn = Turn(self._runner, limiter, arguments, self._pauser, self._follower)
                if (response := await self._attempt(request, turn, retries > 0)) is not None:
                    return response
                retries -= 1
        finally:
            _being_sent.reset(token)

    async def _arguments_for(
        self, request: OutgoingRequest[Response], limiter: AnyLimiter
    ) -> dict[str, Any]:
        return await self._arguments.for_request(self._runner, request.native, request.host)

    def _checked(self, limiter: object) -> None:
        checked = self._runner.checked_limiter(limiter)
        self._pauser.check(checked)
        self._follower.check(checked)

    async def _attempt(
        self, request: OutgoingRequest[Response], turn: Turn, may_retry: bool
    ) -> Response | None:
        """Acquire and send once. Return the response, or None if it is to be sent again."""
        # Unless the caller gets the response, it is closed here and then its slots are released.
        async with AsyncExitStack() as clean_up:
            clean_up.push_async_callback(turn.release)
            await turn.take()
            try:
                response = await request.send(turn)
            except BaseException as error:
                if request.was_never_sent(error) or (request.tells_turn and not turn.has_left):
                    await turn.give_back()
                raise
            clean_up.push_async_callback(request.discard, response)
            request.leave(turn.permit, response)
            head = Head.read(*request.head(response))

            if (
                self._refused_if
                and head.status not in OVERLOADED
                and await self._is_refusal(request, response)
            ):
                head = head._replace(status=HTTPStatus.TOO_MANY_REQUESTS)

            # The pause comes first, or what a settlement gives back could let a waiter go.
            is_paused = await turn.pause(head)
            await self._heed(turn, head)
            turn.permit._floors = self._follower.floors(turn.permit, head)
            if is_paused and head.status in LIMITED and may_retry:
                if self._settler:
                    await request.read_refusal(response)
                await self._settle_and_follow(turn.permit, response)
                return None
            await self._hand_over(request, turn, response, head)
            clean_up.pop_all()
            return response

    async def _is_refusal(self, request: OutgoingRequest[Response], response: Response) -> bool:
        """The body is read only if the function asks for it."""
        try:
            try:
                return bool(await self._runner.call(self._refused_if, response))
            except Exception as error:
                if type(error).__name__ != ResponseNotRead.__name__:
                    raise
            await request.read_refusal(response)
            return bool(await self._runner.call(self._refused_if, response))
        except Exception:  # The caller must still get the reply.
            _log.warning("refused_if failed, so the reply counts as no refusal", exc_info=True)
            return False

    async def _heed(self, turn: Turn, head: Head) -> None:
        """Take note of which limits the provider tells of."""
        self._follower.look_for_names(head)

    async def _hand_over(
        self, request: OutgoingRequest[Response], turn: Turn, response: Response, head: Head
    ) -> Body:
        """Do now what cannot wait for the body, and the rest at its end."""
        permit, is_to_settle = turn.permit, self._settler is not None
        if head.status >= HTTPStatus.BAD_REQUEST:  # Callers often raise, and never close it.
            with request.without_body(response):
                is_to_settle = not await self._settle_and_follow(permit, response, may_defer=True)
            await turn.release()
        elif permit._floors and (head.is_stream or request.is_streamed or not is_to_settle):
            await permit._floors.apply()
        settle = partial(self._settle_and_follow, permit, response) if is_to_settle else None
        body = Body(self._runner, turn.hold, settle)
        if turn.hold or settle:
            await request.watch(response, body)
        return body

    async def _settle_and_follow(
        self, permit: Permit, response: object, may_defer: bool = False
    ) -> bool:
        """A settlement takes the floors along. Return False if it has to wait for the body."""
        floors, is_settled = permit._floors, True
        times_applied = floors and floors.times_applied
        if self._settler:
            is_settled = await self._settler.settle(permit, response, may_defer=may_defer)
        if floors and floors.times_applied == times_applied:
            await floors.apply()
        return is_settled
