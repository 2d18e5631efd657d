"""Real Redis servers on free loopback ports, for the tests and the scripts.

Each is a synchronous context manager that stops its own processes on the way out.
"""

import asyncio
import functools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

HOST = "127.0.0.1"
CONDA_PREFIX = Path(__file__).parents[2] / ".cache" / "redis-server"
CLUSTER_BUS_OFFSET = 10_000
SLOTS = 16_384


class NoServer(RuntimeError):
    """There is no Redis to run, and no way to fetch one."""

    def __init__(self):
        super().__init__(
            "there is no redis-server or valkey-server on PATH, and none could be fetched "
            "with micromamba, mamba or conda"
        )


class NotInstalled(RuntimeError):
    """A program other than Redis is missing. The message says which, and where to get it."""


@functools.cache
def find_server():
    """The binary to run: $DISTLIMIT_TEST_SERVER, PATH's, or conda-forge's. None without any."""
    if chosen := os.environ.get("DISTLIMIT_TEST_SERVER"):
        return chosen
    if installed := shutil.which("redis-server") or shutil.which("valkey-server"):
        return installed
    fetched = CONDA_PREFIX / "bin" / "redis-server"
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if conda and not fetched.exists():
        print(f"Fetching redis-server from conda-forge into {CONDA_PREFIX}", flush=True)
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([conda, "create", "-qy", "-p", CONDA_PREFIX, *channel, "redis-server"])
    return str(fetched) if fetched.exists() else None


def _own_ports():
    """Each worker of pytest-xdist has a share, as a port lies unbound until its server starts."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return range(12_000 + worker, 22_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


_PORTS = _own_ports()
_lately_given = deque(maxlen=len(_PORTS) // 2)  # Their servers may be stopped, or yet to start.


def free_port():
    """A port that is free, as is its cluster bus port.

    Both lie below the range of outgoing connections, so a stopped server can have them back.
    """
    while True:
        if (port := random.SystemRandom().choice(_PORTS)) in _lately_given:
            continue
        with socket.socket() as main, socket.socket() as bus, suppress(OSError):
            main.bind((HOST, port))
            bus.bind((HOST, port + CLUSTER_BUS_OFFSET))
            _lately_given.append(port)
            return port


def wait_until(condition, what, timeout=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.01)
    return result


async def until(condition, timeout=30):
    """Poll until `condition()` is true, while the event loop runs on."""
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.002)


class Server:
    """One server, which saves nothing unless `extra_args` say so: `Server("--maxmemory", "1mb")`.

    `password` is what `cli` and `url` log in with; `--requirepass` sets it.
    """

    _ready_line = "ready to accept connections"

    def __init__(self, *extra_args):
        self.args = [str(arg) for arg in extra_args]
        self.password = dict(zip(self.args, self.args[1:], strict=False)).get("--requirepass")
        self.port = free_port()
        self.process = None

    @property
    def address(self):
        return f"{HOST}:{self.port}"

    @property
    def url(self):
        login = f":{self.password}@" if self.password else ""
        return f"redis://{login}{self.address}"

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="distlimit-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self, wait_for=None):
        """Start, or start again on the same port and directory, and wait until it listens."""
        binary = self._binary()
        log = self.directory / "server.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [binary, *self._arguments()],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

        def ready():
            if self.process.poll() is not None:
                raise RuntimeError(f"{binary} did not start:\n{log.read_text()}")
            text = log.read_text().lower()
            return wait_for in text if wait_for else self._is_ready(text)

        wait_until(ready, f"{binary} to start")

    def stop(self):
        """Kill it, as a crash would."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def pause(self):
        """Freeze the process: its sockets stay open and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def refusing_writes(self):
        """Fail a snapshot, as a full disk would. Redis 6.2's scripts ignore a lack of replicas."""
        (self.directory / "dump.rdb").mkdir(exist_ok=True)
        self.cli("BGSAVE")
        wait_until(
            lambda: "rdb_last_bgsave_status:err" in self.cli("INFO", "persistence"),
            "the snapshot to fail",
        )
        self.cli("CONFIG", "SET", "save", "3600 1")
        yield
        self.cli("CONFIG", "SET", "save", "")

    def cli(self, *words):
        """Run one command on a new connection. The reply is a str, an int, a list or None."""
        connection = redis.Connection(
            host=HOST,
            port=self.port,
            password=self.password,
            protocol=2,
            decode_responses=True,
            socket_timeout=30,
        )
        try:
            connection.send_command(*words)
            return connection.read_response()
        finally:
            connection.disconnect()

    def _binary(self):
        if not (binary := find_server()):
            raise NoServer
        return binary

    def _is_ready(self, log):
        return self._ready_line in log

    def _arguments(self):
        return [
            *("--bind", HOST, "--port", str(self.port), "--save", ""),
            *("--repl-diskless-sync-delay", "0"),
            *self.args,
        ]


class _Sentinel(Server):
    _ready_line = "+monitor"

    def __init__(self, config):
        super().__init__()
        self._config = config

    def _arguments(self):
        path = self.directory / "sentinel.conf"
        if not path.exists():  # A sentinel keeps what it learns in this file.
            path.write_text(f"bind {HOST}\nport {self.port}\n{self._config}")
        return [str(path), "--sentinel"]


class Group:
    """Several servers that start and stop together."""

    def __enter__(self):
        with ExitStack() as stack:
            self._form(stack.enter_context)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()


