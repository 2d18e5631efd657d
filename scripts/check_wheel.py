"""Build the wheel, and use it outside the checkout: with no extra, and with each extra alone.

With no extra it runs the demo in process and on Redis, which needs the Lua files, and every
program below must fail with an error that names its extra.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import textwrap
import tomllib
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.postgres import Postgres
from tests.support.servers import Server

ROOT = Path(__file__).resolve().parents[1]

# Each program follows this, makes one call through what its extra is for, and ends with SPENT.
PREAMBLE = """
import asyncio, sys
from distlimit_async import AsyncLimiter, Limiter, MemoryBackend, backend_from_url
backend = MemoryBackend()
limiter = AsyncLimiter("1/hour", backend, name="api")
blocking = Limiter("1/hour", backend, name="api")
"""
SPENT = """
assert not blocking.peek("k"), "the call was not charged"
"""
BARE = """
    import distlimit_async.testing
    from distlimit_async.integrations import asgi, wsgi
    blocking = Limiter("1/hour", backend_from_url("sqlite:///bare.db"), name="api")
    blocking.acquire("k")
"""
HTTPX = """
    from distlimit_async.integrations.httpx import RateLimitedTransport
    import {library} as httpx
    network = httpx.MockTransport(lambda request: httpx.Response(200))
    httpx.Client(transport=RateLimitedTransport(blocking, network)).get("http://k/")
"""
PROGRAMS = {
    "aiohttp": """
        from distlimit_async.integrations.aiohttp import client_middleware, server_middleware
        from aiohttp import test_utils, web
        async def main():
            app = web.Application(middlewares=[server_middleware(limiter, key="k")])
            middlewares = [client_middleware(limiter)]
            server = test_utils.TestServer(app)
            async with test_utils.TestClient(server, middlewares=middlewares) as client:
                await client.get("/")
        asyncio.run(main())
    """,
    "cli": """
        import os, subprocess
        url, command = "sqlite:///cli.db", os.path.join(sys.prefix, "bin", "distlimit")
        options = ["--url", url, "--name", "api", "--rate", "1/hour"]
        subprocess.run([command, "run", "k", *options, "--", "true"], check=True)
        log = b"time,ip\\nMar 2 2026 10:00,192.0.2.1"
        subprocess.run([command, "replay", "--rate", "1/hour"], input=log, check=True)
        blocking = Limiter("1/hour", backend_from_url(url), name="api")
    """,
    "django": """
        from distlimit_async.integrations.django import rate_limit
        from django import conf, http
        conf.settings.configure()
        rate_limit(blocking, key="k")(lambda request: http.HttpResponse())(http.HttpRequest())
    """,
    "drf": """
        from distlimit_async.integrations.drf import throttle_class
        from django import conf, test
        plain = {"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []}
        conf.settings.configure(REST_FRAMEWORK=plain, USE_I18N=False)
        from rest_framework.views import APIView
        view = APIView.as_view(throttle_classes=[throttle_class(blocking, key="k")])
        view(test.RequestFactory().get("/"))
    """,
    "fastapi": """
        from distlimit_async.integrations.fastapi import RateLimit, install
        from fastapi import Depends, FastAPI
        app = FastAPI()
        install(app)
        app.get("/", dependencies=[Depends(RateLimit(limiter, key="k"))])(lambda: "ok")
        scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
        asyncio.run(app(scope, None, asyncio.Queue().put))
    """,
    "flask": """
        from distlimit_async.integrations.flask import rate_limit
        from flask import Flask
        app = Flask("app")
        app.get("/")(rate_limit(blocking, key="k")(lambda: "ok"))
        app.test_client().get("/")
    """,
    "grpc": """
        from distlimit_async.integrations.grpc import RateLimitInterceptor
        import grpc
        async def main():
            echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
            server = grpc.aio.server(
                handlers=[grpc.method_handlers_generic_handler("Test", echo)],
                interceptors=[RateLimitInterceptor(limiter, key="k")],
            )
            address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            await server.start()
            async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as line:
                await line.unary_unary("/Test/Echo")(b"hello")
            await server.stop(None)
        asyncio.run(main())
    """,
    "httpx": HTTPX.format(library="httpx"),
    "httpx2": HTTPX.format(library="httpx2"),
    "otel": """
        from distlimit_async.integrations.otel import OpenTelemetryObserver
        Limiter("1/hour", backend, name="api", observers=[OpenTelemetryObserver()]).acquire("k")
    """,
    "postgres": """
        blocking = Limiter("1/hour", backend_from_url(sys.argv[1], timeout=30), name="api")
        blocking.acquire("k")
    """,
    "prometheus": """
        from distlimit_async.integrations.prometheus import PrometheusObserver
        from prometheus_client import generate_latest
        Limiter("1/hour", backend, name="api", observers=[PrometheusObserver()]).acquire("k")
        assert b'outcome="allowed"} 1.0' in generate_latest()
    """,
    "requests": """
        from distlimit_async.integrations.requests import RateLimitedAdapter
        import requests
        class Network(requests.adapters.HTTPAdapter):
            def send(self, request, **options):
                return requests.Response()
        session = requests.Session()
        session.mount("http://", RateLimitedAdapter(blocking, Network()))
        session.get("http://k/")
    """,
}


def build(folder):
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT]
    subprocess.run(command, check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    data = [*ROOT.glob("distlimit_async/**/*.lua"), ROOT / "distlimit_async/py.typed"]
    if missing := {path.relative_to(ROOT).as_posix() for path in data} - packed:
        sys.exit(f"The wheel lacks {sorted(missing)}")
    return wheel


def install(home, url, extra=None):
    """Install from `url` into a new environment at `home`."""
    venv.create(home, symlinks=True)
    # Isolated, or a checkout on PYTHONPATH could pass for what is to be installed.
    pip = [sys.executable, "-I", "-m", "pip", "--python", home / "bin" / "python"]
    requirement = f"distlimit-async[{extra}] @ {url}" if extra else f"distlimit-async @ {url}"
    subprocess.run([*pip, "install", "-q", "--no-compile", requirement], check=True)


def run(home, *arguments):
    """Run the Python of the environment at `home`, where it cannot see the checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [home / "bin" / "python", "-I", *arguments]
    return subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)


