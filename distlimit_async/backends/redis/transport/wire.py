"""A pool's connection, once it is open: bytes go out, and replies are handed on as they come."""

import asyncio
import select
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import hiredis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, ConnectionError, ResponseError

from distlimit_async._core.clock import monotonic
from distlimit_async._core.threads import unpatched
from distlimit_async.backends.redis.transport.pool import Lender, Pool

OnReply = Callable[[Any], None]  # an error reply is a ResponseError; what this raises is a loss
OnLoss = Callable[[Exception], None]

# For this many seconds a reply is proof enough of a live connection, which spares a caller in a
# tight loop a system call. A closing so soon could as well have crossed the command on its way.
FRESH = 0.0001


def poll_for(descriptor: int) -> Callable[[int], object] | None:
    """A function of milliseconds that is true once there is something to read. Windows has none."""
    if not hasattr(select, "poll"):
        return None
    poller: select.poll = unpatched("select", "poll")()
    poller.register(descriptor, select.POLLIN)
    return poller.poll


class Wire(asyncio.BufferedProtocol):
    """Reads the connection's socket in place of redis-py's streams.

    That saves a task and two iterations of the loop on each round trip, and it notices at once when
    an idle connection dies.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        on_reply: OnReply,
        on_loss: OnLoss,
        on_close: Callable[[], None],
    ) -> None:
        self._transport = transport
        self._on_reply, self._on_loss, self._on_close = on_reply, on_loss, on_close
        self._poll = None  # A socket that is already closed is left to `is_closing`.
        if not transport.is_closing():
            self._poll = poll_for(transport.get_extra_info("socket").fileno())
        self._buffer = memoryview(bytearray(1 << 16))
        self._reader = hiredis.Reader(replyError=ResponseError, protocolError=ConnectionError)
        self._open = True
        self._fresh_until = 0.0
        self._streams = transport.get_protocol()
        transport.set_protocol(self)

    def send(self, commands: bytes, count: int) -> None:
        self._transport.write(commands)

    def is_stale(self) -> bool:
        """Whether the server has closed it. Ask only while no reply is due.

        This asks the system, because a loop that was busy or frozen has not noticed yet.
        """
        if monotonic() < self._fresh_until:
            return False
        return self._transport.is_closing() or bool(self._poll and self._poll(0))

    def close(self) -> None:
        """Disconnect, and call back no more."""
        self._open = False
        self._transport.abort()
        self._on_close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._fresh_until = monotonic() + FRESH
        try:
            self._reader.feed(self._buffer[:nbytes])  # type: ignore[arg-type]
            while self._open and (reply := self._reader.gets()) is not False:
                self._on_reply(reply)
        except Exception as error:
            self._on_loss(error)

    def eof_received(self) -> None:
        self._lose(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._streams.connection_lost(exc)  # for which redis-py waits when it disconnects
        self._lose(exc)

    def _lose(self, error: Exception | None) -> None:
        if self._open:
            self._on_loss(error or ConnectionError("Connection closed by server."))


class Relay:
    """The same through redis-py's public methods, which is slower.

    It serves a connection whose socket cannot be reached, such as fakeredis's.
    """

    def __init__(
        self, pool: Pool, connection: AbstractConnection, on_reply: OnReply, on_loss: OnLoss
    ) -> None:
        self._pool, self._connection = pool, connection
        self._on_reply, self._on_loss = on_reply, on_loss
        self._turn = asyncio.Lock()
        self._exchanges: set[asyncio.Task[None]] = set()

    def send(self, commands: bytes, count: int) -> None:
        self._exchanges.add(exchange := asyncio.Task(self._exchange(commands, count)))
        exchange.add_done_callback(self._exchanges.discard)

    def is_stale(self) -> bool:
        return False  # each exchange sees to that itself

    def close(self) -> None:
        for exchange in self._exchanges:
            exchange.cancel()
        self._pool.discard(self._connection)

    async def _exchange(self, commands: bytes, count: int) -> None:
        async with self._turn:
            try:
                await asyncio.sleep(0)  # so that the loop notices if the server has closed it
                await self._pool.ensure_connection(self._connection)
                await self._connection.send_packed_command(commands, check_health=False)
                for _ in range(count):
                    self._on_reply(await self._read())
            except Exception as error:
                self._on_loss(error)

    async def _read(self) -> Any:
        try:
            return await self._connection.read_response(
                disable_decoding=True, disconnect_on_error=False
            )
        except ResponseError as error:
            return error
        except AuthenticationError as error:
            return ResponseError(f"NOAUTH {error}")


async def log_in(pool: Lender) -> AbstractConnection:
    """Check a connection out, and make sure that the server will take commands on it."""
    connection: AbstractConnection = await pool.get_connection()
    if not (connection.password or connection.credential_provider):
        # A server that wants a password disconnects on a long command, which looks like an outage.
        try:
            await connection.send_command("PING", check_health=False)
            with suppress(ResponseError):  # NOAUTH is not one, and the script will meet the rest
                await connection.read_response()
        except BaseException:
            pool.discard(connection)
            raise
    return connection


def take_over(
    pool: Pool, connection: AbstractConnection, on_reply: OnReply, on_loss: OnLoss
) -> Wire | Relay:
    """A wire over a connection from `log_in`. Closing it gives the connection back to the pool."""
    writer = getattr(connection, "_writer", None)  # private to redis-py, which may rename it
    if isinstance(writer, asyncio.StreamWriter):
        on_close = partial(pool.discard, connection)
        return Wire(writer.transport, on_reply, on_loss, on_close)  # type: ignore[arg-type]
    return Relay(pool, connection, on_reply, on_loss)
