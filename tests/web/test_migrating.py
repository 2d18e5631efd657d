"""The guide's equivalents get the replies that the other libraries do, on the same requests."""

import random
from types import SimpleNamespace

import pytest

from tests.web.sites import django_site  # This configures Django, which the imports below need.

# isort: split
import flask
import flask_limiter
from django.core.cache import cache
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from django_ratelimit.decorators import ratelimit
from freezegun import freeze_time
from rest_framework import throttling
from rest_framework.response import Response
from rest_framework.views import APIView

from tests.test_docs import python_blocks

RATES = {"anon": "2/minute", "user": "4/minute", "uploads": "3/hour"}
ADDRESSES = "192.0.2.1", "198.51.100.7"


@pytest.fixture
def frozen():
    cache.clear()
    with freeze_time("2027-01-04 12:00:00") as frozen:
        yield frozen


@pytest.fixture
def guide(frozen):
    names = {}
    for block in python_blocks("docs/migrating.md")[4:7]:
        exec(compile(block, "docs/migrating.md", "exec"), names)
    return SimpleNamespace(**names)


class ByHeader:
    def authenticate(self, request):
        if user := request.headers.get("user"):
            return SimpleNamespace(pk=user, is_authenticated=True), None


@pytest.mark.parametrize("name", ["AnonRateThrottle", "UserRateThrottle", "ScopedRateThrottle"])
def test_the_rest_frameworks_throttles(guide, frozen, name):
    settings = {"THROTTLE_RATES": RATES, "timer": lambda _: frozen().timestamp()}
    classes = {
        "theirs": type(name, (getattr(throttling, name),), settings),
        "ours": getattr(guide, name),
    }

    def view(throttle, **members):
        members |= {"authentication_classes": [ByHeader], "throttle_classes": [throttle]}
        return type("Page", (APIView,), {"get": lambda *_: Response(), **members}).as_view()

    urls = [path(f"{side}/page", view(each)) for side, each in classes.items()]
    urls += [path(f"{s}/upload", view(c, throttle_scope="uploads")) for s, c in classes.items()]
    dice, seen = random.Random(1), set()
    with django_site(urls):
        for number in range(200):
            frozen.tick(dice.choice([0, 1, 5]))
            page, user = dice.choice(["page", "upload"]), dice.choice(["", "", "ann", "bob"])
            client = Client(headers={"user": user}, REMOTE_ADDR=dice.choice(ADDRESSES))
            theirs, ours = (client.get(f"/{side}/{page}") for side in classes)
            assert (ours.status_code, ours.get("retry-after"), ours.content) == (
                (theirs.status_code, theirs.get("retry-after"), theirs.content)
            ), number
            seen.add(ours.status_code)
    assert seen == {200, 429}


@pytest.mark.filterwarnings("ignore:Using the in-memory storage")
def test_flask_limiters_deduct_when(guide, frozen):
    def login():
        return "", int(flask.request.args["status"])

    app = flask.Flask(__name__)
    peer = flask_limiter.Limiter(lambda: flask.request.remote_addr, app=app)
    failures = peer.limit("2/minute", deduct_when=lambda reply: reply.status_code == 401)
    app.get("/theirs", endpoint="theirs")(failures(login))
    app.get("/ours", endpoint="ours")(guide.failures(lambda: login()))

    def statuses(side, *outcomes):
        return [app.test_client().get(f"/{side}?status={each}").status_code for each in outcomes]

    for _ in range(2):
        outcomes = 200, 200, 200, 401, 200, 401, 200, 401
        assert (
            statuses("ours", *outcomes)
            == statuses("theirs", *outcomes)
            == [*outcomes[:6], 429, 429]
        )
        frozen.tick(61)


def test_django_ratelimits_method(guide, frozen):
    def view(request):
        return HttpResponse()

    theirs = ratelimit(key="ip", rate="2/m", method="POST")(view)
    dice, seen = random.Random(1), set()
    with django_site([path("theirs", theirs), path("ours", guide.posts(view))]):
        for number in range(100):
            frozen.tick(dice.choice([0] * 15 + [120]))  # so that both libraries' windows end
            method, client = (
                dice.choice(["GET", "POST", "PUT"]),
                Client(REMOTE_ADDR=dice.choice(ADDRESSES)),
            )
            pair = tuple(client.generic(method, url).status_code for url in ("/theirs", "/ours"))
            assert pair in [(200, 200), (403, 429)], number
            seen.add(pair)
    assert len(seen) == 2
