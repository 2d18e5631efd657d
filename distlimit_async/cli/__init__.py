"""The `distlimit` command. Only this file may be imported without the `cli` extra."""

import sys
from importlib.util import find_spec
from typing import NoReturn

__all__ = ["main"]


def main() -> NoReturn:
    """Run the command line, and exit with its status."""
    if missing := [name for name in ("click", "rich") if not find_spec(name)]:
        sys.exit(
            f"distlimit: the command needs {' and '.join(missing)}; install the cli extra: "
            'pip install ".[cli]" in a clone of distlimit_async'
        )
    from distlimit_async.cli.app import start

    sys.exit(start())
