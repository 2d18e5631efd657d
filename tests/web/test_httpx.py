import asyncio
import time

import httpx
import httpx2
import pytest

from distlimit_async import AdaptiveCost, AsyncLimiter, RateLimitExceeded
from distlimit_async.integrations.httpx import RateLimitedTransport

URL = "http://api.test/"
NOW = {"Date": "Sat, 16 Jan 2027 00:00:00 GMT"}
NOW_EPOCH = 1_800_057_600


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def library(request):
    return request.param


def client_for(library, limiter, *replies, **options):
    """A client whose server gives these (status, headers), then 200s. It keeps `.bodies`."""
    queue, bodies = iter(replies), []

    def serve(request):
        bodies.append(request.content)
        status, headers = next(queue, (200, {}))
        return library.Response(status, headers=headers)

    transport = RateLimitedTransport(limiter, library.MockTransport(serve), **options)
    client = library.AsyncClient(transport=transport, follow_redirects=True)
    client.bodies = bodies
    return client


async def queued(limiter, coroutine):
    """Start a request, and check that it has to wait."""
    task = asyncio.ensure_future(coroutine)
    while not (limiter.waiters or task.done()):
        await asyncio.sleep(0)
    assert not task.done()
    return task


async def test_requests_wait_for_their_own_host(library, limited, clock):
    limiter = limited("1/minute")
    async with client_for(library, limiter) as client:
        await client.get(URL)
        second = await queued(limiter, client.get("http://API.test/other"))
        await client.get("http://other.test/")
        assert len(client.bodies) == 2
        clock.advance(60)
        assert (await second).extensions["permit"].waited == 60


async def test_redirects_count(library, limited):
    limiter = limited("5/minute")
    await client_for(library, limiter, (302, {"Location": "/next"})).get(URL)
    assert (await limiter.peek("api.test")).remaining == 3


async def test_the_key_and_cost_may_come_from_the_request(library, limited):
    async def cost(request):
        return {"tokens": len(request.content)}

    limiter = limited({"requests": "5/minute", "tokens": "10/minute"})
    client = client_for(library, limiter, key=lambda request: request.method, cost=cost, max_wait=0)
    response = await client.post(URL, content="12345678")
    with pytest.raises(RateLimitExceeded):
        await client.post(URL, content="123")
    await response.extensions["permit"].settle({"tokens": 7})
    assert (await client.post(URL, content="123")).status_code == 200
    assert (await limiter.peek("POST")).limits["requests"].remaining == 3


def spent(reset, name="X-RateLimit-{}", **more):
    fields = {"Remaining": "0", "Reset": reset, **more}
    return {name.format(field): str(value) for field, value in fields.items()}


@pytest.mark.parametrize(
    ("status", "headers", "pause"),
    [
        (429, {"Retry-After": "7"}, 7),
        (503, {"Retry-After": "1.5"}, 1.5),
        (403, {"Retry-After": "60"}, 60),
        (429, {"Retry-After": "1", "retry-after-ms": "250"}, 0.25),
        (429, {"Retry-After": "2", "retry-after-ms": "soon"}, 2),
        (429, {"Retry-After": "Sat, 16 Jan 2027 00:00:30 GMT", **NOW}, 30),
        (429, {"Retry-After": "Sat Jan 16 00:00:30 2027", **NOW}, 30),
        (429, {"Retry-After": "Fri, 15 Jan 2027 00:00:00 GMT", **NOW}, 0),
        (429, {"Retry-After": "86400"}, 300),
        (429, {"Retry-After": "3", "RateLimit": '"a";r=0;t=50'}, 3),
        (200, {"Retry-After": "7"}, 0),
        (429, {}, 0),
        (200, {"RateLimit": '"a";r=0;t=5, "b";r=3;t=90, "c";t=20;r=0'}, 20),
        (200, {"RateLimit": '"x;r=0;t=9,";r=4;t=30'}, 0),
        (200, {"RateLimit": "limit=9, remaining=0, reset=12"}, 12),
        (200, spent(8, "RateLimit-{}"), 8),
        (200, spent(8, "X-Rate-Limit-{}"), 8),
        (200, spent(8, Remaining=1), 0),
        (403, spent(NOW_EPOCH + 40, Limit=5000) | NOW, 40),
        (200, spent((NOW_EPOCH + 40) * 1000) | NOW, 40),
        (200, spent(NOW_EPOCH + 40, **{"Reset-After": 2.5}), 2.5),
        (200, spent("6m0s", "x-ratelimit-{}-requests", Limit=60), 6),
        (200, spent("1s500ms", "x-ratelimit-{}-tokens"), 1.5),
        (200, spent("6m0s", "x-ratelimit-{}-tokens", Remaining=-1), 0),
        (200, spent("2027-01-16T00:01:00Z", "anthropic-ratelimit-requests-{}", Limit=30) | NOW, 2),
    ],
)
async def test_the_pause_that_a_reply_asks_for(limited, status, headers, pause):
    limiter = limited("100/minute")
    response = await client_for(httpx, limiter, (status, headers)).get(URL)
    assert response.status_code == status
    assert (await limiter.peek("api.test")).retry_after == pause


