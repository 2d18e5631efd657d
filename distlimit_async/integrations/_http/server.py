"""Admits an incoming request or turns it away, for every framework, async or blocking."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from distlimit_async import AdaptiveCost, BackendUnavailable, Decision, Permit, RateLimitExceeded
from distlimit_async.integrations._http.address import Proxies
from distlimit_async.integrations._http.charge import Charge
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
    OF_A_CALL,
    AcquireOptions,
    Cost,
    Names,
    exempt_paths,
    is_function,
)
from distlimit_async.integrations._http.request import Request, Stopwatch
from distlimit_async.integrations._http.runners import AnyLimiter, Runner
from distlimit_async.integrations._http.server_options import (
    check_function,
    http_methods,
    with_defaults,
)
from distlimit_async.units import microseconds

Response = TypeVar("Response")


class AppRequest(Request, Generic[Response]):
    """A request together with the app or view that it is on its way to."""

    @abstractmethod
    def keep(self, permit: Decision) -> None:
        """Leave the permit where the app can find it."""

    @abstractmethod
    async def respond(self) -> Response:
        """Run the app. Stop the stopwatch, `conclude`, and put our headers on the reply."""

    @abstractmethod
    async def respond_with(self, reply: Any) -> Response:
        """Answer with a `Denial`, or what `on_denied` made of it, and the exchange's headers."""

    @abstractmethod
    async def release_when_sent(self, response: Response, hold: Hold) -> Response:
        """Return the response, which is to release the hold once it is sent or given up."""

    async def refuse(self, denial: Denial) -> Response:
        self.deny(denial)
        on_denied = self.exchange.on_denied.get(self.framework)
        return await self.respond_with(
            await self.own_reply(on_denied, denial) if on_denied else denial
        )

    async def own_reply(self, on_denied: OnDenied, denial: Denial) -> Any:
        if (reply := await self.runner.call(on_denied, self.native, denial)) is None:
            raise TypeError("on_denied must return a reply, or the denial itself, not None")
        return reply


