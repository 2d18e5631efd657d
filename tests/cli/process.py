"""Runs `distlimit` as a real process, on pipes or on a terminal."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

from tests.cli import launcher
from tests.support.servers import wait_until

COMMAND = [sys.executable, "-m", "distlimit_async"]
API = ["--name", "api", "--rate", "10/hour"]


def environment(url=None, **more):
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    return {**inherited, "PYTHONUTF8": "1", **({"DISTLIMIT_REDIS_URL": url} if url else {}), **more}


class Cli:
    """Calls name this URL through the environment."""

    def __init__(self, url=None, cwd=None):
        self.settings = {"env": environment(url), "cwd": cwd, "encoding": "utf-8"}

    def __call__(self, *args, input=""):
        return launcher.run(args, input, self.settings["env"], self.settings["cwd"] or os.getcwd())

    def ok(self, *args):
        result = self(*args)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def json(self, *args):
        return json.loads(self.ok(*args, "--json"))

    def error(self, *args, status):
        """The one line of a failure."""
        result = self(*args)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        (line,) = result.stderr.splitlines()
        assert line.startswith("distlimit: ")
        return line

    @contextmanager
    def started(self, *args, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        # A test run in a shell's background ignores Ctrl-C, and its children would too.
        streams["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen([*COMMAND, *args], **{**self.settings, **streams}) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def on_terminal(self, *args):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 120))
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        try:
            with self.started(*args, **streams, env={**self.settings["env"], "TERM": "xterm"}) as p:
                yield Terminal(p, ours)
        finally:
            os.close(ours)
            os.close(theirs)


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self.raw = process, descriptor, b""

    def read(self):
        with suppress(OSError):
            while select.select([self._descriptor], [], [], 0)[0]:
                self.raw += os.read(self._descriptor, 65536)
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.raw.decode(errors="replace"))

    def expect(self, pattern):
        wait_until(lambda: re.search(pattern, self.read()), f"{pattern!r} on the terminal")
