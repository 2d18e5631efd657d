"""A small TCP proxy that spoils the traffic between a client and a local server.

    with Proxy(server.port) as proxy:
        backend = RedisBackend(proxy.url)
        proxy.drop_reply()

It runs on threads of its own, so it keeps working while the caller's event loop is blocked.
"""

import queue
import re
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress

from tests.support.servers import HOST, free_port, wait_until


class Proxy:
    """Forwards to `port`, holding every reply back for `delay` seconds (it may be changed).

    Each method whose name ends in `_reply` spoils one reply: the first after a request that
    contains `to`. The default, b"EVAL", lets a handshake pass. The server has run the command by
    then; load the script first, or the reply spoiled is its NOSCRIPT.
    The survey that a backend makes of a new connection passes too, unless `to` is b"survey".
    """

    def __init__(self, port, *, delay=0.0):
        self.target_port = port
        self.delay = delay
        self.port = free_port()
        self.url = f"redis://{HOST}:{self.port}"
        self.accepted = 0
        self.round_trips = 0  # times that a client has sent more after it was answered
        self._queued = 0
        self._faults = deque()
        self._refusals = deque()
        self._standing_refusal = None
        self._links = set()
        self._silent = False
        self._lock = threading.Lock()

    def __enter__(self):
        self._listener = socket.create_server((HOST, self.port), backlog=1024)
        self._closing = False
        self._acceptor = _spawn(self._accept)
        return self

    def __exit__(self, *exc_info):
        self._closing = True
        socket.create_connection((HOST, self.port)).close()  # Wakes the acceptor.
        self._acceptor.join()
        self._listener.close()
        self.reset()

    @property
    def connections(self):
        """How many connections are open now. `accepted` counts all that there have been."""
        return len(self._links)

    @property
    def replies(self):
        """How many replies have come from the server, delivered or still held back."""
        with self._lock:
            return self._queued

    def drop_reply(self, *, to=b"EVAL", close=True):
        """Lose a reply. Then close the connection, or leave it open and mute for good."""
        self._faults.append((to, lambda link, data: link.close() if close else link.mute()))

    def delay_reply(self, seconds, *, to=b"EVAL"):
        """Deliver a reply late, and those behind it in order."""

        def fault(link, data):
            time.sleep(seconds)
            link.client.sendall(data)

        self._faults.append((to, fault))

    def hold_reply(self, until, *, to=b"EVAL"):
        """Deliver a reply once `until()` is true, and those behind it in order."""

        def fault(link, data):
            wait_until(until, "the time to deliver a reply")
            link.client.sendall(data)

        self._faults.append((to, fault))

    def halve_reply(self, *, to=b"EVAL", close=True):
        """Deliver half of a reply. Then close the connection, or leave it open and mute."""

        def fault(link, data):
            link.client.sendall(data[: len(data) // 2])
            link.close() if close else link.mute()

        self._faults.append((to, fault))

    def reset_reply(self, *, to=b"EVAL"):
        """Answer with a TCP reset in place of a reply."""
        self._faults.append((to, lambda link, data: link.close(reset=True)))

    def refuse(self, error, *, to=b"EVAL"):
        """Answer with this error in the server's place, which never gets the request."""
        self._refusals.append((to, f"-{error}\r\n".encode()))

    def refuse_always(self, pattern, error):
        """Answer with this error whenever a request matches the regular expression."""
        self._standing_refusal = re.compile(pattern), f"-{error}\r\n".encode()

    def reset(self):
        """Reset every open connection now. New ones are served."""
        for link in self._links.copy():
            link.close(reset=True)

    def go_silent(self):
        """Accept connections but pass nothing on. One that loses bytes so stays mute for good."""
        self._silent = True

    def heal(self):
        """End the silence, and forget faults that have not struck yet."""
        self._silent = False
        self._faults.clear()
        self._refusals.clear()

    def _refusal_of(self, request):
        if self._standing_refusal and self._standing_refusal[0].search(request):
            return self._standing_refusal[1]
        return self._take(self._refusals, request)

    def _take(self, faults, request):
        with self._lock:
            if faults and faults[0][0] in request and _is_meant(faults[0][0], request):
                return faults.popleft()[1]
        return None

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                client.close()
                return
            self.accepted += 1
            try:
                server = socket.create_connection((HOST, self.target_port))
            except OSError:
                client.close()
            else:
                link = _Link(self, client, server)
                self._links.add(link)
                _spawn(link.run)


class _Link:
    """One client's connection and its twin to the server."""

    def __init__(self, proxy, client, server):
        self.client = client
        self._proxy = proxy
        self._server = server
        self._replies = queue.SimpleQueue()
        self._faults = deque()
        self._muted = self._was_answered = False
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self):
        with self.client, self._server:
            helpers = [_spawn(self._read_replies), _spawn(self._deliver_replies)]
            for data in self._chunks(self.client):
                self._proxy.round_trips += self._was_answered
                self._was_answered = False
                if refusal := self._proxy._refusal_of(data):
                    self._replies.put((0, refusal, None))
                    continue
                if fault := self._proxy._take(self._proxy._faults, data):
                    self._faults.append(fault)
                with suppress(OSError):
                    self._server.sendall(data)
            with suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)
            for helper in helpers:
                helper.join()
        self._proxy._links.discard(self)

    def mute(self):
        self._muted = True

    def close(self, *, reset=False):
        """End `run`, which closes both sockets."""
        self.mute()
        with suppress(OSError):
            if reset:  # Closing with a linger of zero sends RST.
                self.client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.client.shutdown(socket.SHUT_RD if reset else socket.SHUT_RDWR)

    def _chunks(self, source):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self._proxy._silent:
                    self.mute()
                if not self._muted:
                    yield data

    def _read_replies(self):
        for data in self._chunks(self._server):
            fault = self._faults.popleft() if self._faults else None
            with self._proxy._lock:
                self._replies.put((time.monotonic() + self._proxy.delay, data, fault))
                self._proxy._queued += 1
        self._replies.put(None)

    def _deliver_replies(self):
        with suppress(OSError):
            for due, data, fault in iter(self._replies.get, None):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                if self._muted:
                    continue
                self._was_answered = True
                if fault:
                    fault(self, data)
                else:
                    self.client.sendall(data)
        if not self._muted:
            self.close()


def _is_meant(to, request):
    return to == b"survey" or b"survey" not in request


def _spawn(function):
    thread = threading.Thread(target=function, name="proxy", daemon=True)
    thread.start()
    return thread
