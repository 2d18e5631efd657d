"""The public names and signatures are promises. surface.txt may gain lines, and never lose one."""

import importlib
import inspect
import re
from pathlib import Path

MODULES = [
    f"distlimit_async{name}"
    for name in ["", ".events", ".strategies", ".testing"]
    + [f".integrations.{each}" for each in ("asgi", "fastapi", "httpx", "otel", "prometheus")]
    + [
        f".integrations.{each}"
        for each in ("aiohttp", "django", "flask", "grpc", "requests", "wsgi", "drf")
    ]
    + [".integrations"]
]
# Of these classes, the rest is for the limiter, or belongs to the provisional seam.
BACKEND, STRATEGY = {"aclose", "close"}, {"limit", "period", "capacity"}
ONLY = {
    "MemoryBackend": BACKEND,
    "PostgresBackend": BACKEND,
    "RedisBackend": BACKEND,
    "SQLiteBackend": BACKEND,
    "Strategy": STRATEGY,
    "ManualClock": {"advance"},
}
OPTIONS = {"burst", "stepwise", "start", "unit", "tz", "anchor", "segments"}


def signature(function):
    """Names, kinds and defaults; annotations may widen."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    text = re.sub(r"<class '[\w.]+\.(\w+)'>", r"\1", str(inspect.Signature(parameters)))
    return re.sub(r"<[^<>]*>", "...", text)


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("distlimit_async")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if any(base.__name__ == "Strategy" for base in ours):
        return sorted(names & (STRATEGY | ({"lease"} if kind.is_leased else OPTIONS)))
    return sorted(ONLY.get(kind.__name__) or (name for name in names if name[0] != "_"))


def surface():
    seen = set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if thing in seen or not getattr(thing, "__module__", "").startswith("distlimit_async"):
                yield path
                continue
            seen.add(thing)
            made_by_us = name in ("BlockingPermit", "Decision", "Permit") or (
                inspect.isclass(thing) and not inspect.isfunction(thing.__init__)
            )
            yield path if made_by_us else path + signature(thing)
            for member in members(thing) if inspect.isclass(thing) else ():
                value = getattr(thing, member, None)
                prefix = "async " if inspect.iscoroutinefunction(value) else ""
                suffix = signature(value) if inspect.isfunction(value) else ""
                yield f"    {prefix}{member}{suffix}"


def test_the_surface_is_what_was_promised():
    promised = Path(__file__).with_name("surface.txt").read_text("utf-8").splitlines()
    assert list(surface()) == promised
