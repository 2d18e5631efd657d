"""Markdown tables, and their place in docs/benchmarks.md."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from redis import Redis

from .worker import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def machine(url: str) -> str:
    """The hardware and the versions, in one line."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    with Redis.from_url(url) as client:
        info = client.info("server")
    server = "valkey" if "valkey_version" in info else "redis"
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{platform.system()}; Python {platform.python_version()}, "
        f"{server.title()} {info[f'{server}_version']}, "
        f"redis-py {version('redis')}, hiredis {version('hiredis')}."
    )


def rewrite(page: str, section: str, text: str) -> str:
    """Put `text` between the section's two marker comments."""
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    if start not in page or end not in page:
        raise ValueError(f"the page needs the markers {start} and {end}")
    return f"{page[: page.index(start)]}{start}\n\n{text}\n\n{page[page.index(end) :]}"


def record(section: str, text: str, machine: str) -> None:
    """Write a section into the page, which names the machine once."""
    page = rewrite(PAGE.read_text("utf-8"), section, text)
    PAGE.write_text(rewrite(page, "machine", machine), "utf-8")
