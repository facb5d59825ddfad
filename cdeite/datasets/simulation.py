"""What every simulator returns: a cohort, and the truth behind it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Plans, Treatments, locate
from irregular_data.errors import DataError, require_known
from irregular_data.plan import Plan
from irregular_data.policy import is_adaptive

After = Float[np.ndarray, " after"]
Answer = Float[np.ndarray, "2 subjects after outcomes"]  # The mean, then a draw.
Oracle = Callable[[Decision, Sequence[Treatments], After], list[Answer]]  # An answer for each plan.


class Courses(Protocol):
    @property
    def events(self) -> list[str]: ...

    def __call__(self, decision: Decision, plans: Plans, after: After) -> xr.Dataset: ...


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """A simulated cohort with its oracle. Subjects are numbered from 0, and their records start at time 0.

    `propensity` and `intensity` have a row per subject, variable and stretch of time (start, stop].
    Their `value` is what was given or measured at `stop`, NaN if nothing was.
    """

    cohort: Cohort
    horizon: float
    plans: dict[str, Plan]  # Within the data's support. "none" gives no treatment.
    at: dict[int, float]  # A decision time for each subject still followed then.
    propensity: pd.DataFrame
    intensity: pd.DataFrame
    oracle: Oracle
    courses: Courses | None = None  # An oracle that simulates, for plans that adapt and for events.

    def __repr__(self) -> str:
        size = f"{len(self.cohort):,} subjects, {len(self.cohort.time):,} events"
        return f"Simulation({size}, horizon={self.horizon:g}, plans={list(self.plans)})"

    @property
    def events(self) -> pd.DataFrame:
        """The cohort as a table for `read_events`. Static features are the rows with no time."""
        cohort = self.cohort
        value = cohort.value.astype(object)
        for index, variable in enumerate(cohort.variables):
            if variable.categories:
                rows = cohort.variable == index
                value[rows] = np.array(variable.categories, object)[cohort.value[rows].astype(int)]
        names = np.array([variable.name for variable in cohort.variables])[cohort.variable]
        subject = cohort.subjects[cohort.owner]
        timed = pd.DataFrame({"subject": subject, "time": cohort.time, "variable": names, "value": value})
        static = cohort.static.astype(object).assign(subject=cohort.subjects).melt("subject")
        return pd.concat([timed, static], ignore_index=True).infer_objects()

    def split(self, fraction: float, seed: int = 0) -> tuple["Simulation", "Simulation"]:
        """A random `fraction` of the persons, and the rest, in one world. Subjects keep their numbers."""

        def part(cohort: Cohort) -> Simulation:
            at = {subject: self.at[subject] for subject in cohort.subjects.tolist() if subject in self.at}
            propensity, intensity = (
                table[table["subject"].isin(cohort.subjects)].reset_index(drop=True)
                for table in (self.propensity, self.intensity)
            )
            return replace(self, cohort=cohort, at=at, propensity=propensity, intensity=intensity)

        first, rest = self.cohort.split(fraction, seed)
        return part(first), part(rest)

    def predict(self, *, at: Any = None, after: Any, plans: Mapping[str, Plans] | None = None) -> xr.Dataset:
        """The truth under each plan (by default `self.plans`), laid out as a model's forecast.

        `mean` is the expected outcome, given what the simulator's docstring says. `draw` is one
        future measurement, with the same noise under every plan. Neither stops at the end of a record.
        """
        plans = self.plans if plans is None else plans
        if not isinstance(plans, Mapping) or not plans:
            raise DataError(f"plans must map names to plans, as in {{'none': Plan.stop()}}; got {plans!r:.200}.")
        decision = Decision.of(self.cohort, at)
        if (decision.at < 0).any():
            raise DataError(f"at={decision.at.min():g} is before the records start. Give a time of at least 0.")
        times = np.array([self.cohort.clock.duration(time, "after") for time in (after if np.ndim(after) else [after])])
        if not len(times):
            raise DataError("after is empty. Give at least one time.")
        if self.courses and (self.courses.events or any(map(is_adaptive, plans.values()))):
            answers = [self.courses(decision, plan, times).expand_dims(plan=[name]) for name, plan in plans.items()]
            return xr.concat(answers, "plan").transpose("subject", "plan", "after", ...)
        courses = [decision.treatments(plan, times.max()) for plan in plans.values()]
        mean, draw = np.stack(self.oracle(decision, courses, times), axis=2)
        coords = {
            "subject": decision.cohort.subjects,
            "plan": list(plans),
            "after": times,
            "outcome": self.cohort.names("outcome"),
        }
        return xr.Dataset({"mean": (list(coords), mean), "draw": (list(coords), draw)}, coords)

    def effect(self, plan: Plans, *, versus: Plans, at: Any = None, after: Any) -> xr.Dataset:
        """`predict` under `plan`, minus `predict` under `versus`."""
        both = self.predict(at=at, after=after, plans={"plan": plan, "versus": versus})
        return both.sel(plan="plan", drop=True) - both.sel(plan="versus", drop=True)

    def log_likelihood(self, subject: ArrayLike, start: ArrayLike, stop: ArrayLike) -> Float[np.ndarray, "..."]:
        """The true log density of the treatment times and doses in [start, stop). The arguments broadcast.

        Its negative is the log of the unstabilised inverse-propensity weight.
        """
        return self._window("", subject, start, stop)

    def log_weight(self, subject: ArrayLike, start: ArrayLike, stop: ArrayLike) -> Float[np.ndarray, "..."]:
        """The log of the true stabilised weight over [start, stop). The weights have mean 1.

        The numerator is the same simulator's policy at `confounding=0`, which reads past treatments only.
        """
        return self._window("reference_", subject, start, stop) - self._window("", subject, start, stop)

    def intensity_at(
        self, subject: ArrayLike, time: ArrayLike, variable: str | None = None
    ) -> Float[np.ndarray, "..."]:
        """Expected measurements of `variable` (the first outcome) per unit time, just before `time`.

        It is 0 outside the subject's follow-up. The arguments broadcast.
        """
        variable = self.cohort.names("outcome")[0] if variable is None else variable
        require_known("measured variable", variable, self.cohort.names("outcome") + self.cohort.names("covariate"))
        rows = self.intensity[self.intensity["variable"] == variable]
        if rows.empty and variable in self.cohort.names("covariate"):
            raise DataError(
                f"The times of {variable!r} were not simulated, so have no true rate. Ask for an outcome's."
            )
        row, elapsed = self._find(rows, subject, time)
        return np.where(elapsed > 0, np.append(rows["intensity"], 0)[row], 0)

    def _window(self, prefix: str, subject: ArrayLike, start: ArrayLike, stop: ArrayLike) -> Float[np.ndarray, "..."]:
        if (np.asarray(start) > np.asarray(stop)).any():
            raise DataError("A window stops before it starts. Give start <= stop.")
        total = np.zeros(np.broadcast(subject, start, stop).shape)
        for _, rows in self.propensity.groupby("variable", observed=True):
            hazard = rows[f"{prefix}intensity"].to_numpy()
            before = np.append(0, np.cumsum(rows[f"{prefix}log_density"] - hazard * (rows["stop"] - rows["start"])))
            for sign, time in ((1, stop), (-1, start)):
                row, elapsed = self._find(rows, subject, time)
                total += sign * (before[row] - np.append(hazard, 0)[row] * elapsed)
        return total

    def _find(
        self, rows: pd.DataFrame, subject: ArrayLike, time: ArrayLike
    ) -> tuple[Int[np.ndarray, "..."], Float[np.ndarray, "..."]]:
        """The first row that has not stopped before `time`, and how much of it the subject has been through."""
        locate(self.cohort, np.unique(subject).tolist(), "subject")
        if np.isnan(time).any():
            raise DataError("A time is missing (NaN). Give a number for every subject asked about.")
        subject, time = np.broadcast_arrays(subject, np.nan_to_num(time))  # Infinities become finite.
        # Complex numbers sort by their real part and then their imaginary part, so this needs no loop over subjects.
        row = np.searchsorted(rows["subject"].to_numpy() + 1j * rows["stop"].to_numpy(), subject + 1j * time)
        elapsed = np.maximum(time - np.append(rows["start"], 0)[row], 0)
        return row, np.where(np.append(rows["subject"], -1)[row] == subject, elapsed, 0)


def require_whole(least: int, **numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, Integral) or number < least:
            raise DataError(f"{name}={number!r} must be a whole number of at least {least}.")


def generator(subjects: int, seed: int, **knobs: float) -> np.random.Generator:
    """Check a simulator's arguments, and seed its generator."""
    require_whole(1, subjects=subjects)
    require_whole(0, seed=seed)
    for name, knob in knobs.items():
        if not isinstance(knob, Real) or not 0 <= float(knob) < math.inf:
            raise DataError(f"{name}={knob!r} must be a finite number of at least 0.")
    return np.random.default_rng(seed)


def shocks(seed: int, decision: Decision, after: After, width: int) -> Float[np.ndarray, "subjects after width"]:
    """Standard normal noise that depends on the seed, the subject and the time, not on what else is asked."""
    subjects = decision.cohort.subjects
    generators = [np.random.default_rng([seed, 1, bits]) for bits in after.view(np.uint64).tolist()]
    return np.stack([rng.normal(size=(subjects.max(initial=0) + 1, width))[subjects] for rng in generators], axis=1)


def whole_course(decision: Decision, plan: Treatments) -> pd.DataFrame:
    """The doses in each history and then in its plan, on the table's clock. `row` is a position in `decision`."""
    past = decision.history.where(decision.history.is_treatment)
    row = np.repeat(np.arange(len(decision)), np.diff(plan.offsets))
    return pd.DataFrame(
        {
            "row": np.r_[past.owner, row],
            "time": np.r_[past.time, decision.at[row] + plan.time],
            "variable": np.r_[past.variable, plan.variable],
            "value": np.r_[past.value, plan.value],
        }
    )
