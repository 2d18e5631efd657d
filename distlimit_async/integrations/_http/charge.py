"""What one layer has charged for a request, until the reply shows whether that stays."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from wsgiref.headers import Headers

from distlimit_async import Permit
from distlimit_async.integrations._http.headers import ShownLimit, time_to_reset
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.runners import Runner


class ReplyHead(NamedTuple):
    """What `charge_if` is given where a framework has no response of its own."""

    status_code: int
    headers: Headers


class Charge:
    __slots__ = ("charge_if", "framework", "hold", "is_open", "permit", "shown")

    def __init__(
        self, permit: Permit, framework: str, charge_if: Callable[[Any], object] | None
    ) -> None:
        self.permit, self.framework, self.charge_if = permit, framework, charge_if
        self.hold = Hold.of(permit)
        self.shown: dict[str, ShownLimit] = {}  # what the reply says of its limits
        self.is_open = True

    async def conclude(self, runner: Runner, reply: object, is_refused: bool) -> None:
        """Give it back if `charge_if` says so, or with none if the request was refused."""
        self.is_open = False  # If `charge_if` raises, it stays.
        if is_refused and self.hold:
            await self.hold.release(runner)
            self._show_given_back(slots=True)
        if self.charge_if is not None:
            stays = await runner.call(self.charge_if, reply)
        else:  # An app that has settled the permit has said what the request cost.
            stays = not is_refused or self.permit._settlement is not None
        if not stays:
            limits = self.permit.limits.values()
            has_rates = not all(status.strategy.is_leased for status in limits)
            if has_rates and await runner.call(self.permit.settle, 0):
                self._show_given_back(slots=False)

    def _show_given_back(self, slots: bool) -> None:
        for (name, status), cost in zip(
            self.permit.limits.items(), self.permit._call.costs, strict=True
        ):
            if name in self.shown and status.strategy.is_leased == slots:
                left = min(status.remaining + cost, status.capacity)
                seconds = time_to_reset(status) if left < status.capacity else 0
                self.shown[name] = ShownLimit(replace(status, remaining=left), seconds)
