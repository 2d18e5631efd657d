from __future__ import annotations

from typing import Annotated

import httpx
import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Response, WebSocket
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

from distlimit_async import AsyncLimiter, Limiter, Permit
from distlimit_async.events import Queued
from distlimit_async.integrations.asgi import client_address
from distlimit_async.integrations.fastapi import RateLimit, install
from tests.web.calls import converse, request, statuses
from tests.web.limiters import ONE_SLOT, queued, slots_in_use


class Order(BaseModel):
    item: str


def user_id(user: Annotated[int, Header()]) -> int:
    return user


def app_with(*limits):
    app = FastAPI()
    app.get("/", dependencies=[Depends(limit) for limit in limits])(lambda: "ok")
    app.get("/free")(lambda: "ok")
    return app


async def test_the_dependency_limits_its_own_route_with_no_set_up(limited):
    app = app_with(RateLimit(limited("1/minute")))
    allowed, denied = await request(app), await request(app)
    assert allowed.headers["ratelimit"] == denied.headers["ratelimit"] == '"1m";r=0;t=60'
    assert (denied.status_code, denied.headers["retry-after"]) == (429, "60")
    assert denied.json()["violated-policies"] == ["1m"]
    assert await statuses(app, "/free") == [200]
    assert await statuses(app, "/", peer="203.0.113.2") == [200]


async def test_it_works_in_a_mounted_app(limited):
    app = FastAPI()
    app.mount("/v1", app_with(RateLimit(limited("1/minute"))))
    assert await statuses(app, "/v1/", "/v1/") == [200, 429]


async def test_the_limiter_key_and_cost_may_come_from_dependencies(limited):
    limiter = limited("5/minute")

    def tier(user: int = Depends(user_id)):
        return None if user == 0 else limiter

    def pages(count: int = 1):
        return count

    app = app_with(RateLimit(tier, key=Depends(user_id), cost=pages))
    assert await statuses(app, "/?count=4", "/?count=2", headers={"user": "7"}) == [200, 429]
    assert (await limiter.peek("7")).remaining == 1
    assert await statuses(app, "/?count=9", headers={"user": "8"}) == [413]
    assert await statuses(app, "/?count=9", headers={"user": "0"}) == [200]
    assert await statuses(app, "/") == [422]


async def test_the_priority_and_tenant_may_come_from_dependencies(limited, clock):
    def org(name: str):
        return name

    events, app = [], FastAPI()
    limiter = limited("1/minute", observers=[events.append])
    limit = RateLimit(limiter, key="all", priority=lambda: 2, tenant=org, weight=3, max_wait=60)
    app.get("/{name}", dependencies=[Depends(limit)])(lambda: "hello")
    await limiter.acquire("all")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        waiting = await queued(limiter, client.get("http://app.test/acme"))
        clock.advance(60)
        assert (await waiting).status_code == 200
    assert Queued("web", "all", 2, "acme") in events


async def test_the_handler_can_settle_the_permit(limited):
    app, limit = FastAPI(), Depends(RateLimit(limited("5/minute")))

    @app.get("/")
    async def search(permit: Permit = limit):
        await permit.settle(5)

    assert await statuses(app, "/", "/") == [200, 429]


class WrongPassword(Exception):
    pass


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize(
    ("outcome", "status", "used"),
    [
        ("plain", 201, 0),
        ("set", 401, 1),
        ("built", 401, 1),
        ("raised", 401, 1),
        ("missing", 404, 0),
    ],
)
async def test_charge_if_sees_every_kind_of_reply(limited, installed, outcome, status, used):
    app, limiter = FastAPI(), limited("5/hour")
    limit = RateLimit(limiter, key="k", charge_if=lambda reply: reply.status_code == 401)
    if installed:
        install(app)

    @app.get("/", dependencies=[Depends(limit)], status_code=201)
    def login(response: Response, number: int = 0):
        if outcome in ("raised", "missing"):
            raise HTTPException(status)
        if outcome == "set":
            response.status_code = status
        return JSONResponse({}, status) if outcome == "built" else {}

    reply = await request(app)
    assert (reply.status_code, (await limiter.usage("k"))["1h"].used) == (status, used)
    if installed or outcome not in ("raised", "missing"):
        assert reply.headers["ratelimit"].startswith(f'"1h";r={5 - used}')
    assert await statuses(app, "/?number=x") == [422]
    assert (await limiter.usage("k"))["1h"].used == used


@pytest.mark.parametrize(("installed", "used"), [(False, 1), (True, 0)])
async def test_only_the_middleware_sees_what_an_exception_handler_answers(limited, installed, used):
    app, limiter = FastAPI(), limited("5/hour")
    app.add_exception_handler(WrongPassword, lambda *_: Response(status_code=403))
    limit = RateLimit(limiter, key="k", charge_if=lambda reply: reply.status_code != 403)
    if installed:
        install(app)

    @app.get("/", dependencies=[Depends(limit)])
    async def login():
        raise WrongPassword

    assert await statuses(app, "/") == [403]
    assert (await limiter.usage("k"))["1h"].used == used


