"""What the shared rules need to know of an incoming request, whatever the framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from distlimit_async import AdaptiveCost
from distlimit_async.integrations._http.address import UNIX, Proxies, address_key
from distlimit_async.integrations._http.charge import Charge
from distlimit_async.integrations._http.denial import Denial
from distlimit_async.integrations._http.exchange import Exchange
from distlimit_async.integrations._http.runners import Runner

EXCHANGE_KEY = "distlimit.exchange"
PERMIT_KEY = "distlimit.permit"

_NO_PROXIES = Proxies((), "X-Forwarded-For")  # for a request that has passed no layer


class Stopwatch:
    """Times the app for an `AdaptiveCost`. `endpoint` is asked at the end, after routing."""

    def __init__(self, cost: AdaptiveCost, endpoint: Callable[[], str]) -> None:
        self.clock = cost.clock
        self._cost = cost
        self._endpoint = endpoint
        self._started = cost.clock()

    def leave_out(self, seconds: float) -> None:
        self._started += seconds

    def stop(self, status: int = 200) -> None:
        """Record the time, unless the request was bad: those fail fast, and would lower costs."""
        if not 400 <= status < 500:
            self._cost.record_since(self._endpoint(), self._started)


class Request(ABC):
    """One request at one layer. Each framework has a subclass.

    Attributes:
        native: The framework's own request, which users' functions are given.
        stopwatch: Set on admission, if the cost is adaptive. The subclass stops it.
        charge: Set on admission, unless the request is free.
        replying: Whether the reply has begun, so that it is too late for a refusal.
    """

    framework: str
    runner: Runner
    routed = False  # whether the router has run before the request is charged

    stopwatch: Stopwatch | None = None
    replying = False
    charge: Charge | None = None
    shows_limits: bool | None = None  # None is as the layers outside do.

    def __init__(self, native: Any, exchange: Exchange) -> None:
        self.native = native
        self.exchange = exchange
        self._outer_charges = len(exchange.charges)

    @abstractmethod
    def method(self) -> str: ...

    @abstractmethod
    def path(self) -> str:
        """The path as the app's routes spell it, without the prefix that it is mounted under."""

    @abstractmethod
    def peer(self) -> str | None:
        """The address at the other end of the connection. A Unix socket has none."""

    @abstractmethod
    def header(self, name: str) -> str | None:
        """All the values of the header with this lower-case name, joined by commas."""

    def matched_method(self) -> str:
        """The method as the option `methods` names it."""
        return self.method().upper()

    def full_path(self) -> str:
        """The path with that prefix, which tells the endpoints of two mounted apps apart."""
        return self.path()

    def path_values(self) -> Iterable[object]:
        """What the router took from the path, in order, if it has run."""
        return ()

    def client_address(self) -> str:
        if (proxies := self.exchange.proxies) is None:
            proxies = _NO_PROXIES
        return address_key(proxies.client(self.peer() or UNIX, self.header))

    def default_key(self) -> str:
        return self.client_address()

    def deny(self, denial: Denial) -> None:
        self.exchange.deny(denial, self.shows_limits)

    async def conclude(self, reply: object, *, for_all_layers: bool = False) -> None:
        """The reply is known. Keep or give back what this layer, and those inside, have charged.

        Call this before the reply leaves, so that its client's next request finds it done.
        """
        exchange = self.exchange
        if exchange.needs_reply:
            if (status := self.status_of(reply)) is not None:
                exchange.see_reply(status)
            for charge in exchange.charges[0 if for_all_layers else self._outer_charges :]:
                if charge.is_open and charge.framework == self.framework:
                    await charge.conclude(self.runner, reply, exchange.denial is not None)

    def status_of(self, reply: object) -> int | None:
        """None if the reply is not one of HTTP's."""
        return getattr(reply, "status_code", None)

    def is_preflight(self) -> bool:
        return (
            self.method() == "OPTIONS"
            and self.header("origin") is not None
            and self.header("access-control-request-method") is not None
        )


def exchange_in(store: MutableMapping[Any, Any], key: object = EXCHANGE_KEY) -> Exchange:
    """The exchange that is kept in a request's scope or environ. The first layer makes it."""
    exchange: Exchange | None = store.get(key)
    if exchange is None:
        exchange = store[key] = Exchange()
    return exchange
