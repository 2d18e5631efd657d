"""The options that name a limiter, and the limiter that they name."""

import asyncio
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any, TypeVar

import click

from distlimit_async import (
    AsyncLimiter,
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Limiter,
    MemoryBackend,
    SlidingWindowCounter,
    SlidingWindowLog,
    SQLiteBackend,
    Strategy,
    TokenBucket,
    backend_from_url,
)
from distlimit_async._core.policy import Limits
from distlimit_async._engine.engine import Engine
from distlimit_async.backends.base import Backend
from distlimit_async.calls import Key
from distlimit_async.cli import stored
from distlimit_async.cli.values import by_name, duration, read_key, whole_number

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

URL_VARIABLE, REDIS_URL_VARIABLE = "DISTLIMIT_URL", "DISTLIMIT_REDIS_URL"
STRATEGIES: dict[str, type[Strategy]] = {
    "sliding-window-log": SlidingWindowLog,
    "sliding-window-counter": SlidingWindowCounter,
    "fixed-window": FixedWindow,
    "token-bucket": TokenBucket,
    "leaky-bucket": LeakyBucket,
}

_TIMEOUT = 5
_OPTIONS: dict[str, dict[str, Any]] = {
    "limiter": {"metavar": "MODULE:ATTRIBUTE", "help": "Import your program's own limiter."},
    "url": {"metavar": "URL", "help": f"Redis, SQLite or PostgreSQL.  [default: ${URL_VARIABLE}]"},
    "redis": {"metavar": "URL", "help": f"The same as --url.  [default: ${REDIS_URL_VARIABLE}]"},
    "name": {"metavar": "NAME", "help": "The limiter's name."},
    "rate": {
        "metavar": "[NAME=]RATE",
        "multiple": True,
        "help": "A limit, like 100/minute or user=10/s. Repeatable.",
    },
    "slots": {
        "metavar": "[NAME=]N",
        "multiple": True,
        "help": "A limit on calls at once, like 3 or running=3. Repeatable.",
    },
    "lease": {"metavar": "DURATION", "type": duration, "help": "Of those slots.  [default: 30]"},
    "strategy": {"metavar": "NAME", "help": f"{', '.join(STRATEGIES)}.  [default: the first]"},
    "prefix": {"metavar": "PREFIX", "help": "The prefix of keys in Redis.  [default: dl]"},
    "table": {"metavar": "TABLE", "help": "The table in PostgreSQL.  [default: distlimit]"},
    "schema": {"metavar": "SCHEMA", "help": "Its schema.  [default: from the search_path]"},
    "timeout": {
        "metavar": "DURATION",
        "type": duration,
        "help": f"How long to wait for a silent server.  [default: {_TIMEOUT}]",
    },
}


def options(command: F) -> F:
    """Give a command the options. Their values are kept aside, for the functions below."""
    for name, settings in reversed(_OPTIONS.items()):
        command = click.option(f"--{name}", expose_value=False, callback=_keep, **settings)(command)
    return command


def limiter(*, may_create_file: bool = False) -> AsyncLimiter:
    """The limiter that the options name. Its backend is one that processes share."""
    found = _named(given_options())
    backend = found.backend
    if isinstance(backend, SQLiteBackend) and not (may_create_file or os.path.exists(backend.path)):
        raise click.UsageError(f"there is no file {backend.path!r}; only `run` would create one")
    return found


def limiter_and_key(text: str, limits: Sequence[str]) -> tuple[AsyncLimiter, Key]:
    """The key that KEY and `--limit` give, and the limiter in that key's own cycle."""
    found = limiter()
    key = read_key(found, text, limits)
    return complete(backend_of(found), stored.in_own_cycle(found, key)), key


def _named(given: dict[str, Any]) -> AsyncLimiter:
    if "limiter" in given:
        return _imported(given)
    backend = _backend(given)
    missing = ["--name"] * ("name" not in given)
    missing += ["--rate"] * given.keys().isdisjoint(("rate", "slots"))
    if missing:
        raise click.UsageError(f"give {' and '.join(missing)}, or --limiter MODULE:ATTRIBUTE")
    strategy = strategy_named(given.get("strategy", "sliding-window-log"))
    return AsyncLimiter(_limits(given), backend, name=given["name"], strategy=strategy)


def store() -> tuple[Backend, str | None, list[Strategy]]:
    """The backend, and whatever is given of a limiter's name and limits."""
    given = given_options()
    if "limiter" in given:
        found = _imported(given)
        return found.backend, found.name, [*found.limits.values()]
    has_limits = not given.keys().isdisjoint(("rate", "slots"))
    limits = AsyncLimiter(_limits(given)).limits.values() if has_limits else ()
    return _backend(given), given.get("name"), [*limits]


def backend_of(limiter: AsyncLimiter) -> Backend:
    if isinstance(limiter.backend, MemoryBackend):
        raise click.UsageError(
            f"the limiter {limiter.name!r} is on a MemoryBackend, whose counts no other process "
            "can reach; distlimit needs one on a RedisBackend, SQLiteBackend or PostgresBackend"
        )
    return limiter.backend


