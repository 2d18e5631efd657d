"""A login to a distant Redis takes many round trips, and the default timeout is for each."""

from contextlib import ExitStack

from redis.asyncio import RedisCluster

from tests.faults.test_access import authority, tls_server  # noqa: F401
from tests.support.proxy import Proxy
from tests.support.servers import HOST, SLOTS, Server, _Sentinel, wait_until

DELAY = 0.3  # seconds, so that a login of four round trips outlasts the timeout
PASSWORD = "--requirepass", "s3cret"


async def test_one_server(connect, authority):  # noqa: F811
    with tls_server(authority, *PASSWORD) as (_, port), Proxy(port, delay=DELAY) as proxy:
        url = (
            f"rediss://:s3cret@{HOST}:{proxy.port}/2?client_name=a&ssl_ca_certs={authority}/ca.pem"
        )
        assert (await connect(url, timeout=1).try_acquire()).remaining == 4


async def test_a_cluster(connect, authority):  # noqa: F811
    options = "--cluster-enabled", "yes", "--tls-cluster", "yes", *PASSWORD
    with (
        tls_server(authority, *options, "--tls-ca-cert-file", authority / "ca.pem") as (
            server,
            port,
        ),
        Proxy(port, delay=DELAY) as proxy,
    ):
        server.cli("CLUSTER", "ADDSLOTS", *range(SLOTS))
        wait_until(lambda: "cluster_state:ok" in server.cli("CLUSTER", "INFO"), "the cluster")
        client = RedisCluster(
            HOST,
            proxy.port,
            password="s3cret",
            client_name="a",
            ssl=True,
            ssl_ca_certs=f"{authority}/ca.pem",
            address_remap=lambda _: (HOST, proxy.port),
        )
        assert (await connect(client, timeout=1).try_acquire()).remaining == 4


async def test_sentinel(connect):
    with ExitStack() as stack:
        enter = stack.enter_context
        primary = enter(Proxy(enter(Server(*PASSWORD)).port, delay=DELAY))
        config = f"requirepass pw\nsentinel monitor main {HOST} {primary.port} 1\n"
        sentinel = enter(Proxy(enter(_Sentinel(config)).port, delay=DELAY))
        url = f"redis+sentinel://:s3cret@{HOST}:{sentinel.port}/main/2"
        limiter = connect(f"{url}?sentinel_password=pw&client_name=a", timeout=1)
        assert (await limiter.try_acquire()).remaining == 4
