"""Runs `python -m distlimit_async` in a fork of a process that has imported its libraries.

Imports are nine tenths of a short command's time, and the tests run over a hundred commands.
The launcher reads a request from each line of its input, and answers with the command's status.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = ["click", "rich.live", "rich.progress", "rich.table", "distlimit_async.backends.redis"]
STREAMS = ["stdin", "stdout", "stderr"]
PATIENCE = 60  # seconds, after which a command dies of SIGALRM


def run(args, input, env, cwd):
    """Like `subprocess.run`, with the output captured as text."""
    launcher = _launcher()
    with tempfile.TemporaryDirectory() as folder:
        stdin, stdout, stderr = (Path(folder, name) for name in STREAMS)
        stdin.write_text(input, "utf-8")
        print(json.dumps([args, env, str(cwd), folder]), file=launcher.stdin, flush=True)
        status = int(launcher.stdout.readline())
        return subprocess.CompletedProcess(
            args, status, stdout.read_text("utf-8"), stderr.read_text("utf-8")
        )


@functools.cache
def _launcher():
    launcher = subprocess.Popen(
        [sys.executable, "-X", "utf8", "-m", __name__],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(launcher.communicate)
    return launcher


def _serve():
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # or else each child's exit would copy every page
    while request := sys.stdin.readline():
        if not (child := os.fork()):
            return _become_the_command(*json.loads(request))
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)


def _become_the_command(args, env, cwd, folder):
    for descriptor, name in enumerate(STREAMS):
        os.dup2(os.open(Path(folder, name), os.O_RDWR | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[0], sys.argv[1:] = cwd, args
    signal.alarm(PATIENCE)
    runpy.run_module("distlimit_async", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
