"""Werkzeug's server does not close a response once its client has reset the connection."""

import socket
import struct
import threading

import flask
import pytest
from werkzeug.serving import make_server

from distlimit_async import Concurrency, Limiter
from distlimit_async.integrations.flask import rate_limit
from distlimit_async.integrations.wsgi import RateLimitMiddleware
from tests.support.servers import HOST, wait_until


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("layer", ["middleware", "decorator"])
def test_a_slot_is_freed_after_a_hang_up(layer, streams, no_collector):
    limiter, app, arrived = Limiter(Concurrency(1)), flask.Flask(__name__), threading.Event()

    def view():
        arrived.wait(30)
        return (b"x" * 1000 for _ in range(1000)) if streams else "page"

    if layer == "middleware":
        app.wsgi_app = RateLimitMiddleware(app.wsgi_app, limiter, key="k")
    app.get("/")(rate_limit(limiter, key="k")(view) if layer == "decorator" else view)
    server = make_server(HOST, 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        with socket.create_connection((HOST, server.port)) as client:
            client.sendall(b"GET / HTTP/1.1\r\nHost: shop\r\n\r\n")
            wait_until(lambda: not limiter.peek("k"), "the request")
            client.sendall(b"more")  # The server reads on after its reply, and meets the reset.
            arrived.set()
            client.recv(1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wait_until(lambda: limiter.peek("k"), "the slot", timeout=10)
    finally:
        server.shutdown()
