"""Time `distlimit replay` with one candidate, beside goaccess on the same file and the same core.

    python -m scripts.time_replay                      a million lines of each kind
    python -m scripts.time_replay --lines 10000000 combined

It needs Linux and goaccess. Only "combined" is the sample log as it is.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from ipaddress import IPv4Address
from itertools import islice
from pathlib import Path

from scripts import sample_log

LINE = re.compile(r'(\S+) - - \[(.*?)\] "(\S+) (\S+) (\S+)" (\d+) (\d+) "-" "(.*)"\n')


def sample():
    return sample_log.lines(days=10_000)


def scattered():
    """A million possible clients, no path twice, and a further field."""
    rng = random.Random(1)
    for number, line in enumerate(sample()):
        _, when, method, _, _, _, size, agent = LINE.match(line).groups()
        address = IPv4Address("11.0.0.0") + rng.randrange(1_000_000)
        request = f"{method} /orders/{number} HTTP/1.1"
        yield f'{address} - - [{when}] "{request}" 200 {size} "-" "{agent}" "-"\n'


def caddy():
    rng = random.Random(1)
    for line in sample():
        address, when, method, uri, proto, status, size, agent = LINE.match(line).groups()
        seconds = datetime.strptime(when, "%d/%b/%Y:%H:%M:%S %z").timestamp() + rng.random()
        request = {"remote_ip": address, "client_ip": address, "proto": proto, "method": method}
        request |= {"host": "shop.example", "uri": uri, "headers": {"User-Agent": [agent]}}
        entry = {"level": "info", "ts": seconds, "logger": "http.log.access", "request": request}
        entry |= {"duration": 0.01, "size": int(size), "status": int(status)}
        yield json.dumps(entry | {"resp_headers": {"Content-Type": ["text/html"]}}) + "\n"


KINDS = {  # the lines, and goaccess's name for their format
    "combined": (sample, "COMBINED"),
    "scattered": (scattered, "COMBINED"),
    "caddy": (caddy, "CADDY"),
}


def measure(command):
    """Its seconds, its peak of memory in MB, and its output."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6, json.loads(output)


def compare(kind, count, path):
    lines, log_format = KINDS[kind]
    with path.open("w") as file:
        file.writelines(islice(lines(), count))
    replay = [sys.executable, "-m", "distlimit_async", "replay", path, "--rate", "60/minute"]
    seconds, memory, ours = measure([*replay, "--json"])
    goaccess = ["goaccess", path, "--log-format", log_format, "--no-progress", "-o", "json"]
    peer_seconds, peer_memory, theirs = measure(goaccess)
    if {ours["requests"], theirs["general"]["valid_requests"]} != {count}:
        sys.exit(f"Not every line of {kind} was read")
    print(
        f"{kind}: {count:,} lines, {ours['clients']:,} clients: {seconds:.1f} s, {memory:.0f} MB; "
        f"goaccess {peer_seconds:.1f} s, {peer_memory:.0f} MB; ratio {seconds / peer_seconds:.2f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", default=[*KINDS], help=", ".join(KINDS))
    parser.add_argument("--lines", type=int, default=1_000_000)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        for each in arguments.kinds:
            compare(each, arguments.lines, Path(folder, "access.log"))
