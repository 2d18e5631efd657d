"""`follow=`, `pause=` and `settle=`, in every HTTP client."""

import json

import pytest

from distlimit_async import Concurrency, RateLimitExceeded, RedisBackend
from tests.support.servers import Server
from tests.web.clients import HOST
from tests.web.limiters import done
from tests.web.test_clients import NOW, spent

LIMITS = {"requests": "100/minute", "tokens": "10000/minute"}
ESTIMATE = {"tokens": 1000}
JSON = {"Content-Type": "application/json; charset=utf-8"}


def left(tokens):
    return {"x-ratelimit-remaining-tokens": str(tokens)}


def usage(tokens, headers=()):
    return 200, JSON | dict(headers), json.dumps({"usage": tokens}).encode()


def real_cost(response):
    """A `settle` for any client: aiohttp's `json` is async."""
    if (getattr(response, "status_code", None) or response.status) == 429:
        return {"tokens": 0}
    if isinstance(body := response.json(), dict):
        return {"tokens": body["usage"]}

    async def later():
        return {"tokens": (await body)["usage"]}

    return later()


async def tokens_left(limiter):
    return (await done(limiter.peek(HOST))).limits["tokens"].remaining


async def test_the_count_is_lowered_once_and_never_raised(client, provider):
    limiter = await client.open(LIMITS, cost={"tokens": 1}, follow={"tokens": "Input-Tokens"})
    name = "anthropic-ratelimit-input-tokens-remaining"
    for reported, expected in (4000, 4000), (4000, 3999), (9000, 3998), (2000, 2000):
        provider.answer((200, {name: str(reported), **left(5)}))
        await client.send()
        assert await tokens_left(limiter) == expected
    assert (await done(limiter.peek(HOST))).limits["requests"].remaining == 96


async def test_headroom_is_left_with_the_provider(client, provider):
    limiter = await client.open(LIMITS, cost=ESTIMATE, follow={"tokens": "tokens"}, headroom=0.1)
    provider.answer((200, left(4000)))
    await client.send()
    assert await tokens_left(limiter) == 3000


async def test_a_header_that_cannot_be_believed_changes_nothing(client, provider):
    limiter = await client.open(LIMITS, cost={"tokens": 0}, follow={"tokens": "tokens"})
    refilled = {"x-ratelimit-reset-tokens": "2027-01-15T23:59:00Z", **NOW}
    malformed = map(left, ["", -1, "nan", "1e2", "5, 7", 10**14, "9" * 400])
    for headers in {}, *malformed, left(5) | {"Age": "3"}, left(5) | refilled:
        provider.answer((200, headers))
        assert (await client.send()).text == "hello"
        assert await tokens_left(limiter) == 10_000, headers


async def test_following_reaches_redis_and_survives_its_outage(client, provider, caplog):
    def stop(response):
        server.stop()

    with Server() as server:
        async with RedisBackend(server.url, clock=client.backend.clock, timeout=30) as backend:
            limiter = client.limiter_type(LIMITS, backend, name="api")
            await client.open(limiter, follow={"tokens": "tokens"})
            provider.answer((200, left(70)), usage(1, left(7)))
            await client.send()
            assert await tokens_left(limiter) == 70
            await client.open(limiter, follow={"tokens": "tokens"}, settle=stop)
            assert (await client.send()).status == 200
    assert "could not follow the provider of 'api'" in caplog.text


async def test_a_pause_blocks_only_the_limits_named(client, provider):
    key = {"user": "ann", "deployment": "east"}
    limits = {"user": "100/minute", "deployment": "100/minute"}
    limiter = await client.open(limits, key=key, pause=["deployment"])
    provider.answer((429, {"Retry-After": "30"}))
    await client.send()
    assert (await done(limiter.peek(key | {"user": "bob"}))).retry_after == 30
    assert await done(limiter.peek(key | {"deployment": "west"}))


@pytest.mark.parametrize(
    ("status", "remaining", "pause"), [(429, 0, 6), (200, 0, 6), (429, 625, 2.4), (200, 625, 0)]
)
async def test_a_pause_for_tokens_is_for_the_calls_cost(client, provider, status, remaining, pause):
    limiter = await client.open(LIMITS, cost=ESTIMATE)
    provider.answer((status, spent(60, "x-ratelimit-{}-tokens", Limit=10_000, Remaining=remaining)))
    await client.send()
    assert (await done(limiter.peek(HOST))).retry_after == pytest.approx(pause)


@pytest.mark.parametrize(
    "reply",
    [
        (429, spent("1s", "x-ratelimit-{}-tokens", Limit=10**6)),
        (429, {"Retry-After": "0"}),
        (503, {"Retry-After": "0"}),
    ],
)
async def test_a_refusal_never_pauses_less_than_a_bare_429(client, provider, reply):
    limiter = await client.open(LIMITS, cost=ESTIMATE, retries=5, max_wait=0)
    provider.answer(*[reply] * 6)
    with pytest.raises(RateLimitExceeded):
        await client.send()
    assert (len(provider.bodies), (await done(limiter.peek(HOST))).retry_after) == (1, 1)


async def test_settle_reads_json_and_refused_attempts_cost_nothing(client, provider):
    limiter = await client.open(LIMITS, cost=ESTIMATE, settle=real_cost, retries=2)
    refusal = 429, {"retry-after-ms": "0.0001"}  # less than the clock can tell
    provider.answer(refusal, refusal, usage(15))
    assert json.loads((await client.send()).text) == {"usage": 15}
    assert (len(provider.bodies), await tokens_left(limiter)) == (3, 10_000 - 15)


