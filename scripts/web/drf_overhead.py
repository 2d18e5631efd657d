"""A throttle class beside Django REST framework's own: the time added, and four workers racing."""

import asyncio
import os
from contextlib import ExitStack, closing
from importlib.metadata import version
from types import SimpleNamespace

from distlimit_async import Limiter, RedisBackend
from scripts.benchmark.report import table
from scripts.web.client import Client
from scripts.web.overhead import BARE, RATE, race
from tests.web.live import gunicorn

OURS, PEER = "`throttle_class`", "`UserRateThrottle`, no headers"
HEADLESS = "`throttle_class`, no headers"
LIMIT, CONNECTIONS, REQUESTS_EACH = 100, 16, 50

urlpatterns = []


def site():
    import django
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.urls import path

    kind, url, rate = (os.environ[name] for name in ("KIND", "REDIS_URL", "RATE"))
    settings.configure(
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=__name__,
        LOGGING_CONFIG=None,
        MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
        CACHES={
            "default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url}
        },
        REST_FRAMEWORK={
            "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
            "DEFAULT_THROTTLE_RATES": {"user": rate},
        },
    )
    django.setup()
    from rest_framework.response import Response
    from rest_framework.throttling import UserRateThrottle
    from rest_framework.views import APIView

    from distlimit_async.integrations.drf import throttle_class

    class ByHeader:
        def authenticate(self, request):
            return SimpleNamespace(pk=request.META["HTTP_USER"], is_authenticated=True), None

    ours = throttle_class(Limiter(rate, RedisBackend(url), name=kind), headers=kind == OURS)

    class Hello(APIView):
        authentication_classes = (ByHeader,)
        throttle_classes = {BARE: [], PEER: [UserRateThrottle]}.get(kind, (ours,))

        def get(self, request):
            return Response({"hello": "world"})

    urlpatterns.append(path("", Hello.as_view()))
    return get_wsgi_application()


async def admitted(url: str) -> int:
    """Of one user's requests, on many connections at once."""

    async def ask(user: int) -> int:
        return sum([(await client.get("/", user))[0] == 200 for _ in range(REQUESTS_EACH)])

    with closing(Client(url)) as client:
        await asyncio.gather(*map(ask, range(CONNECTIONS)))  # Every worker is then up.
        return sum(await asyncio.gather(*(ask(-1) for _ in range(CONNECTIONS))))


def measure(redis_url: str) -> list[str]:
    def serve(kind: str, workers: int, rate: str):
        return gunicorn(
            f"{__name__}:site", workers=workers, KIND=kind, REDIS_URL=redis_url, RATE=rate
        )

    with ExitStack() as servers:
        urls = {
            kind: servers.enter_context(serve(kind, 1, RATE))
            for kind in (BARE, OURS, HEADLESS, PEER)
        }
        rates = asyncio.run(race(urls, connections=1))
    added = {kind: 1 / rate - 1 / rates[BARE] for kind, rate in rates.items()}
    rows = []
    for kind in OURS, HEADLESS, PEER:
        with serve(kind, 4, f"{LIMIT}/hour") as url:
            rows.append([kind, f"{added[kind] * 1e6:,.0f}", str(asyncio.run(admitted(url)))])
    head = ["Django REST framework", "µs added", f"Admitted, of {LIMIT}"]
    versions = ", ".join(f"{n} {version(n)}" for n in ("Django", "djangorestframework", "gunicorn"))
    return [table(head, rows), f"*{versions}.*"]
