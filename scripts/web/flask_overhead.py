"""Time added to a Flask request that comes alone: behind this library, and behind Flask-Limiter."""

import asyncio
import os
from contextlib import ExitStack
from importlib.metadata import version

import flask

from distlimit_async import FixedWindow, Limiter, RedisBackend
from distlimit_async.integrations.flask import rate_limit
from distlimit_async.integrations.wsgi import RateLimitMiddleware
from scripts.benchmark.report import table
from scripts.web.overhead import BARE, RATE, peers_path, race
from tests.web.live import gunicorn

FLASK_LIMITER = "flask-limiter==4.1.1"
OURS = ["`RateLimitMiddleware`", "`rate_limit` decorator"]
PEERS = ["Flask-Limiter, default limit", "Flask-Limiter, decorator"]


def site() -> flask.Flask:
    kind, url, app = os.environ["KIND"], os.environ["REDIS_URL"], flask.Flask(__name__)
    limiter = Limiter(RATE, RedisBackend(url), name=kind, strategy=FixedWindow)

    def hello() -> dict[str, str]:
        return {"hello": "world"}

    if kind in PEERS:
        import flask_limiter

        peer = flask_limiter.Limiter(
            lambda: flask.request.headers["user"],
            app=app,
            default_limits=[] if "decorator" in kind else [RATE],
            storage_uri=url,
            headers_enabled=True,
            key_prefix=kind,
        )
        hello = peer.limit(RATE)(hello) if "decorator" in kind else hello
    elif "decorator" in kind:
        hello = rate_limit(limiter, key=lambda request: request.headers["user"])(hello)
    elif kind != BARE:
        app.wsgi_app = RateLimitMiddleware(app.wsgi_app, limiter, key=lambda env: env["HTTP_USER"])
    app.get("/")(hello)
    return app


def measure(redis_url: str) -> list[str]:
    with ExitStack() as servers:
        urls = {}
        for kind in BARE, *OURS, *PEERS:
            environment = {"KIND": kind, "REDIS_URL": redis_url}
            if kind in PEERS:
                environment["PYTHONPATH"] = peers_path(FLASK_LIMITER)
            urls[kind] = servers.enter_context(
                gunicorn(f"{__name__}:site", workers=1, **environment)
            )
        rates = asyncio.run(race(urls, connections=1))

    added = {kind: 1 / rate - 1 / rates[BARE] for kind, rate in rates.items()}
    rows = [[kind, f"{added[kind] * 1e6:,.0f}"] for kind in (*OURS, *PEERS)]
    head = ["Flask", "µs added"]
    versions = ", ".join(f"{name} {version(name)}" for name in ("Flask", "gunicorn"))
    return [table(head, rows), f"*{versions}, {FLASK_LIMITER.replace('==', ' ')}.*"]
