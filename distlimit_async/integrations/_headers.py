"""Writes the RateLimit headers of draft-ietf-httpapi-ratelimit-headers-10, and the older ones."""

import math
import string
import time
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote

from distlimit_async import Decision, LimitStatus

Headers = list[tuple[bytes, bytes]]

_PRINTABLE = string.punctuation.replace("%", "") + " "


def quota_headers(decisions: Iterable[Decision], legacy: bool) -> Headers:
    """One set of headers for all the limits that a request met."""
    limits: dict[str, LimitStatus] = {}
    denied = False
    for decision in decisions:
        denied = denied or not decision.allowed
        for name, status in decision.limits.items():
            if name not in limits or _slack(status) < _slack(limits[name]):
                limits[name] = status
    if not limits:
        return []

    policies, states = [], []
    for name, status in limits.items():
        label, policy = _policy(name, status.strategy.limit, status.strategy.period)
        policies.append(policy)
        state = b"%b;r=%d" % (label, status.remaining)
        # No `t` may be later than Retry-After, so a denial gives one only where it has to wait.
        if status.retry_after or not denied:
            state += b";t=%d" % math.ceil(_until_more(status))
        states.append(state)
    headers = [(b"ratelimit-policy", b", ".join(policies)), (b"ratelimit", b", ".join(states))]
    if legacy:
        tightest = min(limits.values(), key=_slack)
        headers += [
            (b"x-ratelimit-limit", b"%d" % tightest.capacity),
            (b"x-ratelimit-remaining", b"%d" % tightest.remaining),
            (b"x-ratelimit-reset", b"%d" % math.ceil(time.time() + _until_more(tightest))),
        ]
    return headers


def replacing(headers: Iterable[tuple[bytes, bytes]], new: Headers) -> Headers:
    """`headers` with `new` in place of any of the same name."""
    names = dict(new)
    return [header for header in headers if header[0].lower() not in names] + new


def _slack(status: LimitStatus) -> tuple[float, int]:
    return -status.retry_after, status.remaining


def _until_more(status: LimitStatus) -> float:
    return status.retry_after or status.reset_after


@lru_cache(maxsize=1024)
def _policy(name: str, limit: int, period: float | None) -> tuple[bytes, bytes]:
    """A limit's name as a string of RFC 9651, which holds only printable ASCII, and its policy."""
    text = quote(name, safe=_PRINTABLE, errors="replace")
    label = b'"%b"' % text.replace("\\", "\\\\").replace('"', '\\"').encode()
    window = b";w=%d" % period if period and period % 1 == 0 else b""
    return label, b"%b;q=%d%b" % (label, limit, window)
