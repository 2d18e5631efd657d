import asyncio
import time

import pytest
from fastapi import APIRouter, FastAPI
from starlette.responses import PlainTextResponse

from distlimit_async import (
    AsyncLimiter,
    CalendarWindow,
    FixedWindow,
    LocalFallback,
    RateLimitExceeded,
    SlidingWindowLog,
    TokenBucket,
)
from distlimit_async.integrations.asgi import RateLimitMiddleware
from tests.web.calls import converse, hello, request, statuses


async def test_a_denial_is_a_429_with_a_problem_and_a_rounded_up_wait(backend, clock):
    app = RateLimitMiddleware(hello, AsyncLimiter(FixedWindow(1, 10), backend, name="web"))
    allowed = await request(app)
    assert allowed.text == "hello"
    assert dict(allowed.headers) == {
        "ratelimit-policy": '"10s";q=1;w=10',
        "ratelimit": '"10s";r=0;t=10',
    }
    clock.advance(9.6)
    denied = await request(app)
    assert denied.status_code == 429
    assert denied.headers["retry-after"] == "1"
    assert denied.headers["ratelimit"] == '"10s";r=0;t=1'
    assert denied.headers["content-type"] == "application/problem+json"
    assert denied.json() == {
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Try again in 1 s.",
        "violated-policies": ["10s"],
    }
    clock.advance(0.4)
    assert await statuses(app, "/") == [200]


async def test_retry_after_depends_on_the_cost(limited, clock):
    app = RateLimitMiddleware(hello, limited("10/minute"), cost=lambda s: int(s["path"][1:]))
    for _ in range(10):
        await request(app, "/1")
        clock.advance(2)
    assert (await request(app, "/1")).headers["retry-after"] == "40"
    assert (await request(app, "/3")).headers["retry-after"] == "44"
    never = await request(app, "/11")
    assert never.status_code == 413
    assert "retry-after" not in never.headers


async def test_every_limit_is_listed_and_no_reset_is_later_than_retry_after(limited):
    limits = {"burst": SlidingWindowLog(1, 0.5), "daily": CalendarWindow(100, "day")}
    app = RateLimitMiddleware(hello, limited(limits))
    allowed, denied = await request(app), await request(app)
    assert allowed.headers["ratelimit-policy"] == '"burst";q=1, "daily";q=100'
    assert allowed.headers["ratelimit"] == '"burst";r=0;t=1, "daily";r=99;t=86400'
    assert denied.headers["ratelimit"] == '"burst";r=0;t=1, "daily";r=99'
    assert denied.json()["violated-policies"] == ["burst"]


async def test_a_blocked_client_is_told_when_the_block_ends(limited):
    limiter = limited("5/minute")
    await limiter.block("203.0.113.1", 600)
    denied = await request(RateLimitMiddleware(hello, limiter))
    assert (denied.status_code, denied.headers["retry-after"]) == (429, "600")
    assert denied.headers["ratelimit"] == '"1m";r=0;t=600'


async def test_legacy_headers_describe_the_tightest_limit(limited):
    limiter = limited([TokenBucket(10, 60, burst=5), FixedWindow(100, 3600)])
    before = time.time()
    headers = (await request(RateLimitMiddleware(hello, limiter, legacy_headers=True))).headers
    assert (headers["x-ratelimit-limit"], headers["x-ratelimit-remaining"]) == ("5", "4")
    assert before + 6 <= int(headers["x-ratelimit-reset"]) <= time.time() + 7


async def test_no_header_is_sent_twice(limited):
    inner = PlainTextResponse("hi", headers={"RateLimit": "stale", "X-RateLimit-Limit": "9"})
    inner = RateLimitMiddleware(inner, limited("1/minute; 50/hour"))
    app = RateLimitMiddleware(inner, limited("5/minute"), legacy_headers=True)
    allowed, denied = await request(app), await request(app)
    assert allowed.headers["ratelimit"] == '"1m";r=0;t=60, "1h";r=49;t=3600'
    assert allowed.headers["x-ratelimit-limit"] == "1"
    assert denied.headers["ratelimit"] == '"1m";r=0;t=60, "1h";r=49'
    for reply in allowed, denied:
        assert len(reply.headers.raw) == len(dict(reply.headers.raw))


async def test_no_name_or_key_can_break_a_header(limited):
    name = 'a"\\\r\nSet-Cookie: é%'
    app = RateLimitMiddleware(hello, limited({name: "1/minute"}), key="\r\nX: y")
    await request(app)
    denied = await request(app)
    assert denied.headers["ratelimit"] == r'"a\"\\%0D%0ASet-Cookie: %C3%A9%25";r=0;t=60'
    assert denied.json()["violated-policies"] == [name]


