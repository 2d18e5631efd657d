"""`limit(client, limiter)`: whatever route a request takes, it is charged once."""

import asyncio
import socket

import httpx
import httpx2
import pytest
import requests
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from distlimit_async import AsyncLimiter, Concurrency, Limiter, RateLimitExceeded
from distlimit_async.integrations.httpx import RateLimitedTransport, limit
from distlimit_async.integrations.requests import RateLimitedAdapter
from distlimit_async.integrations.requests import limit as limit_session
from tests.web.clients import HOST, NO_CERTIFICATES
from tests.web.limiters import comes_to, done, until

libraries = pytest.mark.parametrize("library", [httpx, httpx2])
kinds = pytest.mark.parametrize("kind", [AsyncLimiter, Limiter])


def new_client(library, kind, **settings):
    make = library.Client if kind is Limiter else library.AsyncClient
    return make(verify=NO_CERTIFICATES, trust_env=False, **settings)


async def close(client):
    await done(getattr(client, "aclose", None)() if hasattr(client, "aclose") else client.close())


async def used(limiter, key=HOST):
    return [each.used for each in (await done(limiter.usage(key))).values()]


@pytest.fixture
def session():
    with requests.Session() as session:
        session.trust_env = False
        yield session


@libraries
@kinds
async def test_a_proxy_and_a_mount_hold_and_are_limited(library, kind, provider):
    limiter, proxied = kind("9/hour"), provider.url.replace(HOST, "localhost")
    mock = library.MockTransport(lambda request: library.Response(204))
    mounts = {"all://mounted.test": mock, f"all://{HOST}": None}
    client = new_client(library, kind, proxy=provider.url, mounts=mounts)
    assert limit(client, limiter, key="all") is client
    replies = [
        await done(client.get(url)) for url in (proxied, provider.url, "http://mounted.test")
    ]
    await close(client)
    assert [reply.status_code for reply in replies] == [200, 200, 204]
    assert (provider.targets, await used(limiter, "all")) == ([f"{proxied}/", "/"], [3])


@libraries
@kinds
@pytest.mark.parametrize("trust_env", [True, False])
async def test_the_transport_uses_the_environments_proxy(
    library, kind, trust_env, provider, monkeypatch
):
    monkeypatch.setenv("http_proxy", provider.url)
    monkeypatch.setenv("no_proxy", "other.test")
    url = provider.url.replace(HOST, "localhost")
    transport = RateLimitedTransport(kind("9/hour"), trust_env=trust_env)
    await done((client := new_client(library, kind, transport=transport)).get(url))
    await close(client)
    assert provider.targets == [f"{url}/" if trust_env else "/"]


@libraries
@kinds
async def test_authentication_counts_and_the_callers_trace_is_kept(library, kind, provider):
    limiter, steps = kind("9/hour"), []

    async def trace_async(step, _):
        steps.append(step)

    trace = trace_async if kind is AsyncLimiter else lambda step, _: steps.append(step)
    client = limit(new_client(library, kind, auth=library.DigestAuth("ann", "word")), limiter)
    provider.answer((401, {"WWW-Authenticate": 'Digest realm="a", nonce="b"'}))
    assert (await done(client.get(provider.url, extensions={"trace": trace}))).status_code == 200
    await close(client)
    assert (await used(limiter), steps.count("http11.send_request_headers.started")) == ([2], 2)


@libraries
@kinds
async def test_twice_with_one_limiter_charges_once_and_with_two_charges_both(library, kind):
    first, second = kind({"calls": "9/hour", "slot": Concurrency(1)}), kind("9/hour")
    mock = library.MockTransport(lambda request: library.Response(200))
    client = new_client(library, kind, transport=RateLimitedTransport(first, mock))
    for limiter in first, second, first:
        limit(client, limiter, max_wait=0)
    await done(client.get(f"http://{HOST}"))
    assert (await used(first), await used(second)) == ([1, 0], [1])


async def test_the_limiter_may_be_a_function_of_the_request(client):
    writes = client.limiter_type("1/hour", max_wait=0)
    await client.open(lambda request: writes if request.method == "POST" else None)
    assert (await client.send()).permit is None
    assert (await client.send(body=b"1")).permit.remaining == 0
    with pytest.raises(RateLimitExceeded):
        await client.send(body=b"2")
    await client.open(lambda request: "1/hour")
    with pytest.raises(TypeError, match="limiter must be"):
        await client.send()


