"""The sets of limits that a replay compares."""

from typing import NamedTuple

import click

from distlimit_async._core.policy import Policy, StrategyFactory
from distlimit_async.calls import Cost
from distlimit_async.cli import naming

NO_SLOTS = (
    "slots cannot be replayed without durations: a log's times do not show how long each request "
    "held one"
)


class Candidate(NamedTuple):
    label: str
    policy: Policy
    costly_limit: str | None = None  # the one that --cost is for, if not every limit

    def cost_of(self, amount: int) -> Cost:
        return {self.costly_limit: amount} if self.costly_limit else amount


def of_rate(text: str, strategy: StrategyFactory) -> Candidate:
    return Candidate(text.strip(), Policy("replay", text, strategy))


def of_limiter(path: str, has_cost: bool, costly_limit: str | None) -> Candidate:
    """Only the limiter's limits are used, and never its store."""
    policy = naming.import_limiter(path)._policy
    for name, strategy in policy.strategies.items():
        if strategy.is_leased:
            raise click.UsageError(f"{path} has the limit {name!r}, and {NO_SLOTS}")
        if strategy.is_learned:
            raise click.UsageError(
                f"{path} has the limit {name!r}, and a LearnedRate cannot be replayed: it learns "
                "from another server's refusals, which a log does not have"
            )
    if costly_limit and costly_limit not in policy.strategies:
        raise policy.unknown(costly_limit, "option --cost")
    if has_cost and not costly_limit and policy.named and len(policy.limits) > 1:
        raise click.UsageError(
            f"{path} has several named limits, so say which the cost is for, like "
            f"--cost {policy.limits[-1].name}=FIELD"
        )
    return Candidate(path.strip(), policy, costly_limit)
