"""Names the endpoint of a request for an AdaptiveCost: /users/1 and /users/ann are `/users/*`.

A middleware has to charge before the router has run. So it learns which segments vary from the
`path_params` that routers leave in the scope, and tries those shapes on later paths. Segments that
look like ids vary under any framework.
"""

import bisect
import re
from collections.abc import Container
from typing import NamedTuple

from distlimit_async.integrations._options import Scope

_ID = re.compile(r"\d+|(?=.*\d)(?:[\da-fA-F-]{8,}|[\w-]{20,})")
_MAX_SHAPES = 64
_MAX_PATH = 512


class _Shape(NamedTuple):
    variable: tuple[int, ...] = ()  # The positions of the segments that vary.
    open_ended: bool = False  # Whether the last of them takes the rest of the path.


class Endpoints:
    def __init__(self) -> None:
        self._shapes = [_Shape()]  # The most literal first, so /users/me beats /users/*.

    def guess(self, scope: Scope, known: Container[str]) -> str:
        """The name before routing: the most literal one that is `known`, if any is."""
        segments = _without_ids(scope)
        for shape in self._shapes:
            if (name := _name(scope, segments, shape)) in known:
                break
        return name

    def learn(self, scope: Scope) -> str:
        """The name after routing."""
        shape = _shape(scope)
        if shape not in self._shapes and len(self._shapes) < _MAX_SHAPES:
            bisect.insort(self._shapes, shape, key=lambda s: (s.open_ended, len(s.variable)))
        return _name(scope, _without_ids(scope), shape)


def _without_ids(scope: Scope) -> list[str]:
    return ["*" if _ID.fullmatch(part) else part for part in scope["path"][:_MAX_PATH].split("/")]


def _shape(scope: Scope) -> _Shape:
    path: str = scope["path"]
    variable: set[int] = set()
    open_ended = False
    end = len(path)
    for value in map(str, reversed(scope.get("path_params", {}).values())):
        if not value or (start := _find(value, path, end)) < 0:
            continue
        if "/" in value:
            variable, open_ended = set(), True
        variable.add(path.count("/", 0, start))
        end = start
    return _Shape(tuple(sorted(variable)), open_ended)


def _find(value: str, path: str, end: int) -> int:
    """Where `value` last stands before `end`: as whole segments if it does, else within one."""
    whole = f"{path[:end]}/".rfind(f"/{value}/")
    return whole + 1 if whole >= 0 else path.rfind(value, 0, end)


def _name(scope: Scope, segments: list[str], shape: _Shape) -> str:
    parts = ["*" if index in shape.variable else part for index, part in enumerate(segments)]
    if shape.open_ended:
        parts[shape.variable[-1] :] = ["**"]
    return f"{scope.get('method', 'WEBSOCKET')} {'/'.join(parts)}"
