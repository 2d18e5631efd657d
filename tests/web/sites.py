"""One small site in each framework, behind each of the HTTP servers' integrations.

Every path runs `view(permit)`, which may raise, and returns the status and headers of the reply.
What it returns is awaited first if it is awaitable, so one view serves sync and async sites.
The body is "hello", unless the site has been given `chunks`: a generator function to stream.
"""

import asyncio
import atexit
import re
import tempfile
from contextlib import AsyncExitStack, closing
from http import HTTPStatus
from urllib.parse import unquote
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import django
import fastapi
import flask
import httpx
from aiohttp import web
from aiohttp.test_utils import TestServer
from asgiref.sync import async_to_sync
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import re_path
from starlette.requests import Request
from starlette.responses import PlainTextResponse, StreamingResponse

from distlimit_async import AsyncLimiter, Limiter, MemoryBackend
from distlimit_async.integrations import aiohttp as our_aiohttp
from distlimit_async.integrations import asgi, drf, wsgi
from distlimit_async.integrations import django as our_django
from distlimit_async.integrations import fastapi as our_fastapi
from distlimit_async.integrations import flask as our_flask
from tests.web.limiters import done

PEER = "203.0.113.1"
METHODS = ["GET", "HEAD", "OPTIONS", "POST"]

if not settings.configured:
    _folder = tempfile.TemporaryDirectory()
    atexit.register(_folder.cleanup)
    settings.configure(
        ALLOWED_HOSTS=["*"],
        SECRET_KEY="unused",
        LOGGING_CONFIG=None,
        USE_TZ=True,
        TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
        INSTALLED_APPS=[
            *(f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")),
            "rest_framework.authtoken",
        ],
        DATABASES={
            "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{_folder.name}/db"}
        },
        REST_FRAMEWORK={"DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"]},
    )
    django.setup()


def ok(permit):
    return 200, {}


def blocking(view, permit):
    """Run a view in a sync site."""
    result = view(permit)
    return async_to_sync(done)(result) if asyncio.iscoroutine(result) else result


class Site:
    """Subclasses say how to build the site, and how their framework spells a few things."""

    limiter_type = AsyncLimiter
    takes_either_limiter = False
    whole_site = True  # a middleware, rather than a decorator
    has_router = True
    sends_problem = True  # as the body of a refusal
    chunks = None

    def __init__(self, clock):
        self.backend = MemoryBackend(clock=clock)
        self.stack = AsyncExitStack()

    def limiter(self, limits, backend=None, **options):
        return self.limiter_type(limits, backend or self.backend, name="web", **options)

    async def serve(self, limiter, view=ok, *, outer=None, **options):
        """Serve `view` behind the integration, and that behind a second one if `outer` is given."""
        layers = [{"limiter": limiter, **options}, *([outer] if outer else [])]
        self.app = await done(self.build(layers, view))

    async def statuses(self, *paths, **options):
        return [(await self.request(path, **options)).status_code for path in paths]

    async def request(self, path="/", method="GET", *, peer=PEER, root="", headers=None):
        transport = httpx.ASGITransport(self.app, client=peer and (peer, 5000), root_path=root)
        async with httpx.AsyncClient(transport=transport, base_url="http://app.test") as client:
            return await client.request(method, root + path, headers=headers)

    async def hang_up(self):
        """Make a request, and go away after the first chunk of its body."""
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request"})

        async def send(message):
            if message["type"] == "http.response.body":
                messages.put_nowait({"type": "http.disconnect"})

        scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "client": (PEER, 1)}
        await self.app(scope | {"query_string": b""}, messages.get, send)

    async def async_chunks(self):
        for chunk in self.chunks():
            yield await done(chunk)
            await asyncio.sleep(0)

    def blocking_chunks(self):
        for chunk in self.chunks():
            yield blocking(lambda each: each, chunk)

    def header(self, request, name):
        return request.headers.get(name)

    def status_of(self, reply):
        return reply.status_code

    def violated(self, reply):
        """The limits that a 429 names as its reason."""
        if self.sends_problem:
            return reply.json()["violated-policies"]
        assert reply.json()["detail"].startswith("Request was throttled.")
        spent = re.findall(r'"((?:[^"\\]|\\.)*)";r=0', reply.headers["ratelimit"])
        return [unquote(re.sub(r"\\(.)", r"\1", name)) for name in spent]


