"""Settling by ticket: the store keeps the call's account, so every process sees the same one."""

import logging
import math
import secrets
from collections.abc import Mapping

from distlimit_async._core.changes import SettleTicket
from distlimit_async._core.policy import Policy
from distlimit_async._core.ticket import (
    IN_DOUBT,
    LIFETIME,
    SHADOWED,
    Entry,
    Ticket,
    fingerprint,
    fingerprint_of,
)
from distlimit_async._engine.in_force import InForce
from distlimit_async._engine.settlement import Settlement
from distlimit_async._engine.tier import Tier
from distlimit_async.calls import Answer, Call, Cost, Limit
from distlimit_async.errors import BackendUnavailable
from distlimit_async.strategies.base import STAMP
from distlimit_async.strategies.special_amounts import amount_of
from distlimit_async.units import DAY

_DEPLOY = 7 * DAY  # for which release 1.1.0 may go on issuing tickets, once a store signs them
_EXPIRED = "the ticket has expired: one is good for 7 days from its call"

_log = logging.getLogger("distlimit_async")


def issue(tier: Tier, call: Call, answer: Answer, settlement: Settlement) -> Ticket:
    """The ticket of an admitted call, with its account as that stands. This does no I/O."""
    if settlement.in_flight:
        raise RuntimeError("the ticket cannot be read while settle is running; read it before")
    entries = [
        Entry(
            fingerprint_of(limit),
            key,
            amount_of(limit.strategy),
            settlement.debits_for_ticket(index),
        )
        for index, (limit, key) in enumerate(zip(tier.policy.limits, call.keys, strict=True))
        if not limit.strategy.is_leased  # Slots stay with the permit.
    ]
    # The store's own time, where it gave one, because the store will judge the ticket's age.
    receipts = () if answer.degraded else map(answer.receipt, range(len(call.keys)))
    stamps = [receipt[STAMP] for receipt in receipts if receipt is not None]
    expires_at = max(stamps, default=tier.gate.backend.clock.now()) + LIFETIME
    flags = SHADOWED * answer.shadowed | IN_DOUBT * settlement.in_doubt
    return Ticket(_limiter_fingerprint(tier), secrets.randbits(53), expires_at, flags, entries)


def checked_totals(tier: Tier, ticket: Ticket, cost: Cost) -> dict[int, int]:
    """The totals by limit, if the ticket is for this limiter and for each of those limits."""
    limits = tier.policy.limits
    if ticket.limiter != _limiter_fingerprint(tier):
        raise ValueError(
            f"the ticket is another limiter's: {limits[0].namespace!r} can settle only those "
            "that were issued under that name, with the same backend settings"
        )
    totals = tier.policy.totals(cost)
    for index in totals:
        _entry_for(ticket, limits[index])
    if not isinstance(cost, Mapping) and len(totals) < len(ticket.entries):
        raise ValueError(
            f"the ticket is for limits that this limiter lacks, so a cost of {cost} must be a "
            "mapping that says which it is for"
        )
    return totals


async def verify(tier: Tier, ticket: Ticket, in_force: InForce) -> bool:
    """Raise unless this store issued the ticket as it is. Return False if an outage hides that."""
    register, is_shared = tier.register, tier.gate.backend.does_io
    if any(map(ticket.is_signed_with, register.secrets())):
        return True
    try:
        if is_shared:
            await in_force.refresh(tier)
    except BackendUnavailable as outage:
        _log.warning("could not settle a call to %r: %s", tier.reporter.name, outage)
        return False
    if ticket.is_signed and not any(map(ticket.is_signed_with, register.secrets())):
        raise ValueError(
            "the ticket has been altered, or was issued on another store, or in an outage by a "
            "process that has never reached this one"
        )
    record = register.record
    is_too_new = record is not None and ticket.expires_at > record.since + _DEPLOY + LIFETIME
    if not ticket.is_signed and (is_too_new or not is_shared):
        raise ValueError("the ticket is not signed, as all those of this store are")
    return True


def changed_amounts(policy: Policy, ticket: Ticket) -> dict[str, float]:
    """Where the tier that issued the ticket had other amounts than these limits."""
    issued = {entry.fingerprint: entry.amount for entry in ticket.entries}
    return {
        limit.name: math.inf if amount is None else amount
        for limit in policy.limits
        if (amount := issued.get(fingerprint_of(limit), own := amount_of(limit.strategy))) != own
    }


async def settle(tier: Tier, ticket: Ticket, totals: Mapping[int, int]) -> bool:
    """Bring the call to these totals. Return whether that is known to be stored."""
    limits, changes = tier.policy.limits, []
    if ticket.flags & SHADOWED or not totals:
        if tier.gate.backend.clock.now() >= ticket.expires_at:
            raise ValueError(_EXPIRED)
        return True
    for index, total in totals.items():
        entry = _entry_for(ticket, limits[index])
        changes.append(
            SettleTicket(index, entry.key, total, ticket.id, ticket.expires_at, entry.debits)
        )
    try:
        outcomes = await tier.gate.counts.adjust(changes)
    except BackendUnavailable as outage:
        _log.warning("could not settle a call to %r: %s", limits[0].namespace, outage)
        return False
    for change, charged in zip(changes, outcomes, strict=True):
        if charged is None:
            raise ValueError(_EXPIRED)
        tier.reporter.charged(change.index, change.key, charged.cost, charged.receipt)
    return not ticket.flags & IN_DOUBT


def _limiter_fingerprint(tier: Tier) -> str:
    return fingerprint(tier.gate.backend.scope, tier.gate.counts.limits[0].namespace)


def _entry_for(ticket: Ticket, limit: Limit) -> Entry:
    own_fingerprint, width = fingerprint_of(limit), 1 + limit.strategy.state_size
    for entry in ticket.entries:
        if entry.fingerprint == own_fingerprint and len(entry.debits) % width == 0:
            return entry
    raise ValueError(
        f"the ticket is not for limit {limit.name!r}, {limit.strategy!r}; settle it on a limiter "
        "that shares the counts of the one that issued it"
    )
