"""What is particular to Django REST framework. The shared suites run on it too."""

import asyncio
from threading import Event

import pytest

import tests.web.sites  # noqa: F401  # This configures Django, which the imports below need.

# isort: split
import django
from django.contrib.auth.models import Group, User
from django.core.cache import cache
from django.core.handlers.asgi import ASGIHandler
from django.test import Client, override_settings
from django.urls import include, path
from django.utils.decorators import method_decorator
from django.views.decorators.cache import cache_page
from rest_framework import decorators, routers, viewsets
from rest_framework.authentication import SessionAuthentication, TokenAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.response import Response
from rest_framework.throttling import AnonRateThrottle, BaseThrottle
from rest_framework.views import APIView

from distlimit_async import AsyncLimiter, Limiter, MemoryBackend
from distlimit_async.integrations.django import rate_limit, rate_limit_middleware
from distlimit_async.integrations.drf import throttle_class
from tests.web import calls
from tests.web.limiters import ONE_SLOT
from tests.web.sites import django_site

ADDRESS = "127.0.0.1"
SESSIONS = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
OWN_HANDLER = {"EXCEPTION_HANDLER": f"{__name__}.own_handler"}
site_quota = Limiter("99/day")
site_limit = rate_limit_middleware(site_quota)


@pytest.fixture
def limited(clock):
    return lambda limits: Limiter(limits, MemoryBackend(clock=clock), name="web")


def page(*throttles, get=lambda view, request: Response("ok"), **members):
    members |= {"throttle_classes": throttles, "get": get}
    members["authentication_classes"] = [TokenAuthentication, SessionAuthentication]
    return [path("", type("Page", (APIView,), members).as_view())]


def statuses(times, url="/", client=None, **options):
    return [(client or Client()).get(url, **options).status_code for _ in range(times)]


def token_of(name):
    return {
        "Authorization": f"Token {Token.objects.create(user=User.objects.create(username=name))}"
    }


def used(limiter, key=ADDRESS):
    return [usage.used for usage in limiter.usage(key).values()]


def test_each_user_has_a_count_and_strangers_their_addresss(database, limited):
    limiter, ann, bob = limited("2/hour"), token_of("ann"), token_of("bob")
    with django_site(page(throttle_class(limiter)), SESSIONS):
        in_a_browser = Client()
        in_a_browser.force_login(User.objects.get(username="ann"))
        assert statuses(1, headers=ann) + statuses(2, client=in_a_browser) == [200, 200, 429]
        assert statuses(3, headers=bob) == statuses(3) == [200, 200, 429]
        assert statuses(1, REMOTE_ADDR="192.0.2.1") == [200]
    assert used(limiter, str(User.objects.get(username="bob").pk)) == used(limiter) == [2]


def test_token_users_under_asgi(database, limited):
    async def calls_of(*users):
        return [(await calls.request(ASGIHandler(), headers=each)).status_code for each in users]

    ann, bob = token_of("ann"), token_of("bob")
    with django_site(page(throttle_class(limited("1/hour")))):
        assert asyncio.run(calls_of(ann, bob, ann)) == [200, 200, 429]


def test_viewsets_their_actions_and_function_views(limited):
    class Orders(viewsets.ViewSet):
        throttle_classes = (throttle_class(limited("2/hour")),)

        def list(self, request):
            return Response([])

        @decorators.action(detail=False, throttle_classes=[throttle_class(limited("1/hour"))])
        def export(self, request):
            return Response([])

    @decorators.api_view()
    @decorators.throttle_classes([throttle_class(limited("1/hour"))])
    def ping(request):
        return Response(request.META["distlimit.permit"].remaining)

    (router := routers.SimpleRouter()).register("orders", Orders, basename="orders")
    with django_site([path("", include(router.urls)), path("ping", ping)]):
        assert statuses(2, "/orders/export/") == statuses(2, "/ping") == [200, 429]
        assert statuses(3, "/orders/") == [200, 200, 429]
    assert issubclass(Orders.throttle_classes[0], BaseThrottle)


