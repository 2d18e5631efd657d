"""Seeded histories: the limits that they are played under, and how their steps are drawn."""

import random
from collections import defaultdict
from dataclasses import dataclass

from tests.release.application import STRATEGIES, by_name

LIMIT, PERIOD = 10, 60
KEYS = ["ada", "", "{b}: é\n%" + "long" * 100]
MOST_RAISES = 6  # of one call's total. Longer accounts have a test of their own.
# A lease is renewed in the background, at no fixed step, so a history ends before one is due.
SLOTS, FIRST_RENEWAL = "Concurrency(limit // 2, lease=86_400)", 7 * 3600
DAY = 86_400
TICKET_LIFE = 7 * DAY


@dataclass
class Rule:
    source: str
    rates: tuple[str, ...] = ()  # the names of its rates, where it gives them names
    slots: tuple[str, ...] = ()  # and that of its slots, if it has any

    @property
    def names(self):
        return self.rates + self.slots


def named(slots=(), **kinds):
    sources = {name: STRATEGIES[kind] for name, kind in kinds.items()}
    return Rule(by_name(sources | dict.fromkeys(slots, SLOTS)), tuple(kinds), slots)


RULES = {kind: Rule(source) for kind, source in STRATEGIES.items()} | {
    "rate string": Rule("f'{limit}/minute; {3 * limit}/hour'"),
    "list": Rule("[TokenBucket(limit, period), FixedWindow(2 * limit, 5 * period)]"),
    "one named": named(user="bucket"),
    "three named": named(org="counter", user="segments", quota="day"),
    "four named": named(**{"a:b": "stepwise", "{é}": "leaky", "c d": "first_call", "e": "fixed"}),
    "with slots": named(org="burst", user="log", slots=("running",)),
}


@dataclass
class Call:
    """An admitted `acquire`."""

    number: int
    side: str
    key: str | dict[str, str]
    made_at: float
    totals: dict[str | None, int]  # by the name of a rate, or under None if they have no names
    raises: int = 0
    was_lowered: bool = False
    has_ticket: bool = False
    has_crossed: bool = False  # The other side has settled it.
    is_released: bool = False


