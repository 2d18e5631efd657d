"""The straight script and the general one give the same replies, and leave the same bytes."""

import itertools

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from distlimit_async import Limiter, TokenBucket
from distlimit_async._core.changes import Put
from distlimit_async._core.records import LIMITER
from distlimit_async.backends.redis.script.assembly import Sort
from distlimit_async.backends.redis.script.codec import (
    ADJUST,
    TAKE,
    Codec,
    Heading,
    RedisRequest,
    encode,
)
from distlimit_async.backends.request import keys_of
from distlimit_async.calls import NO_WAIT, Basis, Terms
from distlimit_async.units import SECOND
from tests.faults.test_server_states import DAMAGE
from tests.properties.histories import KINDS, history, limits_of, randoms
from tests.support.timeline import START

WAITING = Terms(owner=1, waits=True, max_wait=3600 * SECOND, horizon=SECOND // 10, poll=SECOND)


class Twins:
    """Two databases of one server. Lone calls run the straight script in the first alone."""

    def __init__(self, url, limits):
        self.policy, self.now, self._seeds = (
            Limiter(limits)._policy,
            START * SECOND,
            itertools.count(),
        )
        self.codec = Codec("dl", self.policy.limits)
        self.clients = [redis.Redis.from_url(f"{url}/{db}", protocol=2) for db in (1, 2)]
        self.clients[0].flushall()
        self.clients[0].script_load(self.codec.script.text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self.clients:
            client.close()

    def run(self, request):
        seed = 1000 * next(self._seeds)
        heading = Heading(lambda bits: seed, False, lambda: self.now, "channel sender")
        general = straight = encode([request], heading, probe=False)
        if request.verb == TAKE:
            straight = self.codec.encode_lone(request.call, heading)
        pairs = zip(self.clients, (straight, general), strict=True)
        first, second = (client.evalsha(self.codec.script.sha, *words) for client, words in pairs)
        assert first == second
        assert stored(self.clients[0]) == stored(self.clients[1])
        return first

    def take(self, key, cost=1, terms=NO_WAIT, basis=None):
        return self.run(RedisRequest(self.codec, TAKE, self.call(key, cost, terms, basis)))

    def call(self, key, cost=1, terms=NO_WAIT, basis=None):
        call = self.policy.call(key, cost, terms)
        call.basis = basis or Basis(("",) * len(call.keys))
        return call

    def change(self, changes):
        self.run(RedisRequest(self.codec, ADJUST, keys_of(changes), changes))


STORED = """
local all = {}
for _, name in ipairs(redis.call('KEYS', '*')) do
  table.insert(all, { name, redis.call('DUMP', name), redis.call('PTTL', name) > 0 })
end
return all
"""


def stored(client):
    return sorted(client.eval(STORED, 0))


@pytest.mark.parametrize("kind", [*KINDS, "several"])
@given(data=st.data(), random=randoms)
def test_over_generated_histories(server, kind, data, random):
    limits = data.draw(limits_of(kind))
    verbs = ["try_acquire"] * 12 + ["acquire"] * 4 + ["block", "unblock", "unblock"]
    with Twins(server.url, limits) as twins:
        for step in history(random, limits, verbs, length=25, keys=["k", "k", "}é%"], huge=True):
            twins.now += step.gap
            if step.verb == "block":
                twins.change(twins.policy.blocks(step.key, SECOND))
            elif step.verb == "unblock":
                twins.change(twins.policy.unblocks(step.key))
            else:
                twins.take(step.key, step.amount, WAITING if step.verb == "acquire" else NO_WAIT)


@pytest.mark.parametrize("damaged", ["a", "b"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_on_a_damaged_count(server, damage, damaged):
    with Twins(server.url, {"a": "5/hour", "b": "5/hour"}) as twins:
        for client in twins.clients:
            verb, *values = DAMAGE[damage]
            client.execute_command(verb, f"dl:v1:{{default:k}}:{damaged}:sl-1h", *values)
        assert twins.take("k")[0] < 0


@pytest.mark.parametrize("width", [1, 16, 17, 32])
def test_an_ordinary_lone_call_reads_no_batch(server, width):
    """With many limits it goes to the general script, which needs the batch."""
    with Twins(server.url, [TokenBucket(2, 60 + n) for n in range(width)]) as twins:
        assert twins.take("k")[0] == 1
        heading = Heading(lambda bits: 0, False, lambda: twins.now, "channel sender")
        *words, _, sender = twins.codec.encode_lone(twins.call("k"), heading)
        call = twins.clients[0].evalsha, twins.codec.script.sha, *words, "no batch", sender
        if width <= 16:
            assert call[0](*call[1:])[0] == 0
        else:
            pytest.raises(redis.ResponseError, *call)


@pytest.mark.parametrize("record", [None, "", "stored", "other"])
@pytest.mark.parametrize("override", ["", "stored", "other"])
@pytest.mark.parametrize("time_left", [0, 1])
def test_under_each_basis(server, record, override, time_left):
    with Twins(server.url, {"a": "5/hour", "b": "5/hour"}) as twins:
        twins.change([Put(0, "k", "override", "stored", 60 * SECOND)])
        twins.change([Put(0, LIMITER, "limiter", "stored", 60 * SECOND)])
        basis = Basis(("", override), twins.now + time_left, record)
        holds = record in (None, "stored") and override == "stored" and time_left
        answer, *_ = twins.take({"a": "j", "b": "k"}, basis=basis)
        assert answer == (4 if holds else Sort.OUTDATED)
