"""What a decision does to the queues: claims are made, served, challenged and woken.

A claim lasts until shortly after its waiter is next expected to ask, which for a far turn is a
long time. So one that holds up a call is *challenged*: its waiter is woken, and the claim lapses
unless it is renewed. That bounds the harm of a dead process.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from distlimit_async._core.rules.count import Count
from distlimit_async._core.rules.queue import MAX_PLACEHOLDERS, Claim, Placeholder, Queue
from distlimit_async._core.rules.standing import Standing
from distlimit_async._core.rules.transaction import Transaction
from distlimit_async.calls import Rank, Terms, Turn
from distlimit_async.units import HOUR, SECOND

POLL = SECOND // 2  # the most often that a claim must be renewed
GRACE = SECOND * 3 // 4  # how late a renewal may be
FRONT = 4  # how many claims are woken or challenged in one step
LONGEST_SEARCH = 32  # how many are looked at, while all so far are held up by other counts


def refuse(
    standings: Sequence[Standing], terms: Terms, transaction: Transaction, write: bool
) -> Turn:
    """Put a denied waiter in the queue of the count that binds, and keep it in those it was in."""
    binding = max(standings, key=lambda each: (each.least_wait, each.wait))
    holding = [each for each in standings if each.claimed]
    rank = terms.rank
    # On a cluster, the count that really binds may be one that this step cannot see.
    if not binding.claimed and not (holding and terms.elsewhere > binding.least_wait):
        holding.append(binding)
        rank = rank and max(rank, _rank_on(binding, terms))
    rank = rank or max(_rank_on(each, terms) for each in holding)

    delay = max(binding.least_wait, terms.elsewhere)
    renew_in = terms.poll * max(len(binding.claims_ahead) + binding.unjudged, 1)
    count, spare = binding.count, 0
    if not binding.yielding and terms.elsewhere <= binding.least_wait:
        if binding.waits_for_slots:  # A release wakes it, but a lease that expires does not.
            delay = min(renew_in, max(count.reset_after(), POLL))
        renew_in = min(renew_in, delay)
    may_have_spare = binding.wait_alone and not binding.waits_for_slots
    if may_have_spare and count.wait(binding.cost, binding.before + 1) == binding.least_wait:
        _, spare = count.check(0, binding.before)
    claim = 0
    is_in_time = all(each.wait <= terms.max_wait or each.waits_for_slots for each in standings)
    if write and is_in_time and (terms.claim or not _has_claim(count.queue, terms)):
        claim = terms.claim or transaction.new_claim()
    tags = [(each.tag, each.virtual_time) if each in holding else None for each in standings]
    turn = Turn(tags, delay, count.stored.index, renew_in, spare, claim, rank)
    if claim:
        for each in holding:
            others = [other.least_wait for other in standings if other is not each]
            ready = max([terms.elsewhere, each.blocked_for, *others])
            # It keeps its rank, so it can claim later a count that it needs only in a long while.
            if each is binding or ready <= each.wait + each.count.stored.strategy.span:
                _claim(each, binding, terms, turn, ready)
                # Another count has begun to hold it up, so it may have fallen behind others here.
                has_moved = each is not binding and not binding.claimed
                wake_front(each.count, transaction, behind=0 if has_moved else turn.claim)
            else:
                wake_front(each.count, transaction)
            each.count.save()
    return turn


def _rank_on(standing: Standing, terms: Terms) -> Rank:
    queue = standing.count.queue or Queue()
    return queue.rank_for(terms.priority, standing.tag, standing.count.now)


def _has_claim(queue: Queue | None, terms: Terms) -> bool:
    claims = queue.claims if queue else ()
    return any(each.owner == terms.owner and each.priority == terms.priority for each in claims)


def _claim(standing: Standing, binding: Standing, terms: Terms, turn: Turn, ready: int) -> None:
    count, place, now = standing.count, standing.place, standing.count.now
    backlog = place.backlog if place else 0
    if standing is not binding and backlog > standing.cost:
        # Only as many of its calls can follow it as the count that binds will have room for.
        room = binding.count.room_after(binding.least_wait, binding.before + binding.cost)
        backlog = min(backlog, (1 + room // max(binding.cost, 1)) * standing.cost)
    assert turn.rank is not None
    queue = count.open_queue()
    queue.virtual_times[terms.priority] = standing.virtual_time
    queue.add(
        Claim(
            id=turn.claim,
            owner=terms.owner,
            priority=terms.priority,
            rank=turn.rank,
            tag=standing.tag,
            weight=place.weight if place else terms.weight,
            backlog=max(backlog, standing.cost),
            cost=standing.cost,
            capacity=count.stored.strategy.capacity,
            horizon=terms.horizon,
            ready_at=now + ready,
            due_at=now + turn.delay,
            yielding=standing.yielding,
            renewed_at=now,
            expires_at=now + turn.renew_in + GRACE + terms.linger,
        )
    )


def challenge(standing: Standing, horizon: int, transaction: Transaction) -> None:
    """Challenge the first claims that are all that holds this call up."""
    if not standing.behind or standing.wait_alone > horizon:
        return
    count = standing.count
    queue = count.open_queue()
    for claim in standing.claims_ahead[:FRONT]:
        is_stale = claim.renewed_at + POLL <= count.now
        if is_stale and claim.expires_at > count.now + POLL + GRACE:
            queue.claims[queue.claims.index(claim)] = replace(claim, expires_at=count.now + GRACE)
            transaction.wake(claim.id)
            count.save()


def serve(standing: Standing, terms: Terms, lead: int) -> tuple[float, float] | None:
    """Account for an admitted waiter. Return its tenant's next tag, and the virtual time."""
    count, place, cost = standing.count, standing.place, standing.cost
    if not cost or not (standing.had_queue or (place and lead)):
        return None
    queue, capacity = count.open_queue(), count.stored.strategy.capacity
    rivals: list[Claim | Placeholder] = [*queue.claims, *queue.placeholders]
    own_weight = place.weight if place else terms.weight
    weights = own_weight
    for rival in rivals:
        if rival.priority == terms.priority:
            weights += rival.weight

    # Virtual time moves on by this call's fair part, but never past a call that is owed a turn.
    owed: list[Claim | Placeholder] = [*standing.claims_ahead, *queue.placeholders]
    lowest = min((each.tag for each in owed if each.priority == terms.priority), default=inf)
    virtual_time = standing.virtual_time
    moved = max(virtual_time, standing.tag) + cost / weights
    queue.virtual_times[terms.priority] = virtual_time = max(virtual_time, min(moved, lowest))

    # A tenant that had to let others pass may catch up, but by no more than the limit holds.
    start = max(standing.tag, standing.tenant_tag, virtual_time - capacity / terms.weight)
    next_tag = start + cost / terms.weight
    if terms.tenant is not None:
        # The record is of use until the others have caught up, which may take the next window.
        catch_up = max(next_tag - virtual_time, 0.0) * weights
        strategy = count.stored.strategy
        lasts = (
            2 * SECOND
            + count.reset_after()
            + int(min(catch_up * strategy.span / strategy.limit, HOUR))
        )
        share = count.now, count.now + lead + lasts, next_tag, virtual_time
        count.stored.shares.save((count.key, terms.priority, terms.tenant), share)

    backlog = max(place.backlog - cost, 0) if place else 0
    if (backlog or terms.linger) and len(queue.placeholders) < MAX_PLACEHOLDERS:
        tag = min(next_tag, place.next_tag) if place and place.next_tag is not None else next_tag
        expires_at = count.now + lead + terms.linger + 1
        placeholder = Placeholder(terms.owner, terms.priority, tag, own_weight, backlog, expires_at)
        queue.placeholders.append(placeholder)
    return next_tag, virtual_time