async def test_a_request_that_finds_no_connection_costs_nothing(client):
    limiter = await client.open({"calls": "9/hour", "slot": Concurrency(1)})
    with pytest.raises(Exception, match=r"(?i)disconnected"):
        await client.send("/hang-up")
    charged = await used(limiter)
    with socket.socket() as not_listening:
        not_listening.bind((HOST, 0))
        client.url = f"http://{HOST}:{not_listening.getsockname()[1]}"
        with pytest.raises(Exception, match=r"(?i)connect"):
            await client.send()
    assert await used(limiter) == charged != [0, 0]


@pytest.mark.parametrize("client", ["httpx", "httpx2", "aiohttp"], indirect=True)
async def test_nor_does_one_that_is_cancelled_as_it_waits_for_a_connection(client, provider):
    client.connections = 1
    limiter = await client.open("9/hour")
    sent = asyncio.create_task(client.send("/slow"))
    await until(lambda: provider.bodies)
    unsent = asyncio.create_task(client.send())
    await comes_to([2], used, limiter)
    for task in unsent, sent:
        task.cancel()
        await asyncio.wait([task])
    provider.may_finish.set()
    assert (await used(limiter), len(provider.bodies)) == ([1], 1)


@libraries
async def test_each_request_on_one_connection_of_http2_counts(library):
    async def serve(reader, writer):
        connection = H2Connection(H2Configuration(client_side=False))
        connection.initiate_connection()
        while data := await reader.read(65536):
            for event in connection.receive_data(data):
                if isinstance(event, RequestReceived):
                    connection.send_headers(event.stream_id, [(":status", "200")], end_stream=True)
            writer.write(connection.data_to_send())
        writer.close()

    limiter = AsyncLimiter({"calls": "9/hour", "slots": Concurrency(2)})
    client = limit(new_client(library, AsyncLimiter, http1=False, http2=True), limiter)
    async with await asyncio.start_server(serve, HOST, 0) as server, client:
        url = f"http://{HOST}:{server.sockets[0].getsockname()[1]}"
        replies = await asyncio.gather(*(client.get(url) for _ in range(5)))
    assert ({each.http_version for each in replies}, await used(limiter)) == ({"HTTP/2"}, [5, 0])


def test_a_sessions_later_adapters_and_their_own_retries_count(session, provider):
    limiter = Limiter({"calls": "9/hour", "slot": Concurrency(1)}, max_wait=0)
    assert limit_session(limit_session(session, limiter), limiter) is session
    session.mount("http://", HTTPAdapter(max_retries=Retry(5, status_forcelist=[500])))
    provider.answer((500, {}), (500, {}))
    assert session.get(provider.url, timeout=30).ok
    session.mount("http://", RateLimitedAdapter(limiter))
    assert session.get(provider.url, timeout=30).ok
    assert (
        [each.used for each in limiter.usage(HOST).values()] == [len(provider.bodies), 0] == [4, 0]
    )


def test_an_adapters_own_retry_is_not_sent_beyond_the_limit(session, provider):
    session.mount("http://", HTTPAdapter(max_retries=Retry(5, status_forcelist=[500])))
    provider.answer(*[(500, {})] * 5)
    with pytest.raises(RateLimitExceeded):
        limit_session(session, Limiter("2/hour"), max_wait=0).get(provider.url, timeout=30)
    assert len(provider.bodies) == 2


def test_mistakes_change_nothing(session):
    with new_client(httpx, Limiter) as client:
        transport = client._transport
        for call, message in [
            (lambda: limit(client, AsyncLimiter("1/s")), "needs a blocking Limiter"),
            (lambda: limit(client, Limiter("1/s"), retry=1), "there is no option 'retry'"),
            (lambda: limit(httpx.Client, Limiter("1/s")), "client must be"),
            (lambda: limit(session, Limiter("1/s")), "client must be"),
            (lambda: limit_session(client, Limiter("1/s")), "session must be"),
        ]:
            with pytest.raises(TypeError, match=message):
                call()
        assert client._transport is transport