@pytest.mark.parametrize(("real", "reported"), [(3000, 7000), (15, 5000)])
async def test_settling_and_following_do_not_add_up(client, provider, real, reported):
    options = {"cost": ESTIMATE, "settle": real_cost, "follow": {"tokens": "tokens"}}
    limiter = await client.open(LIMITS, **options)
    provider.answer(usage(real, left(reported)))
    await client.send()
    assert await tokens_left(limiter) == reported


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/xml"}])
async def test_a_reply_that_is_not_json_is_not_taken_twice(client, provider, headers):
    options = {"settle": lambda response: {"tokens": int(response.headers["x-cost"])}}
    limiter = await client.open(LIMITS, cost=ESTIMATE, follow={"tokens": "tokens"}, **options)
    provider.answer((200, {"x-cost": "3000", **left(7000), **headers}))
    await client.send()
    assert await tokens_left(limiter) == 7000


async def test_an_error_is_followed_though_its_body_is_never_read(client, provider):
    options = {"cost": ESTIMATE, "settle": real_cost, "follow": {"tokens": "tokens"}}
    limiter = await client.open(LIMITS, **options)
    provider.answer((400, JSON | left(2000)))
    _, close = await client.begin("/")
    await done(close())
    assert await tokens_left(limiter) == 2000


async def test_a_refusal_with_a_broken_body_is_sent_again_and_costs_nothing(client, provider):
    limiter = await client.open(LIMITS, cost=ESTIMATE, settle=real_cost, retries=1)
    provider.answer((429, {"retry-after-ms": "0.0001", "Content-Length": "50"}), usage(15))
    assert (await client.send()).status == 200
    assert await tokens_left(limiter) == 10_000 - 15


@pytest.mark.parametrize(
    ("settle", "logged"),
    [(lambda _: None, False), (lambda _: 1 / 0, True), (lambda _: {"tokenz": 1}, True)],
)
async def test_the_estimate_stays_and_the_reply_is_delivered(client, settle, logged, caplog):
    limiter = await client.open(LIMITS, cost=ESTIMATE, settle=settle)
    assert (await client.send()).text == "hello"
    assert await tokens_left(limiter) == 9000
    assert ("settle failed" in caplog.text) == logged


@pytest.mark.parametrize("kind", ["text/event-stream; charset=utf-8", "application/x-ndjson"])
async def test_a_stream_is_followed_before_its_body_arrives(client, provider, kind):
    options = {"cost": ESTIMATE, "settle": real_cost, "follow": {"tokens": "tokens"}}
    limiter = await client.open(LIMITS, **options)
    provider.answer((200, {"Content-Type": kind, **left(8000)}))
    _, close = await client.begin("/slow")
    assert await tokens_left(limiter) == 8000
    provider.may_finish.set()
    await done(close())


async def test_settle_does_not_read_a_body_that_the_caller_leaves(client, provider):
    limiter = await client.open(LIMITS, cost=ESTIMATE, settle=real_cost)
    provider.answer(usage(15))
    _, close = await client.begin("/slow")  # Its body has not been sent.
    provider.may_finish.set()
    await done(close())
    assert await tokens_left(limiter) == 9000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"follow": {"tokenz": "tokens"}}, "follow names 'tokenz', but the limits are 'requests'"),
        ({"follow": {"running": "requests"}}, "slots cannot be followed"),
        ({"follow": ["tokens"]}, "follow must be a mapping"),
        ({"follow": {"tokens": True}}, "follow must be a mapping"),
        ({"follow": {"tokens": "tokens"}, "headroom": 1}, "headroom must be"),
        ({"headroom": 0.1}, "does nothing without follow"),
        ({"pause": ["region"]}, "pause names 'region', but the limits are"),
        ({"pause": "tokens"}, "pause must be a list"),
        ({"pause": []}, "pause must name a limit"),
        ({"settle": 15}, "settle must be a function"),
    ],
)
async def test_mistakes_show_at_construction(client, options, message):
    limiter = client.limiter_type(LIMITS | {"running": Concurrency(2)})
    with pytest.raises((TypeError, ValueError), match=message):
        client.integration(limiter, **options)


async def test_headroom_is_none_alone_and_comes_with_another_client(client, provider, clock):
    limiter = await client.open(LIMITS, cost=ESTIMATE, follow={"tokens": "tokens"})
    counts = []
    for reported in 7000, 6000, 5000, 3500, 2500:  # The first gap was there before we came.
        provider.answer((200, left(reported)))
        await client.send()
        counts.append(await tokens_left(limiter))
    clock.advance(601)
    provider.answer((200, left(9000)))
    await client.send()
    assert [*counts, await tokens_left(limiter)] == [7000, 6000, 5000, 3500, 1000, 9000]


async def test_a_refusal_that_our_count_did_not_foresee_brings_headroom(client, provider, clock):
    limiter = await client.open(LIMITS, cost=ESTIMATE, follow={"tokens": "tokens"})
    provider.answer((429, left(0)), (200, left(9000)))
    await client.send()
    clock.advance(60)
    await client.send()
    assert await tokens_left(limiter) == 7500


async def test_a_name_that_the_provider_does_not_send_is_logged_once(client, provider, caplog):
    await client.open(LIMITS, follow={"tokens": "token", "requests": "requests"})
    provider.answer(*[(200, left(9000) | {"x-ratelimit-remaining-requests": "99"})] * 3)
    for _ in range(3):
        await client.send()
    assert [each.message for each in caplog.records if each.name == "distlimit_async"] == [
        "follow names 'token', which the provider has not sent; it has sent 'requests', 'tokens'"
    ]
