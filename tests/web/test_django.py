"""What is particular to Django. test_servers.py has the cases that every server shares."""

import asyncio
import re

import pytest
from django.apps import apps
from django.core.cache import cache
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIHandler
from django.db import transaction
from django.http import Http404, HttpResponse
from django.template import engines
from django.template.response import SimpleTemplateResponse
from django.test import Client, RequestFactory
from django.urls import path
from django.utils.asyncio import async_unsafe
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import cache_page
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
@pytest.mark.parametrize("name", ["get", "dispatch"])
async def test_class_based_views(page, name):
    @method_decorator(rate_limit(Limiter("2/hour"), key="k"), name=name)
    class Decorated(page):
        pass

    whole = rate_limit(Limiter("2/hour"), key="k")(page.as_view())
    with django_site([path("whole", whole), path("method", Decorated.as_view())]):
        for url in "/whole", "/method":
            assert await statuses(ASGIHandler(), url) == [200]
            assert (await asyncio.to_thread(Client().get, url)).status_code == 200
            assert await statuses(ASGIHandler(), url) == [429]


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


def groups():
    return apps.get_model("auth", "Group").objects


@pytest.mark.parametrize("middleware", [[], MIDDLEWARE], ids=["alone", "in the middleware"])
@pytest.mark.parametrize("transacted", [False, True], ids=["by the setting", "by a decorator"])
def test_a_refusal_from_a_view_rolls_its_writes_back(database, middleware, transacted):
    inner, committed = Limiter("1/hour"), []

    def on_denied(request, denial):
        assert groups().exists()  # It can still use the database.
        return denial

    @rate_limit(Limiter("9/hour"), on_denied=on_denied)
    def view(request):
        groups().create(name=request.GET["name"])
        transaction.on_commit(lambda: committed.append(request.GET["name"]))
        inner.acquire(max_wait=0)
        return HttpResponse()

    if transacted:
        view = transaction.non_atomic_requests(transaction.atomic(view))
    with django_site([path("", view)], middleware):
        assert [Client().get(f"/?name={name}").status_code for name in "ab"] == [200, 429]
    assert [group.name for group in groups().all()] == committed == ["a"]


def test_the_transaction_of_a_test_case_is_left_alone(database):
    @transaction.non_atomic_requests
    @rate_limit(None)
    def view(request):
        Limiter("0/hour").acquire(max_wait=0)

    with django_site([path("", view)]), (block := transaction.atomic()):
        block._from_testcase = True
        assert Client().get("/").status_code == 429
        assert not groups().exists()


@pytest.mark.parametrize(("error", "used"), [(Http404, 0), (PermissionDenied, 1), (KeyError, 1)])
def test_charge_if_is_asked_of_an_exception_that_stands_for_a_status(error, used):
    limiter = Limiter("9/hour")

    @rate_limit(limiter, key="k", charge_if=lambda reply: reply.status_code == 403)
    def view(request):
        raise error

    with pytest.raises(error):
        view(RequestFactory().get("/"))
    assert limiter.usage("k")["1h"].used == used


def template_view(request):
    return SimpleTemplateResponse(engines.all()[0].from_string("ok"))


@pytest.mark.parametrize("view", [sync_view, template_view])
@pytest.mark.parametrize("cache_is_outside", [True, False])
def test_a_cached_page_has_no_slot_and_no_header_of_an_earlier_request(view, cache_is_outside):
    cache.clear()
    limiter = Limiter({"calls": "9/hour", "running": Concurrency(1)})
    limit, cached = rate_limit(limiter, key="k", legacy_headers=True), cache_page(60)
    page = cached(limit(view)) if cache_is_outside else limit(cached(view))
    with django_site([path("", page)]):
        replies = [Client().get("/") for _ in range(3)]
    assert [reply.content for reply in replies] == [b"ok"] * 3
    left = [re.findall(r'"calls";r=(\d)', reply.get("ratelimit", "")) for reply in replies]
    assert left == ([["8"], [], []] if cache_is_outside else [["8"], ["7"], ["6"]])
    assert ("x-ratelimit-limit" in replies[-1]) != cache_is_outside
    assert limiter.peek("k")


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
