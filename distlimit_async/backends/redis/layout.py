"""The names of keys in Redis, format version 1.

    PREFIX:v1:{NAME:KEY}:LIMIT:SHAPE        a count
    PREFIX:v1:{NAME:KEY}:LIMIT:SHAPE:log    the older entries of a log
    PREFIX:v1:{NAME:KEY}:block              a block on the key
    PREFIX:v1:{NAME:KEY}:LIMIT:block        a block on the key under one named limit

The braces keep all that belongs to one key in one cluster slot. Whatever would break the pattern
is percent-encoded, so different texts never meet in one name.
"""

import hashlib
import re
from functools import lru_cache
from urllib.parse import quote

from distlimit_async.calls import Limit

_LONGEST_KEY = 200
_PREFIX = re.compile(r"[^{}\s]{1,200}")


def checked_prefix(prefix: object) -> str:
    rule = f"prefix must be 1 to 200 printable characters, with no space or brace, not {prefix!r}"
    if not isinstance(prefix, str):
        raise TypeError(rule)
    if not _PREFIX.fullmatch(prefix) or not prefix.isprintable():
        raise ValueError(rule)
    return prefix


def _escaped(text: str, reserved: str) -> str:
    return "".join(
        quote(char, "", errors="surrogatepass")
        if char in reserved or not char.isprintable()
        else char
        for char in text
    )


def key_text(key: str) -> str:
    """A user's key as it stands in a name. A long one is `%#` and its SHA-256."""
    if len(key) > _LONGEST_KEY:
        return "%#" + hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()
    if "}" in key or "%" in key or not key.isprintable():
        return _escaped(key, "%}")
    return key


@lru_cache(maxsize=1024)
def head(prefix: str, namespace: str) -> str:
    """What comes before the key."""
    return f"{prefix}:v1:{{{_escaped(namespace, '%:{}')}:"


@lru_cache(maxsize=4096)
def tails(limit: Limit) -> tuple[str, ...]:
    """What comes after the key: for the count, its list if it has one, and its blocks."""
    scope = "}:" + _escaped(limit.name, "%:{}")
    count = f"{scope}:{limit.strategy.shape}"
    lists = [f"{count}:log"] if limit.strategy.has_list else []
    return count, *lists, "}:block", *([f"{scope}:block"] if limit.named else [])
