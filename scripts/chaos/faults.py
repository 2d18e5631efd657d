"""The servers, and what is done to them. A fault returns once its servers can serve again."""

import re
import time
from contextlib import ExitStack, suppress
from functools import partial

from redis import ResponseError

from scripts.chaos.load import SHARED, shared_key
from tests.support.servers import HOST, Cluster, Sentinels, Server, wait_until

SINGLE, SENTINEL, CLUSTER = "One server", "Sentinel", "Cluster"


class Site(ExitStack):
    """One server with an append-only file, a Sentinel pair, and a cluster of three."""

    def __init__(self, dice):
        super().__init__()
        self._dice = dice
        self.failovers = []  # (from, until): the spells in which an old primary lost writes

    def start(self):
        persistent = "--appendonly", "yes", "--auto-aof-rewrite-min-size", "8mb"
        self._single = self.enter_context(Server(*persistent))
        self._pair = self.enter_context(Sentinels())
        self._cluster = self.enter_context(Cluster())
        return {SINGLE: self._single.url, SENTINEL: self._pair.url, CLUSTER: self._cluster.url}

    def faults(self):
        """One of each, as (topology, function)."""
        return [
            *((each, partial(self.flush_scripts, each)) for each in (SINGLE, SENTINEL, CLUSTER)),
            *((each, partial(self.kill_clients, each)) for each in (SINGLE, SENTINEL, CLUSTER)),
            *((each, partial(self.pause, each)) for each in (SINGLE, CLUSTER)),
            (SINGLE, self.restart),
            (SENTINEL, self.fail_over),
            (CLUSTER, self.move_slots),
        ]

    def flush_scripts(self, topology):
        self._a_primary(topology).cli("SCRIPT", "FLUSH")

    def kill_clients(self, topology):
        self._a_primary(topology).cli("CLIENT", "KILL", "TYPE", "normal")

    def pause(self, topology):
        server = self._a_primary(topology)
        server.pause()
        time.sleep(self._dice.uniform(1.1, 1.5))  # beyond the callers' timeout
        server.resume()

    def restart(self):
        self._single.stop()
        time.sleep(self._dice.uniform(0, 1))
        self._single.start()

    def move_slots(self):
        for kind in SHARED:
            tag = f"{{chaos:{shared_key(kind, int(time.time()))}}}"
            with self._cluster.migrating(self._cluster.servers[0].cli("CLUSTER", "KEYSLOT", tag)):
                time.sleep(self._dice.uniform(0, 0.1))

    def fail_over(self):
        """No call fails, so this returns how long the callers stayed with the old primary."""
        old = self._pair.primary()
        started, new = self._replace(old)
        named = last_call = time.time()
        calls = _script_runs(old)
        while time.time() < last_call + 0.5:
            time.sleep(0.02)
            if calls != (calls := _script_runs(old)):
                last_call = time.time()
        self.failovers.append((started, last_call))
        old.cli("REPLICAOF", HOST, new.port)  # which the sentinels would do after 10 s
        return last_call - named

    def _replace(self, old):
        """Order failovers until one holds. Returns when it was ordered, and the new primary.

        Soon after a failover, another sentinel may take the next promotion for a stray primary
        and undo it.
        """
        orders = []

        def successor():
            if (primary := self._pair.primary()) is not old:
                return primary
            with suppress(ResponseError):  # one is under way, or the replica is not ready
                self._pair.sentinels[0].cli("SENTINEL", "FAILOVER", self._pair.service)
                orders.append(time.time())
            return None

        new = wait_until(successor, "a failover", timeout=90)
        return orders[-1], new

    def _a_primary(self, topology):
        if topology == CLUSTER:
            return self._dice.choice(self._cluster.servers)
        return self._single if topology == SINGLE else self._pair.primary()


def _script_runs(server):
    return re.findall(r"cmdstat_eval\w*:calls=(\d+)", server.cli("INFO", "commandstats"))
