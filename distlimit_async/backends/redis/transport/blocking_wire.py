"""A blocking caller's connection, once it is open, and one round trip on it.

An interrupt can come between any two steps, even between a system call and the use of its result.
So a round trip keeps all that it knows in an `Exchange`, from which anybody can carry it on.
"""

import _socket
import os
import socket
import ssl
from collections.abc import Callable
from typing import Any

import hiredis
from redis.exceptions import ConnectionError, ResponseError

from distlimit_async._core.clock import monotonic
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.threads import gevent_hub, wait_for_socket
from distlimit_async.backends.background import forked_away
from distlimit_async.backends.redis.transport.command import Command
from distlimit_async.backends.redis.transport.vigil import Vigil
from distlimit_async.backends.redis.transport.wire import FRESH, poll_for

_NOT_READY = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError
_ONE_WRITE = 4096  # bytes, which an idle connection always takes whole
_FIRST_BUFFER = 256  # bytes


class Silence(Exception):
    """The server has neither read nor answered for the whole timeout."""


class Exchange:
    """Commands that leave together, and what has become of them."""

    is_begun = False  # They may have been written, and so never are again.
    is_written = False
    is_cut_short = False  # An interrupt may have left them half written.
    received: bytearray | None = None  # It is zero beyond what has come, as no reply has a zero.
    deadline = 0.0
    replies: list[Any] | None = None  # one for each command, once all have come
    answered = 0  # how many of those have been acted on
    is_answering = False

    def __init__(self, commands: list[Command], data: bytes) -> None:
        self.commands, self.data = commands, data


class BlockingWire:
    """Takes over the socket that redis-py has opened, and never blocks in it."""

    def __init__(self, opened: Any, timeout: float) -> None:
        # These are the functions in C, which do their work before an interrupt can be raised.
        self._write: Callable[[bytes | memoryview], int]
        if tls := getattr(opened, "_sslobj", None):
            self._socket, self._write = opened, tls.write
        else:
            self._socket = _socket.socket(fileno=opened.detach())
            self._write = self._socket.send
        self._socket.settimeout(0.0)
        self._read_into: Callable[[bytearray | memoryview], int] = self._socket.recv_into
        self._timeout, self._pid, self._vigil = timeout, os.getpid(), Vigil()
        self._poll = poll_for(self._socket.fileno())
        self._reader = _new_reader()
        self._fresh_until = 0.0

    def is_stale(self) -> bool:
        """Whether the server has closed it. Ask only while no reply is due."""
        if monotonic() < self._fresh_until or (self._poll and not self._poll(0)):
            return False
        try:  # What has come may be only a message of TLS's own.
            self._read_into(bytearray(1))
        except _NOT_READY:
            return False
        except OSError as error:
            raise_if_interrupt(error)
        return True

    def write(self, exchange: Exchange) -> None:
        """This and `read` raise Silence, OSError or RedisError if the connection is of no use."""
        exchange.is_begun = True
        try:
            written = self._write(exchange.data)
        except _NOT_READY:
            written = 0
        if written < len(exchange.data):
            self._write_rest(memoryview(exchange.data)[written:])
        exchange.is_written = True

    def read(self, exchange: Exchange) -> list[Any]:
        """A reply for each command."""
        if not exchange.is_written and len(exchange.data) > _ONE_WRITE:
            # The server answers the commands that it has got whole, and then hangs up.
            exchange.is_cut_short = exchange.is_written = True
            _socket.socket.shutdown(getattr(self._socket, "_sock", self._socket), socket.SHUT_WR)
        if exchange.received is None:
            exchange.deadline = monotonic() + self._timeout
            exchange.received = bytearray(_FIRST_BUFFER * len(exchange.commands[0].requests))
        else:
            self._reader = _new_reader()
        buffer, reader, due = exchange.received, self._reader, len(exchange.commands)
        replies: list[Any] = []
        parsed, size = 0, buffer.find(0) if buffer[-1] == 0 else len(buffer)
        if due == len(exchange.commands[0].requests) == 1 and not size:
            self._stay_awake()
        while True:
            if parsed < size:
                reader.feed(buffer, parsed, size - parsed)  # type: ignore[arg-type]
                while (reply := reader.gets()) is not False:
                    if reply != b"OK":  # to an ASKING
                        replies.append(reply)
                    if len(replies) == due:
                        self._fresh_until = monotonic() + FRESH
                        return replies
                if (parsed := size) == len(buffer):
                    exchange.received = buffer = buffer + bytes(4 * size)
                exchange.deadline = monotonic() + self._timeout
            size += self._receive(memoryview(buffer)[size:], exchange.deadline)

    def close(self) -> None:
        """This tells the server nothing while a parent or a child has the socket too."""
        self._socket.close()

    def _write_rest(self, data: memoryview) -> None:
        deadline = monotonic() + self._timeout
        while data:
            try:
                data, deadline = data[self._write(data) :], monotonic() + self._timeout
            except _NOT_READY:
                self._sleep(deadline, to_write=True)

    def _stay_awake(self) -> None:
        """Return when the reply has come, or when it is time to sleep."""
        if self._poll is None or gevent_hub() is not None or not (until := self._vigil.begin()):
            return
        while not self._poll(0):
            if monotonic() >= until:
                return self._vigil.was_in_vain()
        self._vigil.paid_off()

    def _receive(self, room: memoryview, deadline: float) -> int:
        while True:
            try:
                if count := self._read_into(room):
                    return count
                raise ConnectionError("Connection closed by server.")
            except _NOT_READY:
                pass
            self._sleep(deadline)

    def _sleep(self, deadline: float, to_write: bool = False) -> None:
        """The socket has just been tried, so a process that was stalled does not time out."""
        if (left := deadline - monotonic()) <= 0:
            raise Silence
        wait_for_socket(self._socket.fileno(), left, to_write=to_write)
        if os.getpid() != self._pid:  # A greenlet, unlike a thread, lives on in a forked child.
            raise forked_away()


def _new_reader() -> hiredis.Reader:
    return hiredis.Reader(replyError=ResponseError, protocolError=ConnectionError)
