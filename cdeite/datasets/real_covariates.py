"""A real cohort's measurements, on a clock that starts with each record and on the grid that a simulator reads."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from irregular_data.clock import SECONDS, Clock
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, require_known
from irregular_data.scaling import Scale
from irregular_data.variables import Variable

DRIVERS = 6
EXTREME = 3.0  # Standard deviations. An artefact counts as no more than this.


def as_covariates(cohort: Cohort, taken: Sequence[str]) -> Cohort:
    """Every measurement as a covariate, with no treatments. `last` becomes the length of follow-up.

    A name in `taken` gets the prefix "real_".
    """
    owner, start = cohort.owner, cohort.starts
    per_unit = SECONDS[cohort.time_unit] * 1e3

    def since(time: np.ndarray, origin: np.ndarray) -> np.ndarray:
        # Times since 1970 carry round-off, which their differences need not keep.
        return np.round((time - origin) * per_unit) / per_unit if cohort.clock.dated else time - origin

    used = {*taken, *cohort.static, *(variable.name for variable in cohort.variables)}

    def free(name: str) -> str:
        clashes = name in taken
        while clashes:
            clashes = (name := f"real_{name}") in used
        return name

    return replace(
        cohort,
        variables=tuple(
            Variable(free(one.name), "covariate", "category" if one.categories else "auto", one.categories, one.unit)
            for one in cohort.variables
            if one.role != "treatment"
        ),
        clock=Clock(cohort.time_unit),
        time=since(cohort.time, start[owner]),
        reported=None if cohort.reported is None else since(cohort.reported, start[owner]),
        static=cohort.static.rename(columns=free),
        last=np.fmax(since(cohort.ends, start), 0),
        followed=None,
        graph=None,
    ).where(~cohort.is_treatment)


def drivers(real: Cohort, names: Sequence[str] | str | None) -> list[int]:
    """The positions of these covariates, or by default of the most often measured."""
    known = real.names("covariate")
    if names is None:
        counts = np.bincount(real.variable, minlength=len(known))
        return np.argsort(-counts, kind="stable")[: min(DRIVERS, np.count_nonzero(counts))].tolist()
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        require_known("measured variable", name, known)
    return [known.index(name) for name in names]


def usual_gap(real: Cohort, variables: list[int]) -> float:
    """The median time from a measurement of one of these to its next."""
    rows = pd.DataFrame({"subject": real.owner, "variable": real.variable, "time": real.time})
    gaps = rows[rows["variable"].isin(variables)].groupby(["subject", "variable"])["time"].diff()
    if not (gaps > 0).any():
        raise DataError("No subject has a driving covariate measured twice, so there is no usual gap. Give `step`.")
    return float(f"{gaps[gaps > 0].median():.9g}")


def snapped(real: Cohort, step: float) -> Cohort:
    """Times that miss a multiple of `step` only by round-off are put on it, so that the step reads their rows."""

    def snap(time: np.ndarray) -> np.ndarray:
        nearest = step * np.round(time / step)
        return np.where(np.isclose(time, nearest, rtol=0, atol=1e-6 * step), nearest, time)

    reported = None if real.reported is None else snap(real.reported)
    return replace(real, time=snap(real.time), last=snap(real.last), reported=reported)


def known_at(real: Cohort) -> Float[np.ndarray, " events"]:
    return real.time if real.reported is None else real.reported


def carried_forward(
    real: Cohort, variables: list[int], grid: Float[np.ndarray, " steps"]
) -> Float[np.ndarray, "steps subjects variables"]:
    """The standardised value that became known last by each time, and 0 before the first. A category is its code."""
    values, owner, known = np.empty((len(grid), len(real), len(variables))), real.owner, known_at(real)
    for column, variable in enumerate(variables):
        rows = np.flatnonzero(real.variable == variable)
        scale = Scale.of_measurements(real.value[rows], owner[rows], "continuous")
        rows = rows[known[rows].argsort(kind="stable")]
        latest = np.full((len(grid) + 1, len(real)), -1)
        np.maximum.at(latest, (grid.searchsorted(known[rows]), owner[rows]), np.arange(len(rows)))
        scaled = np.append(scale.apply(real.value[rows]).clip(-EXTREME, EXTREME), 0)
        values[..., column] = scaled[np.maximum.accumulate(latest[:-1])]
    return values
