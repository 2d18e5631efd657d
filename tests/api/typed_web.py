"""The web integrations as users write them, for mypy alone. An ignore marks a mistake."""

from typing import assert_type

import aiohttp
import flask
import grpc
import httpx
import requests
from aiohttp import web
from django.http import HttpRequest, HttpResponse

from distlimit_async import AsyncLimiter, Limiter, Permit, RateLimitExceeded
from distlimit_async.integrations import django as limit_django
from distlimit_async.integrations import drf, wsgi
from distlimit_async.integrations import flask as limit_flask
from distlimit_async.integrations.aiohttp import (
    PERMIT,
    add_headers,
    client_middleware,
    server_middleware,
)
from distlimit_async.integrations.grpc import RateLimitInterceptor
from distlimit_async.integrations.httpx import RateLimitedTransport
from distlimit_async.integrations.requests import RateLimitedAdapter

blocking, limiter = Limiter("5/s"), AsyncLimiter("5/s")

site = flask.Flask(__name__)
site.register_error_handler(RateLimitExceeded, limit_flask.error_reply)
wsgi.RateLimitMiddleware(site.wsgi_app, blocking, key=wsgi.client_address)
wsgi.RateLimitMiddleware(site.wsgi_app, "5/s")  # type: ignore[arg-type]


@site.get("/")
@limit_flask.rate_limit(blocking, on_denied=lambda request, denial: ("slow down", denial.status))
def flask_view() -> str:
    return "ok"


@limit_django.rate_limit(blocking, key=limit_django.client_address)
async def django_view(request: HttpRequest, page: int) -> HttpResponse:
    return HttpResponse(str(page))


drf.throttle_class(blocking, methods=["POST"], charge_if=lambda reply: reply.status_code == 401)
drf.throttle_class(blocking, method="POST")  # type: ignore[call-arg]
limit_django.rate_limit(blocking, headers="no")  # type: ignore[arg-type]


async def use(request: HttpRequest, aiohttp_request: web.Request) -> None:
    assert_type(await django_view(request, 1), HttpResponse)
    await django_view(request, "1")  # type: ignore[arg-type]

    app = web.Application(middlewares=[server_middleware(limiter)])
    app.on_response_prepare.append(add_headers)
    assert_type(aiohttp_request[PERMIT], Permit)
    grpc.aio.server(interceptors=[RateLimitInterceptor(limiter, key=lambda rpc: rpc.method)])

    aiohttp.ClientSession(middlewares=[client_middleware(limiter)])
    client_middleware(blocking)  # type: ignore[arg-type]
    httpx.Client(transport=RateLimitedTransport(blocking))
    requests.Session().mount("https://", RateLimitedAdapter(blocking))
    RateLimitedAdapter(limiter)  # type: ignore[arg-type]


async def real_cost(response: aiohttp.ClientResponse) -> dict[str, int] | None:
    return {"tokens": (await response.json())["usage"]}


client_middleware(limiter, follow={"tokens": "tokens"}, pause=["tokens"], settle=real_cost)
RateLimitedAdapter(limiter)  # type: ignore[arg-type]
RateLimitedTransport(limiter, follow=["tokens"])  # type: ignore[arg-type]