def wake_front(
    count: Count, transaction: Transaction, behind: int = 0, freed: bool = False
) -> None:
    """Wake the first waiters whose turn has come nearer. Each wakes the next in its own time.

    A refused waiter wakes only those `behind` its claim, so no two can keep waking each other.
    """
    queue, now, ahead = count.queue, count.now, 0
    capacity = count.stored.strategy.capacity
    for index, claim in enumerate(queue.claims if queue else ()):
        assert queue is not None
        if index >= FRONT and (ahead or index == LONGEST_SEARCH):
            break
        wait = count.wait(claim.cost, ahead + max(capacity - claim.capacity, 0))
        due_at = max(now + wait, claim.ready_at)
        if behind:
            behind = 0 if claim.id == behind else behind
        else:
            if claim.yielding:
                nearer = not ahead and not any(_goes_before(p, claim) for p in queue.placeholders)
            else:
                nearer = due_at < claim.due_at - claim.horizon
            if freed and claim.due_at > now and claim.ready_at <= now:
                # It may be able to pass those before it; or only its own limiter can tell.
                nearer = nearer or capacity != claim.capacity or not count.wait(claim.cost)
            if count.stored.strategy.is_leased:
                # What else holds it up may be slots too, which the same release has freed.
                nearer = not wait and (nearer or (freed and now < claim.ready_at <= now + SECOND))
            if nearer:
                due_at = min(due_at, claim.due_at)
                queue.claims[index] = replace(claim, due_at=due_at, yielding=False)
                transaction.wake(claim.id)
        if claim.ready_at <= now + count.wait(claim.cost, ahead + 1):  # Nobody can pass it.
            ahead += claim.cost


def _goes_before(placeholder: Placeholder, claim: Claim) -> bool:
    if placeholder.priority == claim.priority:
        return placeholder.tag < claim.tag
    return placeholder.priority > claim.priority and placeholder.backlog > 0
