"""`distlimit run`: wait for a turn, then become the command."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

import click

from distlimit_async import BackendUnavailable, RateLimitExceeded
from distlimit_async.cli import naming
from distlimit_async.cli.output import Failure, shown
from distlimit_async.cli.values import cost_option, duration, limit_option, read_cost, read_key

NO_TURN = 75  # EX_TEMPFAIL
CANNOT_RUN, NOT_FOUND = 126, 127  # as in a shell


class _WithCommand(click.Command):
    """Keeps what follows `--` from the parser, so that a forgotten KEY is not taken from it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        if args[end + 2 : end + 3] == ["--"] and args[end + 1].startswith("-"):
            end += 2  # the first only shields a key that begins with a dash
        command = args[end + 1 :]
        if not command and not set(args) & set(ctx.help_option_names):
            raise click.UsageError("put the command after '--': distlimit run KEY -- COMMAND...")
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = command
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@click.command(cls=_WithCommand)
@click.argument("text", metavar="KEY")
@click.option(
    "--max-wait",
    type=duration,
    metavar="DURATION",
    help="Give up if the turn is further off. 0 never waits.  [default: the limiter's, or none]",
)
@limit_option
@cost_option
@naming.options
def run(
    text: str,
    command: list[str],
    max_wait: float | None,
    limits: Sequence[str],
    costs: Sequence[str],
) -> int:
    """Wait for a turn on KEY, then run COMMAND, with no shell.

    The status is the command's, or 75 if there was no turn to be had.
    """
    limiter, cost = naming.limiter(), read_cost(costs)
    key, program = read_key(limiter, text, limits), _find(command[0])
    try:
        turn = limiter.acquire(key, cost=cost, max_wait=max_wait)
        naming.complete(naming.backend_of(limiter), turn)
    except (RateLimitExceeded, BackendUnavailable) as error:
        raise Failure(f"no turn for {shown(key)}: {error}", NO_TURN) from None
    try:
        return _become(program, command)
    except OSError as error:
        message = f"cannot run {command[0]!r}: {error.strerror}; if a script, check its #! line"
        raise Failure(message, CANNOT_RUN) from None


def _find(name: str) -> str:
    """Look for the program first, so that a typing mistake costs no wait and no turn."""
    if program := shutil.which(name):
        return program
    if os.sep in name and os.path.exists(name):
        raise Failure(f"cannot run {name!r}: it is not an executable file", CANNOT_RUN)
    hint = "; there is no shell, so write its words apart or use sh -c" if " " in name else ""
    raise Failure(f"command not found: {name!r}{hint}", NOT_FOUND)


def _become(program: str, command: list[str]) -> int:
    """With no process in between, the command's streams, signals and status are the caller's."""
    if sys.platform == "win32":  # whose exec does not keep the process
        return subprocess.call([program, *command[1:]])
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, command)