class BlockingSite(Site):
    limiter_type = Limiter

    async def request(self, path="/", method="GET", *, peer=PEER, root="", headers=None):
        transport = httpx.WSGITransport(self.app, script_name=root, remote_addr=peer or "")
        with httpx.Client(transport=transport, base_url="http://app.test") as client:
            return await asyncio.to_thread(client.request, method, path, headers=headers)

    async def hang_up(self):
        def read_one_chunk():
            environ = {"REMOTE_ADDR": PEER, "QUERY_STRING": ""}
            setup_testing_defaults(environ)
            with closing(self.app(environ, lambda *_: None)) as body:
                next(iter(body))

        await asyncio.to_thread(read_one_chunk)


class Asgi(Site):
    has_router = False
    client_address = staticmethod(asgi.client_address)
    reply = PlainTextResponse

    def build(self, layers, view):
        async def app(scope, receive, send):
            status, headers = await done(view(scope.get("distlimit.permit")))
            if self.chunks:
                await StreamingResponse(self.async_chunks())(scope, receive, send)
            else:
                await PlainTextResponse("hello", status, headers)(scope, receive, send)

        for layer in layers:
            app = asgi.RateLimitMiddleware(app, **layer)
        return app

    def header(self, scope, name):
        return Request(scope).headers.get(name)


class FastApi(Site):
    """A router's dependency outside a route's, with `install` for handlers' own refusals."""

    whole_site = False
    reply = PlainTextResponse

    def build(self, layers, view):
        inner, *outer = (fastapi.Depends(self._rate_limit(**layer)) for layer in layers)

        async def handler(name: str = "", permit=inner):
            status, headers = await done(view(permit))
            if self.chunks:
                return StreamingResponse(self.async_chunks())
            return PlainTextResponse("hello", status, headers)

        app, router = fastapi.FastAPI(), fastapi.APIRouter(dependencies=outer)
        for rule in "/", "/{name}", "/users/{name}":
            router.add_api_route(rule, handler, methods=METHODS)
        app.include_router(router)
        our_fastapi.install(app)
        return app

    def _rate_limit(self, **options):
        def as_dependency(function):
            async def dependency(request: Request):
                return await done(function(request))

            return dependency

        for name in options.keys() & {"limiter", "key", "cost", "priority", "tenant", "weight"}:
            if callable(options[name]) and not isinstance(options[name], AsyncLimiter | Limiter):
                options[name] = as_dependency(options[name])
        return our_fastapi.RateLimit(**options)

    def header(self, request, name):  # `on_denied` is given the scope.
        return Request(getattr(request, "scope", request)).headers.get(name)

    def client_address(self, request):
        return asgi.client_address(request.scope)


class Wsgi(BlockingSite):
    has_router = False
    client_address = staticmethod(wsgi.client_address)

    def build(self, layers, view):
        def app(environ, start_response):
            status, headers = blocking(view, environ.get("distlimit.permit"))
            yield from self.reply("hello", status, headers)(environ, start_response)

        for layer in layers:
            app = wsgi.RateLimitMiddleware(app, **layer)
        return validator(app)

    def header(self, environ, name):
        return environ.get(f"HTTP_{name.upper()}")

    def reply(self, text, status, headers):
        def app(environ, start_response):
            line = f"{status} {HTTPStatus(status).phrase}"
            start_response(line, [("Content-Type", "text/plain"), *headers.items()])
            return self.blocking_chunks() if self.chunks else [text.encode()]

        return app


class Flask(BlockingSite):
    whole_site = False
    client_address = staticmethod(our_flask.client_address)

    def build(self, layers, view):
        def handler(name=""):
            return self.reply(
                "hello", *blocking(view, flask.request.environ.get("distlimit.permit"))
            )

        for layer in layers:
            handler = our_flask.rate_limit(**layer)(handler)
        app = flask.Flask(__name__)
        app.testing = True
        for rule in "/", "/<name>", "/users/<name>":
            app.add_url_rule(rule, view_func=handler, methods=METHODS)
        return app

    def reply(self, text, status, headers):
        return self.blocking_chunks() if self.chunks else text, status, headers


