"""Puts together the script for one kind of limiter.

Redis runs a script from the top on each call, so a script holds only the twins of its
strategies, and what is needed most often comes first: the straight script for a lone call, then
the outright decisions of a batch, and last the rules, in functions that are made only when they are
needed. Amounts are arguments, so that tiers share a script.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from distlimit_async._core import account
from distlimit_async._core.rules import claims, queue, standing
from distlimit_async._lua import UNITS, read_lua
from distlimit_async.calls import Limit
from distlimit_async.units import FOREVER, HOUR


class Entry(IntEnum):
    """The sorts of entry in a batch."""

    LIMITS = 1
    TAKE = 2
    JUDGE = 3  # a `take` that is judged even if it fits outright
    PEEK = 4
    ADJUST = 5
    BASIS = 6
    ELSE = 7  # a `take` that is skipped unless the call before it was denied


class Sort(IntEnum):
    """The sorts of answer in a reply, besides an outright admission."""

    JUDGED = -1
    ADJUSTED = -2
    DAMAGED = -3
    WRONG_DATES = -4
    OUTDATED = -5
    SKIPPED = -6


DENIED, BLOCKED = 1, 2  # the flags of a judged answer
WIDEST_LONE_CALL = 16  # limits. Each takes variables, of which a Lua function may have 200.

_NAME = re.compile(r"(?<![.\w])\w+")
_EACH_LIMIT = re.compile(r"EACH_LIMIT(.*?)END_EACH", re.DOTALL)
_OF_THE_LIMIT = re.compile(r"NTH|ITS_[A-Z_]+")

_RULES = ("queue", "count", "standing", "claims", "admit", "lower", "account", "records", "adjust")
_CONSTANTS = {
    **{name: member.value for sort in (Entry, Sort) for name, member in sort.__members__.items()},
    **{name: getattr(account, name) for name in ("FEW_DEBITS", "SLICES")},
    **{name: getattr(claims, name) for name in ("POLL", "GRACE", "FRONT", "LONGEST_SEARCH")},
    **{name: getattr(queue, name) for name in ("MAX_CLAIMS", "MAX_PLACEHOLDERS", "JUDGED_CLAIMS")},
    "DENIED": DENIED,
    "BLOCKED": BLOCKED,
    "OVERDUE": standing.OVERDUE,
    "HOUR": HOUR,
    "FOREVER": FOREVER,
}


@dataclass(frozen=True, eq=False)
class Script:
    text: bytes
    sha: bytes


class _Twin(NamedTuple):
    lua: str
    size: int  # of its state
    has_list: bool
    keeps_one_sum: bool


def script_for(limits: Sequence[Limit]) -> Script:
    twins = []
    for limit in limits:
        strategy = limit.strategy
        one_sum = account.keeps_one_sum(strategy)
        twins.append(_Twin(strategy.lua, strategy.state_size, strategy.has_list, one_sum))
    return _assemble(tuple(twins), any(limit.named for limit in limits))


@lru_cache(maxsize=1024)
def _assemble(twins: tuple[_Twin, ...], named: bool) -> Script:
    files = ("lone", "prelude", "helpers", "transaction", "outright", "driver", *_RULES)
    stride = 3 if named else 2  # how many keys are read for each limit, besides the override
    constants = {**_CONSTANTS, "WIDTH": len(twins), "STRIDE": stride}
    paths = [Path(__file__).with_name(f"{name}.lua") for name in files]
    lone, prelude, helpers, transaction, outright, driver, *rules = read_lua(
        *paths, constants=constants
    )
    texts = list(dict.fromkeys(twin.lua for twin in twins))
    makers = "\n".join(
        f"local make_{n} = (function()\n{lua}\nend)()" for n, lua in enumerate(texts)
    )
    # A strategy from outside the package may use the units by name.
    makers = f"local {', '.join(UNITS)} = {', '.join(map(str, UNITS.values()))}\n{makers}"
    limits = list(_describe(twins, texts, stride))

    lone = _for_each_limit(lone, limits) if len(twins) <= WIDEST_LONE_CALL else "local failure"
    lone = lone.replace("THE_HELPERS_AND_TWINS", _needed_by(lone + makers, helpers) + makers)
    for_each_limit = ", ".join(str(twin.keeps_one_sum).lower() for twin in twins)
    rules.insert(0, f"local keeps_one_sum = {{ {for_each_limit} }}")
    for verb in "adjust", "judge":
        needed = _needed_by(verb, "\n".join(rules))
        driver = driver.replace(f"THE_RULES_FOR_{verb.upper()}", f"{needed}return {verb}")
    general = [prelude, helpers, makers, _for_each_limit(transaction, limits), outright, driver]
    text = "\n".join([lone, *general]).encode()
    return Script(text, hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())


def _needed_by(lua: str, library: str) -> str:
    """The library, without the functions that neither this Lua nor the rest of it names."""
    kept, named = [], set(_NAME.findall(lua))
    for passage in reversed(re.split(r"\n(?=local )", library)):
        function = re.match(r"local function (\w+)", passage)
        if function is None or function[1] in named:
            kept.append(f"{passage}\n")
            named.update(_NAME.findall(passage))
    return "".join(reversed(kept))


def _describe(twins: Sequence[_Twin], texts: list[str], stride: int) -> Iterator[dict[str, object]]:
    """For each limit, the Lua for the names that a passage under EACH_LIMIT may use."""
    offset = 0  # of its queue, among a call's other keys
    for index, twin in enumerate(twins):
        first_other_key = len(twins) * (stride + 1) + 1  # of a lone call
        yield {
            "NTH": index + 1,
            "ITS_MAKER": f"make_{texts.index(twin.lua)}",
            "ITS_SIZE": twin.size,
            "ITS_FORMAT": f"'[{','.join(['%d'] * twin.size)}]'",
            "ITS_ZEROS": "0, " * (twin.size - 3),
            "ITS_LATER_FIELDS": ", ".join(f"s[{n}]" for n in range(3, twin.size + 1)),
            "ITS_COUNT": index * stride + 1,
            "ITS_OVERRIDE": len(twins) * stride + index + 1,
            "ITS_LIST": f"KEYS[{first_other_key + offset + 1}]" if twin.has_list else "nil",
            "ITS_QUEUE_OFFSET": offset,
            "ITS_LIST_OFFSET": offset + 1 if twin.has_list else "nil",
        }
        offset += 1 + twin.has_list


def _for_each_limit(lua: str, limits: Sequence[Mapping[str, object]]) -> str:
    """Write out each passage between EACH_LIMIT and END_EACH, once for every limit."""

    def for_one(passage: str, limit: Mapping[str, object]) -> str:
        return _OF_THE_LIMIT.sub(lambda name: str(limit[name[0]]), passage)

    return _EACH_LIMIT.sub(lambda found: "".join(for_one(found[1], each) for each in limits), lua)