async def test_a_middleware_a_router_and_a_decorated_handler_add_up(limited):
    app, site, router, own = FastAPI(), limited("99/day"), limited("9/hour"), limited("2/minute")
    install(app, site, key="k")

    @app.get("/", dependencies=[Depends(RateLimit(router, key="k"))])
    @own.throttle(max_wait=0)
    async def page(): ...

    assert await statuses(app, *"////") == [200, 200, 429, 429]
    assert [(await each.peek("k", cost=0)).remaining for each in (site, router)] == [97, 7]


@pytest.mark.parametrize("extensions", [{}, {"websocket.http.response": {}}])
async def test_a_refused_handshake_costs_nothing_outside(limited, extensions):
    app, site = FastAPI(), limited("9/day")
    install(app, site, key="k", methods="GET")

    @app.websocket("/", dependencies=[Depends(RateLimit(limited("1/hour")))])
    async def talk(socket: WebSocket):
        await socket.accept()

    for _ in range(3):
        await converse(
            app, [{"type": "websocket.connect"}], type="websocket", extensions=extensions
        )
    assert (await site.usage("k"))["1d"].used == 1


@pytest.mark.parametrize("installed", [False, True])
async def test_several_limits_share_one_set_of_headers(limited, installed):
    app = app_with(RateLimit(limited("5/minute")), RateLimit(limited("1/hour")))
    if installed:
        install(app)
    allowed, denied = await request(app), await request(app)
    assert allowed.headers["ratelimit"] == '"1m";r=4;t=60, "1h";r=0;t=3600'
    assert denied.headers["ratelimit"] == '"1m";r=4, "1h";r=0;t=3600'


async def test_install_puts_the_headers_on_every_kind_of_reply(limited):
    app = FastAPI(dependencies=[Depends(RateLimit(limited("5/minute")))])
    install(app)
    app.get("/raw")(lambda: Response("ok"))

    @app.get("/missing")
    def missing():
        raise HTTPException(404)

    assert (await request(app, "/raw")).headers["ratelimit"] == '"1m";r=4;t=60'
    assert (await request(app, "/missing")).headers["ratelimit"] == '"1m";r=3;t=60'


async def test_the_options_of_install_hold_for_dependencies(limited):
    limiter = limited("1/minute")
    app = app_with(RateLimit(limiter))
    install(
        app,
        trusted_proxies="10.0.0.1",
        legacy_headers=True,
        on_denied=lambda scope, denial: Response("slow down", denial.status),
    )
    proxied = {"peer": "10.0.0.1", "headers": {"X-Forwarded-For": "192.0.2.5"}}
    await request(app, **proxied)
    denied = await request(app, **proxied)
    assert (denied.text, denied.headers["x-ratelimit-remaining"]) == ("slow down", "0")
    assert not await limiter.peek("192.0.2.5")


async def test_the_dependency_may_trust_proxies_itself(limited):
    limiter = limited("1/minute")
    app = app_with(RateLimit(limiter, trusted_proxies="10.0.0.1"))
    await request(app, peer="10.0.0.1", headers={"X-Forwarded-For": "192.0.2.5"})
    assert not await limiter.peek("192.0.2.5")


async def test_a_refusal_in_a_handler_becomes_the_same_429(limited):
    app, limiter = app_with(RateLimit(limited("1/minute"))), limited("1/minute")
    install(app)

    @app.get("/inside")
    async def inside():
        await limiter.acquire(max_wait=0)

    assert await statuses(app, "/", "/inside") == [200, 200]
    by_dependency, by_handler = await request(app), await request(app, "/inside")
    assert by_handler.status_code == 429
    assert (by_handler.headers, by_handler.text) == (by_dependency.headers, by_dependency.text)


def own_reply(request, error):
    return JSONResponse({"error": "slow down"}, error.status_code)


async def own_async_reply(request, error):
    return own_reply(request, error)


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("handler", [own_reply, own_async_reply])
async def test_an_apps_own_429_handler_keeps_the_headers(limited, handler, installed):
    app = app_with(RateLimit(limited("1/minute")))
    app.exception_handler(429)(handler)
    if installed:
        install(app)

    @app.get("/own")
    def own():
        raise HTTPException(429)

    await request(app)
    for denied in await request(app), await request(app):
        assert (denied.status_code, denied.json()) == (429, {"error": "slow down"})
        assert denied.headers["retry-after"] == "60"
        assert denied.headers["ratelimit"] == '"1m";r=0;t=60'
    unrelated = await request(app, "/own")
    assert (unrelated.json(), "retry-after" in unrelated.headers) == (denied.json(), False)


