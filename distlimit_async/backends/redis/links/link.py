"""What a link does whether its callers are tasks or block."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from distlimit_async._core.changes import Changes
from distlimit_async.backends.redis.routing.cluster import ClusterRouter
from distlimit_async.backends.redis.routing.endpoint import EndpointRouter
from distlimit_async.backends.redis.routing.router import Router, SentinelRouter
from distlimit_async.backends.redis.script.codec import PEEK, Codec, RedisRequest
from distlimit_async.backends.redis.transport.pipe import Pipe
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.target import Address, node_name
from distlimit_async.calls import Call, StoredKey

AnyPipe = TypeVar("AnyPipe", bound=Pipe)


class Links(Protocol):
    """Gives each caller its link."""

    settings: Settings
    suspends: bool

    def current(self) -> "Link[Any]": ...
    def if_open(self) -> "Link[Any] | None": ...


class Link(ABC, Generic[AnyPipe]):
    """A pipe for each node, and the router that chooses among them."""

    suspends: bool

    def __init__(self, settings: Settings) -> None:
        self.settings, self.target = settings, settings.target
        self.pipes: dict[str, AnyPipe] = {}
        self.view: Any = None  # what the last look-up found, where there are sentinels or a cluster
        # For the breaker, which must not confuse the directory with a node of the same address.
        self.directory = f"the directory at {self.target}"
        self.router: Router
        if self.target.seeds:
            self.router = (SentinelRouter if self.target.service else ClusterRouter)(self)
        else:
            self.router = EndpointRouter(self)
            self.router.adopt(None)

    @abstractmethod
    def send(self, codec: Codec, verb: int, call: Call, changes: Changes = ()) -> Awaitable[Any]:
        """Make a request whose keys are in one shard."""

    @abstractmethod
    def send_all(self, sends: Iterable[Callable[[], Awaitable[Any]]]) -> Awaitable[list[Any]]:
        """Make these requests side by side. Gives their results and errors."""

    @abstractmethod
    def post(self, codec: Codec, changes: Changes) -> None:
        """Submit changes in one shard, whose result nobody waits for, even if this is closing."""

    @abstractmethod
    def spread(self, request: RedisRequest) -> list[RedisRequest]:
        """Its keys turn out to lie in several shards. Return the parts that keep its place."""

    @abstractmethod
    def wake(self, claims: Sequence[int]) -> None:
        """A reply has named these claims."""

    @abstractmethod
    def time(self) -> float: ...

    @abstractmethod
    def _new_pipe(self, node: str, address: Address | None) -> AnyPipe: ...

    def suspect(self) -> None:
        """The topology may have changed."""

    def pipe_to(self, address: Address | None) -> AnyPipe:
        """None is the one address of a plain URL."""
        node = node_name(address) if address else str(self.target)
        return self.pipes.get(node) or self.pipes.setdefault(node, self._new_pipe(node, address))

    def node_for(self, codec: Codec, key: StoredKey) -> str:
        """The breaker's name for where a call on this key would go."""
        if not self.pipes:
            return self.directory
        return self.router.pipe_for(RedisRequest(codec, PEEK, Call((key,), ()))).node

    def current(self) -> Self:
        """As `Links`, a link keeps counts to itself, even while it is closing."""
        return self

    def if_open(self) -> Self:
        return self

    def _route_by(self, view: Any) -> list[AnyPipe]:
        """Return the pipes that are no longer in use."""
        self.view, in_use = view, self.router.adopt(view)
        return [self.pipes.pop(node) for node, pipe in [*self.pipes.items()] if pipe not in in_use]
