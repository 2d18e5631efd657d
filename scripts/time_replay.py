"""Time `distlimit replay` with one candidate, beside goaccess on the same file and the same core.

    python -m scripts.time_replay [--write]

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
from scripts.benchmark import report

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
    figures = f"{seconds:.1f} ({peer_seconds:.1f})", f"{memory:.0f} ({peer_memory:.0f})"
    return [kind, f"{count:,}", f"{ours['clients']:,}", *figures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lines", type=int, default=1_000_000, help="and once ten times as many")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    runs = [*((kind, arguments.lines) for kind in KINDS), ("combined", 10 * arguments.lines)]
    with tempfile.TemporaryDirectory() as folder:
        rows = [compare(*run, Path(folder, "access.log")) for run in runs]
    print(text := report.table(["Log", "Lines", "Clients", "Seconds", "Peak MB"], rows))
    if arguments.write:
        page = report.rewrite(report.PAGE.read_text("utf-8"), "replay", text)
        report.PAGE.write_text(page, "utf-8")
