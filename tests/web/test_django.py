"""What is particular to Django. test_servers.py has the cases that every server shares."""

import asyncio

import django
import pytest
from django.core.handlers.asgi import ASGIHandler
from django.http import Http404, HttpResponse
from django.test import Client, RequestFactory
from django.urls import path
from django.utils.asyncio import async_unsafe
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.csrf import csrf_exempt

from distlimit_async import AdaptiveCost, AsyncLimiter, Concurrency, Limiter, MemoryBackend
from distlimit_async.integrations.asgi import RateLimitMiddleware
from distlimit_async.integrations.django import rate_limit, rate_limit_middleware
from tests.web.calls import request, statuses
from tests.web.limiters import ONE_SLOT, queued
from tests.web.sites import django_site

headers_only = rate_limit_middleware(None)
MIDDLEWARE = [f"{__name__}.headers_only"]
either_limiter = pytest.mark.parametrize("kind", [Limiter, AsyncLimiter])


def sync_view(request):
    return HttpResponse("ok")


async def async_view(request):
    return HttpResponse("ok")


@either_limiter
@pytest.mark.parametrize("view", [sync_view, async_view])
async def test_any_view_and_limiter_work_under_either_server(view, kind):
    @async_unsafe  # As the ORM is, which `request.user` reads.
    def user(request):
        return "ann"

    with django_site([path("", rate_limit(kind("2/hour"), key=user)(view))], MIDDLEWARE):
        assert await statuses(ASGIHandler(), "/") == [200]
        assert (await asyncio.to_thread(Client().get, "/")).status_code == 200
        assert await statuses(ASGIHandler(), "/") == [429]


async def test_a_blocking_limiter_that_waits_holds_up_no_other_request(clock):
    limiter = Limiter("1/second", MemoryBackend(clock=clock), name="web")
    with django_site([path("", rate_limit(limiter, max_wait=5)(async_view))]):
        app = ASGIHandler()
        await request(app)
        waiting = await queued(limiter, request(app))
        assert await statuses(app, "/", peer="203.0.113.2") == [200]
        clock.advance(1)
        assert (await waiting).status_code == 200


class SyncPage(View):
    def get(self, request):
        return HttpResponse("ok")


class AsyncPage(View):
    async def get(self, request):
        return HttpResponse("ok")


@pytest.mark.parametrize("page", [SyncPage, AsyncPage])
def test_class_based_views(page):
    @method_decorator(rate_limit(Limiter("1/hour")), name="get")
    class Decorated(page):
        pass

    whole = rate_limit(Limiter("1/hour"))(page.as_view())
    with django_site([path("whole", whole), path("method", Decorated.as_view())]):
        decorates_methods = page is SyncPage or django.VERSION >= (5, 2)
        for url in ["/whole", "/method"] if decorates_methods else ["/whole"]:
            assert [Client().get(url).status_code for _ in range(2)] == [200, 429]


def test_a_class_or_a_bare_method_is_told_what_to_write():
    limit = rate_limit(Limiter("1/hour"))
    with pytest.raises(TypeError, match=r"as_view\(\)"):
        limit(SyncPage)
    with pytest.raises(TypeError, match="method_decorator"):
        limit(SyncPage.get)(SyncPage(), RequestFactory().get("/"))


def test_a_view_keeps_its_name_and_marks():
    view = rate_limit(None)(csrf_exempt(sync_view))
    assert (view.__name__, view.csrf_exempt) == ("sync_view", True)


def test_the_middleware_puts_a_decorators_headers_on_errors():
    @rate_limit(Limiter("5/hour"))
    def missing(request):
        raise Http404

    with django_site([path("", missing)], MIDDLEWARE):
        reply = Client().get("/")
    assert (reply.status_code, reply["ratelimit"]) == (404, '"1h";r=4;t=3600')


def test_a_view_that_crashes_is_not_timed():
    def as_500(request):
        return HttpResponse(status=500)

    cost = AdaptiveCost()
    middleware = rate_limit_middleware(Limiter("5/hour"), cost=cost)(as_500)
    crashed = RequestFactory().get("/crashed")
    assert middleware.process_exception(crashed, KeyError()) is None
    middleware(crashed)
    middleware(RequestFactory().get("/answered"))
    assert cost.averages.keys() == {"GET /answered"}


async def test_it_shares_the_headers_of_an_asgi_middleware_outside(limited):
    with django_site([path("", rate_limit(limited("1/hour"))(async_view))]):
        reply = await request(RateLimitMiddleware(ASGIHandler(), limited("5/minute")))
    assert reply.headers["ratelimit"] == '"1m";r=4;t=60, "1h";r=0;t=3600'


def replacing(get_response):
    return lambda request: get_response(request) and HttpResponse("other")


def test_a_slot_is_released_though_a_middleware_replaces_the_response():
    limiter = Limiter(ONE_SLOT)
    with django_site([path("", rate_limit(limiter)(sync_view))], [f"{__name__}.replacing"]):
        assert [Client().get("/").content for _ in range(2)] == [b"other"] * 2
    assert limiter.peek("127.0.0.1")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
async def test_a_slot_that_comes_after_its_request_was_cancelled_is_released():
    limiter = Limiter(Concurrency(1, lease=3600))
    view = rate_limit(limiter, max_wait=60)(async_view)
    with limiter.throttle("127.0.0.1"):
        waiting = asyncio.create_task(view(RequestFactory().get("/")))
        while not limiter.waiters:
            await asyncio.sleep(0.001)
        waiting.cancel()
        await asyncio.sleep(0)
    await asyncio.wait([waiting])
    permit = await asyncio.to_thread(limiter.acquire, "127.0.0.1", max_wait=30)
    permit.release()
    assert waiting.cancelled()
    assert (limiter.waiters, limiter.peek("127.0.0.1").remaining) == (0, 1)