def _in_sync(replica):
    return "master_link_status:up" in replica.cli("INFO", "replication")


class Cluster(Group):
    """`nodes` primaries with equal shares of the slots, and `replicas` replicas for each.

    `servers` lists the primaries first.
    """

    def __init__(self, nodes=3, replicas=0):
        self._nodes = nodes
        options = ("--cluster-enabled", "yes", "--cluster-node-timeout", 2000)
        self.servers = [Server(*options) for _ in range(nodes * (1 + replicas))]

    @property
    def url(self):
        return "redis+cluster://" + ",".join(server.address for server in self.servers)

    def _form(self, start):
        for epoch, server in enumerate(self.servers, 1):
            start(server).cli("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        primaries, replicas = self.servers[: self._nodes], self.servers[self._nodes :]
        for index, primary in enumerate(primaries):
            share = range(SLOTS * index // self._nodes, SLOTS * (index + 1) // self._nodes)
            primary.cli("CLUSTER", "ADDSLOTS", *share)
        for index, server in enumerate(self.servers):
            for other in self.servers[:index]:
                server.cli("CLUSTER", "MEET", HOST, other.port)
        wait_until(lambda: self._all_see(replicas=0), "the cluster to form")
        for index, replica in enumerate(replicas):
            primary = primaries[index % self._nodes]
            replica.cli("CLUSTER", "REPLICATE", primary.cli("CLUSTER", "MYID"))
        wait_until(lambda: all(map(_in_sync, replicas)), "the replicas to catch up")
        wait_until(lambda: self._all_see(replicas=len(replicas)), "the replicas to be known")

    def owner(self, slot):
        """The primary that serves this slot."""
        running = next(each for each in self.servers if each.process.poll() is None)
        ranges = running.cli("CLUSTER", "SLOTS")
        port = next(node[1] for first, last, node, *_ in ranges if first <= slot <= last)
        return next(server for server in self.servers if server.port == port)

    @contextmanager
    def migrating(self, slot):
        """Hand a slot to another primary. Its keys move on leaving, or when the value is called."""
        # A target that has not heard of the last move takes too low an epoch, and loses the slot.
        wait_until(self._agree_on_epochs, "the nodes to agree")
        primaries, source = self.servers[: self._nodes], self.owner(slot)
        target = primaries[(primaries.index(source) + 1) % self._nodes]
        source_id, target_id = source.cli("CLUSTER", "MYID"), target.cli("CLUSTER", "MYID")

        def move_keys():
            while keys := source.cli("CLUSTER", "GETKEYSINSLOT", slot, 1000):
                source.cli("MIGRATE", HOST, target.port, "", 0, 10_000, "KEYS", *keys)

        target.cli("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.cli("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        yield move_keys
        move_keys()
        for server in dict.fromkeys([target, source, *primaries]):
            server.cli("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    def _agree_on_epochs(self):
        def epochs(server):
            nodes = map(str.split, server.cli("CLUSTER", "NODES").splitlines())
            return frozenset((fields[0], fields[6]) for fields in nodes)

        return len(set(map(epochs, self.servers))) == 1

    def _all_see(self, replicas):
        def sees(server):
            nodes = server.cli("CLUSTER", "NODES")
            return (
                "cluster_state:ok" in server.cli("CLUSTER", "INFO")
                and nodes.count("slave") == replicas
                and nodes.count("master") == len(self.servers) - replicas
            )

        return all(map(sees, self.servers))


class Sentinels(Group):
    """A primary and a replica (`servers`), watched by three `sentinels` and ready to fail over.

    With `stale`, the last sentinel is cut off: it names the first primary for ever. It comes first
    in `url`.
    """

    service = "limits"

    def __init__(self, *, stale=False):
        self._stale = stale

    @property
    def url(self):
        addresses = ",".join(sentinel.address for sentinel in reversed(self.sentinels))
        return f"redis+sentinel://{addresses}/{self.service}"

    def primary(self):
        """The server that the first running sentinel takes for the primary."""
        sentinel = next(each for each in self.sentinels if each.process.poll() is None)
        _, port = sentinel.cli("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)
        return next(server for server in self.servers if server.port == int(port))

    def _form(self, start):
        primary = start(Server())
        replica = start(Server("--replicaof", HOST, primary.port))
        self.servers = [primary, replica]
        wait_until(lambda: _in_sync(replica), "the replica to catch up")
        config = (
            f"sentinel monitor {self.service} {HOST} {primary.port} 2\n"
            f"sentinel down-after-milliseconds {self.service} 1000\n"
            f"sentinel failover-timeout {self.service} 3000\n"
        )
        self.sentinels = [start(_Sentinel(config)) for _ in range(2 if self._stale else 3)]
        wait_until(lambda: all(map(self._ready, self.sentinels)), "the sentinels to meet")
        if self._stale:
            # No server understands it, so it learns nothing and its peers never hear of it.
            for command in "PING", "INFO", "PUBLISH", "SUBSCRIBE":
                config += f"sentinel rename-command {self.service} {command} CUT-OFF-{command}\n"
            self.sentinels.append(start(_Sentinel(config)))

    def _ready(self, sentinel):
        peers = sentinel.cli("SENTINEL", "SENTINELS", self.service)
        replicas = sentinel.cli("SENTINEL", "REPLICAS", self.service)
        return len(peers) == len(self.sentinels) - 1 and any("ok" in fields for fields in replicas)
