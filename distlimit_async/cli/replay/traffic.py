"""The requests of a log as columns, in order of client and then of time."""

from array import array
from dataclasses import dataclass, field
from heapq import nsmallest

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


@dataclass
class Columns:
    """The requests in the order of their lines. Clients and paths are numbers."""

    times: "array[int]" = field(default_factory=lambda: array("q"))
    clients: "array[int]" = field(default_factory=lambda: array("i"))
    paths: "array[int]" = field(default_factory=lambda: array("i"))
    costs: "array[int]" = field(default_factory=lambda: array("q"))  # empty without --cost


class Traffic:
    """Requests of one client and one instant keep the order of their lines.

    It empties the columns that it is given, one by one, so that no more than one is held twice.
    """

    def __init__(self, columns: Columns, client_names: list[str], path_names: list[str]) -> None:
        self.client_names, self.path_names = client_names, path_names
        order = np.lexsort((columns.times, columns.clients))
        self.requests_of: Numbers = np.bincount(columns.clients)  # by client
        self.starts: Numbers = (
            np.cumsum(self.requests_of) - self.requests_of
        )  # each one's first row
        del columns.clients[:]
        self.times = _moved(columns.times, order)
        self.paths = _moved(columns.paths, order)
        self.costs = _moved(columns.costs, order) if columns.costs else None

    def __len__(self) -> int:
        return len(self.times)

    def rows_of(self, client: int) -> slice:
        start = self.starts.item(client)
        return slice(start, start + self.requests_of.item(client))

    def busiest_paths(self, client: int, count: int) -> list[tuple[str, int]]:
        requests = np.bincount(self.paths[self.rows_of(client)])
        names = self.path_names
        return [(names[path], int(requests[path])) for path in highest(requests, names, count)]


def highest(figures: Numbers, names: list[str], count: int) -> list[int]:
    """The indexes of the highest figures above 0. Ties go by name, whatever the order of lines."""
    least = max(np.sort(figures)[-count:][0], 1)
    indexes = np.flatnonzero(figures >= least).tolist()
    return nsmallest(count, indexes, key=lambda index: (-figures.item(index), names[index]))


def _moved(column: "array[int]", order: Numbers) -> Numbers:
    in_order: Numbers = np.asarray(column)[order]
    del column[:]
    return in_order
