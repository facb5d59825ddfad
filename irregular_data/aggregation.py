"""Neighbour aggregation: each subject receives the weighted mean of its sources' events, as that changes in time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from irregular_data.graph import Graph
from irregular_data.ragged import offsets_of
from solvers.compiling import compiled

CANCELLED = 1e-9  # A running sum this much smaller than its last change is round-off.


class Rows(NamedTuple):
    """Events, each with the position of the subject that owns it."""

    owner: Int[np.ndarray, " rows"]
    time: Float[np.ndarray, " rows"]
    variable: Int[np.ndarray, " rows"]
    value: Float[np.ndarray, " rows"]

    @classmethod
    def merged(cls, *parts: "Rows") -> "Rows":
        """In order of owner and time. Ties keep the order given."""
        owner, time, variable, value = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((time, owner))
        return cls(owner[order], time[order], variable[order].astype(np.int16), value[order])

    def offsets(self, subjects: int) -> Int[np.ndarray, " subjects+1"]:
        return offsets_of(np.bincount(self.owner, minlength=subjects))


def aggregate(
    graph: Graph,
    sent: Rows,
    holds: Bool[np.ndarray, " variables"],
    start: Float[np.ndarray, " subjects"],
    end: Float[np.ndarray, " subjects"],
) -> Rows:
    """What each subject receives from its start to its end. The work is one step per edge and event sent along it.

    A variable that `holds` is a level, which is 0 until it is first sent. The others are pulses.
    """
    edges = (offsets_of(np.bincount(graph.target, minlength=len(start))), graph.pair, graph.source, graph.weight)
    events = (sent.offsets(len(start)), sent.time, sent.variable, sent.value)
    return Rows(*_aggregate(edges, graph.time, events, holds, np.array(start, float), np.array(end, float)))


@compiled
def _aggregate(
    edges: tuple[np.ndarray, ...],
    edge_time: np.ndarray,
    events: tuple[np.ndarray, ...],
    holds: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    bounds, pair, source, weight = edges
    offsets, time, variable, value = events
    owners, times, variables, values = [0][:0], [0.0][:0], [0][:0], [0.0][:0]
    for target in range(len(start)):
        first, last = bounds[target], bounds[target + 1]
        if first == last:
            continue
        # Changes of weight are listed first, so that they act before the events of their own time.
        arrivals = [(edge_time[row], -1, row) for row in range(first, last)]
        for row in range(first, last):
            if row == first or pair[row] != pair[row - 1]:
                for event in range(offsets[source[row]], offsets[source[row] + 1]):
                    arrivals.append((time[event], event, row))
        order = np.argsort(np.array([arrival[0] for arrival in arrivals]), kind="mergesort")
        weights = np.zeros(pair[last - 1] - pair[first] + 1)
        levels, sums, shown = np.zeros((len(weights), len(holds))), np.zeros(len(holds)), np.zeros(len(holds))
        total = 0.0
        for rank in range(len(order)):
            when, event, row = arrivals[order[rank]]
            edge, now = pair[row] - pair[first], max(when, start[target])
            if now > end[target]:
                break
            if event < 0:
                change, weights[edge] = weight[row] - weights[edge], weight[row]
                total = _add(total, change)
                for column in range(len(holds)):
                    sums[column] = _add(sums[column], change * levels[edge, column])
            elif holds[variable[event]]:
                column = variable[event]
                sums[column] = _add(sums[column], weights[edge] * (value[event] - levels[edge, column]))
                levels[edge, column] = value[event]
            elif when == now:
                sums[variable[event]] += weights[edge] * value[event]
            if rank + 1 < len(order) and arrivals[order[rank + 1]][0] <= now:
                continue
            for column in range(len(holds)):
                mean = sums[column] / total if total > 0 else 0.0
                if mean != shown[column]:
                    owners.append(target)
                    times.append(now)
                    variables.append(column)
                    values.append(mean)
                if holds[column]:
                    shown[column] = mean
                else:
                    sums[column] = 0.0
    return np.array(owners), np.array(times), np.array(variables), np.array(values)


@compiled
def _add(total: float, change: float) -> float:
    return 0.0 if total + change <= CANCELLED * abs(change) else total + change