def test_the_wait_is_the_longest_though_only_the_first_class_is_tried(limited):
    events, burst = [], limited("1/minute")
    quota = Limiter(
        "1/day", MemoryBackend(clock=burst.backend.clock), name="q", observers=[events.append]
    )
    with django_site(page(throttle_class(burst), throttle_class(quota))):
        Client().get("/")
        denied = Client().get("/")
    assert (denied["retry-after"], len(events)) == ("86400", 1)
    assert denied["ratelimit"] == '"1m";r=0;t=60, "1d";r=0;t=86400'
    assert "86400 seconds" in denied.json()["detail"]


def test_a_flood_guard_counts_wherever_it_is_listed(limited):
    flood = limited("9/hour")
    guard = throttle_class(flood, charge_if=lambda reply: True)
    with django_site(page(throttle_class(limited("1/minute")), guard)):
        assert (statuses(3), used(flood)) == ([200, 429, 429], [3])


class OnceADay(AnonRateThrottle):
    rate = "1/day"


@pytest.mark.parametrize("order", [1, -1])
def test_a_refusal_by_the_frameworks_own_class_costs_nothing_in_ours(limited, order):
    cache.clear()
    site_quota.reset(ADDRESS)
    quota, burst = limited("9/hour"), limited("2/minute")
    throttles = [throttle_class(quota), OnceADay, throttle_class(burst)][::order]
    with django_site(page(*throttles), [f"{__name__}.site_limit"]):
        assert statuses(3) == [200, 429, 429]
        assert used(site_quota) + used(quota) + used(burst) == [1, 1, 1]
        burst.charge(ADDRESS, cost=1)
        assert int(Client().get("/")["retry-after"]) > 3600


def own_handler(error, context):
    return Response({"error": error.get_codes()}, error.status_code)


@pytest.mark.parametrize(
    ("cost", "status", "code"), [(1, 429, "throttled"), (2, 413, "content_too_large")]
)
def test_refusals_go_through_the_exception_handler(limited, cost, status, code):
    (limiter := limited("1/hour")).charge(ADDRESS, cost=1)
    settings = override_settings(REST_FRAMEWORK=OWN_HANDLER)
    with settings, django_site(page(throttle_class(limiter, cost=cost))):
        reply = Client().get("/")
    assert (reply.status_code, reply.json()) == (status, {"error": code})
    assert reply.get("retry-after") == ("3600" if status == 429 else None)


@pytest.mark.parametrize("settings", [{}, OWN_HANDLER])
@pytest.mark.parametrize("options", [{}, {"on_denied": lambda *_: Response("later", 429)}])
def test_a_refusal_from_the_view_rolls_its_writes_back(database, limited, options, settings):
    quota, inner = limited("9/hour"), limited("1/hour")

    def get(view, request):
        Group.objects.create(name=str(Group.objects.count()))
        inner.acquire(max_wait=0)
        return Response()

    urls = page(throttle_class(quota, **options), get=get)
    with override_settings(REST_FRAMEWORK=settings), django_site(urls):
        assert statuses(3) == [200, 429, 429]
    assert (Group.objects.count(), used(quota)) == (1, [1])


def limited_view(layer, limiter, get, **options):
    if layer == "throttle":
        return page(throttle_class(limiter, **options), get=get)[0].callback
    return rate_limit(limiter, **options)(page(get=get)[0].callback)


@pytest.mark.parametrize("layer", ["throttle", "decorator"])
def test_a_view_that_calls_others_stays_charged_though_one_of_them_refuses(limited, layer):
    outer, scarce, other = limited({"outer": "5/hour"}), limited("1/hour"), limited("9/day")
    first, second = (limited_view(layer, each, lambda *_: Response()) for each in (scarce, other))

    def batch(view, request):
        return Response([part(request._request).status_code for part in (first, first, second)])

    def until_refused(view, request):
        return Response(first(request._request).status_code)

    urls = [path(f.__name__, limited_view(layer, outer, f)) for f in (batch, until_refused)]
    with django_site(urls):
        replies = [Client().get("/batch"), Client().get("/until_refused")]
    assert [reply.json() for reply in replies] == [[200, 429, 200], 429]
    assert not any("retry-after" in reply for reply in replies)
    assert (used(outer), used(scarce), used(other)) == ([2], [1], [1])


