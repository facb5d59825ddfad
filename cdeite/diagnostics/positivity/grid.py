"""Where outcomes were only ever measured on a regular grid, nothing tells a model what happens in between."""

import numpy as np
from jaxtyping import Float

from cdeite.diagnostics.positivity.exposure import Drugs
from cdeite.diagnostics.positivity.limits import Arrays
from cdeite.grid import Grid
from irregular_data.cohort import Cohort
from irregular_data.privacy import HANDFUL

REASON = "in training, outcomes were measured only on a regular grid, and this time is off it"
TOLERANCE = 0.05  # Of the grid's spacing.


def learn(cohort: Cohort, drugs: Drugs, horizon: float, began: np.ndarray, ends: np.ndarray) -> Arrays:
    """The spacing in horizons, counted from each record's start, or 0 if there is no grid."""
    gap, rows = drugs.scaling.per_model_time(cohort.time_unit), cohort.variable < len(cohort.names("outcome"))
    owner = cohort.owner[rows]
    irregular = len(np.unique(cohort.persons[owner[Grid(gap).distance(cohort.time[rows] - began[owner]) > TOLERANCE]]))
    return {"grid": np.array([gap / horizon * (irregular < min(HANDFUL, (cohort.persons.max() + 1) / 2))])}


def ratio(limits: Arrays, age: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """`age` is the time since the record's start, in horizons."""
    return Grid(limits["grid"].item()).distance(age) / TOLERANCE
