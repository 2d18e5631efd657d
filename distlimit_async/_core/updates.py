"""What `update` makes of a limiter's limits. It changes only those that it is told of."""

from collections.abc import Mapping
from functools import partial

from distlimit_async._core.policy import Limits, Policy, StrategyFactory, strategies_in
from distlimit_async.strategies import LearnedRate, Strategy
from distlimit_async.strategies.special_amounts import SpecialAmount, with_amount
from distlimit_async.units import SECOND, spell

Update = Limits | Mapping[str, Strategy | str | None]


def updated(policy: Policy, update: Update, factory: StrategyFactory) -> Policy:
    namespace, old = policy.limits[0].namespace, policy.strategies
    if isinstance(update, Mapping):
        new = dict(old)
        for name, spec in update.items():
            if spec is not None:
                like = partial(_like, old.get(name), factory)
                new[name] = _keeping_burst(
                    old.get(name), Policy(namespace, {name: spec}, like).strategies[name]
                )
            elif new.pop(name, None) is None:
                raise policy.unknown(name, "update")
        if not new:
            raise ValueError(f"a limiter needs a limit, but {update!r} would remove them all")
        keeps_names = policy.named or any(name != each.default_name for name, each in new.items())
        return Policy(namespace, new if keeps_names else list(new.values()), factory)

    def successor(limit: int, period: float) -> Strategy:
        name = _replaced_by(spell(round(period * SECOND)), old)
        return _like(old[name] if name else None, factory, limit, period)

    items = update if isinstance(update, list | tuple) else [update]
    given = [each for item in items for each in strategies_in(item, successor)]
    if not given or (not policy.named and len(given) >= len(old)):  # It states them all anew.
        return Policy(
            namespace, [_keeping_burst(old.get(s.default_name), s) for s in given], factory
        )
    names = [_replaced_by(each.default_name, old) for each in given]
    if None in names or len(set(names)) < len(names):
        raise ValueError(
            f"it is not clear which of {', '.join(map(repr, old))} {update!r} is to replace; "
            f"write a mapping by name, like {{{next(iter(old))!r}: '5/second'}}, in which None "
            "removes a limit"
        )
    return updated(policy, dict(zip(filter(None, names), given, strict=True)), factory)


def _replaced_by(default_name: str, old: Mapping[str, Strategy]) -> str | None:
    """The name of the one limit with that period; or that of the only limit."""
    names = [
        name for name, each in old.items() if len(old) == 1 or each.default_name == default_name
    ]
    return names[0] if len(names) == 1 else None


def _keeping_burst(old: Strategy | None, new: Strategy) -> Strategy:
    """An amount of 0 has no burst of its own, so it keeps the old one for the next update."""
    return with_amount(old, 0) if old and not new.limit and old.shape == new.shape else new


def _like(old: Strategy | None, factory: StrategyFactory, limit: int, period: float) -> Strategy:
    """A rate string keeps the algorithm and the options of the limit that it replaces."""
    if isinstance(old, SpecialAmount):
        old = old.counter
    if isinstance(old, LearnedRate):  # The rate is its maximum.
        most = old.resized(limit)
        return LearnedRate(most.initial, period, minimum=most.minimum, maximum=most.maximum)
    if old is None or (old.period is not None and factory(old.limit, old.period) == old):
        return factory(limit, period)
    if old.default_name == spell(round(period * SECOND)):
        return old.resized(limit)
    if old.period is None:  # a calendar, or slots
        return factory(limit, period)
    return type(old)(limit, period, **old.resized(limit).options)
