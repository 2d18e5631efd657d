"""Real servers and workers in processes of their own, for the tests and the scripts."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.servers import HOST, NotInstalled, free_port, wait_until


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
def gunicorn(factory, *, workers, kind="gthread", preload=True, **environment):
    """Serve the WSGI app that `module:function` makes, and yield its URL."""
    address = f"{HOST}:{free_port()}"
    command = ["gunicorn", f"{factory}()", "--workers", str(workers), "--bind", address]
    command += ["--worker-class", kind, "--keep-alive", "120", "--graceful-timeout", "1"]
    command += ["--preload"] * preload + ["--threads", "4"] * (kind == "gthread")
    with running(command, lambda log: log.count("Booting worker") == workers, environment):
        yield f"http://{address}"


@contextmanager
def uwsgi(factory, *, workers, **environment):
    """The same under uWSGI, which makes the app and then forks with none of Python's hooks."""
    address, program = f"{HOST}:{free_port()}", Path(sys.executable).with_name("uwsgi")
    if not program.exists():
        raise NotInstalled("uWSGI is not installed")
    command = [program, "--http-socket", address, "--module", f"{factory}()", "--master"]
    command += ["--processes", str(workers), "--home", sys.prefix, "--die-on-term"]
    with running(command, lambda log: log.count("spawned uWSGI worker") == workers, environment):
        yield f"http://{address}"


def celery_worker(app, *, processes, **environment):
    """Run a worker of the Celery app at `module:name`, with a pool of forked processes."""
    command = ["celery", "--app", app, "worker", "--pool", "prefork", "--loglevel", "INFO"]
    command += ["--concurrency", str(processes), "--without-mingle", "--without-gossip"]
    return running(command, lambda log: " ready." in log, environment)


@contextmanager
def running(command, ready, environment):
    """Run a module, or a program's path, until the block ends. `ready` tells from its log."""
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory) / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command if isinstance(command[0], Path) else [sys.executable, "-m", *command],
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
