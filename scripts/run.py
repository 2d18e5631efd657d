"""Set up .venv, then run the demo, the tests or a script in it. Needs only Python.

python scripts/run.py demo [URL]            the demo, in process or on that Redis
python scripts/run.py test [pytest args]    the tests
python scripts/run.py NAME [args]           python -m scripts.NAME
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
WHOLE_SUITE = ("-q", "-n", "4")  # Many tests wait for a server, so two cores can run four at once.


def requirements(groups):
    """pip's arguments for the package alone, or with its extras and these dependency groups."""
    import tomllib  # New in 3.11, so imported after the version check.

    if not groups:
        return ["--editable", "."]
    config = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    extras = ",".join(config["project"]["optional-dependencies"])
    tools = [each for group in groups for each in config["dependency-groups"][group]]
    return ["--editable", f".[{extras}]", *tools]


def install(*groups):
    """Install once, and again whenever pyproject.toml changes."""
    stamp = VENV / "-".join(["installed", *groups])
    config = (ROOT / "pyproject.toml").read_bytes()
    if PYTHON.exists() and stamp.exists() and stamp.read_bytes() == config:
        return
    print(f"Installing into {VENV}", file=sys.stderr, flush=True)
    if not (PYTHON.exists() and any(VENV.glob("installed*"))):
        run(sys.executable, "-m", "venv", "--clear", VENV)
    run(PYTHON, "-m", "pip", "install", "-q", "--disable-pip-version-check", *requirements(groups))
    stamp.write_bytes(config)


def run(*command):
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


def main(name="--help", *args):
    paths = (ROOT / "scripts").glob("[!_.]*")
    scripts = sorted(
        path.stem
        for path in paths
        if (path.suffix == ".py" and path.stem != "run") or (path / "__main__.py").exists()
    )
    usage = f"{__doc__}\nNAME is one of: {', '.join(scripts)}"
    if name in ("-h", "--help"):
        print(usage)
    elif name == "demo":
        install()
        run(PYTHON, "examples/demo.py", *args)
    elif name == "test":
        install("test")
        # Without cached bytecode, each of a hundred processes would compile the package again.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        run(PYTHON, "-m", "pytest", *(args or WHOLE_SUITE))
    elif name in scripts:
        install("test", "benchmark")
        run(PYTHON, "-m", f"scripts.{name}", *args)
    else:
        sys.exit(f"There is no command {name!r}.\n\n{usage}")


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"distlimit_async needs Python 3.11 or later, not {sys.version.split()[0]}.")
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