class Guard:
    """The options of one layer, and what it does with each request.

    Args:
        runner: Says which limiters and functions the framework can use.
        limiter, given: As for `asgi.RateLimitMiddleware`.
        without: The options that mean nothing in this framework.
        read_methods: Checks `methods`, and spells them as requests do.
        free_preflights: Whether CORS preflights go uncharged.
    """

    def __init__(
        self,
        runner: Runner,
        limiter: Any,
        given: Mapping[str, Any],
        *,
        without: tuple[str, ...] = (),
        read_methods: Callable[[Names], frozenset[str]] = http_methods,
        free_preflights: bool = False,
    ) -> None:
        options = with_defaults(given, without)
        self._limiter, self._chooses_limiter = limiter, is_function(limiter)
        if self._chooses_limiter:
            runner.check_function("limiter", limiter)
        elif limiter is not None:
            runner.checked_limiter(limiter)
        microseconds("max_wait", options["max_wait"])  # None may not stand for the limiter's own.
        self._arguments = AcquireOptions(
            runner, **{name: options[name] for name in ("max_wait", *OF_A_CALL)}
        )
        self.charge_if, self._on_denied = options["charge_if"], options["on_denied"]
        check_function(runner, "charge_if", self.charge_if, "reply")
        check_function(runner, "on_denied", self._on_denied, "request", "denial")
        self._methods = None if options["methods"] is None else read_methods(options["methods"])
        self._exempt = exempt_paths(options["exempt"])
        self._proxies = Proxies(options["trusted_proxies"], options["proxy_header"])
        self._shows_limits: bool | None = given.get("headers")
        self._legacy_headers = options["legacy_headers"]
        self._free_preflights = free_preflights
        self._endpoints = Endpoints()

    async def serve(self, request: AppRequest[Response]) -> Response:
        """Charge the request and run its app, or refuse it. Slots are held until it is answered."""
        if self._shows_limits is not None:  # Only a layer that wraps others sets this for them.
            request.exchange.shows_limits = self._shows_limits
        try:
            charge = await self.admit(request)
        except REFUSALS as error:
            return await request.refuse(denial_for(error))
        if charge is not None:
            request.keep(charge.permit)
        if charge is None or (hold := charge.hold) is None:
            return await self._respond(request)
        try:
            try:
                hold.lend()
                response = await self._respond(request)
            finally:
                hold.stop_lending()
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

    async def admit(self, request: Request, *, only_look: bool = False) -> Charge | None:
        """Charge the request, unless it is free. With `only_look`, see only whether it would fit.

        Raises:
            RateLimitExceeded, BackendUnavailable, CostTooLarge: It is to be turned away.
        """
        self._share_options(request)
        if self._is_free(request):
            return None
        runner, limiter, exchange = request.runner, self._limiter, request.exchange
        if self._chooses_limiter:
            limiter = await runner.call(limiter, request.native)
        if limiter is None:
            return None
        runner.checked_limiter(limiter)
        exchange.go_on()

        arguments = await self._arguments.for_request(runner, request.native, request.default_key)
        cost = arguments["cost"]
        if isinstance(cost, AdaptiveCost):
            arguments["cost"] = cost.cost(self._endpoint(request, cost, request.routed), limiter)
        if only_look:
            if not (decision := await _peek(runner, limiter, arguments, arguments["cost"])):
                raise RateLimitExceeded(decision)
            return None
        permit: Permit = await runner.call(limiter.acquire, **arguments)
        charge = request.charge = Charge(permit, request.framework, self.charge_if)
        exchange.charges.append(charge)
        if self.charge_if is not None:
            exchange.needs_reply = True

        # Clients would obey a shadow limiter's figures, and those of an outage are not real.
        if request.shows_limits and not (limiter.shadow or permit.degraded):
            try:
                await _show(charge, runner, limiter, arguments)
            except BaseException:
                await runner.call(permit.release)
                raise
        if isinstance(cost, AdaptiveCost):
            request.stopwatch = Stopwatch(cost, partial(self._endpoint, request, cost, True))
        return charge

    def _share_options(self, request: Request) -> None:
        """Make this guard's options hold for the layers after it too."""
        exchange = request.exchange
        if exchange.proxies is None or self._proxies:
            exchange.proxies = self._proxies
        if self._legacy_headers:
            exchange.legacy_headers = True
        if self._on_denied is not None:
            exchange.on_denied[request.framework] = self._on_denied
        if request.shows_limits is None:
            own = self._shows_limits
            request.shows_limits = exchange.shows_limits if own is None else own

    def _is_free(self, request: Request) -> bool:
        return (
            (self._methods is not None and request.matched_method() not in self._methods)
            or (bool(self._exempt) and request.path() in self._exempt)
            or (self._free_preflights and request.is_preflight())
        )

    def _endpoint(self, request: Request, cost: AdaptiveCost, routed: bool) -> str:
        if cost.endpoint:
            return cost.endpoint
        if routed:
            values = request.path_values()
            return self._endpoints.learn(request.method(), request.full_path(), values)
        return self._endpoints.guess(request.method(), request.full_path(), cost)


async def _show(
    charge: Charge, runner: Runner, limiter: AnyLimiter, arguments: Mapping[str, Any]
) -> None:
    """Show what an allowed request has left of each limit, and for how long."""
    waits = None
    for name, status in charge.permit.limits.items():
        seconds = time_to_reset(status)
        # With nothing left, a client wants to know when there is more, which may be long before
        # the limit is fresh. Only the backend knows, and times up to 1 s are all sent as 1.
        if status.remaining == 0 and seconds > 1 and status.capacity:
            if waits is None:
                waits = await _waits_for_more(runner, limiter, arguments)
            seconds = max(1, waits.get(name, seconds))
        charge.shown[name] = ShownLimit(status, seconds)


async def _waits_for_more(
    runner: Runner, limiter: AnyLimiter, arguments: Mapping[str, Any]
) -> Mapping[str, float]:
    """The seconds until each limit has room for a cost of 1. Empty in an outage."""
    try:
        decision = await _peek(runner, limiter, arguments, cost=1)
    except BackendUnavailable:
        return {}  # The request has been paid for, so it goes ahead.
    if decision.degraded:
        return {}
    return {name: status.retry_after for name, status in decision.limits.items()}


async def _peek(
    runner: Runner, limiter: AnyLimiter, arguments: Mapping[str, Any], cost: Cost
) -> Decision:
    key, priority = arguments["key"], arguments["priority"]
    decision: Decision = await runner.call(limiter.peek, key, cost=cost, priority=priority)
    return decision