@pytest.mark.parametrize(
    "value", ["", "soon", "-5", "nan", "inf", "1e3", "5, 7", "9" * 400, "1 Jan 99999999999 0:0"]
)
async def test_malformed_values_are_ignored(limited, value):
    limiter = limited("100/minute")
    headers = {"Retry-After": value, "retry-after-ms": value, "Date": value, **spent(value)}
    await client_for(httpx, limiter, (429, {**headers, "RateLimit": f"r=0;t=;{value}"})).get(URL)
    assert await limiter.peek("api.test")


async def test_an_instant_with_no_date_header_is_counted_from_our_clock(limited):
    limiter, until = limited("100/minute"), int(time.time()) + 200
    await client_for(httpx, limiter, (200, spent(until))).get(URL)
    assert until - time.time() <= (await limiter.peek("api.test")).retry_after <= 200


async def test_a_pause_holds_every_worker_and_does_not_end_early(library, backend, clock):
    limiters = [AsyncLimiter("100/minute", backend, name="api") for _ in range(2)]
    in_flight, answers = asyncio.Queue(), asyncio.Queue()

    async def serve(request):
        in_flight.put_nowait(request)
        return await answers.get()

    transport = RateLimitedTransport(limiters[0], library.MockTransport(serve))
    requests = asyncio.gather(*(library.AsyncClient(transport=transport).get(URL) for _ in "abc"))
    for _ in range(3):
        await in_flight.get()
    for status, seconds in (429, "30"), (200, "0"), (429, "2"):
        answers.put_nowait(library.Response(status, headers={"Retry-After": seconds}))
    await requests

    other = client_for(library, limiters[1], max_wait=0)
    clock.advance(29)
    with pytest.raises(RateLimitExceeded):
        await other.get(URL)
    clock.advance(1)
    assert (await other.get(URL)).status_code == 200


async def test_retries_wait_out_the_pause_and_count(library, limited, clock):
    limiter = limited("10/hour")
    client = client_for(library, limiter, (429, {"Retry-After": "5"}), (429, {}), retries=2)
    task = await queued(limiter, client.post(URL, content="body"))
    clock.advance(5)
    while len(client.bodies) < 2:
        await asyncio.sleep(0)
    await queued(limiter, task)
    clock.advance(2)
    response = await task
    assert (response.status_code, response.extensions["permit"].waited) == (200, 2)
    assert client.bodies == [b"body"] * 3
    assert (await limiter.peek("api.test")).remaining == 7


@pytest.mark.parametrize(
    ("reply", "sent"),
    [
        ((429, {"Retry-After": "0"}), 3),
        ((429, {"Retry-After": "301"}), 1),
        ((503, {}), 1),
        ((403, {}), 1),
        ((200, spent(0)), 1),
    ],
)
async def test_retries_end_with_the_last_reply(library, limited, reply, sent):
    client = client_for(library, limited("10/hour"), *[reply] * 5, retries=2)
    assert (await client.get(URL)).status_code == reply[0]
    assert len(client.bodies) == sent


@pytest.mark.parametrize(("shadow", "max_pause"), [(True, 300), (False, 0)])
async def test_there_is_no_retry_where_nothing_would_wait(limited, shadow, max_pause):
    limiter = limited("10/hour", shadow=shadow)
    client = client_for(httpx, limiter, (429, {}), retries=2, max_pause=max_pause)
    assert (await client.get(URL)).status_code == 429


async def test_a_streamed_body_is_not_sent_again(library, limited):
    async def body():
        yield b"once"

    client = client_for(library, limited("10/hour"), (429, {"Retry-After": "0"}), retries=2)
    assert (await client.post(URL, content=body())).status_code == 429
    assert client.bodies == [b"once"]


async def test_an_outage_loses_the_pause_but_not_the_reply(dead_backend, caplog):
    limiter = AsyncLimiter("10/hour", dead_backend, name="api", on_outage="allow")
    client = client_for(httpx, limiter, (429, {"Retry-After": "5"}), retries=2)
    assert (await client.get(URL)).status_code == 429
    assert "could not pause 'api.test' for 5 s" in caplog.text


async def test_closing_the_client_closes_the_inner_transport(library, limited):
    closed = []

    class Inner(library.AsyncBaseTransport):
        async def aclose(self):
            closed.append(self)

    transport = RateLimitedTransport(limited("1/s"), Inner())
    async with library.AsyncClient(transport=transport):
        pass
    await library.AsyncClient(transport=transport).aclose()
    assert len(closed) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"limiter": "5/s"},
        {"transport": httpx.BaseTransport()},
        {"retries": -1},
        {"max_pause": -1},
        {"max_pause": float("inf")},
        {"max_wait": -1},
        {"cost": 0.5},
        {"cost": AdaptiveCost()},
    ],
)
def test_mistakes_show_at_construction(limited, options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        RateLimitedTransport(**{"limiter": limited("1/s"), **options})
