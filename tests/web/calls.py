"""Calling ASGI apps in this process."""

import httpx


async def hello(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"hello"})


async def request(app, path="/", method="GET", *, peer="203.0.113.1", **options):
    transport = httpx.ASGITransport(app, client=peer and (peer, 5000))
    async with httpx.AsyncClient(transport=transport, base_url="http://app.test") as client:
        return await client.request(method, path, **options)


async def statuses(app, *paths, **options):
    return [(await request(app, path, **options)).status_code for path in paths]


async def converse(app, incoming=(), *, sent=None, **scope):
    """Run `app` on these messages, and return the ones that it sent."""
    scope = {"type": "http", "path": "/", "headers": [], "query_string": b"", **scope}
    queue = iter(incoming)
    sent = [] if sent is None else sent

    async def receive():
        return next(queue)

    async def send(message):
        sent.append(message)

    await app({"client": ("203.0.113.1", 5000), **scope}, receive, send)
    return sent