async def test_the_limiter_and_key_may_be_chosen_for_each_request(limited):
    free = limited("1/minute")
    tiers = {"/free": free, "/paid": free.with_limits("3/minute")}

    async def tier(scope):
        return tiers.get(scope["path"])

    app = RateLimitMiddleware(hello, tier, key=lambda scope: dict(scope["headers"]).get(b"user"))
    assert await statuses(app, "/free", "/free", headers={"user": "ann"}) == [200, 429]
    assert await statuses(app, *["/paid"] * 4, headers={"user": "bo"}) == [200, 200, 200, 429]
    assert await statuses(app, "/other", "/other", headers={"user": "ann"}) == [200, 200]
    assert not await free.peek("ann")
    assert await statuses(app, "/free", "/free") == [200, 429]  # No key is no way out.
    assert not await free.peek("203.0.113.1")


@pytest.mark.parametrize(("option", "value"), [("limiter", "5/minute"), ("key", ["ann"])])
async def test_a_function_that_gives_the_wrong_thing_is_named(limited, option, value):
    app = RateLimitMiddleware(hello, **{"limiter": limited("1/s"), option: lambda scope: value})
    with pytest.raises(TypeError, match=f"{option} must be"):
        await request(app)


async def test_exempt_paths_and_preflights_are_free(limited):
    app = RateLimitMiddleware(hello, limited("1/minute"), exempt="/ready, /health")
    preflight = {"Origin": "https://a.test", "Access-Control-Request-Method": "POST"}
    assert await statuses(app, "/", "/", method="OPTIONS", headers=preflight) == [200, 200]
    assert "ratelimit" not in (await request(app, "/health")).headers
    assert await statuses(app, "/", "/", method="OPTIONS") == [200, 429]
    assert await statuses(app, "/", headers=preflight) == [429]
    assert await statuses(app, "/health", "/healthy") == [200, 429]
    assert (await converse(app, path="/api/health", root_path="/api"))[0]["status"] == 200


async def test_it_waits_only_when_told_to(limited, clock):
    limiter = limited("1/second", max_wait=60)
    assert await statuses(RateLimitMiddleware(hello, limiter), "/", "/") == [200, 429]
    waiting = asyncio.create_task(request(RateLimitMiddleware(hello, limiter, max_wait=2)))
    while not (limiter.waiters or waiting.done()):
        await asyncio.sleep(0)
    assert not waiting.done()
    clock.advance(1)
    assert (await waiting).status_code == 200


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


async def test_the_reply_can_be_customised_and_keeps_its_headers(limited):
    def on_denied(scope, denial):
        text = f"{scope['path']} is over {denial.decision.limit_name}"
        return PlainTextResponse(text, denial.status, headers={"Retry-After": "0"})

    app = RateLimitMiddleware(hello, limited("1/minute"), on_denied=on_denied)
    await request(app)
    denied = await request(app, "/a")
    assert (denied.status_code, denied.text) == (429, "/a is over 1m")
    assert (denied.headers["retry-after"], denied.headers["ratelimit"]) == ("60", '"1m";r=0;t=60')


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


async def test_the_app_can_settle_the_permit(limited):
    async def costly(scope, receive, send):
        await scope["distlimit.permit"].settle(5)
        await hello(scope, receive, send)

    assert await statuses(RateLimitMiddleware(costly, limited("5/minute")), "/", "/") == [200, 429]


async def test_a_shadow_limiter_is_invisible(limited):
    app = RateLimitMiddleware(hello, limited("1/minute", shadow=True))
    for _ in range(2):
        reply = await request(app)
        assert (reply.status_code, dict(reply.headers)) == (200, {})


@pytest.mark.parametrize(
    ("on_outage", "expected"),
    [
        ("deny", [503, 503]),
        ("raise", [503, 503]),
        ("allow", [200, 200]),
        (LocalFallback(0.5), [200, 429]),
    ],
)
async def test_an_outage(dead_backend, on_outage, expected):
    limiter = AsyncLimiter("2/hour", dead_backend, name="web", on_outage=on_outage)
    app = RateLimitMiddleware(hello, limiter)
    first, second = await request(app), await request(app)
    assert [first.status_code, second.status_code] == expected
    assert "ratelimit" not in first.headers
    assert "127.0.0.1" not in first.text
    assert ("retry-after" in second.headers) == second.is_error


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"limiter": "5/minute"}, TypeError, "AsyncLimiter.*'5/minute'"),
        ({"exempt": ["health"]}, ValueError, "exact paths.*'health'"),
        ({"exempt": ["/static/*"]}, ValueError, "for a pattern"),
        ({"trusted_proxies": ["*"]}, ValueError, r"networks.*not '\*'"),
        ({"trusted_proxies": None}, TypeError, "trusted_proxies must be a list"),
        ({"proxy_header": "HTTP_X_REAL_IP"}, ValueError, "proxy_header.*'HTTP_X_REAL_IP'"),
        ({"key": 1.5}, TypeError, "key must be.*float"),
        ({"cost": {"tokens": -1}}, ValueError, "cost must be.*-1"),
        ({"max_wait": None}, TypeError, "max_wait must be.*None"),
        ({"on_denied": "slow down"}, TypeError, "on_denied must be"),
    ],
)
def test_mistakes_show_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        RateLimitMiddleware(hello, **{"limiter": None, **options})
