"""The releases' examples and docs run on today's code.

Each asserts its own results, but for the tutorial, whose commands must print what it shows.
"""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.release.conftest import COMMITS, ROOT, case, importing_from
from tests.test_docs import FENCED, LOCAL_REDIS, RUNNER, python_blocks

IN_BOTH = [
    *("backoff", "boundary_burst", "crawler", "daily_codes", "demo", "first_call"),
    *("four_processes", "llm_job", "login", "pix", "tiers"),
    *("web_adaptive", "web_client", "web_service"),
]
EXAMPLES = {
    "1.0.0": IN_BOTH,
    "1.1.0": [*IN_BOTH, "chat_and_batch", "exports", "paid_api", "shop_and_workers"],
}
PAGES = {
    "1.0.0": [
        *("README", "algorithms", "calling", "migrating", "observing", "operations"),
        *("recipes", "reference", "serving", "waiting"),
    ],
    "1.1.0": [
        *("README", "algorithms", "backends", "billing", "blocking", "calling", "concurrency"),
        *("following", "migrating", "observing", "recipes", "reference", "serving", "waiting"),
    ],
}
TUTORIAL_PROGRAMS = ["codes.py", "shared.py", "service.py", "client.py", "test_service.py"]

ON_TODAYS_CODE = f"""
import distlimit_async, pathlib
assert pathlib.Path(distlimit_async.__file__).resolve().parents[1] == pathlib.Path({str(ROOT)!r})
del distlimit_async, pathlib
"""
RUN_SCRIPT = """
import runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def each_of(names_by_version, usual):
    """Every program starts a process, so all but the `usual` ones are wide."""
    cases = [
        case(version, name, wide=(version, name) not in usual)
        for version, names in names_by_version.items()
        for name in names
    ]
    return pytest.mark.parametrize(("version", "name"), cases)


def pages_in(tree):
    return {path.stem: path for path in [tree / "README.md", *tree.glob("docs/*.md")]}


def run(folder, program, *arguments, stdin=""):
    result = subprocess.run(
        [sys.executable, "-c", ON_TODAYS_CODE + program, *arguments],
        input=stdin,
        cwd=folder,
        env=importing_from(ROOT),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def check_example(folder, path, *arguments):
    result = run(folder, RUN_SCRIPT, path, *arguments)
    assert result.stdout
    assert "Traceback" not in result.stderr, result.stderr


@pytest.mark.parametrize("version", COMMITS)
def test_no_example_or_page_is_left_out(tree_of, version):
    tree = tree_of(version)
    assert {path.stem for path in tree.glob("examples/*.py")} == set(EXAMPLES[version])
    with_code = {name for name, path in pages_in(tree).items() if python_blocks(path)}
    assert with_code - {"tutorial"} == set(PAGES[version])


@each_of(EXAMPLES, usual=[("1.0.0", "tiers"), ("1.1.0", "exports")])
def test_an_example_with_no_server(tree_of, tmp_path, version, name):
    check_example(tmp_path, tree_of(version) / "examples" / f"{name}.py")


@each_of(EXAMPLES, usual=[("1.0.0", "backoff")])
def test_an_example_on_redis(tree_of, tmp_path, server, redis_url, version, name):
    server.cli("CONFIG", "RESETSTAT")
    check_example(tmp_path, tree_of(version) / "examples" / f"{name}.py", redis_url)
    assert "cmdstat_eval" in server.cli("INFO", "commandstats")


@each_of(PAGES, usual=[("1.0.0", "reference"), ("1.1.0", "billing")])
def test_the_python_blocks_of_a_page(tree_of, tmp_path, request, version, name):
    page = pages_in(tree_of(version))[name]
    blocks = python_blocks(page)
    if any(map(LOCAL_REDIS.search, blocks)):
        url = request.getfixturevalue("redis_url")
        blocks = [LOCAL_REDIS.sub(url, block) for block in blocks]
    run(tmp_path, RUNNER, stdin=json.dumps([str(page), blocks]))


def commands_in(page):
    """Each `$` line of the console blocks, with the output that is shown below it."""
    blocks = FENCED.finditer(page.read_text("utf-8"))
    consoles = "".join(block[3] for block in blocks if block[2] == "console")
    return [each.split("\n", 1) for each in re.split(r"(?m)^\$ ", consoles)[1:]]


@pytest.mark.parametrize(
    "name", [case(name, wide=name != "codes.py") for name in TUTORIAL_PROGRAMS]
)
def test_a_program_of_the_tutorial_prints_what_is_shown(tree_of, tmp_path, request, name):
    tutorial = tree_of("1.1.0") / "docs" / "tutorial.md"
    programs = {block.split()[1]: block.lstrip() for block in python_blocks(tutorial)}
    assert list(programs) == TUTORIAL_PROGRAMS  # Each has its name in its first line.
    for file, program in programs.items():
        (tmp_path / file).write_text(program, "utf-8")

    commands = [each for each in commands_in(tutorial) if each[0].split()[1] == name]
    assert commands
    for command, shown in commands:
        if LOCAL_REDIS.search(command):
            command = LOCAL_REDIS.sub(request.getfixturevalue("redis_url"), command)
        result = run(tmp_path, RUN_SCRIPT, *shlex.split(command)[1:])
        assert (result.stdout, result.stderr) == (shown, ""), command
