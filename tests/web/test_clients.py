"""One suite of cases over every HTTP client's integration, so that they cannot drift apart."""

import asyncio
import time

import pytest

from distlimit_async import AdaptiveCost, AsyncLimiter, Limiter, RateLimitExceeded, TokenBucket
from tests.web.clients import HOST
from tests.web.limiters import ONE_SLOT, done, queued, slots_in_use

NOW = {"Date": "Sat, 16 Jan 2027 00:00:00 GMT"}
NOW_EPOCH = 1_800_057_600


async def test_requests_wait_for_their_own_host(client, provider, clock):
    limiter = await client.open("1/minute")
    await client.send()
    second = await queued(limiter, client.send("/other"))
    await client.send(host="LocalHost")
    assert len(provider.bodies) == 2
    assert not await done(limiter.peek("localhost"))
    clock.advance(60)
    assert (await second).permit.waited == 60


async def test_redirects_count(client, provider):
    limiter = await client.open("5/minute")
    provider.answer((302, {"Location": "/next"}))
    assert (await client.send()).status == 200
    assert (await done(limiter.peek(HOST))).remaining == 3


async def test_the_key_and_cost_may_come_from_the_request(client):
    limiter = await client.open(
        {"requests": "5/minute", "tokens": "10/minute"},
        key=lambda request: request.method,
        cost=lambda request: {"tokens": int(request.headers["Content-Length"])},
        max_wait=0,
    )
    reply = await client.send(body=b"12345678")
    with pytest.raises(RateLimitExceeded):
        await client.send(body=b"123")
    await done(reply.permit.settle({"tokens": 7}))
    assert (await client.send(body=b"123")).status == 200
    assert (await done(limiter.peek("POST"))).limits["requests"].remaining == 3


async def test_a_request_passes_the_waiters_of_a_lower_priority(client, clock):
    limiter = await client.open(
        {"bytes": TokenBucket(4, 60)},
        cost=lambda request: int(request.headers["Content-Length"]),
        priority=lambda request: int("urgent" in str(request.url)),
        tenant=lambda request: 42,
        weight=2,
    )
    await client.send(body=b"12")
    waiting = await queued(limiter, client.send(body=b"1234"))
    assert (await client.send("/urgent", body=b"12")).permit.waited == 0
    clock.advance(60)
    assert (await waiting).permit.waited == 60


@pytest.mark.parametrize(("name", "value"), [("priority", 101), ("tenant", 1.5), ("weight", 0)])
async def test_a_bad_priority_tenant_or_weight_is_named(client, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        await client.open("1/minute", **{name: value})
    await client.open("1/minute", **{name: lambda request: value})
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        await client.send()


async def test_functions_may_be_async_only_in_async_clients(client):
    async def key(request):
        return 7

    if client.limiter_type is Limiter:
        with pytest.raises(TypeError, match="key must be a plain function"):
            await client.open("1/minute", key=key)
    else:
        limiter = await client.open("1/minute", key=key)
        await client.send()
        assert not await limiter.peek("7")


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
        (429, {"Retry-After": "Fri, 15 Jan 2027 00:00:00 GMT", **NOW}, 1),
        (429, {"Retry-After": "3600"}, 3600),
        (429, {"Retry-After": "999999"}, 86400),
        (403, spent(NOW_EPOCH + 3000) | NOW, 3000),
        (429, {"Retry-After": "3", "RateLimit": '"a";r=0;t=50'}, 3),
        (200, {"Retry-After": "7"}, 0),
        (429, {}, 1),
        (429, {"Age": "1", "Retry-After": "50"}, 1),
        (429, spent("50s", "x-ratelimit-{}-tokens", Limit=10**6), 1),
        (200, [("RateLimit", '"a";r=0;t=9'), ("ratelimit", '"b";r=0;t=5')], 9),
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
        (429, {"Retry-After": "1", "retry-after-ms": "0"}, 1),
        (429, {"Retry-After": "0", **spent(8)}, 8),
        (429, {"Retry-After": str(NOW_EPOCH + 20), **NOW}, 20),
        (429, {"x-rate-limit-reset-tokens": "40"}, 40),
        (200, {"x-rate-limit-reset-tokens": "40"}, 0),
        (529, {"Retry-After": "30"}, 30),
        (200, {"Age": "7200", **spent(NOW_EPOCH + 240), **NOW}, 0),
        (200, {"Age": "0", **spent(8)}, 8),
        (200, {"RateLimit": '"x";a=0;w=30'}, 30),
        (429, {"Retry-After": "999999999"}, 1),
        (200, spent("2027-01-16T00:01:00Z", "anthropic-ratelimit-requests-{}", Limit=30) | NOW, 2),
    ],
)
async def test_the_pause_that_a_reply_asks_for(client, provider, status, headers, pause):
    limiter = await client.open("100/minute")
    provider.answer((status, headers))
    assert (await client.send()).status == status
    assert (await done(limiter.peek(HOST))).retry_after == pause


@pytest.mark.parametrize(
    "value", ["", "soon", "-5", "nan", "inf", "1e3", "5, 7", "9" * 400, "1 Jan 99999999999 0:0"]
)
async def test_malformed_values_are_ignored(client, provider, value):
    limiter = await client.open("100/minute")
    headers = {"Retry-After": value, "retry-after-ms": value, "Date": value, **spent(value)}
    provider.answer((429, {**headers, "RateLimit": f"r=0;t=;{value}"}))
    assert (await client.send()).status == 429
    assert (await done(limiter.peek(HOST))).retry_after == 1  # as for a bare 429


