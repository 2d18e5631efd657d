"""A Django site and a Celery task that write to their database, for processes of their own."""

import os
from contextlib import closing

import django
from celery import Celery
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connections
from django.http import HttpResponse
from django.urls import path

from distlimit_async import Concurrency, Limiter, RateLimitExceeded, backend_from_url
from distlimit_async.integrations.django import rate_limit

DATABASE = {"ENGINE": "django.db.backends.sqlite3", "OPTIONS": {"timeout": 60}}
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": DATABASE | {"NAME": os.environ["DATABASE"]}},
)
django.setup()

limits = {"orders": os.environ["RATE"], "running": Concurrency(100)}
limiter = Limiter(limits, backend_from_url(os.environ["STORE"], timeout=30), name="orders")
with limiter.throttle("at import"):  # Workers inherit a connection and the background loop.
    pass


def record_order():
    # A connection of its own, as Django would share one among greenlets if it was preloaded.
    with closing(connections.create_connection("default")) as own, own.cursor() as cursor:
        cursor.execute("INSERT INTO orders VALUES (%s)", [os.getpid()])


@rate_limit(limiter, key="shop")
def order(request):
    record_order()
    return HttpResponse()


urlpatterns = [path("order", order)]
site = get_wsgi_application
jobs = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])


@jobs.task(name="order")
def order_job():
    try:
        with limiter.throttle("shop", max_wait=0):
            record_order()
    except RateLimitExceeded:
        return 429
    return 200
