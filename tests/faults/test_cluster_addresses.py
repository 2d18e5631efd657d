"""The addresses that a cluster gives for its nodes."""

import pytest
import redis
from redis.asyncio import RedisCluster

from tests.faults.conftest import one_call_is_charged
from tests.faults.test_connections import Provider
from tests.support.servers import HOST, Cluster
from tests.support.timeline import admitted


@pytest.fixture(scope="module")
def own_cluster():
    """These tests change its settings."""
    with Cluster(nodes=2) as cluster:
        yield cluster


@pytest.fixture
def cluster(own_cluster):
    for server in own_cluster.servers:
        server.cli("FLUSHALL")
    return own_cluster


@pytest.mark.parametrize("endpoint", ["hostname", "unknown-endpoint", "ip"])
async def test_a_node_with_no_name_is_found_also_when_a_slot_moves(connect, cluster, endpoint):
    """With "hostname" and none set, CLUSTER SLOTS and MOVED both say "?"."""
    try:
        for server in cluster.servers:
            server.cli("CONFIG", "SET", "cluster-preferred-endpoint-type", endpoint)
    except redis.ResponseError:
        pytest.skip("endpoint types came with Redis 7")
    limiter = connect(cluster.url.replace("redis", "valkey"), name=endpoint)
    assert await admitted(limiter, 2) == 2
    with cluster.migrating(cluster.servers[0].cli("CLUSTER", "KEYSLOT", f"{{{endpoint}:k}}")):
        pass
    assert await admitted(limiter, 5) == 3


async def test_a_slow_login_finishes_for_look_ups_too(connect, cluster):
    class SlowProvider(Provider):
        async def get_credentials_async(self):
            return "slow", *await super().get_credentials_async()

    for server in cluster.servers:
        server.cli("ACL", "SETUSER", "slow", "on", ">s3cret", "~*", "+@all")
    client = RedisCluster(
        HOST, cluster.servers[0].port, credential_provider=SlowProvider(delay=0.2)
    )
    assert await one_call_is_charged(connect(client, timeout=0.1))