async def test_an_instant_with_no_date_header_is_counted_from_our_clock(client, provider):
    limiter, until = await client.open("100/minute"), int(time.time()) + 200
    provider.answer((200, spent(until)))
    await client.send()
    assert until - time.time() <= (await done(limiter.peek(HOST))).retry_after <= 200


async def test_a_pause_holds_both_kinds_of_limiter(client, provider):
    await client.open("100/minute")
    provider.answer((429, {"Retry-After": "30"}))
    await client.send()
    for kind in AsyncLimiter, Limiter:
        other = kind("100/minute", client.backend, name="api")
        assert (await done(other.peek(HOST))).retry_after == 30


async def test_retries_wait_out_the_pause_and_count(client, provider, clock):
    limiter = await client.open("10/hour", retries=2)
    provider.answer((429, {"Retry-After": "5"}), (429, {}))
    task = await queued(limiter, client.send(body=b"body"))
    clock.advance(5)
    async with asyncio.timeout(30):
        while len(provider.bodies) < 2:
            await asyncio.sleep(0.001)
    await queued(limiter, task)
    clock.advance(2)
    reply = await task
    assert (reply.status, reply.text, reply.permit.waited) == (200, "hello", 2)
    assert provider.bodies == [b"body"] * 3
    assert (await done(limiter.peek(HOST))).remaining == 7


@pytest.mark.parametrize(
    ("reply", "sent"),
    [
        ((429, {"Retry-After": "0.0000001"}), 3),
        ((429, {"Retry-After": "301"}), 1),
        ((503, {}), 1),
        ((403, {}), 1),
        ((200, spent(0)), 1),
    ],
)
async def test_retries_end_with_the_last_reply(client, provider, reply, sent):
    await client.open("10/hour", retries=2)
    provider.answer(*[reply] * 5)
    assert (await client.send())[:2] == (reply[0], "hello")
    assert len(provider.bodies) == sent


@pytest.mark.parametrize(("shadow", "max_pause"), [(True, 300), (False, 0)])
async def test_there_is_no_retry_where_nothing_would_wait(client, provider, shadow, max_pause):
    limiter = client.limiter_type("10/hour", shadow=shadow)
    await client.open(limiter, retries=2, max_pause=max_pause)
    provider.answer((429, {}))
    assert (await client.send()).status == 429


async def test_a_streamed_body_is_not_sent_again(client, provider):
    await client.open("10/hour", retries=2)
    provider.answer((429, {"Retry-After": "5"}))
    assert (await client.send(body=client.stream(b"once"))).status == 429
    assert provider.bodies == [b"once"]


async def test_an_outage_loses_the_pause_but_not_the_reply(client, provider, dead_backend, caplog):
    limiter = client.limiter_type("10/hour", dead_backend, name="api", on_outage="allow")
    await client.open(limiter, retries=2)
    provider.answer((429, {"Retry-After": "5"}))
    assert (await client.send()).status == 429
    assert f"could not pause '{HOST}' for 5 s" in caplog.text


async def test_the_wrong_kind_of_limiter_is_told_which_is_needed(client):
    wrong, needed = AsyncLimiter("1/s"), "a blocking Limiter"
    if client.limiter_type is AsyncLimiter:
        wrong, needed = Limiter("1/s"), "an AsyncLimiter"
    with pytest.raises(TypeError, match=f"(must be|needs) {needed}"):
        await client.open(wrong)


async def test_mistakes_show_at_construction(client):
    for options in [
        {"limiter": "5/s"},
        {"retries": -1},
        {"max_pause": -1},
        {"max_pause": float("inf")},
        {"max_wait": -1},
        {"key": 1.5},
        {"cost": 0.5},
        {"cost": AdaptiveCost()},
    ]:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
            client.integration(**{"limiter": client.limiter_type("1/s"), **options})


@pytest.mark.parametrize("ending", ["read", "closed"])
async def test_a_slot_is_held_until_the_response_is_read_or_closed(client, provider, ending):
    limiter = await client.open(ONE_SLOT, max_wait=0)
    read, close = await client.begin("/slow")
    with pytest.raises(RateLimitExceeded):
        await client.send()
    if ending == "read":
        provider.may_finish.set()
        assert await done(read()) == b"hello"
    else:
        await done(close())
        provider.may_finish.set()
    assert await slots_in_use(limiter, HOST) == 0


@pytest.mark.parametrize("first", [(200, {}), (204, {}), (500, {}), (302, {"Location": "/next"})])
async def test_one_slot_is_enough_for_one_request_after_another(client, provider, first):
    limiter = await client.open(ONE_SLOT, max_wait=0)
    provider.answer(first)
    await client.send()
    assert (await client.send()).text == "hello"
    assert await slots_in_use(limiter, HOST) == 0


@pytest.mark.parametrize("path", ["/hang-up", "/short"])
async def test_a_request_that_fails_releases_its_slot(client, provider, path):
    limiter = await client.open(ONE_SLOT, max_wait=0)
    provider.answer((200, {"Content-Length": "50"}))
    with pytest.raises(Exception, match=r"(?i)disconnected|complete"):
        await client.send(path)
    assert await slots_in_use(limiter, HOST) == 0


async def test_no_slot_is_held_between_retries(client, provider, clock):
    limiter = await client.open(ONE_SLOT, retries=1)
    provider.answer((429, {"Retry-After": "5"}))
    retrying = await queued(limiter, client.send())
    clock.advance(5)
    assert (await retrying).status == 200  # Its first attempt's slot would have kept it out.
    assert await slots_in_use(limiter, HOST) == 0


async def test_a_provider_whose_last_slot_is_taken_asks_for_no_pause(client, provider):
    await client.open("5/minute", max_wait=0)
    provider.answer((200, {"RateLimit": '"running";r=0'}))
    assert [(await client.send()).status for _ in range(2)] == [200, 200]
