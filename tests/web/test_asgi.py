"""What is particular to ASGI. test_servers.py has the cases that every server shares."""

import litestar
import pytest
import quart
from fastapi import APIRouter, FastAPI

from distlimit_async import (
    AsyncLimiter,
    BackendUnavailable,
    RateLimitExceeded,
    TokenBucket,
)
from distlimit_async.integrations.asgi import RateLimitMiddleware, error_reply, route_path
from tests.web.calls import converse, hello, request, statuses


async def test_chunks_pass_one_by_one_after_one_charge(limited):
    sent = []

    async def stream(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for chunk in range(10):
            await send({"type": "http.response.body", "body": b"x", "more_body": chunk < 9})
            assert len(sent) == chunk + 2

    limiter = limited("5/minute")
    await converse(RateLimitMiddleware(stream, limiter), sent=sent)
    assert [each["type"] for each in sent] == ["http.response.start"] + ["http.response.body"] * 10
    assert (await limiter.peek("203.0.113.1")).remaining == 4


async def test_direct_nested_mounted_and_unknown_routes_all_count(limited):
    app, outer, inner, mounted = FastAPI(), APIRouter(), APIRouter(), FastAPI()
    for router in app, inner, mounted:
        router.get("/x")(lambda: "ok")
    outer.include_router(inner, prefix="/inner")
    app.include_router(outer, prefix="/outer")
    app.mount("/mounted", mounted)
    app.add_middleware(RateLimitMiddleware, limiter=limited("4/minute"))
    paths = ["/x", "/outer/inner/x", "/mounted/x", "/missing"]
    assert await statuses(app, *paths, *paths) == [200, 200, 200, 404, 429, 429, 429, 429]


async def test_a_websocket_is_closed_where_the_server_cannot_answer_429(limited):
    async def accept(scope, receive, send):
        await send({"type": "websocket.accept"})

    app = RateLimitMiddleware(accept, limited("1/minute"))
    assert (await converse(app, type="websocket"))[0]["type"] == "websocket.accept"
    assert await converse(app, type="websocket") == [{"type": "websocket.close", "code": 1008}]


async def test_a_refusal_after_the_reply_has_started_is_not_answered_twice(limited):
    inner = limited("1/minute")

    async def late(scope, receive, send):
        await inner.acquire()
        await send({"type": "http.response.start", "status": 200})
        await inner.acquire(max_wait=0)

    sent = []
    with pytest.raises(RateLimitExceeded):
        await converse(RateLimitMiddleware(late, None), sent=sent)
    assert len(sent) == 1


async def test_the_headers_are_the_same_on_every_backend(backend):
    limiter = AsyncLimiter(TokenBucket(6, 60), backend, name="web")
    app = RateLimitMiddleware(hello, limiter, cost=3)
    replies = [await request(app) for _ in range(3)]
    assert dict(replies[0].headers) == {
        "ratelimit-policy": '"1m";q=6;w=60',
        "ratelimit": '"1m";r=3;t=30',
    }
    assert [each.headers["ratelimit"] for each in replies[1:]] == ['"1m";r=0;t=10', '"1m";r=0;t=30']


async def test_an_outage_after_the_charge_does_not_fail_the_request():
    class Failing(AsyncLimiter):
        async def peek(self, key, **options):
            raise BackendUnavailable

    reply = await request(RateLimitMiddleware(hello, Failing(TokenBucket(6, 60)), cost=6))
    assert (reply.status_code, reply.headers["ratelimit"]) == (200, '"1m";r=0;t=60')


@pytest.mark.parametrize(
    ("root", "path", "route"),
    [
        ("/api", "/api/health", "/health"),
        ("/api/", "/api/health", "/health"),
        ("/api", "/health", "/health"),
        ("/api", "/api-status", "/api-status"),
        ("/", "/health", "/health"),
    ],
)
async def test_a_root_path_ends_at_a_segment(limited, root, path, route):
    assert route_path({"path": path, "root_path": root}) == route
    app = RateLimitMiddleware(hello, limited("1/minute"), exempt=route)
    for _ in range(2):
        assert (await converse(app, path=path, root_path=root))[0]["status"] == 200


def litestar_app(work):
    def too_many(request, error):
        body, status, headers = error_reply(request.scope, error)
        return litestar.Response(body, status_code=status, headers=headers)

    @litestar.get("/")
    async def handler() -> str:
        return await work()

    return litestar.Litestar(
        [handler], exception_handlers={RateLimitExceeded: too_many}, logging_config=None
    )


def quart_app(work):
    app = quart.Quart(__name__)
    app.get("/")(work)
    app.register_error_handler(
        RateLimitExceeded, lambda error: error_reply(quart.request.scope, error)
    )
    return app


@pytest.mark.parametrize("build", [litestar_app, quart_app])
async def test_a_framework_that_catches_errors_itself_can_give_the_same_429(limited, build):
    inner = limited("1/hour")

    async def work():
        await inner.acquire(max_wait=0)
        return "ok"

    bare = build(work)
    app = RateLimitMiddleware(bare, limited("5/minute"))
    assert await statuses(app, "/") == [200]
    denied, alone = await request(app), await request(bare)
    assert denied.headers["ratelimit"] == '"1m";r=4, "1h";r=0;t=3600'
    assert alone.headers["ratelimit"] == '"1h";r=0;t=3600'
    for reply in denied, alone:
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "3600")
        assert reply.headers["content-type"] == "application/problem+json"
        assert reply.json()["violated-policies"] == ["1h"]
        assert len(reply.headers.multi_items()) == len(reply.headers.keys())


def test_error_reply_takes_only_a_limiters_errors():
    with pytest.raises(TypeError, match=r"must be a RateLimitExceeded.*KeyError"):
        error_reply({}, KeyError())
