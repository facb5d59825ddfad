"""How much of each treatment a subject is getting, and has had, at any time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from irregular_data.cohort import Cohort
from irregular_data.decision import Treatments
from irregular_data.scaling import Scaling
from irregular_data.variables import RARE
from solvers.compiling import compiled

# An exposure's last axis: the rate or the last bolus; the number of boluses or the time spent on a rate; then a
# fading total for each of MEMORIES. Doses are in typical doses, and times in horizons.
DOSE, USED, TOTALS = 0, 1, 2
MEMORIES = np.array([1 / 16, 1 / 2, 4])
AMOUNT, NEGATIVE = -1, -2  # In place of a category.
SIDES = {"level": [AMOUNT, NEGATIVE]}

Exposure = Float[np.ndarray, "queries drugs measures"]


@dataclass(frozen=True)
class Drugs:
    """A scaling's treatments. Each category of a choice counts as a drug, at a rate of 1 or 0.

    A level counts as two, for what it has above 0 and below.
    """

    scaling: Scaling

    @cached_property
    def _table(self) -> Int[np.ndarray, "2 drugs"]:
        rows = [
            (index, category)
            for index, variable in enumerate(self.scaling.variables)
            if variable.role == "treatment"
            for category in range(len(variable.categories)) or SIDES.get(variable.kind, [AMOUNT])
        ]
        return np.array(rows, np.int64).reshape(-1, 2).T.copy()

    @property
    def variables(self) -> Int[np.ndarray, " drugs"]:
        return self._table[0]

    @cached_property
    def names(self) -> list[str]:
        variables = [(self.scaling.variables[index], category) for index, category in self._table.T.tolist()]
        return [
            f"{one.name} = {one.categories[code]}" if code >= 0 else "negative " * (code == NEGATIVE) + one.name
            for one, code in variables
        ]

    @cached_property
    def holds(self) -> Bool[np.ndarray, " drugs"]:
        return np.array([self.scaling.variables[index].holds for index in self.variables], bool)

    @cached_property
    def pooled(self) -> Bool[np.ndarray, " drugs"]:
        """The pools of rare categories. However large one is, too few got each category in it."""
        return np.array([name.endswith(f" = {RARE}") for name in self.names], bool)

    @cached_property
    def pairs(self) -> Int[np.ndarray, "2 pairs"]:
        """The drugs that could be given together."""
        return np.array(np.nonzero(self.variables[:, None] < self.variables))

    def expose(
        self,
        rows: Cohort | Treatments,
        horizon: float,
        owner: Int[np.ndarray, " queries"],
        time: Float[np.ndarray, " queries"],
        *,
        inclusive: bool = False,
        start: Exposure | None = None,
    ) -> Exposure:
        """The exposure of each `owner` at each `time`: just before it, or with its own rows if `inclusive`.

        `horizon` is in the rows' unit, and `start` is each subject's exposure at time 0. Sorted queries cost one pass.
        """
        first = np.searchsorted(self.variables, np.arange(len(self.scaling.variables) + 1))
        spread = np.array([self.scaling.scales[index].spread for index in self.variables], float)
        start = np.zeros((0, len(spread), TOTALS + len(MEMORIES))) if start is None else start
        drugs = (first, self._table[1], self.holds, spread)
        return _expose(columns(rows), drugs, float(horizon), _plain(owner), _plain(time), _plain(start), inclusive)

    def trace(
        self, cohort: Cohort, horizon: float, ends: Float[np.ndarray, " subjects"]
    ) -> tuple[Int[np.ndarray, " queries"], Float[np.ndarray, " queries"], Exposure]:
        """The owner, time and exposure at each treatment and each record's end. No total peaks anywhere else."""
        given = cohort.is_treatment & (cohort.time <= ends[cohort.owner])
        owner, time = np.append(cohort.owner[given], np.arange(len(cohort))), np.append(cohort.time[given], ends)
        order = np.argsort(owner, kind="stable")
        return owner[order], time[order], self.expose(cohort, horizon, owner[order], time[order], inclusive=True)


def columns(rows: Cohort | Treatments) -> tuple[np.ndarray, ...]:
    """Offsets, times, variables and values, of the one type each that the kernels are compiled for."""
    return tuple(map(_plain, (rows.offsets, rows.time, rows.variable.astype(np.int16, copy=False), rows.value)))


def _plain(array: np.ndarray) -> np.ndarray:
    return np.require(array, requirements=["C", "W"])


@compiled
def _fade(state: np.ndarray, holds: np.ndarray, elapsed: float) -> None:
    for memory in range(len(MEMORIES)):
        kept = np.exp(-elapsed / MEMORIES[memory])
        for drug in range(len(holds)):
            steady = state[drug, DOSE] if holds[drug] else 0.0
            state[drug, TOTALS + memory] = steady + (state[drug, TOTALS + memory] - steady) * kept
    for drug in range(len(holds)):
        if holds[drug] and state[drug, DOSE] > 0:
            state[drug, USED] += elapsed


@compiled
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    # Slice assignment takes Numba seconds to compile.
    for drug in range(source.shape[0]):
        for measure in range(source.shape[1]):
            target[drug, measure] = source[drug, measure]


@compiled
def _expose(
    rows: tuple[np.ndarray, ...],
    drugs: tuple[np.ndarray, ...],
    horizon: float,
    owner: np.ndarray,
    when: np.ndarray,
    start: np.ndarray,
    inclusive: bool,
) -> np.ndarray:
    offsets, time, variable, value = rows
    first, category, holds, spread = drugs
    result = np.empty((len(owner), start.shape[1], start.shape[2]))
    state, blank = np.zeros(start.shape[1:]), np.zeros(start.shape[1:])
    row, now = 0, 0.0
    for query in range(len(owner)):
        subject, until = owner[query], when[query]
        if query == 0 or subject != owner[query - 1] or until < when[query - 1]:
            _copy(start[subject] if len(start) else blank, state)
            row, now = offsets[subject], 0.0 if len(start) else -np.inf
        while row < offsets[subject + 1] and (time[row] < until or (inclusive and time[row] == until)):
            if first[variable[row]] < first[variable[row] + 1]:
                _fade(state, holds, (time[row] - now) / horizon)
                now = time[row]
            for drug in range(first[variable[row]], first[variable[row] + 1]):
                amount = max(-value[row] if category[drug] == NEGATIVE else value[row], 0.0)
                dose = amount / spread[drug] if category[drug] < 0 else 1.0 * (value[row] == category[drug])
                state[drug, DOSE] = dose
                if not holds[drug] and dose > 0:
                    state[drug, USED] += 1
                    for memory in range(len(MEMORIES)):
                        state[drug, TOTALS + memory] += dose
            row += 1
        # Fading a copy keeps each answer the same to the last bit, whatever else is asked.
        _copy(state, result[query])
        _fade(result[query], holds, (until - now) / horizon)
    return result