class History:
    """Draws steps, which are arguments for `Application.play`."""

    def __init__(self, rule, seed):
        self.rule, self.dice = rule, random.Random(seed)
        self.calls = []
        self.elapsed = 0
        self.settled_for_others = defaultdict(set)  # by side: any of "up", "down" and "again"

    def step(self, side, verb):
        """A step and the key that it affects, or None if there is no call for this verb yet."""
        if verb == "settle" or verb.startswith("permit."):
            calls = self._calls_for(side, verb)
            return self._step_on_call(side, verb, self.dice.choice(calls[-3:])) if calls else None
        key = self._key(partial=verb in ("reset", "block", "unblock", "usage"))
        return {"verb": verb, **self._arguments(verb, key)}, key

    def admitted(self, side, step):
        cost = step["cost"]
        totals = {name: cost.get(name, 1) for name in self.rule.rates} or {None: cost}
        self.calls.append(Call(step["call"], side, step["key"], self.elapsed, totals))

    def tier(self, amount, limit_names):
        """What puts a step on a tier: one limit with this amount, or else "other limits"."""
        if amount == "other limits":
            return {"with_limits": self._limits()}
        if len(limit_names) == 1:
            return {"with_amounts": amount}
        return {"with_amounts": {self.dice.choice(limit_names): amount}}

    def whole_key(self, key):
        """The key, with one for each limit that it leaves out."""
        return dict.fromkeys(self.rule.names, KEYS[0]) | key if isinstance(key, dict) else key

    def pause(self, decision):
        """Implementations part at the edges, so go to them, or to a microsecond before them."""
        seconds = self.dice.choice([0, 0, self.dice.random(), self.dice.random() * PERIOD / 8])
        if self.dice.random() < 0.1:
            rates = [own for name, own in decision["limits"].items() if name not in self.rule.slots]
            edge = self.dice.choice(rates)[self.dice.choice(["retry_after", "reset_after"])]
            seconds = max(edge - self.dice.choice([0, 1e-6]), 0)
        if seconds > DAY and self.elapsed > DAY:
            seconds = 0  # More than one such leap would leave few tickets in date.
        self.elapsed += seconds
        assert not self.rule.slots or self.elapsed < FIRST_RENEWAL
        return seconds

    def _arguments(self, verb, key):
        match verb:
            case "try_acquire" | "peek":
                return {"key": key, "cost": self._cost([0, 1, 1, 1, 1, 2, 2, 3, 3, 5, 10, 21])}
            case "acquire":
                cost = self._cost([0, 1, 1, 1, 2, 2, 3, 5])
                for name in self.rule.slots:
                    cost[name] = self.dice.choice([1, 1, 2, 3])
                return {"key": key, "cost": cost, "call": len(self.calls)}
            case "together":
                keys = [key, *(self._key() for _ in range(5))]
                return {"keys": keys, "cost": self._cost([1, 2, 3])}
            case "charge" | "refund":
                return {"key": key, "cost": self._cost([0, 1, 2, 3, 7, 14])}
            case "block":
                return {"key": key, "seconds": self.dice.choice([0.5, 7.000001, PERIOD])}
            case "update":
                return {"limits": self._limits()}
            case _:
                return {"key": key}

    def _calls_for(self, side, verb):
        in_date = [call for call in self.calls if self.elapsed - call.made_at < TICKET_LIFE - 1]
        own = [call for call in in_date if call.side == side]
        match verb:
            case "settle":
                tickets = [call for call in in_date if call.has_ticket]
                return [call for call in tickets if call.side != side] or tickets
            case "permit.ticket":
                return [call for call in own if not call.has_ticket]
            case "permit.release":
                return [call for call in own if not call.is_released]
            case _:
                return own

    def _step_on_call(self, side, verb, call):
        step = {"verb": verb, "call": call.number}
        match verb:
            case "permit.ticket":
                call.has_ticket = True
            case "permit.release":
                call.is_released = True
            case _:
                step["cost"] = self._new_total(side, call)
        return step, call.key

    def _new_total(self, side, call):
        cost = self._cost([0, 0, 1, 2, 3, 4, 7, 14])
        totals = cost if self.rule.rates else {None: cost}
        if side != call.side and (missing := {"up", "down"} - self.settled_for_others[side]):
            change = 1 if "up" in missing else -1
            totals = {name: max(call.totals[name] + change, 0) for name in totals}
        # 1.1.0 charges again for what a lower total could no longer give back.
        if call.raises == MOST_RAISES or call.was_lowered:
            totals = {name: min(total, call.totals[name]) for name, total in totals.items()}
        changes = [total - call.totals[name] for name, total in totals.items()]
        ways = {"up" if change > 0 else "down" for change in changes if change}
        if side != call.side:
            self.settled_for_others[side] |= ways | ({"again"} if call.has_crossed else set())
            call.has_crossed = True
        call.raises += "up" in ways
        call.was_lowered |= "down" in ways
        call.totals |= totals
        return totals if self.rule.rates else totals[None]

    def _limits(self):
        """The rule with another amount."""
        return [self.rule.source, self.dice.choice([7, LIMIT, 13]), PERIOD]

    def _some(self, names):
        return self.dice.sample(names, self.dice.randint(1, len(names)))

    def _key(self, partial=False):
        if self.rule.names and self.dice.random() < 0.7:
            names = self._some(self.rule.names) if partial else self.rule.names
            return {name: self.dice.choice(KEYS) for name in names}
        return self.dice.choice(KEYS)

    def _cost(self, amounts):
        if self.rule.rates:
            return {name: self.dice.choice(amounts) for name in self._some(self.rule.rates)}
        return self.dice.choice(amounts)
