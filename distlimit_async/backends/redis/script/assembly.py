"""Puts together the script for one kind of limiter.

Redis runs a script from the top on each call, so a script holds only the twins of its
strategies, and the rules for all but an outright decision are in a function that is made only
when one is needed. Amounts are arguments, so that tiers share a script.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from distlimit_async._core import account
from distlimit_async._core.rules import claims, queue, standing
from distlimit_async._lua import UNITS, read_lua
from distlimit_async.calls import Limit
from distlimit_async.units import HOUR


class Entry(IntEnum):
    """The sorts of entry in a batch."""

    LIMITS = 1
    TAKE = 2
    JUDGE = 3  # a `take` that is judged even if it fits outright
    PEEK = 4
    ADJUST = 5


class Sort(IntEnum):
    """The sorts of answer in a reply, besides an outright admission."""

    JUDGED = -1
    ADJUSTED = -2
    DAMAGED = -3
    OUT_OF_DATE = -4


DENIED, BLOCKED = 1, 2  # the flags of a judged answer

_RULES = ("queue", "count", "standing", "claims", "admit", "lower", "account", "adjust")
_CONSTANTS = {
    **{name: member.value for sort in (Entry, Sort) for name, member in sort.__members__.items()},
    **{name: getattr(account, name) for name in ("FEW_DEBITS", "SLICES")},
    **{name: getattr(claims, name) for name in ("POLL", "GRACE", "FRONT")},
    **{name: getattr(queue, name) for name in ("MAX_CLAIMS", "MAX_PLACEHOLDERS", "JUDGED_CLAIMS")},
    "DENIED": DENIED,
    "BLOCKED": BLOCKED,
    "OVERDUE": standing.OVERDUE,
    "HOUR": HOUR,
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
    files = ("prelude", "transaction", "outright", "driver", *_RULES)
    constants = {**_CONSTANTS, "WIDTH": len(twins), "STRIDE": 3 if named else 2}
    paths = [Path(__file__).with_name(f"{name}.lua") for name in files]
    prelude, transaction, outright, driver, *rules = read_lua(*paths, constants=constants)
    # A strategy from outside the package may use the units by name.
    units = f"local {', '.join(UNITS)} = {', '.join(map(str, UNITS.values()))}"
    for_each_limit = ", ".join(str(twin.keeps_one_sum).lower() for twin in twins)
    rules.insert(0, f"local keeps_one_sum = {{ {for_each_limit} }}")
    driver = driver.replace("THE_RULES", "\n".join(rules))
    text = "\n".join([prelude, units, _limits(twins), transaction, outright, driver]).encode()
    return Script(text, hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())


def _limits(twins: Sequence[_Twin]) -> str:
    """The Lua for `limits`, which transaction.lua describes."""
    texts = list(dict.fromkeys(twin.lua for twin in twins))
    lines = [f"local make_{n} = (function()\n{lua}\nend)()" for n, lua in enumerate(texts)]
    lines.append("local limits = {")
    offset = 0
    for twin in twins:
        make, pattern = f"make_{texts.index(twin.lua)}", ",".join(["%d"] * twin.size)
        its_list = offset + 1 if twin.has_list else "nil"
        room = "nil, nil, nil, nil, nil"  # for the fields that are filled in later
        lines.append(f"{{ {make}, {twin.size}, '[{pattern}]', {offset}, {its_list}, {room} }},")
        offset += 1 + twin.has_list
    return "\n".join([*lines, "}"])
