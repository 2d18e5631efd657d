"""The commands together, and how each way of ending becomes one line and a status."""

import io
import logging
import signal
import sys

import click

from distlimit_async.cli import amounts, keys, naming, run, top, usage
from distlimit_async.cli.doctor.command import doctor
from distlimit_async.cli.output import say
from distlimit_async.cli.replay.command import replay
from distlimit_async.errors import LimiterError


@click.group(
    commands=[
        keys.peek,
        usage.usage,
        keys.reset,
        keys.block,
        keys.unblock,
        keys.forget,
        amounts.override,
        amounts.scale,
        amounts.overrides,
        top.top,
        run.run,
        doctor,
        replay,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@naming.options
@click.version_option(package_name="distlimit-async")
def distlimit() -> None:
    """See and steer rate limits that are kept in Redis, SQLite or PostgreSQL.

    Name a limiter by --limiter, or by --url, --name and --rate, before or after the command.
    """


def start() -> int:
    """Run the command that the arguments name, and return its status."""
    # The library would log an outage that is reported here anyway.
    log = logging.getLogger("distlimit_async")
    log.addHandler(logging.NullHandler())
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int | None = distlimit.main(prog_name="distlimit", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.NoSuchOption as error:
        is_short = not error.option_name.startswith("--")
        hint = " A key that begins with '-' goes last, after '--'." if is_short else ""
        say(error.format_message() + hint)
        return error.exit_code
    except click.ClickException as error:
        say(error.format_message())
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        # A shell leaves its loop only if the command died of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        return 128 + signal.SIGINT
    except (ValueError, TypeError) as error:  # how the library refuses an argument
        say(str(error))
        return click.UsageError.exit_code
    except LimiterError as error:
        say(str(error))
        return 1
    except Exception as error:
        say(f"{type(error).__name__}: {error}")
        return 1
    return status or 0