async def test_an_apps_own_503_handler_keeps_retry_after(dead_backend):
    app = app_with(RateLimit(AsyncLimiter("1/minute", dead_backend, name="web")))
    app.exception_handler(503)(own_reply)
    denied = await request(app)
    assert (denied.json(), denied.headers["retry-after"]) == ({"error": "slow down"}, "1")


async def test_the_decorator_leaves_a_route_as_it_was(limited):
    async def order(order: Order) -> Order:
        return order

    plain, app = FastAPI(), FastAPI()
    plain.post("/")(order)
    app.post("/")(limited("2/minute").throttle(max_wait=0)(order))
    install(app)
    assert await statuses(app, "/", "/", "/", method="POST", json={"item": "a"}) == [200, 200, 429]
    assert app.openapi() == plain.openapi()


def documented(app):
    paths = app.openapi()["paths"]
    return {path for path, item in paths.items() if "429" in item["get"]["responses"]}


async def test_openapi_shows_the_429_of_limited_routes_only(limited):
    limit = Depends(RateLimit(limited("1/minute")))
    app, router = app_with(limit.dependency), APIRouter()
    install(app)
    router.get("/{id}")(lambda id: id)
    app.include_router(router, prefix="/orders", dependencies=[limit])
    app.get("/deep", dependencies=[Depends(lambda permit=limit: None)])(lambda: "ok")
    app.get("/hidden", dependencies=[limit], include_in_schema=False)(lambda: "ok")
    assert documented(app) == {"/", "/orders/{id}", "/deep"}

    operation = (await request(app, "/openapi.json")).json()["paths"]["/"]["get"]
    assert "parameters" not in operation
    await request(app)
    denied, described = await request(app), operation["responses"]["429"]
    schema = described["content"][denied.headers["content-type"]]["schema"]
    assert schema["properties"].keys() == denied.json().keys()
    assert all(name in denied.headers for name in described["headers"])


async def test_install_with_a_limiter_covers_every_route(limited):
    app = app_with()
    install(app, limited("1/minute"), exempt=["/free"])
    assert await statuses(app, "/", "/", "/free") == [200, 429, 200]
    assert documented(app) == {"/"}


async def test_a_websocket_route_is_limited_at_its_handshake(limited):
    app = FastAPI()

    @app.websocket("/", dependencies=[Depends(RateLimit(limited("1/minute")))])
    async def chat(socket: WebSocket):
        await socket.accept()

    scope = {"type": "websocket", "extensions": {"websocket.http.response": {}}}
    connect = {"type": "websocket.connect"}
    assert (await converse(app, [connect], **scope))[0]["type"] == "websocket.accept"
    assert (await converse(app, [connect], **scope))[0]["status"] == 429


async def test_an_outage_is_a_503(dead_backend):
    limiter = AsyncLimiter("1/minute", dead_backend, name="web", on_outage="deny")
    assert await statuses(app_with(RateLimit(limiter)), "/") == [503]


async def test_a_key_function_must_say_where_its_arguments_come_from(limited):
    limiter = limited("1/minute")
    with pytest.raises(TypeError, match="`request: Request`"):
        RateLimit(limiter, key=lambda request: request.method)
    with pytest.raises(TypeError, match="its parameter 'scope'"):
        RateLimit(limiter, key=client_address)

    def method(request: Request):
        return request.method

    assert await statuses(app_with(RateLimit(limiter, key=method)), "/", "/") == [200, 429]
    assert not await limiter.peek("GET")


def test_mistakes_show_at_once(limited):
    for options in {"cost": -1}, {"key": 1.5}, {"max_wait": "5s"}:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
            RateLimit(limited("1/s"), **options)
    with pytest.raises(TypeError, match=r"AsyncLimiter.*'5/minute'"):
        RateLimit("5/minute")
    with pytest.raises(TypeError, match="must be an AsyncLimiter here, not a blocking Limiter"):
        RateLimit(Limiter("5/minute"))
    with pytest.raises(ValueError, match="'proxy'"):
        install(FastAPI(), trusted_proxies=["proxy"])


async def test_a_slot_is_held_through_a_stream_and_released_however_the_request_ends(limited):
    limiter = limited(ONE_SLOT)
    app = FastAPI(dependencies=[Depends(RateLimit(limiter, key="k"))])

    async def chunks():
        for _ in range(3):
            yield str(await slots_in_use(limiter, "k"))

    app.get("/")(lambda: StreamingResponse(chunks()))
    app.get("/invalid", dependencies=[Depends(user_id)])(lambda: "ok")
    app.get("/bug")(lambda: 1 / 0)
    assert (await request(app)).text == "111"
    assert await statuses(app, "/invalid", "/invalid") == [422, 422]
    with pytest.raises(ZeroDivisionError):
        await request(app, "/bug")
    assert await slots_in_use(limiter, "k") == 0
