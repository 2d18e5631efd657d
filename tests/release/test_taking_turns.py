"""The release and today's code take turns on one store, as they do during a deploy.

The release first plays each history alone, under another name. Every result must be the same.
"""

import itertools
import math
from dataclasses import dataclass

import pytest

from distlimit_async import AsyncLimiter, CalendarWindow, backend_from_url
from distlimit_async.testing import ManualClock
from tests.release.conftest import case
from tests.release.history import LIMIT, PERIOD, RULES, History

ROUNDS = 3  # in each of which both sides have every verb
VERBS = {  # with how often each comes in a round
    "try_acquire": 4,
    "together": 1,
    "peek": 1,
    "acquire": 7,
    "permit.settle": 3,
    "permit.release": 2,
    "permit.ticket": 2,
    "settle": 7,
    "charge": 1,
    "refund": 2,
    "usage": 1,
    "reset": 1,
    "block": 1,
    "unblock": 2,
    "update": 1,
}
# A limiter with slots refuses the first two, and one without has nothing to release.
ONLY_WITHOUT_SLOTS, ONLY_WITH_SLOTS = {"try_acquire", "together"}, {"permit.release"}
ON_TIERS = {"try_acquire", "peek", "acquire", "settle", "charge", "refund", "usage"}
TIERS = ["other limits", 0, 4, 25, math.inf]  # The numbers are amounts.
OTHER = {"release": "today", "today": "release"}

# PostgreSQL has the rules of SQLite, so only the histories that touch many rows are played there.
SEVERAL_ROWS = ["log", "three named", "four named", "with slots"]
USUAL = {
    "redis": ["log", "three named", "four named", "with slots"],
    "sqlite": ["bucket", "three named", "with slots"],
    "postgres": ["log", "with slots"],
}
CASES = [
    case(store, name, wide=name not in USUAL[store])
    for store in USUAL
    for name in (SEVERAL_ROWS if store == "postgres" else RULES)
]


@dataclass
class Turn:
    """A step, with what came of it when the release was alone."""

    side: str
    step: dict
    result: object
    key: str | dict[str, str]
    seen: dict  # of that key, after the step
    pause: float  # before the next turn


def look(application, key):
    return {verb: application.play(verb, key=key) for verb in ("peek", "usage")}


def play(application, step, tickets):
    """A ticket is random text, so it is no result. It is kept for the steps that settle it."""
    if step["verb"] == "permit.ticket":
        tickets[step["call"]] = application.play(**step)
        return None
    if step["verb"] == "settle":
        step = step | {"ticket": tickets[step["call"]]}
    return application.play(**step)


def verbs_for(rule):
    left_out = ONLY_WITHOUT_SLOTS if rule.slots else ONLY_WITH_SLOTS
    return [verb for verb in VERBS if verb not in left_out]


def play_alone(release, history):
    """Draw the turns of both sides, and let the release take them all."""
    deck = [
        (side, verb)
        for side in OTHER
        for verb in verbs_for(history.rule)
        for _ in range(VERBS[verb] * ROUNDS)
    ]
    history.dice.shuffle(deck)
    tiers = {side: itertools.cycle(TIERS) for side in OTHER}
    limit_names = list(release.play("usage"))
    turns, tickets = [], {}
    for side, verb in deck:
        if not (drawn := history.step(side, verb)):
            continue
        step, key = drawn
        if verb in ON_TIERS and history.dice.random() < 0.3:
            step |= history.tier(next(tiers[side]), limit_names)
        result = play(release, step, tickets)
        if verb == "acquire" and result.get("allowed"):
            history.admitted(side, step)
        key = history.whole_key(key)
        seen = look(release, key)
        turns.append(Turn(side, step, result, key, seen, history.pause(seen["peek"])))
        release.advance(turns[-1].pause)
    return turns


def assert_nothing_is_left_out(history, turns):
    """A change to the dice must not quietly make a history that checks less."""
    peeks = [turn.seen["peek"] for turn in turns]
    verdicts = {(peek["allowed"], peek["blocked"]) for peek in peeks}
    assert verdicts == {(True, False), (False, False), (False, True)}
    for side in OTHER:
        steps = [turn.step for turn in turns if turn.side == side]
        assert {step["verb"] for step in steps} == set(verbs_for(history.rule))
        assert sum("with_limits" in step or "with_amounts" in step for step in steps) >= len(TIERS)
        assert history.settled_for_others[side] == {"up", "down", "again"}
    for name in history.rule.slots:
        assert {bool(peek["limits"][name]["retry_after"]) for peek in peeks} == {True, False}


@pytest.mark.parametrize(("url", "name"), CASES, indirect=["url"])
def test_every_result_is_the_one_that_the_release_gives_alone(release, today, url, name):
    history = History(RULES[name], seed=name)
    release.open(url, history.rule.source, LIMIT, PERIOD, name="alone")
    turns = play_alone(release, history)
    assert_nothing_is_left_out(history, turns)
    release.start_afresh()

    sides, tickets = {"release": release, "today": today}, {}
    for application in sides.values():
        application.open(url, history.rule.source, LIMIT, PERIOD)
    for turn in turns:
        print(turn.side, turn.step, f"and then {turn.pause} s")  # A failure shows what led to it.
        player, other = sides[turn.side], sides[OTHER[turn.side]]
        assert play(player, turn.step, tickets) == turn.result
        if turn.step["verb"] == "update":  # It stays in its process, so each side needs it.
            other.play(**turn.step)
        assert look(other, turn.key) == turn.seen
        player.advance(turn.pause)
        other.advance(turn.pause)


@pytest.mark.parametrize("kept_in", ["the ticket", "the store"])
def test_a_long_account_is_settled_by_the_other_side(sides, url, kept_in):
    """A permit keeps its own account until its ticket is read, and from then on the store does."""
    issuer, settler = sides
    for side in sides:
        side.open(url, "{'log': SlidingWindowLog(500, 3600), 'day': CalendarWindow(500, 'day')}")

    def settle(side, verb, total, **call):
        for each in sides:
            each.advance(1.5)
        assert side.play(verb, cost={"log": total, "day": total}, **call) is True
        usage = settler.play("usage", key="k")
        assert (usage["log"]["used"], usage["day"]["used"]) == (total, total)

    assert issuer.play("acquire", key="k", call="job")["allowed"]
    if kept_in == "the store":
        issuer.play("permit.ticket", call="job")
    for raises in range(1, 61):
        settle(issuer, "permit.settle", 1 + 2 * raises, call="job")
    ticket = issuer.play("permit.ticket", call="job")
    for total in 121, 120, 64, 64, 150, 7, 30, 0, 3:
        settle(settler, "settle", total, ticket=ticket)
    settle(issuer, "permit.settle", 2, call="job")


async def test_the_release_ignores_changed_amounts_and_leaves_them_whole(release, url):
    clock = ManualClock()
    release.open(url, "{'day': CalendarWindow(10, 'day')}", name="api")
    async with backend_from_url(url, clock=clock, timeout=30) as backend:
        api = AsyncLimiter({"day": CalendarWindow(10, "day")}, backend, name="api")
        await api.override("k", 4)
        await api.scale(0.5, limits=["day"])
        changes = await api.overrides()
        assert release.play("try_acquire", key="k")["remaining"] == 9
        assert (await api.try_acquire("k")).remaining == 0
        for verb in "reset", "unblock":
            release.play(verb, key="k")
        for side in release, clock:
            side.advance(400 * 86_400)
        assert release.play("try_acquire", key="k")["allowed"]  # which sweeps a table
        assert await api.overrides() == changes
        assert (await api.try_acquire("k")).remaining == 0
