"""The docs' Python blocks run, their links lead somewhere, and the reference is complete.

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
REFERENCE = ROOT / "docs" / "reference.md"
FENCED = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LOCAL_REDIS = re.compile(r"redis://localhost(:\d+)?")

# Between blocks the loop is not running, so a block may also call `asyncio.run` itself.
RUNNER = """
def _run_page():
    import ast, asyncio, json, sys

    page, blocks = json.load(sys.stdin)
    if any("throttle_class" in block for block in blocks):  # A project has settings by then.
        import django.conf

        django.conf.settings.configure()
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


def sections(path):
    """Each section's text, with its subsections, by the anchor that GitHub gives its heading."""
    text = path.read_text("utf-8")
    without_code = FENCED.sub(lambda block: " " * len(block[0]), text)
    headings = list(re.finditer(r"(?m)^(#+) +(.*?) *$", without_code))
    found, seen = {}, Counter()
    for index, heading in enumerate(headings):
        words = re.sub(r"\]\([^)]*\)", "", heading[2]).lower()
        name = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        ends = (each.start() for each in headings[index + 1 :] if len(each[1]) <= len(heading[1]))
        anchor = f"{name}-{seen[name]}" if seen[name] else name
        found[anchor] = text[heading.start() : next(ends, None)]
        seen[name] += 1
    return found


def resolves(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if url.fragment and target.suffix == ".md":
        return target.exists() and unquote(url.fragment) in sections(target)
    return target.exists()


@pytest.mark.parametrize("page", [each for each in PAGES if python_blocks(each)])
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


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "examples/README.md"])
def test_links_resolve(page):
    path = ROOT / page
    assert [link for link in links(path) if not resolves(link, path)] == []


# A client or server library calls these methods; a user does not.
CALLED_BY_LIBRARIES = {
    "RateLimitedTransport": {"aclose", "close", "handle_async_request", "handle_request"},
    "RateLimitedAdapter": {"close", "send"},
    "RateLimitInterceptor": {"intercept_service"},
}


def public_names():
    """Each name in the pinned surface, with its members and its optional arguments."""
    surface = (ROOT / "tests" / "api" / "surface.txt").read_text("utf-8")
    for name, rest in re.findall(r"(?m)^distlimit_async[\w.]*\.(\w+)(.*(?:\n .*)*)", surface):
        members = re.findall(r"(?m)^ +(?:async )?(\w+)", rest)
        words = {name, *members, *re.findall(r"(\w+)=", rest)}
        yield name, words - CALLED_BY_LIBRARIES.get(name, set())


def words_in_code(text):
    blocks = [block[3] for block in FENCED.finditer(text)]
    spans = re.findall(r"`[^`\n]+`", FENCED.sub("", text))
    return set(re.findall(r"\w+", " ".join(blocks + spans)))


def documentation_of(name):
    """The reference's sections that have this name, and those that its lines there link to."""
    whole_page, *parts = sections(REFERENCE).values()
    found = [part for part in parts if name in words_in_code(part)]
    for line in whole_page.splitlines():
        if name in words_in_code(line):
            for page, anchor in re.findall(r"\]\((\w+\.md)#([\w-]+)\)", line):
                found.append(sections(REFERENCE.with_name(page))[anchor])
    return "\n".join(found)


def test_the_reference_covers_every_public_name():
    names = list(public_names())
    assert len(names) > 50
    missing = [
        f"{name}: {word}"
        for name, words in names
        for word in sorted(words - words_in_code(documentation_of(name)))
    ]
    assert not missing, "\n".join(missing)
