"""A limiter's limits together, and how a call's key and cost divide among them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import gt
from time import perf_counter

from distlimit_async._core.changes import Block, Unblock
from distlimit_async._core.rates import parse_rates
from distlimit_async.calls import (
    LONGEST_KEY,
    Call,
    Cost,
    Costs,
    Estimate,
    Key,
    Keys,
    Limit,
    StoredKey,
    Terms,
    stored_key,
)
from distlimit_async.errors import CostTooLarge
from distlimit_async.strategies import Strategy
from distlimit_async.strategies.special_amounts import with_amount
from distlimit_async.units import MAX_AMOUNT, whole
from distlimit_async.units import amount as whole_amount

Limits = Strategy | str | Sequence[Strategy | str] | Mapping[str, Strategy | str]
StrategyFactory = Callable[[int, float], Strategy]
Amounts = float | Mapping[str, float]

_MAX_LIMITS = 32
_MAX_NAME = 200


def checked_name(what: str, name: object) -> str:
    """Return `name` if it can name a limiter or a limit."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {name!r}")
    if not 1 <= len(name) <= _MAX_NAME:
        raise ValueError(f"{what} must have 1 to {_MAX_NAME} characters, not {name!r}")
    return name


def strategies_in(spec: object, factory: StrategyFactory) -> list[Strategy]:
    if isinstance(spec, Strategy):
        return [spec]
    if not isinstance(spec, str):
        raise TypeError(f"a limit must be a strategy or a rate like '100/minute', not {spec!r}")
    rates = parse_rates(spec)
    made = [factory(limit or 1, period) for limit, period in rates]
    if not all(isinstance(strategy, Strategy) for strategy in made):
        raise TypeError(f"strategy must return a strategy, but {factory!r} returned {made[0]!r}")
    return [
        each if limit else with_amount(each, 0)
        for each, (limit, _) in zip(made, rates, strict=True)
    ]


def _by_name(limits: Limits, factory: StrategyFactory) -> dict[str, Strategy]:
    found: dict[str, Strategy] = {}
    if isinstance(limits, Mapping):
        for name, spec in limits.items():
            found[checked_name("a limit's name", name)], *more = strategies_in(spec, factory)
            if more:
                raise ValueError(f"limit {name!r} must be one rate, not {spec!r}")
        return found
    for item in limits if isinstance(limits, list | tuple) else [limits]:
        for strategy in strategies_in(item, factory):
            if (name := strategy.default_name) in found:
                raise ValueError(
                    f"{found[name]!r} and {strategy!r} would both be named {name!r}; "
                    "give them names of their own in a mapping"
                )
            found[name] = strategy
    return found


def checked_amount(name: str, value: object) -> int | None:
    if isinstance(value, float) and value == math.inf:
        return None
    try:
        return whole_amount("amount", value, 0)
    except (TypeError, ValueError) as error:
        kind = ValueError if isinstance(value, float) else type(error)
        raise kind(
            f"the amount for {name!r} must be a whole number from 0 to {MAX_AMOUNT:,}, "
            f"or math.inf, not {value!r}"
        ) from None


