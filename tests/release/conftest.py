"""The releases, taken from git history, and a process for each version of the package."""

import functools
import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

COMMITS = {"1.0.0": "098fedc", "1.1.0": "1ed4ec3"}
ROOT = Path(__file__).resolve().parents[2]


def importing_from(tree):
    """The environment of a process that must take the package from `tree`."""
    return os.environ | {"PYTHONPATH": str(tree)}


def case(*values, wide):
    """Parameters of a test, which runs only with --wide if `wide` is true."""
    return pytest.param(*values, marks=[pytest.mark.wide] if wide else [])


def skip_unless_in_history(commit):
    if not shutil.which("git"):
        pytest.skip(f"needs git, to take the release {commit} from history")
    if not (ROOT / ".git").exists():
        pytest.skip(f"needs the release {commit}, and this copy has no git history")
    find = ["git", "rev-parse", "--quiet", "--verify", f"{commit}^{{commit}}"]
    found = subprocess.run(find, cwd=ROOT, capture_output=True, text=True)
    if found.returncode == 1:  # Any other trouble with git is a failure, not a reason to skip.
        pytest.skip(f"needs the release {commit}, which this clone lacks: git fetch --unshallow")
    assert found.returncode == 0, found.stderr


@pytest.fixture(scope="session")
def tree_of(tmp_path_factory):
    """Gives the folder that has a release's files."""

    @functools.cache
    def tree_of(version):
        commit = COMMITS[version]
        skip_unless_in_history(commit)
        tree = tmp_path_factory.mktemp("release").resolve()
        archive = tree / "release.zip"
        subprocess.run(["git", "archive", "-0", "--output", archive, commit], cwd=ROOT, check=True)
        with zipfile.ZipFile(archive) as files:
            files.extractall(tree)
        return tree

    return tree_of


class RemoteApplication:
    """Has the methods of `Application`, and runs them in another process."""

    def __init__(self, version, process):
        self.version, self._process = version, process

    def __getattr__(self, method):
        def call(*arguments, **keywords):
            print(json.dumps([method, arguments, keywords]), file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
            assert line, f"the process of {self.version} has ended: see its stderr"
            result, error = json.loads(line)
            assert not error, f"{self.version} failed in {method}{arguments} {keywords}:\n{error}"
            return result

        return call


@contextmanager
def running(version, tree):
    command = [sys.executable, Path(__file__).with_name("application.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=importing_from(tree), text=True, **pipes) as process:
        try:
            application = RemoteApplication(version, process)
            assert application.imported_from() == str(tree)
            yield application
        finally:
            process.kill()


@pytest.fixture(scope="session")
def application_on(tree_of):
    """Gives the application on a release, or on "today". Tests share its process."""
    with ExitStack() as stack:

        @functools.cache
        def application_on(version):
            tree = ROOT if version == "today" else tree_of(version)
            return stack.enter_context(running(version, tree))

        yield application_on


@pytest.fixture
def first_release(application_on):
    yield application_on("1.0.0")
    application_on("1.0.0").start_afresh()


@pytest.fixture
def release(application_on):
    yield application_on("1.1.0")
    application_on("1.1.0").start_afresh()


@pytest.fixture
def today(application_on):
    yield application_on("today")
    application_on("today").start_afresh()


@pytest.fixture(params=["release first", "today first"])
def sides(request, release, today):
    """The release and today's code, in each order."""
    return (release, today) if request.param == "release first" else (today, release)


@pytest.fixture(params=["redis", "sqlite", "postgres"])
def url(request, tmp_path):
    """Of each store that processes can share, empty."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/limits.db"
    return request.getfixturevalue(f"{request.param}_url")
