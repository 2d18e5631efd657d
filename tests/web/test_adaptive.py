import asyncio
from datetime import timedelta

import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from distlimit_async import AdaptiveCost, RateLimitExceeded, TokenBucket
from distlimit_async.integrations.asgi import RateLimitMiddleware
from distlimit_async.integrations.fastapi import RateLimit
from tests.web.calls import converse, hello, request, statuses


@pytest.fixture
def adaptive(clock):
    return AdaptiveCost(unit=1, clock=clock)


def test_the_cost_follows_a_moving_average_from_1_up_to_the_capacity(limited):
    limiter = limited(TokenBucket(100, 1, burst=25))
    adaptive = AdaptiveCost(timedelta(milliseconds=10), smoothing=0.5)
    costs = [adaptive.cost("a", limiter)]
    for seconds in 0.001, 0.199, 0.3, 60:
        adaptive.record("a", seconds)
        costs.append(adaptive.cost("a", limiter))
    assert costs == [1, 1, 10, 20, 25]
    assert adaptive.cost("b", limiter) == 1
    limiter.update(TokenBucket(7, 1))
    assert adaptive.cost("a", limiter) == 7


def test_with_several_limits(limited):
    limiter = limited({"calls": "5/s", "work": "100/s"})
    costs = []
    for name in None, "work":
        adaptive = AdaptiveCost(1, limit_name=name)
        adaptive.record("a", 30)
        costs.append(adaptive.cost("a", limiter))
    assert costs == [{"calls": 5, "work": 30}, {"work": 30}]
    with pytest.raises(ValueError, match=r"\['calls', 'work'\], not 'wrok'"):
        AdaptiveCost(limit_name="wrok").cost("a", limiter)


def test_the_table_keeps_the_endpoints_in_use():
    adaptive = AdaptiveCost(max_endpoints=3)
    for number in range(100):
        adaptive.record("busy", 1)
        adaptive.record(f"once {number}", 1)
    assert adaptive.averages.keys() == {"busy", "once 98", "once 99"}


