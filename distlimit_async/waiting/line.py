"""A queue in which only the front may act."""

import bisect
import heapq
from collections import Counter, deque
from collections.abc import Hashable

from distlimit_async.waiting.waiter import Waiter

_WIDEST = 64


class Line:
    """Waiters in order of their places. The first `width` are at the front, and are rung on
    getting there. Every operation takes logarithmic time. The room holds the lock.
    """

    def __init__(self) -> None:
        self.places: dict[Waiter, int] = {}
        self.front: list[Waiter] = []
        self._behind: list[tuple[int, Waiter]] = []  # a heap, in which leavers linger
        self._width = 1

    def add(self, waiter: Waiter, place: int) -> None:
        self.places[waiter] = place
        if self.front and place < self.places[self.front[-1]]:  # an early arrival, answered late
            bisect.insort(self.front, waiter, key=self.places.__getitem__)
        else:
            heapq.heappush(self._behind, (place, waiter))
        self._arrange()

    def remove(self, waiter: Waiter) -> None:
        if self.places.pop(waiter, None) is None:
            return
        if waiter in self.front:
            self.front.remove(waiter)
        elif len(self._behind) > 2 * len(self.places):
            self._behind = [entry for entry in self._behind if self._stands(*entry)]
            heapq.heapify(self._behind)
        self._arrange()

    def is_first(self, waiter: Waiter) -> bool:
        return bool(self.front) and self.front[0] is waiter

    def widen(self, by: int) -> None:
        """Let more, or fewer, act at once. It takes effect when somebody next leaves."""
        self._width = max(1, min(self._width + by, _WIDEST))

    def narrow(self) -> None:
        self._width = 1
        self._arrange()

    def _stands(self, place: int, waiter: Waiter) -> bool:
        return self.places.get(waiter) == place

    def _arrange(self) -> None:
        front, behind = self.front, self._behind
        while len(front) > self._width:
            waiter = front.pop()
            heapq.heappush(behind, (self.places[waiter], waiter))
            waiter.bell.ring()
        while behind and len(front) < self._width:
            place, waiter = behind[0]
            if self._stands(place, waiter):
                if front and not waiter.bell.wakes_in_order_with(front[0].bell):
                    return
                front.append(waiter)
                waiter.bell.ring()
            heapq.heappop(behind)


class KeyLine(Line):
    """The waiters of one key, and those of them who are admitted but not yet due."""

    def __init__(self, key: Hashable) -> None:
        super().__init__()
        self.id = key
        self.owed: Counter[str] = Counter()  # the costs not yet admitted, by limit name
        self.admitted: deque[Waiter] = deque()
        self.everyone: set[Waiter] = set()
        self.last_ticket = -1

    def recount(self) -> None:
        """Tell each waiter that has a deadline how much is ahead of it."""
        owed: Counter[str] = Counter()
        for waiter in sorted(self.everyone.difference(self.admitted), key=self.places.__getitem__):
            if waiter.deadline is not None:
                waiter.ahead = +owed
            owed.update({part.limit.name: part.cost for part in waiter.parts})

    def owe(self, waiter: Waiter, sign: int) -> None:
        for part in waiter.parts:
            self.owed[part.limit.name] += sign * part.cost
