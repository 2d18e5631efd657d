"""Ways to connect, and the mistakes that must never pass for an outage."""

import re
import ssl
from pathlib import Path

import pytest
import redis
import trio
import trustme

from distlimit_async import AsyncLimiter, BackendMisconfigured, RedisBackend
from tests.support.servers import HOST, Server, free_port
from tests.support.timeline import STRATEGIES, admitted

OPERATIONS = Path(__file__).parents[2] / "docs" / "operations.md"


@pytest.fixture(scope="module")
def guarded():
    with Server("--requirepass", "s3cret") as server:
        yield server


@pytest.fixture
def rights():
    """The smallest ACL, as the manual gives it."""
    line = re.search(r"^ACL SETUSER limiter on >\S+ (.*)$", OPERATIONS.read_text("utf-8"), re.M)
    return line[1].split()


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


async def test_tls(connect, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "s")
    tls = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem]
    try:
        server = Server(*tls, "--tls-auth-clients", "no").__enter__()
    except RuntimeError as error:
        if "Bad directive" not in str(error):
            raise
        pytest.skip("this server was built without TLS")
    try:
        assert await admitted(connect(f"rediss://{HOST}:{port}?ssl_ca_certs={ca}"), 6) == 5
        with pytest.raises(BackendMisconfigured, match="CERTIFICATE_VERIFY_FAILED") as caught:
            await connect(f"rediss://{HOST}:{port}", on_outage="allow").try_acquire()
        assert isinstance(caught.value.__cause__.__context__, ssl.SSLError)
    finally:
        server.__exit__()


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
