"""Ways to connect, and the mistakes that must never pass for an outage."""

import re
import ssl
from contextlib import ExitStack, contextmanager

import pytest
import redis
import trio
import trustme

from distlimit_async import AsyncLimiter, BackendMisconfigured, RedisBackend
from tests.faults.look_ups import connections_for_look_ups
from tests.support.servers import HOST, SLOTS, Server, free_port, wait_until
from tests.support.timeline import STRATEGIES, admitted


@pytest.fixture(scope="module")
def guarded():
    with Server("--requirepass", "s3cret") as server:
        yield server


async def use_everything(connect, url):
    for name, strategy in STRATEGIES.items():
        limiter = connect(url, strategy, name=name, on_outage="allow")
        await limiter.reset("k")
        await limiter.acquire("k", cost=0 if name == "leaky" else 1)
        permit = await limiter.acquire("k", cost=2)
        await limiter.try_acquire("k")
        for _ in range(3):
            await limiter.charge("k", cost=2)
        await limiter.acquire("other", max_wait=0)
        await permit.settle(1)
        await limiter.refund("k", cost=3)
        await limiter.block("k", 5)
        await limiter.unblock("k")
        await limiter.reset("other")
        assert not (await limiter.peek("k")).degraded


async def test_the_smallest_acl_is_enough_and_has_nothing_to_spare(connect, own_server, rights):
    url = f"redis://limiter:pw@{own_server.address}"
    for missing in [None, *(right for right in rights if right.startswith("+"))]:
        own_server.cli("FLUSHALL")
        own_server.cli("SCRIPT", "FLUSH")
        kept = [right for right in rights if right != missing]
        own_server.cli("ACL", "SETUSER", "limiter", "reset", "on", ">pw", *kept)
        if missing is None:
            await use_everything(connect, url)
        else:
            with pytest.raises(BackendMisconfigured):
                await use_everything(connect, url)


async def test_a_password(connect, guarded):
    guarded.cli("FLUSHALL")
    assert await admitted(connect(f"{guarded.url}/3"), 6) == 5


@pytest.mark.parametrize("login", ["", ":wrong-word@", "nobody:wrong-word@"])
@pytest.mark.parametrize("policy", ["allow", "deny"])
async def test_a_wrong_login_always_raises(connect, guarded, login, policy):
    limiter = connect(f"redis://{login}{guarded.address}", on_outage=policy)
    for _ in range(4):
        with pytest.raises(BackendMisconfigured, match=r"(?i)password|authenticat") as caught:
            await limiter.try_acquire()
        assert "wrong-word" not in f"{caught.value} {limiter}"


async def test_a_database_that_does_not_exist(connect, redis_url):
    with pytest.raises(BackendMisconfigured, match="DB index"):
        await connect(f"{redis_url}/99", on_outage="allow").try_acquire()


async def test_a_unix_socket(connect):
    with Server("--unixsocket", "redis.sock") as server:
        assert await admitted(connect(f"unix://{server.directory}/redis.sock"), 6) == 5


