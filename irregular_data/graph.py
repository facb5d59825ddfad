"""Who affects whom: directed, weighted edges between a cohort's subjects, fixed or changing in time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

BLOCKS = 40  # A block holds at most one subject in this many, unless one person has more.


class Graph(NamedTuple):
    """Rows sorted by target, source and time. A source affects its target, and both are positions in the cohort."""

    source: Int[np.ndarray, " rows"]
    target: Int[np.ndarray, " rows"]
    weight: Float[np.ndarray, " rows"]
    time: Float[np.ndarray, " rows"]  # A weight holds from then until its pair's next row. Minus infinity is always.

    @classmethod
    def sorted(cls, source: np.ndarray, target: np.ndarray, weight: np.ndarray, time: np.ndarray) -> Graph:
        graph = cls(source.astype(np.int64), target.astype(np.int64), weight.astype(float), time.astype(float))
        return graph.rows(np.lexsort((time, source, target)))

    @property
    def evolves(self) -> bool:
        return bool(np.isfinite(self.time).any())

    @property
    def pair(self) -> Int[np.ndarray, " rows"]:
        """A rising number for each row's source and target."""
        return np.cumsum((np.diff(self.source, prepend=-1) != 0) | (np.diff(self.target, prepend=-1) != 0)) - 1

    def rows(self, chosen: Int[np.ndarray, " kept"] | Bool[np.ndarray, " rows"]) -> Graph:
        return Graph(*(part[chosen] for part in self))

    def among(self, positions: Int[np.ndarray, " kept"], subjects: int) -> Graph:
        """The edges between the subjects at these rising positions, renumbered."""
        place = np.full(subjects, -1)
        place[positions] = np.arange(len(positions))
        moved = self._replace(source=place[self.source], target=place[self.target])
        return moved.rows((moved.source >= 0) & (moved.target >= 0))

    def at(self, times: Float[np.ndarray, " subjects"]) -> Graph:
        """The edges in force at each target's time, as a fixed graph."""
        known = self.rows(self.time <= times[self.target])
        latest = known.rows((np.diff(known.pair, append=-1) != 0) & (known.weight > 0))
        return latest._replace(time=np.full(len(latest.time), -np.inf))

    def averaging(self, subjects: int) -> csr_array:
        """For a fixed graph, the matrix that takes each subject's weighted mean over its sources, or 0 with none."""
        totals = np.bincount(self.target, self.weight, subjects)
        return csr_array((self.weight / totals[self.target], (self.target, self.source)), (subjects, subjects))

    def components(self, subjects: int) -> Int[np.ndarray, " subjects"]:
        return np.asarray(connected_components(self._links(np.arange(subjects)), directed=False)[1])

    def blocks(self, persons: Int[np.ndarray, " subjects"]) -> Int[np.ndarray, " subjects"]:
        """Patches of the graph, grown breadth first from one person after another. A small component stays whole."""
        links, sizes = self._links(persons), np.bincount(persons)
        block, most = np.full(len(sizes), -1), max(len(persons) // BLOCKS, 1)
        number = filled = 0
        for first in range(len(sizes)):
            if block[first] >= 0:
                continue
            if 2 * filled >= most:  # Otherwise the block is a scrap between earlier ones, and goes on here.
                number, filled = number + 1, 0
            queue, room = [first], most
            for person in queue:
                if block[person] < 0 and room > 0:
                    block[person], filled, room = number, filled + sizes[person], room - sizes[person]
                    queue += links.indices[links.indptr[person] : links.indptr[person + 1]].tolist()
        return block[persons]

    def _links(self, groups: Int[np.ndarray, " subjects"]) -> csr_array:
        """Which groups an edge has ever joined, either way."""
        real, size = self.rows(self.weight > 0), groups.max(initial=-1) + 1
        links = csr_array((real.weight, (groups[real.source], groups[real.target])), (size, size))
        return links + links.T
