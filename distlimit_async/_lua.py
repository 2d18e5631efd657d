"""Reads the package's Lua files.

Redis runs a script from the top on every call, and Lua 5.1 has no constants: a named number is a
variable, which each function that uses it must capture anew on every run. So the files are
written with names, and the names are replaced with their numbers here.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from distlimit_async import units

UNITS = {name: getattr(units, name) for name in ("SECOND", "CENTURY", "MAX_USED", "WRAP")}
_STATE_FIELDS = {"STAMP": 1, "LAPSE": 2, "GENERATION": 3}

_COMMENT = re.compile(r" *--.*")
_DECLARATION = re.compile(r"^local ([A-Z_]+(?:, [A-Z_]+)*) = (\d+(?:, \d+)*)$", re.MULTILINE)
_NAME_OR_STRING = re.compile(r"'[^']*'|\b[A-Z][A-Z_]+\b")


def read_lua(*paths: Path, constants: Mapping[str, float] | None = None) -> list[str]:
    """Each file's text, with numbers in place of `constants` and of those that any declares."""
    texts = [_COMMENT.sub("", path.read_text("utf-8")) for path in paths]
    numbers: dict[str, object] = {**UNITS, **_STATE_FIELDS, **(constants or {})}
    for names, values in _DECLARATION.findall("\n".join(texts)):
        numbers.update(zip(names.split(", "), values.split(", "), strict=True))

    def number_for(found: re.Match[str]) -> str:
        return str(numbers.get(found[0], found[0]))

    return [_NAME_OR_STRING.sub(number_for, _DECLARATION.sub("", text)) for text in texts]