@pytest.mark.parametrize("option", ["ssl_ca_certs", "ssl_certfile", "ssl_keyfile"])
async def test_a_missing_tls_file_is_no_outage(connect, server, tmp_path, option):
    limiter = connect(f"rediss://{server.address}?{option}={tmp_path}/typo", on_outage="allow")
    with pytest.raises(BackendMisconfigured, match=f"{option}.*typo"):
        await limiter.try_acquire()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """A folder with a certificate authority's ca.pem, and a server.pem that it has signed."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder


@contextmanager
def tls_server(authority, *args):
    """A server, and the port on which it speaks TLS."""
    port, pem = free_port(), authority / "server.pem"
    tls = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem]
    with ExitStack() as stack:
        try:
            server = stack.enter_context(Server(*tls, "--tls-auth-clients", "no", *args))
        except RuntimeError as error:
            if "Bad directive" not in str(error):
                raise
            pytest.skip("this server was built without TLS")
        yield server, port


@pytest.mark.parametrize("scheme", ["rediss", "valkeys"])
async def test_tls(connect, authority, scheme):
    with tls_server(authority) as (server, port):
        limiter = connect(f"{scheme}://{HOST}:{port}?ssl_ca_certs={authority}/ca.pem")
        assert await admitted(limiter, 4) == 4
        server.cli("CLIENT", "KILL", "TYPE", "normal")
        assert await admitted(limiter, 2) == 1
        with pytest.raises(BackendMisconfigured, match="CERTIFICATE_VERIFY_FAILED") as caught:
            await connect(f"{scheme}://{HOST}:{port}", on_outage="allow").try_acquire()
        assert isinstance(caught.value.__cause__.__context__, ssl.SSLError)


@pytest.mark.parametrize(
    "start", ["redis://{}?ssl=true", "redis://{}/1?TLS=1", "rediss://{}?ssl=True"]
)
async def test_tls_that_an_option_asks_for(connect, authority, start):
    with tls_server(authority) as (_, port):
        url = start.format(f"{HOST}:{port}")
        assert await connect(f"'{url}&ssl_ca_certs={authority}/ca.pem'").try_acquire()
        assert await connect(f"{url}&ssl_cert_reqs=none").try_acquire()


async def test_ssl_cert_reqs_as_celery_spells_it(connect, authority):
    with tls_server(authority) as (_, port):
        url = f"rediss://{HOST}:{port}?ssl_cert_reqs="
        assert await connect(f"{url}CERT_REQUIRED&ssl_ca_certs={authority}/ca.pem").try_acquire()
        assert await connect(f"{url}CERT_NONE").try_acquire()
        with pytest.raises(BackendMisconfigured, match="CERTIFICATE_VERIFY_FAILED"):
            await connect(f"{url}CERT_REQUIRED").try_acquire()


@pytest.mark.async_only
async def test_look_ups_keep_their_connections_and_ssl_context(connect, authority, monkeypatch):
    contexts, create = [], ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", lambda: contexts.append(1) or create())
    cluster = "--cluster-enabled", "yes", "--tls-cluster", "yes"
    trusted = "--tls-ca-cert-file", authority / "ca.pem"
    with tls_server(authority, *cluster, *trusted) as (server, port):
        server.cli("CLUSTER", "ADDSLOTS", *range(SLOTS))
        wait_until(lambda: "cluster_state:ok" in server.cli("CLUSTER", "INFO"), "the cluster")
        limiter = connect(f"rediss+cluster://{HOST}:{port}?ssl_ca_certs={authority}/ca.pem")
        assert await limiter.try_acquire()

        def accepted():
            stats = server.cli("INFO", "stats")
            return int(re.search(r"total_connections_received:(\d+)", stats)[1])

        assert await connections_for_look_ups(limiter, accepted) == 1  # which asks for INFO
    assert len(contexts) <= 1


async def test_the_valkey_scheme(connect, redis_url):
    assert await admitted(connect(redis_url.replace("redis", "VALKEY")), 6) == 5


def test_trio_is_refused(redis_url):
    limiter = AsyncLimiter("5/s", RedisBackend(redis_url), name="test", on_outage="allow")
    with pytest.raises(BackendMisconfigured, match="trio"):
        trio.run(limiter.try_acquire)


@pytest.mark.parametrize(
    ("url", "rule"),
    [
        ("localhost:6379", "begins with redis://"),
        ("http://:pw0rd@host", "not http://"),
        ("redis://:pw0rd@host:port", "bad port"),
        ("redis://:pw0rd#@host", "%-encoded"),
        ("redis://user:123#pw0rd@host", "%-encoded"),
        ("redis+cluster://:123?pw0rd@host", "%-encoded"),
        ("redis://:pw0rd@host/db", "database number"),
        ("redis://:pw0rd@host?colour=red", "colour"),
        ("rediss://:pw0rd@host?ssl_cert_reqs=yes", "none, optional, required, not 'yes'"),
        ("rediss://:pw0rd@host?ssl=false", "ssl=false contradicts its scheme"),
        ("redis://:pw0rd@host?ssl=perhaps", "ssl must be true or false"),
        ("redis+cluster://:pw0rd@host/2", "only database 0"),
        ("redis+sentinel://:pw0rd@host", "names its service"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, rule):
    with pytest.raises(ValueError, match=rule) as caught:
        RedisBackend(url)
    assert "pw0rd" not in str(caught.value)


def test_a_synchronous_client_is_refused():
    with pytest.raises(TypeError, match=r"redis\.asyncio"):
        RedisBackend(redis.Redis())
