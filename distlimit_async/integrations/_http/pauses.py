"""Works out from a reply how long to pause before the next request."""

from collections.abc import Callable, Sequence

from distlimit_async.integrations._http.quotas import Quota
from distlimit_async.integrations._http.values import Headers, delay, number, plausible

TOO_MANY_REQUESTS = 429
OVERLOADED = {TOO_MANY_REQUESTS, 503, 529}  # The last is Anthropic's.
LIMITED = {403, *OVERLOADED}  # GitHub limits with a 403.


def requested_pause(
    status: int,
    headers: Headers,
    quotas: Sequence[Quota],
    cost_of: Callable[[Quota], int],
    back_off: float = 0,
) -> float:
    """How many seconds to pause for, or 0 for no pause.

    Args:
        cost_of: What the call cost under one of the provider's limits.
        back_off: The least pause for a refusal, unless its server names a time to try again.
    """
    told = _retry_after(headers) if status in LIMITED else []
    for seconds in told:
        if seconds > 0:
            return seconds

    is_refusal = status == TOO_MANY_REQUESTS
    waits = []
    for quota in quotas:
        if quota.remaining is None or quota.reset is None:
            continue
        cost = max(cost_of(quota), 1)
        if quota.remaining == 0 or (is_refusal and quota.remaining < cost):
            waits.append(quota.reset * _share_to_refill(quota, cost))
    if is_refusal and not waits:
        # A limit that tells only of its reset may be the one that is spent.
        waits = [each.reset for each in quotas if each.remaining is None and each.reset is not None]

    # A 403 or a 503 that says nothing of limits is some other trouble.
    if is_refusal or told or waits:
        waits.append(back_off)
    return max([0, *waits])


def names_a_time(headers: Headers) -> bool:
    return any(seconds > 0 for seconds in _retry_after(headers))


def _retry_after(headers: Headers) -> list[float]:
    """The times that the server names, the more precise one first."""
    milliseconds = number(headers.get("retry-after-ms", ""))
    precise = None if milliseconds is None else plausible(milliseconds / 1000)
    times = precise, delay(headers.get("retry-after", ""), headers)
    return [seconds for seconds in times if seconds is not None]


def _share_to_refill(quota: Quota, cost: int) -> float:
    """A bucket's reset is the time until it is full. One call's cost is back much sooner."""
    remaining = quota.remaining or 0
    if quota.size is None or quota.size <= cost:
        return 1
    return (cost - remaining) / (quota.size - remaining)
