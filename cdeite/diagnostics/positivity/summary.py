"""All that the flags need from a history, in a few numbers per subject."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from cdeite.diagnostics.positivity.exposure import Drugs, Exposure, columns
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from solvers.compiling import compiled


class Summary(NamedTuple):
    """Times are in horizons."""

    exposure: Exposure
    latest: Float[np.ndarray, "queries variables"]  # In standard units, or a category's code. NaN if never seen.
    elapsed: Float[np.ndarray, " queries"]  # Since the record began.
    silence: Float[np.ndarray, " queries"]  # Since the last measurement, or else since the record began.
    static: Float[np.ndarray, "queries static"]
    unseen: Bool[np.ndarray, "queries features"]  # Static features in a category that training did not keep.

    @classmethod
    def of(cls, decision: Decision, drugs: Drugs, horizon: float) -> Summary:
        return cls.at(decision.history, drugs, horizon, np.arange(len(decision)), decision.at, inclusive=True)

    @classmethod
    def at(
        cls,
        cohort: Cohort,
        drugs: Drugs,
        horizon: float,
        owner: Int[np.ndarray, " queries"],
        time: Float[np.ndarray, " queries"],
        inclusive: bool = False,
    ) -> Summary:
        """Records as they stood at these times. `inclusive` counts the treatments at those very times."""
        scaling = drugs.scaling
        rows = _last_rows(columns(cohort), len(scaling.variables), owner, np.array(time, float))
        latest, when = np.full((2, *rows.shape), np.nan)
        latest[rows >= 0], when[rows >= 0] = cohort.value[rows[rows >= 0]], cohort.time[rows[rows >= 0]]
        for index, scale in enumerate(scaling.scales):
            latest[:, index] = scale.apply(latest[:, index])
        measured = [variable.role != "treatment" for variable in scaling.variables]
        began = np.fmin(cohort.starts[owner], time)
        heard = np.fmax.reduce(np.column_stack([began, when[:, measured]]), 1)

        static = scaling.encode_static(cohort)
        unseen, column = np.zeros((len(cohort), len(scaling.static)), bool), 0
        for index, feature in enumerate(scaling.static):
            if feature.categories and feature.name in cohort.static:
                blank = ~static[:, column : column + feature.width].any(1)
                unseen[:, index] = blank & cohort.static[feature.name].notna().to_numpy() if blank.any() else False
            column += feature.width
        exposure = drugs.expose(cohort, horizon, owner, time, inclusive=inclusive)
        return cls(exposure, latest, (time - began) / horizon, (time - heard) / horizon, static[owner], unseen[owner])


@compiled
def _last_rows(rows: tuple[np.ndarray, ...], variables: int, owner: np.ndarray, when: np.ndarray) -> np.ndarray:
    """Each variable's last row at or before each query, or -1."""
    offsets, time, variable, _ = rows
    result = np.empty((len(owner), variables), np.int64)
    row = 0
    for query in range(len(owner)):
        resume = query > 0 and owner[query] == owner[query - 1] and when[query] >= when[query - 1]
        for index in range(variables):
            result[query, index] = result[query - 1, index] if resume else -1
        row = row if resume else offsets[owner[query]]
        while row < offsets[owner[query] + 1] and time[row] <= when[query]:
            result[query, variable[row]] = row
            row += 1
    return result