@pytest.mark.skipif(django.VERSION < (5,), reason="Django 4 does not listen for a hang-up")
@pytest.mark.parametrize("kind", [Limiter, AsyncLimiter])
@pytest.mark.parametrize("layer", ["throttle", "decorator"])
async def test_under_asgi_a_hang_up_frees_the_slot_as_the_view_ends(layer, kind, no_collector):
    backend, loop = MemoryBackend(), asyncio.get_running_loop()
    looker, arrived, may_end = Limiter(ONE_SLOT, backend, name="web"), asyncio.Event(), Event()
    while_it_ran, unsent = [], [{"type": "http.request"}]

    def get(view, request):
        loop.call_soon_threadsafe(arrived.set)
        may_end.wait(30)
        while_it_ran.extend(used(looker, "k"))
        return Response()

    async def receive():
        if unsent:
            return unsent.pop()
        await arrived.wait()
        loop.call_later(0.01, may_end.set)  # by when Django has cancelled its task
        return {"type": "http.disconnect"}

    view = limited_view(layer, kind(ONE_SLOT, backend, name="web"), get, key="k")
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    with django_site([path("", view)]):
        await ASGIHandler()(scope, receive, asyncio.Queue().put)
    assert (while_it_ran, used(looker, "k")) == ([1], [0])


@pytest.mark.parametrize("key", ["ip", "user", "user_or_ip", "header:x-api-key", "post:username"])
def test_a_key_in_django_ratelimits_spelling_is_not_taken_for_one_shared_key(limited, key):
    with pytest.raises(ValueError, match=f"key={key!r} would be one key for all clients"):
        rate_limit(limited("1/hour"), key=key)


@pytest.mark.parametrize("as_decorator", [False, True])
def test_charge_if_sees_the_status_of_an_api_exception(limited, as_decorator):
    def get(view, request):
        if request.query_params["password"] != "right":
            raise AuthenticationFailed
        return Response()

    options = {"limiter": limited("2/hour"), "charge_if": lambda reply: reply.status_code == 401}
    if as_decorator:
        urls = page(get=method_decorator(rate_limit(**options))(get))
    else:
        urls = page(throttle_class(**options), get=get)
    with django_site(urls):
        assert statuses(3, "/?password=right") == [200] * 3
        assert statuses(3, "/?password=wrong") == [401, 401, 429]


def test_a_throttle_in_the_view_uses_the_requests_slot(limited):
    limiter = limited(ONE_SLOT)

    def get(view, request):
        with limiter.throttle(ADDRESS, max_wait=0):
            return Response()

    with django_site(page(throttle_class(limiter), get=get)):
        assert statuses(2) == [200, 200]


def test_a_cached_reply_gets_the_headers_of_its_own_request(limited):
    cache.clear()
    get = method_decorator(cache_page(60))(lambda view, request: Response("ok"))
    with django_site(page(throttle_class(limited({"calls": "9/hour", **ONE_SLOT})), get=get)):
        shown = [Client().get("/")["ratelimit"].split(";")[1] for _ in range(3)]
    assert shown == ["r=8", "r=7", "r=6"]


def test_a_user_with_no_pk_is_not_taken_for_a_stranger(limited):
    class Service:
        is_authenticated = True

    def authenticate(view, request):
        request.user = Service()

    with (
        django_site(page(throttle_class(limited("1/hour")), perform_authentication=authenticate)),
        pytest.raises(TypeError, match="a Service has no pk"),
    ):
        Client().get("/")
