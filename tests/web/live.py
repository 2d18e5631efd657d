"""Real servers and workers in processes of their own, for the tests and the scripts."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.servers import HOST, free_port, wait_until


@contextmanager
def uvicorn(factory, *, workers=1, **environment):
    """Serve the app that `module:function` returns, and yield its URL."""
    port = free_port()
    command = [
        *("uvicorn", "--factory", factory, "--workers", str(workers)),
        *("--host", HOST, "--port", str(port), "--no-access-log", "--no-proxy-headers"),
        *("--lifespan", "on", "--timeout-keep-alive", "120", "--timeout-graceful-shutdown", "1"),
    ]

    def ready(log):
        return "running on" in log and log.count("startup complete") == workers

    with running(command, ready, environment):
        yield f"http://{HOST}:{port}"


@contextmanager
def gunicorn(factory, *, workers, **environment):
    """Serve the WSGI app that `module:function` makes before the fork, and yield its URL."""
    address = f"{HOST}:{free_port()}"
    command = [
        "gunicorn",
        f"{factory}()",
        "--preload",
        "--workers",
        str(workers),
        "--bind",
        address,
    ]
    command += ["--worker-class", "gthread", "--threads", "4", "--keep-alive", "120"]
    command += ["--graceful-timeout", "1"]
    with running(command, lambda log: log.count("Booting worker") == workers, environment):
        yield f"http://{address}"


def celery_worker(app, *, processes, **environment):
    """Run a worker of the Celery app at `module:name`, with a pool of forked processes."""
    command = ["celery", "--app", app, "worker", "--pool", "prefork", "--loglevel", "INFO"]
    command += ["--concurrency", str(processes), "--without-mingle", "--without-gossip"]
    return running(command, lambda log: " ready." in log, environment)


@contextmanager
def running(command, ready, environment):
    """Run `python -m command` until the block ends. `ready` tells from its log when it is."""
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory) / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", *command],
                cwd=Path(__file__).parents[2],
                # gunicorn puts a control socket in the runtime directory, or else in the home.
                env=os.environ | {"XDG_RUNTIME_DIR": directory} | environment,
                stderr=output,
            )

        def started():
            text = log.read_text()
            if process.poll() is not None or "Traceback" in text:
                raise RuntimeError(f"{command[0]} did not start:\n{text}")
            return ready(text)

        try:
            wait_until(started, f"{command[0]} to start", timeout=120)
            yield
        finally:
            end(process)


def end(process):
    """Ask it to end, and then insist: Celery's pool sometimes lingers for half a minute."""
    process.terminate()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        parent = psutil.Process(process.pid)
        for each in parent, *parent.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
