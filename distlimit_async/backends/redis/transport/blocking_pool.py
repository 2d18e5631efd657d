"""Opens connections to one server for blocking callers, with redis-py's blocking classes.

They are dressed as its async ones, so that the login, the survey and a look-up are written once.
"""

from collections.abc import Mapping
from typing import Any

import redis
import redis.asyncio.connection
from redis.credentials import CredentialProvider

from distlimit_async.backends.redis.transport.pool import connection_options, unnamed
from distlimit_async.backends.redis.transport.target import Address, Target

_BLOCKING_TWINS: dict[type, type] = {
    redis.asyncio.connection.Connection: redis.Connection,
    redis.asyncio.connection.SSLConnection: redis.SSLConnection,
    redis.asyncio.connection.UnixDomainSocketConnection: redis.UnixDomainSocketConnection,
}


def needs_event_loop(options: Mapping[str, Any]) -> bool:
    """Whether a lent client connects with async code of the user's own."""
    try:
        _connection(connection_options(options), timeout=1)
    except (KeyError, TypeError):
        return True
    return _is_async_only(options.get("credential_provider")) or bool(
        options.get("redis_connect_func")
    )


class BlockingPool:
    """It keeps no connection: each has one use."""

    def __init__(self, target: Target, address: Address | None, timeout: float) -> None:
        self._target, self._timeout = target, timeout
        self._options = connection_options(target.options, address)

    async def get_connection(self) -> Any:
        """A connection that is open and logged in. Each step may take the whole timeout."""
        self._target.check_files()
        connection = _connection(self._options, self._timeout)
        try:
            connection.connect()
        except BaseException:
            connection.disconnect()
            raise
        return _Awaited(connection)

    async def release(self, connection: Any) -> None:
        self.discard(connection)

    def discard(self, connection: Any) -> None:
        connection.inner.disconnect()

    @staticmethod
    def take_socket(connection: Any) -> Any:
        """redis-py then has no more to do with it."""
        opened, connection.inner._sock = connection.inner._sock, None
        connection.inner.disconnect()
        return opened


class _Awaited:
    def __init__(self, inner: Any) -> None:
        self.inner, self.pack_commands = inner, inner.pack_commands
        self.password, self.credential_provider = inner.password, inner.credential_provider

    async def send_command(self, *words: object, **options: Any) -> None:
        self.inner.send_command(*words, **options)

    async def send_packed_command(self, packed: object, **options: Any) -> None:
        self.inner.send_packed_command(packed, **options)

    async def read_response(self, **options: Any) -> Any:
        return self.inner.read_response(**options)

    async def disconnect(self, nowait: bool = False) -> None:
        self.inner.disconnect()


def _connection(options: Mapping[str, Any], timeout: float) -> Any:
    kept = {name: value for name, value in options.items() if name != "encoder_class"}
    kind = _BLOCKING_TWINS[kept.pop("connection_class", redis.asyncio.connection.Connection)]
    return unnamed(kind(**kept, socket_timeout=timeout, socket_connect_timeout=timeout))


def _is_async_only(provider: object) -> bool:
    method = getattr(type(provider), "get_credentials", CredentialProvider.get_credentials)
    return provider is not None and method is CredentialProvider.get_credentials
