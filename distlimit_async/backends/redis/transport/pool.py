"""Opens connections to one server, with redis-py doing the TLS handshake and the login."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from ipaddress import ip_address
from typing import Any, Protocol, TypeVar

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import (
    AbstractConnection,
    Connection,
    SSLConnection,
    UnixDomainSocketConnection,
)
from redis.credentials import CredentialProvider
from redis.exceptions import ConnectionError, ResponseError

from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.threads import unpatched
from distlimit_async.backends.background import in_thread

T = TypeVar("T")

# Settings that tie a connection to its client, or would send, decode or time out without us.
_NOT_COPIED = (
    *("retry", "socket_timeout", "socket_connect_timeout", "health_check", "protocol"),
    *("decode_responses", "response_callbacks", "parser_class", "event_dispatcher"),
    *("connection_pool", "max_connections", "timeout", "maint", "orig_", "oss_", "himport"),
)
# The system's default is to wait two hours, by when a NAT or a load balancer has long forgotten
# an idle connection. Each system has only some of these names.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}

# What a task's connections call whenever they hear from a server.
on_progress = ContextVar[Callable[[], None]]("on_progress", default=lambda: None)


class Lender(Protocol):
    """A `Pool`, or its blocking twin."""

    async def get_connection(self) -> Any: ...
    async def release(self, connection: Any) -> None: ...
    def discard(self, connection: Any) -> None: ...


def connection_options(
    options: Mapping[str, Any], address: tuple[str, int] | None = None
) -> dict[str, Any]:
    """The options for a connection of ours, from those of a URL or a client."""
    kept = {name: value for name, value in options.items() if not name.startswith(_NOT_COPIED)}
    if address:
        kept["host"], kept["port"] = address
    if provider := kept.get("credential_provider"):
        kept["credential_provider"] = _FallibleProvider(provider)
    if issubclass(kept.get("connection_class", Connection), Connection):
        kept.setdefault("socket_keepalive", True)
        kept["socket_keepalive_options"] = kept.get("socket_keepalive_options") or {
            getattr(socket, name): n for name, n in _KEEPALIVE.items() if hasattr(socket, name)
        }
    return kept | {"protocol": 2}


def unnamed(connection: T) -> T:
    """twemproxy hangs up on CLIENT SETINFO, which redis-py sends if one of these is set.

    Its versions differ in which they have, and in whether an argument can unset it.
    """
    for name in "lib_name", "lib_version", "driver_info":
        setattr(connection, name, None)
    return connection


class _Reporting(AbstractConnection):
    """A login takes many round trips, and a timeout bounds the silence in each, not their sum."""

    async def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            reply = await super().read_response(*args, **options)
        except ResponseError:
            on_progress.get()()
            raise
        on_progress.get()()
        return reply


class _UnixSocket(_Reporting, UnixDomainSocketConnection):
    pass


class _OwnLookUp(_Reporting, Connection):
    """asyncio looks a host name up in the default executor, which the application may fill."""

    _ip: str

    async def _connect(self) -> None:
        addresses = await _addresses_of(self.host, self.port)
        on_progress.get()()
        for self._ip in addresses:
            try:
                await super()._connect()  # type: ignore[no-untyped-call]
                return on_progress.get()()
            except OSError:
                if self._ip is addresses[-1]:
                    raise

    def _connection_arguments(self) -> Mapping[str, Any]:
        arguments = {**super()._connection_arguments(), "host": self._ip}
        return arguments | {"server_hostname": self.host} if "ssl" in arguments else arguments


class _OwnLookUpWithTLS(_OwnLookUp, SSLConnection):
    pass


_OUR_OWN = {
    Connection: _OwnLookUp,
    SSLConnection: _OwnLookUpWithTLS,
    UnixDomainSocketConnection: _UnixSocket,
}


async def _addresses_of(host: str, port: int) -> list[str]:
    with suppress(ValueError):
        return [str(ip_address(host))]
    look_up = partial(unpatched("socket", "getaddrinfo"), host, port, type=socket.SOCK_STREAM)
    return [address[0] for *_, address in await in_thread(look_up)]


class Pool(ConnectionPool):
    """A pool whose connections never retry, and have no deadline but ours.

    It lends them itself, because some versions of redis-py let one slow login hold up all others,
    and lend a connection again whose login was interrupted.

    Args:
        options: redis-py's, for a connection.
        address: A host and port, in place of those in `options`.
        like: A pool with the same TLS options. The two share an SSL context, which is slow to make.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        address: tuple[str, int] | None = None,
        like: "Pool | None" = None,
    ) -> None:
        kept = connection_options(options, address)
        kind = kept.get("connection_class", Connection)
        kept["connection_class"] = _OUR_OWN.get(kind, kind)
        # The pipe has its own deadline, which does not take a busy event loop for an outage.
        super().__init__(**kept, socket_timeout=None, socket_connect_timeout=None)
        self._first: AbstractConnection | None = like._first if like else None
        self._made: list[AbstractConnection] = []
        self._free: list[AbstractConnection] = []
        self._spoiled: set[AbstractConnection] = set()
        self._free.append(self._make())  # with no I/O, but it refuses an unknown option

    async def get_connection(self, *_: Any, **__: Any) -> Any:
        """A connection that is open and logged in."""
        connection = self._free.pop() if self._free else self._make()
        try:
            if connection in self._spoiled:
                await connection.disconnect(nowait=True)
                self._spoiled.remove(connection)
            await self.ensure_connection(connection)
        except BaseException:
            try:
                await connection.disconnect(nowait=True)
            finally:
                self.discard(connection)
            raise
        return connection

    async def release(self, connection: AbstractConnection) -> None:
        """Take back a connection that has no reply unread."""
        self._free.append(connection)

    def discard(self, connection: AbstractConnection) -> None:
        """Take back a connection that has to be opened anew before it is lent again."""
        self._spoiled.add(connection)
        self._free.append(connection)

    async def disconnect(self, inuse_connections: bool = True) -> None:
        for connection in list(self._made if inuse_connections else self._free):
            await connection.disconnect()

    def _make(self) -> AbstractConnection:
        connection: AbstractConnection = unnamed(self.make_connection())  # type: ignore[no-untyped-call]
        self._first = self._first or connection
        if isinstance(connection, SSLConnection) and isinstance(self._first, SSLConnection):
            connection.ssl_context = self._first.ssl_context
        self._made.append(connection)
        return connection


class _FallibleProvider(CredentialProvider):
    """Makes an outage of whatever a credential provider raises: it calls a service of its own."""

    def __init__(self, provider: CredentialProvider) -> None:
        self._provider = provider

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        with _as_an_outage():
            return self._provider.get_credentials()

    async def get_credentials_async(self) -> tuple[str] | tuple[str, str]:
        with _as_an_outage():
            return await self._provider.get_credentials_async()


@contextmanager
def _as_an_outage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_interrupt(error)
        what = f"{type(error).__name__}: {error}"
        raise ConnectionError(f"the credential provider failed with {what}") from error
