"""What a request is charged, by its method, its reply and the other layers, in every framework."""

import asyncio
import logging
from http import HTTPMethod

import pytest

from distlimit_async import Concurrency, FixedWindow, Limiter, MemoryBackend, TokenBucket
from distlimit_async.integrations import headers_for
from tests.web.limiters import ONE_SLOT, done, released, slots_in_use
from tests.web.sites import PEER, BlockingSite, Django
from tests.web.test_servers import only


async def used(limiter, key=PEER):
    return [usage.used for usage in (await done(limiter.usage(key))).values()]


def answering(*statuses):
    replies = iter(statuses)
    return lambda permit: (next(replies), {"X-Outcome": "told"})


async def test_a_request_that_one_layer_refuses_costs_nothing_in_another(site):
    quota, burst = site.limiter("1000/day"), site.limiter("2/minute")
    await site.serve(burst, outer={"limiter": quota})
    assert await site.statuses(*"/////") == [200, 200, 429, 429, 429]
    assert (await used(quota), await used(burst)) == ([2], [2])
    assert (await site.request()).headers["ratelimit"] == '"1d";r=998, "1m";r=0;t=60'


async def test_nor_does_the_order_of_the_layers_matter(site):
    quota, burst = site.limiter("1000/day"), site.limiter("2/minute")
    await site.serve(quota, outer={"limiter": burst})
    assert await site.statuses(*"////") == [200, 200, 429, 429]
    assert (await used(quota), await used(burst)) == ([2], [2])


async def test_each_limit_gets_back_its_own_cost_and_its_slot(site):
    outer = site.limiter({"calls": "9/hour", "tokens": TokenBucket(50, 3600), **ONE_SLOT})
    await site.serve(site.limiter("0/hour"), outer={"limiter": outer, "cost": {"tokens": 20}})
    denied = await site.request()
    assert denied.headers["ratelimit"] == '"calls";r=9, "tokens";r=50, "running";r=1, "1h";r=0'
    assert await used(outer) == [0, 0, 0]


async def test_a_cost_that_can_never_fit_is_given_back_too(site):
    quota = site.limiter("1000/day")
    await site.serve(site.limiter("2/minute"), cost=3, outer={"limiter": quota})
    assert (await site.statuses("/"), await used(quota)) == ([413], [0])


async def test_so_is_one_that_meets_an_outage(site, dead_backend):
    quota = site.limiter("1000/day")
    await site.serve(site.limiter("2/minute", dead_backend), outer={"limiter": quota})
    denied = await site.request()
    assert (denied.status_code, denied.headers["retry-after"], await used(quota)) == (503, "1", [0])


async def test_what_the_view_has_settled_stays_though_it_is_then_refused(site):
    quota, spent = site.limiter("1000/day"), site.limiter("0/hour")

    async def view(permit):
        await done(permit.settle(7))
        await done(spent.acquire(max_wait=0))

    await site.serve(quota, view)
    assert (await site.statuses("/"), await used(quota)) == ([429], [7])


async def test_a_429_of_the_views_own_is_charged(site):
    await site.serve(quota := site.limiter("1000/day"), answering(429))
    assert (await site.statuses("/"), await used(quota)) == ([429], [1])


async def test_a_flood_guard_counts_refused_requests_too(site):
    flood = site.limiter({"flood": "4/hour", **ONE_SLOT})
    guard = {"limiter": flood, "charge_if": lambda reply: True}
    await site.serve(site.limiter("1/minute"), outer=guard)
    waits = []
    for _ in range(5):
        waits.append((await site.request()).headers.get("retry-after"))
        await released(flood, PEER)
    assert waits == [None, "60", "60", "60", "3600"]


async def test_only_failures_count(site):
    logins = site.limiter("2/hour")
    view = answering(200, 401, 200, 200, 401)
    await site.serve(logins, view, charge_if=lambda reply: site.status_of(reply) == 401)
    replies = [await site.request() for _ in range(6)]
    assert [reply.status_code for reply in replies] == [200, 401, 200, 200, 401, 429]
    left = [reply.headers["ratelimit"].split(";")[1] for reply in replies]
    assert left == ["r=2", "r=1", "r=1", "r=1", "r=0", "r=0"]


async def test_charge_if_sees_the_replys_headers(site):
    quota = site.limiter("9/hour")
    await site.serve(quota, answering(200), charge_if=lambda r: r.headers["x-outcome"] != "told")
    assert (await site.statuses("/"), await used(quota)) == ([200], [0])


async def test_the_charge_comes_first_so_that_parallel_guesses_cannot_slip_through(site):
    logins, during = site.limiter("2/hour"), []

    async def view(permit):
        during.append(await used(logins))
        return 200, {}

    await site.serve(logins, view, charge_if=lambda reply: False)
    await site.request()
    assert (during, await used(logins)) == ([[1]], [0])


async def test_a_slot_is_still_held_through_a_stream_that_costs_nothing(site):
    limiter = site.limiter({"calls": "9/hour", **ONE_SLOT})

    async def in_use():
        return str(await slots_in_use(limiter, PEER)).encode()

    site.chunks = lambda: (in_use() for _ in range(2))
    await site.serve(limiter, charge_if=lambda reply: False)
    assert (await site.request()).text == "11"
    await released(limiter, PEER)
    assert await used(limiter) == [0, 0]


def broken(_):
    raise ValueError("mine")