def run_program(home, program, postgres_url):
    return run(home, "-c", PREAMBLE + textwrap.dedent(program) + SPENT, postgres_url)


def require_success(what, result):
    if result.returncode:
        sys.exit(f"{what} failed:\n{result.stdout}{result.stderr}")


def check_bare(home, url, postgres_url):
    install(home, url)
    require_success("The program with no extra", run_program(home, BARE, postgres_url))
    demo = ROOT / "examples" / "demo.py"
    with Server() as redis:
        require_success("The demo in process", run(home, demo))
        require_success("The demo on Redis", run(home, demo, redis.url))
    for extra, program in PROGRAMS.items():
        named = "[httpx]" if extra == "httpx2" else f"[{extra}]"  # They share one module.
        if named not in (errors := run_program(home, program, postgres_url).stderr):
            sys.exit(f"Without [{extra}], the error does not name {named}:\n{errors}")
    return "It works with no extra, and names each extra that is missing."


def check_extra(home, url, postgres_url, extra):
    install(home, url, extra)
    require_success(f"The program for [{extra}]", run_program(home, PROGRAMS[extra], postgres_url))
    return f"It works with [{extra}] alone."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="install from here instead, such as a git URL")
    url = parser.parse_args().url
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    if unmatched := extras.keys() ^ PROGRAMS.keys():
        sys.exit(f"Each extra needs a program in this script; look at {sorted(unmatched)}")
    with tempfile.TemporaryDirectory() as name, Postgres() as server, ThreadPoolExecutor(3) as pool:
        folder = Path(name)
        url = url or build(folder).as_uri()
        checks = [pool.submit(check_bare, folder / "bare", url, server.url)]
        checks += [pool.submit(check_extra, folder / e, url, server.url, e) for e in extras]
        for check in checks:
            print(check.result(), flush=True)


if __name__ == "__main__":
    main()