class Aiohttp(Site):
    client_address = staticmethod(our_aiohttp.client_address)

    async def build(self, layers, view):
        async def handler(request):
            return self.reply("hello", *await done(view(request.get(our_aiohttp.PERMIT))))

        @web.middleware
        async def from_peer(request, handler):
            try:
                return await handler(request.clone(remote=request.headers["test-peer"]))
            except (TypeError, ValueError) as error:
                self.error = error
                raise

        ours = [our_aiohttp.server_middleware(**layer) for layer in reversed(layers)]
        app = web.Application(middlewares=[from_peer, *ours])
        for rule in "/", "/{name}", "/users/{name}":
            app.router.add_route("*", rule, handler)
        self.error = None
        return await self.stack.enter_async_context(TestServer(app))

    async def request(self, path="/", method="GET", *, peer=PEER, headers=None):
        headers = [*httpx.Headers(headers).raw, ("test-peer", peer or "")]
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as client:
            reply = await client.request(method, f"{self.app.make_url('')}{path}", headers=headers)
        if self.error:  # As the transports of the other sites do.
            raise self.error
        return reply

    async def hang_up(self):
        async with (
            httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as client,
            client.stream("GET", str(self.app.make_url("/")), headers={"test-peer": PEER}),
        ):
            pass

    def reply(self, text, status, headers):
        if self.chunks:
            return web.Response(body=self.async_chunks())
        return web.Response(text=text, status=status, headers=headers)

    def status_of(self, reply):
        return reply.status


class Django(Site):
    takes_either_limiter = True
    client_address = staticmethod(our_django.client_address)

    def build(self, layers, view):
        def sync_view(request, name=""):
            return self.reply("hello", *blocking(view, request.META.get("distlimit.permit")))

        async def async_view(request, name=""):
            return self.reply("hello", *await done(view(request.META.get("distlimit.permit"))))

        handler, middleware = async_view if self.async_view else sync_view, []
        for index, layer in enumerate(layers):
            if self.whole_site:
                # MIDDLEWARE takes dotted paths only.
                globals()[f"django_layer_{index}"] = our_django.rate_limit_middleware(**layer)
                middleware.insert(0, f"{__name__}.django_layer_{index}")
            else:
                handler = our_django.rate_limit(**layer)(handler)
        self.stack.enter_context(
            django_site([re_path(r"^(?:users/)?(?P<name>[^/]*)$", handler)], middleware)
        )
        return WSGIHandler() if isinstance(self, BlockingSite) else ASGIHandler()

    def reply(self, text, status, headers):
        if self.chunks:
            is_blocking = isinstance(self, BlockingSite)
            return StreamingHttpResponse(
                self.blocking_chunks() if is_blocking else self.async_chunks()
            )
        return HttpResponse(text, status=status, headers=headers)


class RestFramework(Django):
    """The outer layer is the earlier throttle class."""

    whole_site = sends_problem = False
    client_address = staticmethod(drf.client_address)

    def build(self, layers, view):
        from rest_framework.views import APIView  # which needs the settings

        def handler(page, request, name=""):
            return self.reply("hello", *blocking(view, request.META.get("distlimit.permit")))

        members = {method.lower(): handler for method in METHODS}
        members["throttle_classes"] = [drf.throttle_class(**layer) for layer in reversed(layers)]
        page = type("Page", (APIView,), members).as_view()
        self.stack.enter_context(django_site([re_path(r"^(?:users/)?(?P<name>[^/]*)$", page)]))
        return WSGIHandler() if isinstance(self, BlockingSite) else ASGIHandler()


def django_site(patterns, middleware=()):
    urls = type("Urls", (), {"urlpatterns": patterns})
    return override_settings(
        ROOT_URLCONF=urls, MIDDLEWARE=middleware, DEBUG_PROPAGATE_EXCEPTIONS=True
    )


def django_variant(base, limiter_type, *, async_view, whole_site):
    traits = {"limiter_type": limiter_type, "async_view": async_view, "whole_site": whole_site}
    return type("DjangoVariant", (Django, base) if base is BlockingSite else (Django,), traits)


SITES = {
    "asgi": Asgi,
    "wsgi": Wsgi,
    "flask": Flask,
    "aiohttp": Aiohttp,
    "fastapi": FastApi,
    "drf-wsgi": type("OnWsgi", (RestFramework, BlockingSite), {}),
    "drf-asgi": type("OnAsgi", (RestFramework,), {"limiter_type": Limiter}),
    **{
        f"django-{server}-{part}-{limiter_type.__name__}": django_variant(
            base, limiter_type, async_view=base is Site, whole_site=part == "site"
        )
        for server, base in [("wsgi", BlockingSite), ("asgi", Site)]
        for part in ["view", "site"]
        for limiter_type in [Limiter, AsyncLimiter]
    },
}