@pytest.mark.parametrize("option", ["charge_if", "key"])
async def test_if_a_function_raises_the_charge_stays_and_the_slot_is_freed(site, option):
    limiter = site.limiter({"calls": "9/hour", **ONE_SLOT})
    if option == "charge_if":
        await site.serve(limiter, charge_if=broken)
    else:
        await site.serve(site.limiter("9/day"), key=broken, outer={"limiter": limiter})
    with pytest.raises(ValueError, match="mine"):
        await site.request()
    await released(limiter, PEER)
    assert await used(limiter) == [1, 0]


@only(lambda kind: not issubclass(kind, BlockingSite) or issubclass(kind, Django))
async def test_charge_if_may_be_async(site):
    async def never(reply):
        await asyncio.sleep(0)

    await site.serve(limiter := site.limiter("9/hour"), charge_if=never)
    assert (await site.statuses("/"), await used(limiter)) == ([200], [0])


@only(lambda kind: issubclass(kind, BlockingSite) and not issubclass(kind, Django))
async def test_but_not_in_blocking_code(site):
    with pytest.raises(TypeError, match="charge_if must be a plain function"):
        await site.serve(None, charge_if=used)


@pytest.mark.parametrize("methods", [["POST"], " post ", "Put, POST", {HTTPMethod.POST}])
async def test_only_the_methods_named_are_charged(site, methods):
    await site.serve(site.limiter("1/hour"), methods=methods)
    assert await site.statuses("/", "/", method="POST") == [200, 429]
    free = await site.request()
    assert (free.status_code, free.headers.get("ratelimit")) == (200, None)


async def test_head_is_no_way_round_a_limit_on_get(site):
    await site.serve(site.limiter("1/hour"), methods=["GET"])
    assert await site.statuses("/", "/", method="HEAD") == [200, 429]


async def test_with_no_headers_a_429_keeps_its_retry_after(site):
    await site.serve(site.limiter("1/hour"), headers=False, legacy_headers=True)
    allowed, denied = await site.request(), await site.request()
    assert (denied.status_code, denied.headers["retry-after"]) == (429, "3600")
    assert not [name for name in (*allowed.headers, *denied.headers) if "ratelimit" in name]


async def test_a_layer_with_no_headers_leaves_those_of_the_one_outside(site):
    await site.serve(
        site.limiter("1/hour"), headers=False, outer={"limiter": site.limiter("5/day")}
    )
    shown = [(await site.request()).headers["ratelimit"] for _ in range(2)]
    assert shown == ['"1d";r=4;t=86400', '"1d";r=4']


@only(lambda kind: kind.whole_site)
@pytest.mark.parametrize(("inner", "shown"), [({}, None), ({"headers": True}, '"1h";r=4;t=3600')])
async def test_no_headers_holds_inside_a_middleware_unless_a_layer_says_otherwise(
    site, inner, shown
):
    outer = {"limiter": site.limiter("5/day"), "headers": False}
    await site.serve(site.limiter("5/hour"), outer=outer, **inner)
    assert (await site.request()).headers.get("ratelimit") == shown


async def test_none_in_a_mapping_is_the_clients_address(site):
    limiter = site.limiter({"user": "5/hour", "org": "9/hour"})
    await site.serve(limiter, key=lambda request: {"user": None, "org": "acme"})
    assert await site.statuses("/") == [200]
    assert await used(limiter, {"user": PEER, "org": "acme"}) == [1, 1]


@pytest.mark.parametrize("peer", ["10.1.2.3", "127.0.0.1", "fd00::1"])
async def test_a_proxy_that_is_not_trusted_is_named_once(site, caplog, peer):
    await site.serve(site.limiter("1/hour"), outer={"limiter": site.limiter("9/day")})
    for client, status in ("198.51.100.1", 200), ("198.51.100.2", 429):
        reply = await site.request(peer=peer, headers={"X-Forwarded-For": client})
        assert reply.status_code == status
    (line,) = [each.getMessage() for each in caplog.records if each.name == "distlimit_async"]
    assert f"trusted_proxies=['{peer}']" in line and "X-Forwarded-For" in line


async def test_nothing_is_said_of_a_stranger_a_trusted_proxy_or_a_peer_from_the_header(
    site, caplog
):
    caplog.set_level(logging.WARNING)
    await site.serve(site.limiter("9/hour"), trusted_proxies="10.0.0.1")
    for peer in PEER, "10.0.0.1", "10.9.9.9":
        await site.request(peer=peer, headers={"X-Forwarded-For": "10.9.9.9"})
    await site.request(peer="10.1.2.3")
    assert not [each for each in caplog.records if each.name == "distlimit_async"]


@only(lambda kind: kind.__name__ == "Wsgi")
async def test_headers_for_gives_what_a_middleware_sends(site, clock):
    limits = {"burst": FixedWindow(2, 10), "day": "9/day"}
    await site.serve(site.limiter(limits))
    twin = Limiter(limits, MemoryBackend(clock=clock), name="web")
    for _ in range(3):
        sent = (await site.request()).headers
        ours = {name: sent[name] for name in sent if name.startswith(("ratelimit", "retry"))}
        assert headers_for(twin.try_acquire()) == ours
    assert ours["retry-after"] == "10"


def test_headers_for_other_decisions():
    with Limiter(Concurrency(2)).throttle() as permit:
        assert headers_for(permit, legacy_headers=True)["x-ratelimit-remaining"] == "1"
    assert headers_for(Limiter("0/hour", shadow=True).try_acquire()) == {}
    assert "retry-after" not in headers_for(Limiter("0/hour").try_acquire())
    with pytest.raises(TypeError, match="must be a Decision"):
        headers_for(True)