def address_of(limiter: AsyncLimiter) -> str:
    """Where its counts are; never with a password."""
    return repr(limiter.backend).partition(" ")[2].removesuffix(">")


def complete(backend: Backend, work: Coroutine[Any, Any, T]) -> T:
    """Run the command's work, and close the backend."""

    async def then_close() -> T:
        async with backend:
            return await work

    return asyncio.run(then_close())


def given_options() -> dict[str, Any]:
    given: dict[str, Any] = click.get_current_context().meta.setdefault(__name__, {})
    return given


def _keep(context: click.Context, option: click.Parameter, value: Any) -> None:
    name, given = str(option.name), context.meta.setdefault(__name__, {})
    # None of them has a default. Asking for the value's source would not do: click 8.4.0 has not
    # recorded it yet.
    if value not in (None, ()):
        given[name] = given.get(name, ()) + value if option.multiple else value


def _backend(given: dict[str, Any]) -> Backend:
    if "url" in given and "redis" in given:
        raise click.UsageError("give --url or --redis, not both")
    from_environment = os.environ.get(URL_VARIABLE) or os.environ.get(REDIS_URL_VARIABLE)
    if not (url := given.get("url", given.get("redis", from_environment))):
        raise click.UsageError(
            f"give --url or --redis (or set {URL_VARIABLE} or {REDIS_URL_VARIABLE}), "
            "or --limiter MODULE:ATTRIBUTE"
        )
    plain = backend_from_url(url)  # This does no I/O, and tells which options apply.
    if isinstance(plain, MemoryBackend):
        raise click.UsageError("memory:// has no counts that another process can reach")
    chosen = {name: given[name] for name in ("prefix", "table", "schema") if name in given}
    for name in chosen:
        if not hasattr(plain, name):
            raise click.UsageError(f"a {type(plain).__name__} takes no --{name}")
    return backend_from_url(url, timeout=given.get("timeout", _TIMEOUT), **chosen)


def _limits(given: dict[str, Any]) -> Limits:
    rates, slots = given.get("rate", ()), given.get("slots", ())
    if "lease" in given and not slots:
        raise click.UsageError("--lease is the lease of --slots, so give that too")

    def concurrency(text: str) -> Concurrency:
        options = {"lease": given["lease"]} if "lease" in given else {}
        return Concurrency(whole_number("--slots", text), **options)

    if not any("=" in each for each in (*rates, *slots)):
        return [*rates, *map(concurrency, slots)]
    limits: dict[str, str | Strategy] = {**by_name("--rate", rates)}
    for name, text in by_name("--slots", slots).items():
        if name in limits:
            raise click.UsageError(f"--rate and --slots both name {name!r}")
        limits[name] = concurrency(text)
    return limits


def strategy_named(text: str) -> type[Strategy]:
    for strategy in STRATEGIES.values():
        if re.sub(r"[-_\s]", "", text).lower() == strategy.__name__.lower():
            return strategy
    raise click.UsageError(
        f"--strategy must be one of {', '.join(STRATEGIES)}, not {text!r}; "
        "for any other, or one with options, use --limiter"
    )


def _imported(given: dict[str, Any]) -> AsyncLimiter:
    if others := [f"--{name}" for name in given if name != "limiter"]:
        raise click.UsageError(f"--limiter brings its own settings; leave out {', '.join(others)}")
    found = import_limiter(given["limiter"])
    backend_of(found)
    return found


def import_limiter(text: str) -> AsyncLimiter:
    path = text.strip()
    if not re.fullmatch(r"[\w.]+(?<!\.py):[\w.]+", path):
        raise click.UsageError(f"write --limiter like package.module:attribute, not {path!r}")
    sys.path.insert(0, os.getcwd())  # as under `python -m`
    try:
        with redirect_stdout(sys.stderr):  # what a module prints is no part of our output
            _set_django_up()
            found = pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:
        said = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError):
            said += "; run this in the project's folder, or put that in PYTHONPATH"
        raise click.UsageError(f"cannot import {path}: {said}") from None
    if isinstance(found, Limiter):
        found = _as_async(found)
    if not isinstance(found, AsyncLimiter):
        kind = type(found).__name__
        raise click.UsageError(f"{path} is a {kind}, not an AsyncLimiter or a Limiter")
    return found


def _set_django_up() -> None:
    """As `manage.py` does, so that the limiter's module may import models."""
    if os.environ.get("DJANGO_SETTINGS_MODULE") and find_spec("django"):
        import django

        django.setup()


def _as_async(blocking: Limiter) -> AsyncLimiter:
    """A limiter with the same limits and options, since the commands run on an event loop."""
    engine, twin = Engine(blocking._engine.options), object.__new__(AsyncLimiter)
    twin._set_up(engine, engine.tiers.for_policy(blocking._policy))
    return twin