@pytest.mark.parametrize(
    "options",
    [
        {"unit": 0},
        {"unit": float("nan")},
        {"smoothing": 0},
        {"smoothing": 2},
        {"smoothing": "0.5"},
        {"max_endpoints": 0},
        {"clock": 5},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        AdaptiveCost(**options)


async def test_throttle_times_each_function_without_its_wait(limited, adaptive, clock):
    limiter = limited("10/hour")
    throttle = limiter.throttle(cost=adaptive)

    @throttle
    async def slow():
        clock.advance(8)

    @throttle
    async def quick():
        pass

    for function in slow, quick, slow:
        await function()
    assert (await limiter.peek()).remaining == 0
    waiting = asyncio.create_task(quick())
    while not limiter.waiters:
        await asyncio.sleep(0)
    clock.advance(3600)
    await waiting
    assert sorted(adaptive.averages.values()) == [0, 8]


async def test_overlapping_blocks_of_one_throttle_are_timed_apart(limited, clock):
    adaptive = AdaptiveCost(1, smoothing=1, clock=clock)
    throttle = limited("100/hour").throttle(cost=adaptive.named("report"))

    async def block(until):
        async with throttle:
            await until.wait()
        return adaptive.averages["report"]

    ends, tasks = [asyncio.Event(), asyncio.Event()], []
    for end in ends:
        tasks.append(asyncio.create_task(block(end)))
        await asyncio.sleep(0)
        clock.advance(2)
    for end in ends:
        end.set()
    assert await asyncio.gather(*tasks) == [4, 2]


async def test_throttle_does_not_time_what_failed_or_was_denied(limited, adaptive):
    throttle = limited("1/hour").throttle(cost=adaptive, max_wait=0)
    for error in KeyError, RateLimitExceeded:
        with pytest.raises(error):
            async with throttle:
                raise KeyError
    assert adaptive.averages == {}


@pytest.fixture(params=["middleware", "dependency"])
def site(request, limited, adaptive, clock):
    limiter = limited("1000/hour")
    if request.param == "middleware":
        app = FastAPI()
        app.add_middleware(RateLimitMiddleware, limiter=limiter, cost=adaptive)
    else:
        app = FastAPI(dependencies=[Depends(RateLimit(limiter, cost=adaptive))])

    def route(path, seconds):
        @app.get(path)
        async def handler(afterwards: BackgroundTasks, page: int = 1):
            if page < 1:
                raise HTTPException(404)
            clock.advance(seconds)
            afterwards.add_task(clock.advance, 20)

    route("/users/me", 0)
    route("/users/{name}", 5)
    route("/users/{name}/posts/{post}.json", 7)
    route("/files/{path:path}", 9)

    async def costs(*paths):
        found = []
        for path in paths:
            await limiter.reset("203.0.113.1")
            await statuses(app, path)
            found.append(1000 - (await limiter.peek("203.0.113.1")).remaining)
        return found

    return costs


async def test_the_paths_of_one_route_are_one_endpoint(site, adaptive):
    assert await site("/users/me", "/users/1", "/users/2") == [1, 1, 5]
    assert await site("/users/ann", "/users/users", "/users/me") == [5, 5, 1]
    assert await site("/users/ann/posts/a.json", "/users/s/posts/o.json") == [1, 7]
    assert await site("/files/a/b", "/files/c/d/e") == [1, 9]
    assert adaptive.averages == {
        "GET /users/me": 0,
        "GET /users/*": 5,
        "GET /users/*/posts/*": 7,
        "GET /files/**": 9,
    }


async def test_bad_requests_neither_lower_the_cost_nor_fill_the_table(site, adaptive):
    await site("/users/1", "/users/1?page=x", "/users/1?page=0", "/no/such/page")
    assert adaptive.averages == {"GET /users/*": 5}


async def test_ids_are_recognised_without_a_router(limited, adaptive):
    app = RateLimitMiddleware(hello, limited("100/hour"), cost=adaptive)
    await statuses(app, "/v1/users/1", "/v1/users/0b9e7a52-3c1d-4f6e-9a77-5d2c8e41f0aa", "/sha256")
    await request(app, "/v1/users/2", "POST")
    assert adaptive.averages.keys() == {"GET /v1/users/*", "GET /sha256", "POST /v1/users/*"}


async def test_a_slow_client_does_not_raise_the_cost(limited, adaptive, clock):
    def body():
        for more in True, False:
            clock.advance(60)
            yield {"type": "http.request", "body": b"x", "more_body": more}

    async def upload(scope, receive, send):
        for _ in range(2):
            clock.advance(1)
            await receive()
        clock.advance(1)
        await send({"type": "http.response.start", "status": 200})
        clock.advance(60)
        await send({"type": "http.response.body"})

    app = RateLimitMiddleware(upload, limited("100/hour"), cost=adaptive)
    await converse(app, body(), method="PUT")
    assert adaptive.averages == {"PUT /": 3}


async def test_the_work_before_a_streamed_reply_counts(limited, adaptive, clock):
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limited("100/hour"), cost=adaptive)

    @app.get("/")
    async def export():
        clock.advance(4)
        return StreamingResponse(iter(["a", "b"]))  # It calls `receive` before it starts.

    await request(app)
    assert adaptive.averages == {"GET /": 4}


@pytest.mark.parametrize("by_middleware", [True, False])
async def test_a_cost_function_may_name_the_endpoint(limited, adaptive, clock, by_middleware):
    app, limiter, report = FastAPI(), limited("10/hour"), adaptive.named("report")
    if by_middleware:
        app.add_middleware(RateLimitMiddleware, limiter=limiter, cost=lambda scope: report)
    else:
        app.router.dependencies.append(Depends(RateLimit(limiter, cost=lambda: report)))

    @app.get("/{name}")
    async def handler():
        clock.advance(6)

    assert await statuses(app, "/a", "/b", "/c") == [200, 200, 429]
    assert adaptive.averages == {"report": 6}


async def test_a_new_path_does_not_take_the_cost_of_a_throttled_block(limited, adaptive, clock):
    async with limited("10/hour").throttle(cost=adaptive):
        clock.advance(9)
    reply = await request(RateLimitMiddleware(hello, limited("10/hour"), cost=adaptive))
    assert "r=9" in reply.headers["ratelimit"]