class Policy:
    """An immutable set of limits. It checks the form of every key and cost, before any I/O."""

    def __init__(self, namespace: str, limits: Limits, factory: StrategyFactory) -> None:
        self.strategies = _by_name(limits, factory)
        if not 1 <= len(self.strategies) <= _MAX_LIMITS:
            raise ValueError(f"a limiter needs 1 to {_MAX_LIMITS} limits, not {limits!r}")
        self.named = isinstance(limits, Mapping)
        self.limits = tuple(Limit(namespace, n, s, self.named) for n, s in self.strategies.items())
        self._width, self._unit_costs = len(self.limits), (1,) * len(self.limits)
        self._index_of = {name: index for index, name in enumerate(self.strategies)}
        # Under an amount of 0 a call is denied, and not at fault for its cost.
        self._capacities = [each.capacity or MAX_AMOUNT for each in self.strategies.values()]
        self.suspended = tuple(i for i, each in enumerate(self.limits) if not each.strategy.limit)
        self.slot_limits = [i for i, each in enumerate(self.limits) if each.strategy.is_leased]
        self.learns = any(each.is_learned for each in self.strategies.values())
        self._rates = self._width - len(self.slot_limits)  # how many limits are not slots
        self._hash = hash(self.limits)
        # Up to this, a plain number is a valid cost for every limit.
        smallest = min(self._capacities)
        self._largest_plain_cost = 1 if self.named and len(self.limits) > 1 else smallest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self.limits == other.limits

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        limits = self.strategies if self.named else list(self.strategies.values())
        return Policy, (self.limits[0].namespace, limits, Strategy)

    def with_amounts(self, amounts: Amounts) -> "Policy":
        """The same limits, but for the amounts that are named."""
        strategies = dict(self.strategies)
        if not isinstance(amounts, Mapping):
            if len(strategies) > 1:
                raise ValueError(
                    f"with several limits, amounts must be a mapping that says which it is for, "
                    f"like {{{self.limits[-1].name!r}: {amounts!r}}}, not {amounts!r}"
                )
            amounts = dict.fromkeys(strategies, amounts)
        for name, value in amounts.items():
            if name not in strategies:
                raise self.unknown(name, "mapping of amounts")
            strategies[name] = with_amount(strategies[name], checked_amount(name, value))
        limits = strategies if self.named else list(strategies.values())
        return Policy(self.limits[0].namespace, limits, Strategy)

    def is_suspended_for(self, costs: Costs) -> bool:
        """Whether the call costs anything under an amount of 0."""
        return any(costs[index] for index in self.suspended)

    def call(self, key: Key, cost: Cost, terms: Terms, tenant: str | None = None) -> Call:
        """Check a call that asks to go ahead, and give each limit its key and cost."""
        if type(key) is str and len(key) <= LONGEST_KEY:
            keys: Keys = (key,) * self._width
        else:
            keys = self._keys(key)
        if type(cost) is int and 0 <= cost <= self._largest_plain_cost:
            costs = self._unit_costs if cost == 1 else (cost,) * self._width
            return Call(keys, costs, terms, key, tenant, perf_counter())
        # A limit that a mapping leaves out costs 1.
        divided, capacities, is_oversized = list(self._unit_costs), self._capacities, False
        for index, amount in self.named_costs(cost, self._width).items():
            divided[index] = amount
            is_oversized = is_oversized or amount > capacities[index]
        return Call(keys, tuple(divided), terms, key, tenant, perf_counter(), is_oversized)

    def too_small_for(self, costs: Costs) -> Sequence[int]:
        """The indexes of the limits that can never hold their costs."""
        if not any(map(gt, costs, self._capacities)):
            return ()
        return [index for index, cost in enumerate(costs) if cost > self._capacities[index]]

    def cut_to_size(self, costs: Costs) -> Costs:
        pairs = zip(costs, self._capacities, strict=True)
        return tuple(Estimate(most) if type(n) is Estimate and n > most else n for n, most in pairs)

    def cost_too_large(self, costs: Costs) -> CostTooLarge:
        index, *_ = self.too_small_for(self.cut_to_size(costs))
        return CostTooLarge(costs[index], self._capacities[index], self.limits[index].name)

    def _keys(self, key: Key) -> Keys:
        if isinstance(key, str):
            return (stored_key(key),) * len(self.limits)
        if type(key) is dict and self.named and len(key) == len(self.limits):
            texts = []
            for name in self.strategies:
                if type(text := key.get(name)) is not str or len(text) > LONGEST_KEY:
                    break  # It needs a closer look.
                texts.append(text)
            else:
                return tuple(texts)
        keys = self.named_keys(key)
        if len(keys) < len(self.limits):
            missing = ", ".join(repr(name) for name in self.strategies if name not in key)
            raise ValueError(f"the key must name every limit, but {key!r} leaves out {missing}")
        return tuple(map(keys.__getitem__, range(len(keys))))

    def named_keys(self, key: Key) -> dict[int, StoredKey]:
        """The key of each limit that `key` names, by the limit's index."""
        if isinstance(key, str):
            return dict.fromkeys(range(len(self.limits)), stored_key(key))
        if type(key) is not dict and not isinstance(key, Mapping):
            hint = f"; for an id, write str({key}), and for a cost, cost={key}"
            raise TypeError(f"key must be a str, not {key!r}{hint if type(key) is int else ''}")
        if not self.named:
            raise TypeError(f"key must be a str unless the limits have names, not {key!r}")
        if not key:
            raise ValueError(f"a key mapping must name a limit, not be {key!r}")
        keys = {}
        for name, text in key.items():
            if (index := self._index_of.get(name)) is None:
                raise self.unknown(name, "key")
            if not isinstance(text, str):
                raise TypeError(f"the key for {name!r} must be a str, not {text!r}")
            keys[index] = stored_key(text)
        return keys

    def named_costs(self, cost: Cost, among: int) -> dict[int, int]:
        """The cost for each limit that `cost` names. A plain number is for `among` limits."""
        if type(cost) is dict or (type(cost) is not int and isinstance(cost, Mapping)):
            costs = {}
            for name, amount in cost.items():
                if (index := self._index_of.get(name)) is None:
                    raise self.unknown(name, "cost")
                is_plain = (
                    type(amount) is int or type(amount) is Estimate
                ) and 0 <= amount <= MAX_AMOUNT
                costs[index] = amount if is_plain else whole(f"the cost for {name!r}", amount, 0)
            return costs
        amount = cost if type(cost) is Estimate else whole("cost", cost, 0)
        if amount > 1 and self.named and among > 1:
            rates = [each for each in self.limits if not each.strategy.is_leased]
            example = (rates or self.limits)[-1].name
            raise ValueError(
                f"with several named limits, a cost of {amount} must be a mapping that says "
                f"which it is for, like cost={{{example!r}: {amount}}}"
            )
        return dict.fromkeys(range(len(self.limits)), amount)

    def adjustments(self, verb: str, key: Key, cost: Cost) -> list[tuple[int, StoredKey, int]]:
        """For a charge or a refund: the index, key and cost of each limit that both name."""
        keys = self.named_keys(key)
        costs = self.named_costs(cost, among=len(keys))
        if isinstance(cost, Mapping) and (keyless := costs.keys() - keys.keys()):
            name = self.limits[min(keyless)].name
            raise ValueError(f"the cost names {name!r}, but the key {key!r} does not")
        self.refuse_slots(verb, [index for index in keys if index in costs])
        return [(i, text, costs[i]) for i, text in keys.items() if costs.get(i)]

    def totals(self, cost: Cost) -> dict[int, int]:
        """The totals of a settlement. A plain number is for every limit but those of slots."""
        totals = self.named_costs(cost, self._rates or self._width)
        if self.slot_limits:
            if isinstance(cost, Mapping) or not self._rates:
                self.refuse_slots("settle", totals)
            return {i: total for i, total in totals.items() if i not in self.slot_limits}
        return totals

    def refuse_slots(self, verb: str, indexes: Iterable[int]) -> None:
        """Raise if any of these limits has slots, which only a permit can hold."""
        for index in indexes:
            if index in self.slot_limits:
                raise TypeError(
                    f"{verb} does not work on {self.limits[index].name!r}, whose slots must be "
                    "released; use acquire(max_wait=0) and the permit's release(), or throttle"
                )

    def blocks(self, key: Key, duration: int) -> list[Block]:
        """A plain key is blocked as a whole, and a mapping under each limit's name."""
        if isinstance(key, str):
            return [Block(0, stored_key(key), True, duration)]
        return [Block(index, text, False, duration) for index, text in self.named_keys(key).items()]

    def unblocks(self, key: Key) -> list[Unblock]:
        """A plain key lifts every block on it, and a mapping those of the limits that it names."""
        keys = self.named_keys(key).items()
        scopes = [True] * isinstance(key, str) + [False] * self.named
        return [Unblock(index, text, whole_key) for whole_key in scopes for index, text in keys]

    def unknown(self, name: object, where: str) -> ValueError:
        known = ", ".join(map(repr, self.strategies))
        return ValueError(f"the {where} names {name!r}, but the limits are {known}")
