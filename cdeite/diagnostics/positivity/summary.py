"""All that the flags need from a history, in a few numbers per subject."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from cdeite.diagnostics.positivity.exposure import Drugs, Exposure
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from irregular_data.last_values import last_values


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
        latest, when = last_values(cohort, owner, time)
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
