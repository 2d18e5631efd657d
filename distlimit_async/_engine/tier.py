"""One set of limits, ready for calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from distlimit_async._core.policy import Policy
from distlimit_async._engine.gate import Gate
from distlimit_async._engine.reporter import Reporter
from distlimit_async.backends.register import Register


@dataclass(frozen=True, slots=True, eq=False)
class Tier:
    """What a call meets on its way, in order. Limiters with equal limits can share one."""

    policy: Policy
    gate: Gate
    reporter: Reporter
    register: Register
    amounts: Mapping[str, float] = field(default_factory=dict)  # those that `with_amounts` named


class HasTier(Protocol):
    """A limiter. `update` gives it another tier, perhaps while a call waits."""

    _tier: Tier
