"""Admits an incoming request or turns it away, for every framework, async or blocking."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from distlimit_async import AdaptiveCost, BackendUnavailable, Decision, Permit
from distlimit_async.integrations._http.address import Proxies
from distlimit_async.integrations._http.denial import (
    REFUSALS,
    REFUSALS_FROM_APP,
    Denial,
    denial_for,
)
from distlimit_async.integrations._http.endpoints import Endpoints
from distlimit_async.integrations._http.exchange import OnDenied
from distlimit_async.integrations._http.headers import ShownLimit, time_to_reset
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.options import (
    AcquireOptions,
    Names,
    exempt_paths,
    is_function,
)
from distlimit_async.integrations._http.request import Request, Stopwatch
from distlimit_async.integrations._http.runners import AnyLimiter, Runner
from distlimit_async.units import Duration, microseconds

Response = TypeVar("Response")


class AppRequest(Request, Generic[Response]):
    """A request together with the app or view that it is on its way to."""

    @abstractmethod
    def keep(self, permit: Decision) -> None:
        """Leave the permit where the app can find it."""

    @abstractmethod
    async def respond(self) -> Response:
        """Run the app. Put the exchange's headers on its reply, and stop the stopwatch."""

    @abstractmethod
    async def respond_with(self, reply: Any) -> Response:
        """Answer with a `Denial`, or what `on_denied` made of it, and the exchange's headers."""

    @abstractmethod
    async def release_when_sent(self, response: Response, hold: Hold) -> Response:
        """Return the response, which is to release the hold once it is sent or given up."""

    async def refuse(self, denial: Denial) -> Response:
        self.exchange.deny(denial)
        reply = denial
        if on_denied := self.exchange.on_denied.get(self.framework):
            reply = await self.runner.call(on_denied, self.native, denial)
            if reply is None:
                raise TypeError("on_denied must return a reply, or the denial itself, not None")
        return await self.respond_with(reply)


class Guard:
    """The options of one middleware or decorator, and what it does with each request.

    The arguments are those of `asgi.RateLimitMiddleware`, and:

    Args:
        runner: Says which limiters and functions the framework can use.
        free_preflights: Whether CORS preflights go uncharged.
        acquire_options: `key`, `cost` and the like, which go to `AcquireOptions`.
    """

    def __init__(
        self,
        runner: Runner,
        limiter: Any,
        *,
        max_wait: Duration,
        trusted_proxies: Names,
        proxy_header: str,
        exempt: Names = (),
        legacy_headers: bool = False,
        on_denied: OnDenied | None = None,
        free_preflights: bool = False,
        **acquire_options: Any,
    ) -> None:
        self._chooses_limiter = is_function(limiter)
        if self._chooses_limiter:
            runner.check_function("limiter", limiter)
        elif limiter is not None:
            runner.checked_limiter(limiter)
        microseconds("max_wait", max_wait)  # A server may not use None for the limiter's own.
        if on_denied is not None and not callable(on_denied):
            raise TypeError(f"on_denied must be a function of (request, denial), not {on_denied!r}")
        runner.check_function("on_denied", on_denied)
        self._limiter = limiter
        self._options = AcquireOptions(runner, max_wait=max_wait, **acquire_options)
        self._exempt = exempt_paths(exempt)
        self._proxies = Proxies(trusted_proxies, proxy_header) or None
        self._legacy_headers = legacy_headers
        self._on_denied = on_denied
        self._free_preflights = free_preflights
        self._endpoints = Endpoints()

    async def serve(self, request: AppRequest[Response]) -> Response:
        """Charge the request and run its app, or refuse it. Slots are held until it is answered."""
        self.share_options(request)
        try:
            permit = await self.admit(request)
        except REFUSALS as error:
            return await request.refuse(denial_for(error))
        if permit is not None:
            request.keep(permit)
        if (hold := Hold.of(permit)) is None:
            return await self._respond(request)
        try:
            with hold.lent():
                response = await self._respond(request)
            return await request.release_when_sent(response, hold)
        except BaseException:
            await hold.release(request.runner)
            raise

    @staticmethod
    async def _respond(request: AppRequest[Response]) -> Response:
        try:
            return await request.respond()
        except REFUSALS_FROM_APP as error:
            if request.replying:
                raise
            return await request.refuse(denial_for(error))

    def share_options(self, request: Request) -> None:
        """Make this guard's options hold for the layers inside it too."""
        if self._proxies is not None:
            request.exchange.proxies = self._proxies
        if self._legacy_headers:
            request.exchange.legacy_headers = True
        if self._on_denied is not None:
            request.exchange.on_denied[request.framework] = self._on_denied

    async def admit(self, request: Request) -> Permit | None:
        """Charge the request and return its permit, or None if it is free.

        Raises:
            RateLimitExceeded, BackendUnavailable, CostTooLarge: It is to be turned away.
        """
        if self._exempt and request.path() in self._exempt:
            return None
        if self._free_preflights and request.is_preflight():
            return None
        runner, limiter = request.runner, self._limiter
        if self._chooses_limiter:
            limiter = await runner.call(limiter, request.native)
            if limiter is not None:
                runner.checked_limiter(limiter)
        if limiter is None:
            return None

        default_key = partial(request.client_address, self._proxies)
        arguments = await self._options.for_request(runner, request.native, default_key)
        cost = arguments["cost"]
        if isinstance(cost, AdaptiveCost):
            arguments["cost"] = cost.cost(self._endpoint(request, cost, request.routed), limiter)
        permit: Permit = await runner.call(limiter.acquire, **arguments)

        # Clients would obey a shadow limiter's figures, and those of an outage are not real.
        if request.reports_quota and not (limiter.shadow or permit.degraded):
            try:
                await _report(request, limiter, arguments, permit)
            except BaseException:
                await runner.call(permit.release)
                raise
        if isinstance(cost, AdaptiveCost):
            request.stopwatch = Stopwatch(cost, partial(self._endpoint, request, cost, True))
        return permit

    def _endpoint(self, request: Request, cost: AdaptiveCost, routed: bool) -> str:
        if cost.endpoint:
            return cost.endpoint
        if routed:
            values = request.path_values()
            return self._endpoints.learn(request.method(), request.full_path(), values)
        return self._endpoints.guess(request.method(), request.full_path(), cost)


async def _report(
    request: Request, limiter: AnyLimiter, arguments: Mapping[str, Any], permit: Decision
) -> None:
    """Show what an allowed request has left of each limit, and for how long."""
    waits = None
    for name, status in permit.limits.items():
        seconds = time_to_reset(status)
        # With nothing left, a client wants to know when there is more, which may be long before
        # the limit is fresh. Only the backend knows, and times up to 1 s are all sent as 1.
        if status.remaining == 0 and seconds > 1 and status.capacity:
            if waits is None:
                waits = await _waits_for_more(request.runner, limiter, arguments)
            seconds = max(1, waits.get(name, seconds))
        request.exchange.report(name, ShownLimit(status, seconds))


async def _waits_for_more(
    runner: Runner, limiter: AnyLimiter, arguments: Mapping[str, Any]
) -> Mapping[str, float]:
    """The seconds until each limit has room for a cost of 1. Empty in an outage."""
    priority = {"priority": arguments["priority"]} if "priority" in arguments else {}
    try:
        decision: Decision = await runner.call(limiter.peek, arguments["key"], **priority)
    except BackendUnavailable:
        return {}  # The request has been paid for, so it goes ahead.
    if decision.degraded:
        return {}
    return {name: status.retry_after for name, status in decision.limits.items()}
