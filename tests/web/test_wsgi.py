"""What is particular to WSGI and Flask. test_servers.py has the cases that every server shares."""

import io
from contextlib import suppress
from wsgiref.util import setup_testing_defaults

import flask
import pytest
from flask.views import MethodView

from distlimit_async import Limiter, RateLimitExceeded
from distlimit_async.integrations.flask import error_reply, rate_limit
from distlimit_async.integrations.wsgi import RateLimitMiddleware
from tests.web.limiters import ONE_SLOT


def call(app, **environ):
    """The status lines that the app gave, and its body, not yet iterated."""
    setup_testing_defaults(environ)
    lines = []
    return lines, app(environ, lambda status, headers, exc_info=None: lines.append(status))


def hello(environ, start_response):
    start_response("200 OK", [])
    return [b"hello"]


def test_the_apps_own_body_reaches_the_server():
    body = object()

    def app(environ, start_response):
        start_response("200 OK", [])
        return body

    assert call(RateLimitMiddleware(app, Limiter("1/hour")))[1] is body


def test_a_generator_is_streamed_and_closed():
    steps = []

    def app(environ, start_response):
        try:
            start_response("200 OK", [])
            for chunk in b"a", b"b", b"c":
                steps.append(chunk)
                yield chunk
        finally:
            steps.append("closed")

    _, body = call(RateLimitMiddleware(app, Limiter("1/hour")))
    chunks = iter(body)
    assert [next(chunks), next(chunks)] == steps == [b"a", b"b"]
    body.close()
    assert steps == [b"a", b"b", "closed"]


def test_a_refusal_after_the_reply_has_started_is_not_answered_twice():
    inner = Limiter("1/hour", max_wait=0)

    def late(environ, start_response):
        inner.acquire()
        start_response("200 OK", [])
        inner.acquire()

    with pytest.raises(RateLimitExceeded):
        call(RateLimitMiddleware(late, None))


def test_a_denied_head_has_no_body():
    app = RateLimitMiddleware(hello, Limiter("1/hour"))
    call(app)
    assert call(app, REQUEST_METHOD="HEAD") == (["429 Too Many Requests"], [])


def test_an_exempt_path_may_be_any_text():
    app = RateLimitMiddleware(hello, Limiter("1/hour"), exempt="/saúde")
    call(app)
    assert call(app, PATH_INFO="/saúde".encode().decode("latin-1"))[0] == ["200 OK"]
    assert call(app, PATH_INFO="/sa\xffde")[0] == ["429 Too Many Requests"]


def test_on_denied_must_return_something():
    app = RateLimitMiddleware(hello, Limiter("1/hour"), cost=2, on_denied=lambda *_: None)
    with pytest.raises(TypeError, match="on_denied must return a reply"):
        call(app)


@pytest.fixture
def app():
    return flask.Flask(__name__)


def statuses(app, *paths):
    return [app.test_client().get(path).status_code for path in paths]


def test_async_and_class_based_views(app):
    @app.get("/async/<int:number>")
    @rate_limit(Limiter("1/hour"), key=lambda request: request.view_args["number"])
    async def double(number):
        return {"double": 2 * number}

    class Page(MethodView):
        decorators = (rate_limit(Limiter("1/hour")),)

        def get(self):
            return "ok"

    app.add_url_rule("/page", view_func=Page.as_view("page"))
    assert app.test_client().get("/async/2").json == {"double": 4}
    assert statuses(app, "/async/2", "/async/3", "/page", "/page") == [429, 200, 200, 429]
    assert "double" in app.view_functions
    with pytest.raises(TypeError, match="`decorators`"):
        rate_limit(Limiter("1/hour"))(Page)


def test_a_view_that_aborts_has_the_headers(app):
    app.get("/")(rate_limit(Limiter("5/hour"))(lambda: flask.abort(404)))
    reply = app.test_client().get("/")
    assert (reply.status_code, reply.headers["ratelimit"]) == (404, '"1h";r=4;t=3600')


def test_a_decorator_inside_the_middleware_shares_its_headers_but_not_its_on_denied(app):
    app.get("/")(rate_limit(Limiter("1/hour"))(lambda: "ok"))
    app.wsgi_app = RateLimitMiddleware(
        app.wsgi_app, Limiter("5/day"), legacy_headers=True, on_denied=lambda *_: hello
    )
    statuses(app, "/")
    denied = app.test_client().get("/")
    assert (denied.status_code, denied.headers["x-ratelimit-remaining"]) == (429, "0")
    assert denied.headers["ratelimit"].startswith('"1d";r=4, "1h";r=0;t=')


def test_an_error_handler_gives_any_view_the_same_429(app):
    limiter = Limiter("1/hour", max_wait=0)
    app.get("/")(lambda: str(limiter.acquire().remaining))
    app.register_error_handler(RateLimitExceeded, error_reply)
    assert statuses(app, "/") == [200]
    denied = app.test_client().get("/")
    assert (denied.status_code, denied.json["violated-policies"]) == (429, ["1h"])
    assert denied.headers["ratelimit"] == f'"1h";r=0;t={denied.headers["retry-after"]}'


@pytest.mark.parametrize(
    "after", [lambda reply: reply, lambda reply: flask.Response("other"), lambda reply: 1 / 0]
)
def test_flask_releases_a_slot_whatever_becomes_of_the_views_response(after):
    app, limiter = flask.Flask(__name__), Limiter(ONE_SLOT)
    app.testing = True
    app.get("/")(rate_limit(limiter, key="k")(lambda: flask.send_file(io.BytesIO(b"a"), "a/b")))
    app.after_request(after)
    with suppress(ZeroDivisionError), app.test_client().get("/"):
        assert not limiter.peek("k")
    assert limiter.peek("k")
