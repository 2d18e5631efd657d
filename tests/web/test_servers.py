"""One suite of cases over every HTTP server's integration, so that they cannot drift apart."""

import itertools
import math
import time
from unittest.mock import Mock

import django
import httpx
import pytest

from distlimit_async import (
    AdaptiveCost,
    AsyncLimiter,
    CalendarWindow,
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Limiter,
    LocalFallback,
    RedisBackend,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from distlimit_async.events import Queued
from tests.support.servers import Server
from tests.web.limiters import ONE_SLOT, done, queued, released, slots_in_use
from tests.web.sites import PEER, SITES, Aiohttp, BlockingSite, Django

PREFLIGHT = {"Origin": "https://a.test", "Access-Control-Request-Method": "POST"}


def only(condition):
    return pytest.mark.parametrize(
        "site", [name for name, kind in SITES.items() if condition(kind)], indirect=True
    )


@pytest.fixture(scope="module")
def dead_url():
    with Server() as server:
        server.stop()
        yield server.url


async def test_a_denial_is_a_429_with_a_problem_and_a_rounded_up_wait(site, clock):
    served = []
    await site.serve(site.limiter(FixedWindow(1, 10)), lambda _: served.append(1) or (200, {}))
    allowed = await site.request()
    assert allowed.text == "hello"
    assert allowed.headers["ratelimit-policy"] == '"10s";q=1;w=10'
    assert allowed.headers["ratelimit"] == '"10s";r=0;t=10'
    assert "retry-after" not in allowed.headers
    clock.advance(9.6)
    denied = await site.request()
    assert (denied.status_code, len(served)) == (429, 1)
    assert denied.headers["retry-after"] == "1"
    assert denied.headers["ratelimit"] == '"10s";r=0;t=1'
    if not site.sends_problem:
        assert denied.json() == {"detail": "Request was throttled. Expected available in 1 second."}
        return
    assert denied.headers["content-type"] == "application/problem+json"
    assert denied.json() == {
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Try again in 1 s.",
        "violated-policies": ["10s"],
    }
    assert await site.statuses("/", peer="203.0.113.2") == [200]
    clock.advance(0.4)
    assert await site.statuses("/") == [200]


async def test_retry_after_depends_on_the_cost(site, clock):
    await site.serve(site.limiter("3/minute"), cost=lambda each: int(site.header(each, "cost")))
    for _ in range(3):
        await site.request(headers={"cost": "1"})
        clock.advance(2)
    assert (await site.request(headers={"cost": "1"})).headers["retry-after"] == "54"
    assert (await site.request(headers={"cost": "3"})).headers["retry-after"] == "58"
    never = await site.request(headers={"cost": "4"})
    assert never.status_code == 413
    assert "retry-after" not in never.headers


async def test_every_limit_is_listed_and_no_reset_is_later_than_retry_after(site):
    limits = {"burst": SlidingWindowLog(1, 0.5), "daily": CalendarWindow(100, "day")}
    await site.serve(site.limiter(limits))
    allowed, denied = await site.request(), await site.request()
    assert allowed.headers["ratelimit-policy"] == '"burst";q=1, "daily";q=100'
    assert allowed.headers["ratelimit"] == '"burst";r=0;t=1, "daily";r=99;t=86400'
    assert denied.headers["ratelimit"] == '"burst";r=0;t=1, "daily";r=99'
    assert site.violated(denied) == ["burst"]


async def test_a_drained_bucket_tells_the_time_until_more(site):
    limiter = site.limiter({"bucket": TokenBucket(100, 60), "hour": TokenBucket(360, 3600)})
    await site.serve(limiter, cost={"bucket": 100, "hour": 5}, legacy_headers=True)
    headers = (await site.request()).headers
    assert headers["ratelimit"] == '"bucket";r=0;t=1, "hour";r=355;t=50'
    assert int(headers["x-ratelimit-reset"]) <= time.time() + 2


@pytest.mark.parametrize("site", ["asgi", "wsgi"], indirect=True)
@pytest.mark.parametrize(
    ("strategy", "seconds"),
    [
        (TokenBucket(3, 60), 10),
        (TokenBucket(3, 60, stepwise=True), 50),
        (SlidingWindowLog(3, 60), 50),
        (SlidingWindowCounter(3, 60), 70),
        (FixedWindow(3, 60), 50),
        (LeakyBucket(6, 60), 20),
    ],
    ids=repr,
)
async def test_with_nothing_left_the_next_call_fits_exactly_at_t(site, clock, strategy, seconds):
    limiter = site.limiter(strategy)
    await site.serve(limiter, cost=2)
    await done(limiter.acquire(PEER))
    clock.advance(10)
    assert (await site.request()).headers["ratelimit"] == f'"1m";r=0;t={seconds}'
    assert (await done(limiter.peek(PEER))).retry_after == seconds


async def test_a_blocked_client_is_told_when_the_block_ends(site):
    limiter = site.limiter("5/minute")
    await done(limiter.block(PEER, 600))
    await site.serve(limiter)
    denied = await site.request()
    assert (denied.status_code, denied.headers["retry-after"]) == (429, "600")
    assert denied.headers["ratelimit"] == '"1m";r=0;t=600'


async def test_legacy_headers_describe_the_tightest_limit(site):
    limiter = site.limiter([TokenBucket(10, 60, burst=5), FixedWindow(100, 3600)])
    await site.serve(limiter, legacy_headers=True)
    before = time.time()
    headers = (await site.request()).headers
    assert (headers["x-ratelimit-limit"], headers["x-ratelimit-remaining"]) == ("5", "4")
    assert before + 6 <= int(headers["x-ratelimit-reset"]) <= time.time() + 7


async def test_two_layers_send_each_header_once(site):
    await site.serve(
        site.limiter("1/minute; 50/hour"),
        lambda permit: (200, {"RateLimit": "stale", "X-RateLimit-Limit": "9"}),
        outer={"limiter": site.limiter("5/minute"), "key": "all", "legacy_headers": True},
    )
    allowed, denied = await site.request(), await site.request()
    assert allowed.headers["ratelimit"] == '"1m";r=0;t=60, "1h";r=49;t=3600'
    assert allowed.headers["x-ratelimit-limit"] == "1"
    assert denied.headers["ratelimit"] == '"1m";r=0;t=60, "1h";r=49'
    for reply in allowed, denied:
        assert len(reply.headers.multi_items()) == len(reply.headers.keys())


async def test_no_name_or_key_can_break_a_header(site):
    name = 'a"\\\r\nSet-Cookie: é%'
    await site.serve(site.limiter({name: "1/minute"}), key="\r\nX: y")
    await site.request()
    denied = await site.request()
    assert denied.headers["ratelimit"] == r'"a\"\\%0D%0ASet-Cookie: %C3%A9%25";r=0;t=60'
    assert site.violated(denied) == [name]


async def test_the_limiter_and_key_may_be_chosen_for_each_request(site):
    free = site.limiter("1/minute")
    tiers = {"ann": free, "bo": free.with_limits("2/minute"), None: free, "staff": None}

    def user(request):
        return site.header(request, "user")

    await site.serve(lambda request: tiers[user(request)], key=user)
    assert await site.statuses("/", "/", headers={"user": "ann"}) == [200, 429]
    assert await site.statuses("/", "/", "/", headers={"user": "bo"}) == [200, 200, 429]
    assert await site.statuses("/", "/", headers={"user": "staff"}) == [200, 200]
    assert not await done(free.peek("ann"))
    assert await site.statuses("/", "/") == [200, 429]  # No key is no way out.
    assert not await done(free.peek(PEER))


async def user_7(request):
    return 7


@only(lambda kind: kind.limiter_type is AsyncLimiter or kind.takes_either_limiter)
@pytest.mark.parametrize("key", [user_7, lambda request: user_7(request)])
async def test_functions_may_be_async(site, key):
    limiter = site.limiter("1/minute")
    await site.serve(limiter, key=key)
    await site.request()
    assert not await done(limiter.peek("7"))


@only(lambda kind: kind.limiter_type is Limiter and not kind.takes_either_limiter)
async def test_blocking_code_refuses_async_functions(site):
    for option in "limiter", "key", "cost", "on_denied":
        with pytest.raises(TypeError, match=f"{option} must be a plain function"):
            await site.serve(**{"limiter": None, option: user_7})
    await site.serve(site.limiter("1/minute"), key=lambda request: user_7(request))
    with pytest.raises(TypeError, match="cannot await"):
        await site.request()


@only(lambda kind: not kind.takes_either_limiter)
async def test_the_wrong_kind_of_limiter_is_told_which_is_needed(site):
    wrong, needed = (AsyncLimiter("1/s"), "a blocking Limiter")
    if site.limiter_type is AsyncLimiter:
        wrong, needed = (Limiter("1/s"), "an AsyncLimiter")
    with pytest.raises(TypeError, match=f"limiter must be {needed}"):
        await site.serve(wrong)
    await site.serve(lambda request: wrong)
    with pytest.raises(TypeError, match=f"limiter must be {needed}"):
        await site.request()


@pytest.mark.parametrize(("option", "value"), [("limiter", "5/minute"), ("key", ["ann"])])
async def test_a_function_that_gives_the_wrong_thing_is_named(site, option, value):
    await site.serve(**{"limiter": site.limiter("1/s"), option: lambda request: value})
    with pytest.raises(TypeError, match=f"{option} must be"):
        await site.request()


async def test_only_a_trusted_proxy_is_believed(site):
    seen = []
    await site.serve(
        site.limiter("9/minute"),
        key=lambda request: seen.append(site.client_address(request)),
        outer={"limiter": None, "trusted_proxies": "10.0.0.0/8, unix"},
    )
    forwarded = {"X-Forwarded-For": "198.51.100.9, 192.0.2.7, 10.0.0.2"}
    for peer in "10.0.0.1", "64:ff9b::203.0.113.9", "2001:db8:1:2::1", None:
        await site.request(peer=peer, headers=forwarded)
    assert seen == ["192.0.2.7", "203.0.113.9", "2001:db8:1:2::/64", "192.0.2.7"]


async def test_the_clients_behind_a_proxy_have_their_own_counts(site):
    await site.serve(site.limiter("1/minute"), trusted_proxies="10.0.0.1", proxy_header="X-Real-IP")
    replies = [
        await site.request(peer="10.0.0.1", headers={"X-Real-IP": f"192.0.2.{n}"})
        for n in (1, 2, 1)
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 429]


@only(lambda kind: kind.whole_site)
async def test_exempt_paths_are_free(site):
    await site.serve(site.limiter("1/minute"), exempt="/ready, /health")
    assert "ratelimit" not in (await site.request("/health")).headers
    paths = ["/", "/health", "/ready?full", "/healthy"]
    assert await site.statuses(*paths) == [200, 200, 200, 429]


@only(lambda kind: kind.whole_site and kind is not Aiohttp)
async def test_an_exempt_path_is_spelt_without_the_mount_point(site):
    await site.serve(site.limiter("1/minute"), exempt="/health")
    assert await site.statuses("/", "/health", "/", root="/api") == [200, 200, 429]


async def test_a_preflight_is_free_unless_a_view_would_run_for_it(site):
    await site.serve(site.limiter("1/minute"))
    assert await site.statuses("/", "/", method="OPTIONS") == [200, 429]
    assert await site.statuses("/", headers=PREFLIGHT) == [429]
    free = site.whole_site and not isinstance(site, Django)
    assert await site.statuses("/", method="OPTIONS", headers=PREFLIGHT) == [200 if free else 429]


async def test_it_waits_only_when_told_to(site, clock):
    limiter = site.limiter("1/second", max_wait=60)
    await site.serve(limiter)
    assert await site.statuses("/", "/") == [200, 429]
    await site.serve(limiter, max_wait=2)
    waiting = await queued(limiter, site.request())
    clock.advance(1)
    assert (await waiting).status_code == 200


async def test_a_request_passes_the_waiters_of_a_lower_priority(site, clock):
    limiter = site.limiter(TokenBucket(4, 60))
    await site.serve(
        limiter,
        cost=lambda each: int(site.header(each, "cost")),
        priority=lambda each: int(site.header(each, "priority") or 0),
        max_wait=600,
    )
    await site.request(headers={"cost": "2"})
    waiting = await queued(limiter, site.request(headers={"cost": "4"}))
    urgent = await site.request(headers={"cost": "2", "priority": "1"})
    assert urgent.headers["ratelimit"] == '"1m";r=0;t=15'
    clock.advance(60)
    assert (await waiting).status_code == 200


async def test_a_request_waits_as_its_tenant(site, clock):
    events = []
    limiter = site.limiter("1/minute", observers=[events.append])
    weight = Mock(return_value=2.5)
    await site.serve(limiter, priority=-3, tenant=lambda _: 42, weight=weight, max_wait=60)
    await site.request()
    waiting = await queued(limiter, site.request())
    clock.advance(60)
    assert (await waiting).status_code == 200
    assert Queued("web", PEER, -3, "42") in events
    weight.return_value = 0
    with pytest.raises(ValueError, match="weight must be a positive"):
        await site.request()


@pytest.mark.parametrize(("name", "value"), [("priority", 101), ("tenant", 1.5), ("weight", 0)])
async def test_a_bad_priority_tenant_or_weight_shows_at_construction(site, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        await site.serve(site.limiter("1/minute"), **{name: value})


async def test_the_reply_can_be_customised_and_keeps_its_headers(site):
    def on_denied(request, denial):
        if (user := site.header(request, "user")) is None:
            return denial
        text = f"{user} is over {denial.decision.limit_name}"
        return site.reply(text, denial.status, {"Retry-After": "0"})

    await site.serve(site.limiter("1/minute"), outer={"limiter": None, "on_denied": on_denied})
    await site.request()
    custom, default = await site.request(headers={"user": "ann"}), await site.request()
    assert (custom.status_code, custom.text) == (429, "ann is over 1m")
    assert (custom.headers["retry-after"], custom.headers["ratelimit"]) == ("60", '"1m";r=0;t=60')
    assert site.violated(default) == ["1m"]


async def test_a_refusal_from_the_view_becomes_the_same_429(site):
    inner = site.limiter("1/hour")

    async def view(permit):
        await done(inner.acquire(max_wait=0))
        return 200, {}

    await site.serve(site.limiter("5/minute"), view)
    allowed, denied = await site.request(), await site.request()
    assert (allowed.status_code, denied.status_code) == (200, 429)
    assert denied.headers["retry-after"] == "3600"
    assert denied.headers["ratelimit"] == '"1m";r=4, "1h";r=0;t=3600'
    assert site.violated(denied) == ["1h"]


async def test_the_view_can_settle_the_permit(site):
    async def view(permit):
        await done(permit.settle(5))
        return 200, {}

    await site.serve(site.limiter("5/minute"), view)
    assert await site.statuses("/", "/") == [200, 429]


async def test_an_adaptive_cost_is_told_the_time_of_good_requests(site, clock):
    def view(permit):
        clock.advance(4)
        return next(statuses), {}

    statuses, cost = iter([404, 200, 200]), AdaptiveCost(unit=1, clock=clock)
    await site.serve(site.limiter("100/hour"), view, cost=cost)
    name = "ann" if site.has_router else "7"
    replies = [await site.request(f"/users/{each}") for each in ("1", name, name * 2)]
    left = [reply.headers["ratelimit"].split(";")[1] for reply in replies]
    assert (left, cost.averages) == (["r=99", "r=98", "r=94"], {"GET /users/*": 4})


async def test_a_shadow_limiter_is_invisible(site):
    await site.serve(site.limiter("1/minute", shadow=True))
    for _ in range(2):
        reply = await site.request()
        assert (reply.status_code, "ratelimit" in reply.headers) == (200, False)


@pytest.mark.parametrize(
    ("on_outage", "expected"),
    [
        ("deny", [503, 503]),
        ("raise", [503, 503]),
        ("allow", [200, 200]),
        (LocalFallback(0.5), [200, 429]),
    ],
)
async def test_an_outage(site, dead_url, on_outage, expected):
    async with RedisBackend(dead_url) as backend:
        await site.serve(site.limiter("2/hour", backend, on_outage=on_outage))
        first, second = await site.request(), await site.request()
    assert [first.status_code, second.status_code] == expected
    assert "ratelimit" not in first.headers
    assert "127.0.0.1" not in first.text
    assert ("retry-after" in second.headers) == second.is_error


async def test_mistakes_show_at_construction(site):
    mistakes = [
        ({"limiter": "5/minute"}, TypeError, "Limiter.*'5/minute'"),
        ({"trusted_proxies": ["*"]}, ValueError, r"networks.*not '\*'"),
        ({"trusted_proxies": None}, TypeError, "trusted_proxies must be a list"),
        ({"proxy_header": "HTTP_X_REAL_IP"}, ValueError, "proxy_header.*'HTTP_X_REAL_IP'"),
        ({"key": 1.5}, TypeError, "key must be.*float"),
        ({"cost": {"tokens": -1}}, ValueError, "cost must be.*-1"),
        ({"max_wait": None}, TypeError, "max_wait must be.*None"),
        ({"on_denied": "slow down"}, TypeError, "on_denied must be"),
        ({"exempt": ["health"]}, ValueError, "exact paths.*'health'"),
        ({"exempt": ["/static/*"]}, ValueError, "for a pattern"),
        ({"methods": ["PSOT"]}, ValueError, "methods takes HTTP methods.*'PSOT'"),
        ({"methods": []}, ValueError, "methods takes HTTP methods"),
        ({"methods": 5}, TypeError, "methods must be a list"),
        ({"charge_if": 401}, TypeError, r"charge_if must be a function of \(reply\), not 401"),
        ({"charge_if": lambda request, reply: True}, TypeError, "charge_if must be a function"),
        ({"headers": "no"}, TypeError, "headers must be True or False, not 'no'"),
        ({"method": "POST"}, TypeError, "no option 'method'.*methods"),
    ]
    for options, error, message in mistakes:
        with pytest.raises(error, match=message):
            await site.serve(**{"limiter": None, **options})


async def test_the_headers_count_slots_and_give_a_time_only_with_a_denial(site):
    limiter = site.limiter({"rate": FixedWindow(5, 10), "running": Concurrency(1)})
    await site.serve(limiter)
    allowed = await site.request()
    policy = '"rate";q=5;w=10, "running";q=1;qu="concurrent-requests"'
    assert allowed.headers["ratelimit-policy"] == policy
    assert allowed.headers["ratelimit"] == '"rate";r=4;t=10, "running";r=0'
    await released(limiter, PEER)
    permit = await done(limiter.acquire(PEER))
    denied = await site.request()
    assert (denied.status_code, denied.headers["retry-after"]) == (429, "1")
    assert denied.headers["ratelimit"] == '"rate";r=3, "running";r=0;t=1'
    assert site.violated(denied) == ["running"]
    await done(permit.release())


async def test_a_slot_is_held_until_a_stream_has_been_sent(site):
    async def in_use():
        return b"%d" % await slots_in_use(limiter, PEER)

    limiter, site.chunks = site.limiter(ONE_SLOT), lambda: (in_use() for _ in range(3))
    await site.serve(limiter)
    assert (await site.request()).text == "111"
    await released(limiter, PEER)


async def test_a_slot_is_released_when_the_client_goes_away(site):
    if isinstance(site, Django) and not isinstance(site, BlockingSite) and django.VERSION < (5, 0):
        pytest.skip("under ASGI, this Django streams on after the client has gone")
    limiter, site.chunks = site.limiter(ONE_SLOT), lambda: itertools.repeat(b"more")
    permits = []  # A permit that is still referred to would be renewed for ever.
    await site.serve(limiter, lambda permit: permits.append(permit) or (200, {}))
    await site.hang_up()
    await released(limiter, PEER)
    assert len(permits) == 1


@pytest.mark.parametrize("place", ["view", "stream"])
async def test_a_slot_is_released_on_an_error(site, place):
    def fail(permit):
        raise TypeError("a bug")

    def chunks():
        yield b"first"
        raise KeyError("a bug")

    limiter, site.chunks = site.limiter(ONE_SLOT), chunks
    await site.serve(limiter, *[fail] * (place == "view"))
    with pytest.raises((TypeError, KeyError, httpx.RemoteProtocolError)):
        await site.request()
    await released(limiter, PEER)


async def test_a_refusal_further_in_releases_the_slot(site):
    inner, outer = site.limiter("1/hour"), site.limiter(ONE_SLOT)
    await site.serve(inner, outer={"limiter": outer})
    for status in 200, 429:
        assert await site.statuses("/") == [status]
        await released(outer, PEER)


async def test_an_unlimited_plan_is_left_out_of_the_headers(site):
    free = site.limiter({"burst": "5/s", "quota": "1/day"})
    tiers = [free.with_amounts({"quota": math.inf})]
    await site.serve(lambda request: tiers[-1], legacy_headers=True)
    assert await site.statuses("/") == [200]
    reply = await site.request()
    assert reply.headers["ratelimit-policy"] == '"burst";q=5;w=1'
    assert reply.headers["ratelimit"] == '"burst";r=3;t=1'
    tiers.append(tiers[-1].with_amounts({"burst": math.inf}))
    assert not [name for name in (await site.request()).headers if "ratelimit" in name]


@pytest.mark.parametrize("cost", [1, AdaptiveCost()], ids=["plain", "adaptive"])
async def test_a_suspended_plan_gets_a_429_with_no_time_to_retry(site, cost):
    suspended = site.limiter({"quota": "9/day"}).with_amounts(0)
    await site.serve(lambda request: suspended, cost=cost, max_wait=60, legacy_headers=True)
    reply = await site.request()
    assert (reply.status_code, site.violated(reply)) == (429, ["quota"])
    assert reply.headers["ratelimit"] == '"quota";r=0'
    assert "retry-after" not in reply.headers
    assert "x-ratelimit-reset" not in reply.headers
