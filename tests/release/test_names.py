"""Whatever the releases' pinned names and signatures allowed, today's code allows."""

import ast
import inspect
import pkgutil
import re
from inspect import Parameter

import pytest

from tests.release.conftest import COMMITS

LINE = re.compile(r"(?P<indent> *)(?P<is_async>async )?(?P<name>[\w.]+)(?P<signature>\(.*\))?")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# surface.txt says `async` only of methods.
ASYNC_FUNCTIONS = {"distlimit_async.integrations.aiohttp.add_headers"}
ON_PURPOSE = {
    "distlimit_async.SQLiteBackend: timeout no longer defaults to 1.0",
    *(
        f"distlimit_async.integrations.{name}: headroom no longer defaults to 0"
        for name in (
            "aiohttp.client_middleware",
            "httpx.RateLimitedTransport",
            "requests.RateLimitedAdapter",
        )
    ),
    # On a `grpc.aio` server it still returns a coroutine.
    "distlimit_async.integrations.grpc.RateLimitInterceptor.intercept_service has changed between "
    "def and async def",
}


def pinned_parameters(signature):
    """Read a signature of surface.txt. Each default stays the text that stands there."""
    function = ast.parse(f"lambda {signature[1:-1]}: None", mode="eval")
    arguments = function.body.args
    for defaults in arguments.defaults, arguments.kw_defaults:
        defaults[:] = [each and ast.Constant(ast.unparse(each)) for each in defaults]
    stand_in = eval(compile(ast.fix_missing_locations(function), "surface.txt", "eval"))
    return inspect.signature(stand_in).parameters


def has_default(parameter, text):
    """surface.txt gives a class by its name, and an object with no literal form as `...`."""
    default = parameter.default
    if default is Parameter.empty:
        return False
    return text in ("...", default.__name__ if inspect.isclass(default) else repr(default))


def breaks(signature, function):
    """The ways in which a call that `signature` allowed could fail or mean something else."""
    pinned = pinned_parameters(signature)
    current = {n: p for n, p in inspect.signature(function).parameters.items() if n != "self"}
    positions = [name for name, parameter in current.items() if parameter.kind in POSITIONAL]
    for position, (name, old) in enumerate(pinned.items()):
        new = current.get(name)
        if old.kind in VARIADIC:
            if not any(parameter.kind == old.kind for parameter in current.values()):
                yield f"{old} is gone"
        elif new is None:
            yield f"{name} is gone"
        elif new.kind not in (old.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} is now {new.kind.description}"
        elif old.kind in POSITIONAL and positions.index(name) != position:
            yield f"{name} has moved"
        elif old.default is not Parameter.empty and not has_default(new, old.default):
            yield f"{name} no longer defaults to {old.default}"
    for name, new in current.items():
        if name not in pinned and new.default is Parameter.empty and new.kind not in VARIADIC:
            yield f"{name} is new and required"


def has_member(owner, name):
    classes = owner.__mro__ if inspect.isclass(owner) else ()
    return hasattr(owner, name) or any(name in inspect.get_annotations(each) for each in classes)


@pytest.mark.parametrize("version", COMMITS)
def test_every_pinned_name_and_signature(tree_of, version):
    problems = []
    for text in (tree_of(version) / "tests/api/surface.txt").read_text("utf-8").splitlines():
        line = LINE.fullmatch(text)
        if not line["indent"]:
            latest_name = line["name"]
        path = f"{latest_name}.{line['name']}" if line["indent"] else latest_name
        owner_path, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(owner_path)
        if not has_member(owner, name):
            problems.append(f"{path} is gone")
        elif not line["indent"] and name not in owner.__all__:
            problems.append(f"{path} is not in __all__")
        elif line["signature"]:
            function = getattr(owner, name)
            problems += [f"{path}: {problem}" for problem in breaks(line["signature"], function)]
            was_async = bool(line["is_async"]) or path in ASYNC_FUNCTIONS
            if inspect.iscoroutinefunction(function) != was_async:
                problems.append(f"{path} has changed between def and async def")
    assert set(problems) <= ON_PURPOSE


@pytest.mark.parametrize(
    "path",
    [
        # The docs and examples show these to the writer of a strategy.
        *(f"units.{name}" for name in ("CENTURY", "DAY", "MAX_USED", "microseconds", "spell")),
        "cli.main",  # The `distlimit` command that the release installed imports this.
    ],
)
def test_a_name_that_is_not_pinned_but_is_used_from_outside(path):
    assert pkgutil.resolve_name(f"distlimit_async.{path}")


@pytest.mark.parametrize(
    ("function", "problems"),
    [
        (lambda key, cost=1, *, wait=None: 0, []),
        (lambda key="", cost=1, wait=None, *, priority=0: 0, []),
        (lambda key, cost=1: 0, ["wait is gone"]),
        (lambda key, cost=2, *, wait=None: 0, ["cost no longer defaults to 1"]),
        (lambda key, cost, *, wait=None: 0, ["cost no longer defaults to 1"]),
        (lambda key, *, cost=1, wait=None: 0, ["cost is now keyword-only"]),
        (lambda key, priority=0, cost=1, *, wait=None: 0, ["cost has moved"]),
        (lambda key, cost=1, *, wait=None, tenant: 0, ["tenant is new and required"]),
    ],
)
def test_only_a_change_that_breaks_a_caller_is_reported(function, problems):
    assert list(breaks("(key, cost=1, *, wait=None)", function)) == problems
