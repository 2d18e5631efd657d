"""The docs' Python blocks run, and their links lead somewhere.

A page's blocks run in order, in one namespace and in a process of their own. They may `await`
at the top level, and `redis://localhost` in them stands for a test server.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LOCAL_REDIS = re.compile(r"redis://localhost(:\d+)?")

# Between blocks the loop is not running, so a block may also call `asyncio.run` itself.
RUNNER = """
def _run_page():
    import ast, asyncio, json, sys

    page, blocks = json.load(sys.stdin)
    with asyncio.Runner() as runner:
        for block in blocks:
            code = compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if coroutine := eval(code, globals()):
                runner.run(coroutine)

_run_page()
"""


def python_blocks(page):
    """Each is padded with blank lines, so that a traceback gives the page's line numbers."""
    text = (ROOT / page).read_text("utf-8")
    return [
        "\n" * text.count("\n", 0, block.start(3)) + re.sub(f"(?m)^{block[1]}", "", block[3])
        for block in FENCED.finditer(text)
        if block[2] == "python"
    ]


def prose(path):
    return FENCED.sub("", path.read_text("utf-8"))


def links(path):
    text = re.sub(r"`[^`\n]*`", "", prose(path))
    return re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"(?m)^\[[^]]+\]: +(\S+)", text)


def anchors(path):
    """The names that GitHub gives to a page's headings."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ +(.*?) *$", prose(path)):
        words = re.sub(r"\]\([^)]*\)", "", heading).lower()
        name = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def resolves(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if url.fragment and target.suffix == ".md":
        return target.exists() and unquote(url.fragment) in anchors(target)
    return target.exists()


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)])
def test_python_blocks_run(page, request, tmp_path):
    blocks = python_blocks(page)
    if any(map(LOCAL_REDIS.search, blocks)):
        url = request.getfixturevalue("redis_url")
        blocks = [LOCAL_REDIS.sub(url, block) for block in blocks]
    result = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps([str(ROOT / page), blocks]),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    path = ROOT / page
    assert [link for link in links(path) if not resolves(link, path)] == []
