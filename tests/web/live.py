"""A real uvicorn on a free loopback port, for the tests and the scripts."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import HOST, free_port, wait_until


@contextmanager
def uvicorn(factory, *, workers=1, **environment):
    """Serve the app that `module:function` returns, and yield its URL."""
    port = free_port()
    command = [
        *(sys.executable, "-m", "uvicorn", "--factory", factory, "--workers", str(workers)),
        *("--host", HOST, "--port", str(port), "--no-access-log", "--no-proxy-headers"),
        *("--lifespan", "on", "--timeout-keep-alive", "120", "--timeout-graceful-shutdown", "1"),
    ]
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory) / "uvicorn.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command, cwd=Path(__file__).parents[2], env=os.environ | environment, stderr=output
            )

        def ready():
            text = log.read_text()
            if process.poll() is not None or "Traceback" in text:
                raise RuntimeError(f"uvicorn did not start:\n{text}")
            return "running on" in text and text.count("startup complete") == workers

        try:
            wait_until(ready, "uvicorn to start", timeout=120)
            yield f"http://{HOST}:{port}"
        finally:
            process.terminate()
            process.wait()
