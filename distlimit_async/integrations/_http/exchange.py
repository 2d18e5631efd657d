"""What all the layers that one request passes have in common."""

import math
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from distlimit_async import Decision, RateLimitExceeded
from distlimit_async.integrations._http.address import Proxies
from distlimit_async.integrations._http.charge import Charge
from distlimit_async.integrations._http.denial import Denial, Reply, default_reply, denial_for
from distlimit_async.integrations._http.headers import ShownLimit, quota_headers, time_to_reset
from distlimit_async.strategies.special_amounts import Unlimited

OnDenied = Callable[[Any, Denial], Any]


class Exchange:
    """The state that a request's layers share, so that they add up and write the same headers.

    The options that a layer sets here also hold for everything inside it.
    """

    proxies: Proxies | None = None
    shows_limits = True
    legacy_headers = False
    denial: Denial | None = None  # of several, the one with the longest wait
    _refused_with: int | None = None  # the status of the reply that was made of the denial
    needs_reply = False  # The request has been refused, or a layer has a `charge_if`.

    def __init__(self) -> None:
        # By framework, since a WSGI middleware's function cannot take the request of Flask inside.
        self.on_denied: dict[str, OnDenied] = {}
        self.charges: list[Charge] = []  # from the outermost layer's on
        self._uncharged: list[dict[str, ShownLimit]] = []  # limits that are shown all the same

    @property
    def is_being_refused(self) -> bool:
        return self.denial is not None and self._refused_with is None

    def see_reply(self, status: int) -> None:
        """A view may call another, be refused by it, and succeed all the same."""
        if self.is_being_refused:
            self._refused_with = status
        elif status < HTTPStatus.BAD_REQUEST and status != self._refused_with:
            self.go_on()

    def go_on(self) -> None:
        """Forget a denial that has been answered, since the request has not ended with it."""
        if self._refused_with is not None:
            self.denial = self._refused_with = None
            self._uncharged.clear()

    def deny(self, denial: Denial, shows_limits: bool | None = None) -> None:
        """Show in the reply why the request is turned away, and for how long."""
        self.needs_reply, self._refused_with = True, None
        if self.denial is None or _wait_of(denial) >= _wait_of(self.denial):
            self.denial = denial
        if denial.decision is not None and (
            self.shows_limits if shows_limits is None else shows_limits
        ):
            self._uncharged.append(_shown_by(denial.decision))

    def headers(self) -> dict[str, str]:
        """What to set on the reply, in place of any header of the same name."""
        shown: dict[str, ShownLimit] = {}
        for limits in *(charge.shown for charge in self.charges), *self._uncharged:
            for name, limit in limits.items():
                # Of two limits with one name, the tighter is shown.
                is_tightest = name not in shown or limit.slack < shown[name].slack
                if is_tightest and not isinstance(limit.status.strategy, Unlimited):
                    shown[name] = limit
        denial = self.denial
        denied = denial is not None and denial.decision is not None
        headers = quota_headers(shown, denied=denied, legacy=self.legacy_headers)
        if denial is not None and denial.retry_after:
            return {"retry-after": str(denial.retry_after), **headers}
        return headers

    def error_reply(self, error: Exception) -> Reply:
        """The default reply to a limiter's error, with all of its headers."""
        denial = denial_for(error)
        self.deny(denial)
        reply = default_reply(denial)
        return reply._replace(headers=reply.headers | self.headers())


def headers_for(decision: Decision, *, legacy_headers: bool = False) -> dict[str, str]:
    """The headers that the integrations send, for use in any other framework.

    Their names are in lower case. A denial has `retry-after`, unless no wait would help. For a call
    that is allowed, each `t` is the time until the limit is full again.

    Args:
        decision: From `try_acquire` or `acquire`, or that of a `RateLimitExceeded`.
        legacy_headers: Also give X-RateLimit-Limit, -Remaining and -Reset.

    Raises:
        TypeError: It is not a `Decision`.

    Example:
        response.headers.update(headers_for(limiter.try_acquire(user)))
    """
    if not isinstance(decision, Decision):
        raise TypeError(f"decision must be a Decision or a Permit, not {decision!r}")
    exchange = Exchange()
    exchange.legacy_headers = legacy_headers
    if not decision:
        exchange.deny(denial_for(RateLimitExceeded(decision)))
    elif not (decision.degraded or decision.shadowed):
        exchange._uncharged.append(_shown_by(decision))
    return exchange.headers()


def _shown_by(decision: Decision) -> dict[str, ShownLimit]:
    return {
        name: ShownLimit(status, status.retry_after or time_to_reset(status))
        for name, status in decision.limits.items()
    }


def _wait_of(denial: Denial) -> float:
    return math.inf if denial.retry_after is None else denial.retry_after
