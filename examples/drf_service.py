"""A Django REST framework project in one file: token users, two plans and a login limit.

    python examples/drf_service.py [REDIS_URL]      tries it out
    gunicorn "examples.drf_service:application()"   serves it; set DATABASE and REDIS_URL

A real project has these parts in settings.py, limits.py and views.py.
"""

import os
import sys
import tempfile

import django
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.test import Client
from django.urls import path

from distlimit_async import Limiter, backend_from_url
from distlimit_async.integrations.drf import client_address, throttle_class

if __name__ == "__main__":
    folder = tempfile.TemporaryDirectory()
    os.environ["DATABASE"] = os.path.join(folder.name, "shop.db")
    os.environ["REDIS_URL"] = sys.argv[1] if sys.argv[1:] else "memory://"

# settings.py

settings.configure(
    SECRET_KEY="for the example only",
    ALLOWED_HOSTS=["127.0.0.1", "testserver"],
    ROOT_URLCONF=__name__,
    LOGGING_CONFIG=None,
    USE_TZ=True,
    INSTALLED_APPS=[
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "rest_framework.authtoken",
    ],
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],  # so that it ends quickly
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": os.environ["DATABASE"],
            "ATOMIC_REQUESTS": True,
        }
    },
    REST_FRAMEWORK={
        "DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.TokenAuthentication"],
        "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
        "DEFAULT_THROTTLE_CLASSES": [f"{__name__}.PlanThrottle"],
    },
)
django.setup()

# limits.py

backend = backend_from_url(os.environ["REDIS_URL"])
free = Limiter({"quota": "5/day"}, backend, name="api")
pro = free.with_amounts({"quota": 50})
logins = Limiter("3/hour", backend, name="logins")
parcels = Limiter("1/hour", backend, name="parcels")  # what our carrier allows each customer


def plan_of(request):
    return pro if request.user.groups.filter(name="pro").exists() else free


def login_key(request):
    """The name is tidied as the login tidies it, or each added space would bring new guesses."""
    name = request.data.get("username") if isinstance(request.data, dict) else None
    return f"{client_address(request)} {str(name).strip()}"


PlanThrottle = throttle_class(plan_of)
LoginThrottle = throttle_class(
    logins,
    key=login_key,
    methods=["POST"],
    charge_if=lambda reply: reply.status_code != 200,
)

# views.py, whose imports need the settings

from django.contrib.auth.models import Group, User  # noqa: E402
from django.db import connection, models  # noqa: E402
from rest_framework.authtoken.views import ObtainAuthToken  # noqa: E402
from rest_framework.decorators import api_view  # noqa: E402
from rest_framework.response import Response  # noqa: E402


class Order(models.Model):
    customer = models.ForeignKey(User, models.CASCADE)

    class Meta:
        app_label = "shop"


@api_view(["GET", "POST"])
def orders(request):
    if request.method == "POST":
        Order.objects.create(customer=request.user)
        # A refusal here is a 429 too. The order is rolled back, and the plan is not charged.
        parcels.acquire(str(request.user.pk), max_wait=0)
    return Response(Order.objects.filter(customer=request.user).count())


urlpatterns = [
    path("login", ObtainAuthToken.as_view(throttle_classes=[LoginThrottle])),
    path("orders", orders),
]


def application():
    """Make the tables and two customers, and return the WSGI app."""
    call_command("migrate", verbosity=0)
    if not User.objects.exists():
        with connection.schema_editor() as editor:
            editor.create_model(Order)
        User.objects.create_user("ann", password="right")
        User.objects.create_user("bob", password="right").groups.add(
            Group.objects.create(name="pro")
        )
    connection.close()
    return get_wsgi_application()


def main():
    application()
    client = Client()

    def log_in(name, password):
        return client.post("/login", {"username": name, "password": password})

    def call(method, token, times):
        headers = {"Authorization": f"Token {token}"}
        return [
            client.generic(method, "/orders", headers=headers).status_code for _ in range(times)
        ]

    ann, bob = (log_in(name, "right").json()["token"] for name in ("ann", "bob"))
    assert all(log_in("ann", "right").status_code == 200 for _ in range(5))
    guesses = [log_in("ann" + " " * spaces, "wrong").status_code for spaces in range(4)]
    print("Wrong passwords:", *guesses)
    assert guesses == [400, 400, 400, 429]

    placed = call("POST", ann, 3)
    print("Three orders, with one parcel an hour:", *placed)
    assert (placed, Order.objects.count()) == ([200, 429, 429], 1)

    served = call("GET", ann, 6).count(200), call("GET", bob, 6).count(200)
    print("Of six more calls, the free plan served {} and the pro plan {}.".format(*served))
    assert served == (4, 6)


if __name__ == "__main__":
    with folder:
        main()
