"""One call that waits in several queues, and goes from whichever admits it first.

Each choice has a waiter with the usual loop (wait.py). The caller's own task or thread runs those
loops in turn, each until it would sleep, and sleeps for them all. So only one is ever asking, and
once one is charged the others leave before they can ask again.
"""

import math
from collections.abc import Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from distlimit_async._core.clock import Clock
from distlimit_async._engine.gate import Unanswered
from distlimit_async._engine.waiting.scheduler import Scheduler
from distlimit_async._engine.waiting.wait import wait
from distlimit_async._engine.waiting.waiter import ADMITTED, BOOKED, Waiter
from distlimit_async._engine.waiting.wakeup import Wakeup
from distlimit_async.calls import Answer
from distlimit_async.errors import CostTooLarge, Deadlock


class Strand(Wakeup):
    """One choice's loop, and the wake-up of its waiter."""

    def __init__(
        self, scheduler: Scheduler, caller: Wakeup, new_waiter: Callable[[Wakeup], Waiter]
    ) -> None:
        self._caller, self.is_thread = caller, caller.is_thread
        self.waiter = new_waiter(self)
        self.waiter.is_one_of_several = True
        self.is_woken = True
        self.until: int | None = None
        self._steps: Coroutine[Any, Any, Answer] = wait(scheduler, self.waiter, None)

    def wake(self) -> None:
        self.is_woken = True
        self._caller.wake()

    async def sleep(self, clock: Clock, until: int | None) -> None:
        self.until = until
        await self._sleep(None)

    async def _sleep(self, seconds: float | None) -> None:
        await _Pause()

    @property
    def loop(self) -> object:
        return self._caller.loop

    @property
    def abandoned(self) -> bool:
        return self._caller.abandoned

    def __await__(self) -> Generator[Any, Any, Answer | None]:
        """Run until it would sleep, or has its last answer. Its other waits are the caller's."""
        self.is_woken = False
        try:
            signal = self._steps.send(None)
            while type(signal) is not _Pause:
                try:
                    reply = yield signal
                except BaseException as error:
                    signal = self._steps.throw(error)
                else:
                    signal = self._steps.send(reply)
        except StopIteration as finished:
            answer: Answer = finished.value
            return answer
        return None

    def end(self) -> None:
        """Leave the queue, and take back whatever it has got."""
        self._steps.close()
        self.waiter.take_back()


class _Pause:
    def __await__(self) -> Generator["_Pause", None, None]:
        yield self


@dataclass
class Race:
    """`entrants` make the waiter of each choice, given its wake-up."""

    scheduler: Scheduler
    wakeup: Wakeup
    entrants: Sequence[Callable[[Wakeup], Waiter]]
    # Those of the answer that `run` has returned. Until it is used, `take_back` undoes that.
    index: int = 0
    waiter: Waiter | None = None

    async def run(self) -> Answer:
        """The first admission; or, once all have given up, the denial with the shortest wait."""
        clock, left = self.scheduler.clock, [*range(len(self.entrants))]
        strands: dict[int, Strand] = {}
        denials: list[tuple[float, int, Answer, Waiter]] = []
        errors: list[Exception] = []
        try:
            while left:
                charged = [
                    i for i, each in strands.items() if each.waiter.phase in (BOOKED, ADMITTED)
                ]
                for index in strands.keys() - charged if charged else ():
                    strands.pop(index).end()
                for index in () if charged else {*left} - strands.keys():  # also after a give-back
                    strands[index] = Strand(self.scheduler, self.wakeup, self.entrants[index])
                if (due := _first_due(strands, clock.steady())) is None:
                    alarms = (each.until for each in strands.values() if each.until is not None)
                    await self.wakeup.sleep(clock, min(alarms, default=None))
                    continue
                try:
                    if (answer := await strands[index := due]) is None:
                        continue
                    if answer.allowed:
                        self.index, self.waiter = index, strands[index].waiter
                        del strands[index]
                        return answer
                    denials.append((time_to_fit(answer), index, answer, strands[index].waiter))
                except (CostTooLarge, Deadlock) as error:
                    errors.append(error)
                left.remove(index)
                strands.pop(index).end()
        finally:
            for strand in strands.values():
                strand.end()
        if not denials:
            raise errors[0]
        _, self.index, answer, self.waiter = min(denials)
        return answer


def time_to_fit(denial: Answer) -> float:
    """By which denials are compared. An outage says nothing of that, so comes last."""
    return math.inf if isinstance(denial, Unanswered) else denial.wait


def _first_due(strands: dict[int, Strand], now: int) -> int | None:
    due = (i for i, s in strands.items() if s.is_woken or (s.until is not None and s.until <= now))
    return min(due, default=None)
