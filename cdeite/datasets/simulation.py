"""What every simulator returns: a cohort, and the truth behind it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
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
Oracle = Callable[[Decision, Sequence[Treatments], After], Iterable[Answer]]  # An answer for each plan.


class AdaptiveOracle(Protocol):
    """An oracle for what has no closed form: plans that react to later measurements, and events."""

    @property
    def events(self) -> list[str]: ...

    def __call__(self, decision: Decision, plans: Plans, after: After) -> xr.Dataset: ...


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """A simulated cohort with its oracle. Subjects are numbered from 0, and their records start at time 0.

    Every simulator in `cdeite.datasets` returns one.

    Attributes:
        cohort: The records.
        horizon: A horizon that suits them, in their time unit.
        plans: Named plans within the data's support. "none" gives no treatment.
        at: A decision time for each subject still followed then, chosen without looking ahead.
        propensity: The true treatment process, with a row per subject, variable and stretch of time (start, stop].
            Its `value` is what was given at `stop`, NaN if nothing was.
        intensity: The true rate of measurements, laid out in the same way.
        oracle: What `predict` calls for plans that are fixed in advance.
        adaptive: What it calls for rules, usual care and events, if the simulator has them.

    Example:
        >>> simulation = cdeite.datasets.feedback(20)
        >>> simulation.horizon, list(simulation.plans)
        (4.0, ['none', 'once', 'twice', 'thrice'])
    """

    cohort: Cohort
    horizon: float
    plans: dict[str, Plan]
    at: dict[int, float]
    propensity: pd.DataFrame
    intensity: pd.DataFrame
    oracle: Oracle
    adaptive: AdaptiveOracle | None = None

    def __repr__(self) -> str:
        size = f"{len(self.cohort):,} subjects, {len(self.cohort.time):,} events"
        return f"Simulation({size}, horizon={self.horizon:g}, plans={list(self.plans)})"

    @property
    def events(self) -> pd.DataFrame:
        """The cohort as a table for `read_events`. Static features are the rows with no time."""
        cohort = self.cohort
        timed = replace(cohort, static=cohort.static[[]], reported=None, person=None).to_frame()
        static = cohort.static.astype(object).assign(subject=cohort.subjects).melt("subject")
        return pd.concat([timed, static], ignore_index=True).infer_objects()

    def split(self, fraction: float, seed: int = 0) -> tuple["Simulation", "Simulation"]:
        """Divide the persons at random, as for training and testing. Subjects keep their numbers and their truth.

        Args:
            fraction: The share of the persons in the first part.
            seed: Draws the division.

        Returns:
            The first part, and the rest.

        Example:
            >>> train, test = cdeite.datasets.feedback(20).split(0.75)
            >>> len(train.cohort), len(test.cohort)
            (15, 5)
        """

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
        """The true outcomes under each plan, laid out as a model's forecast. They go on past the end of a record.

        Args:
            at: The decision time, or a mapping from subject to time. By default, each subject's last event.
            after: One or more times since the decision. They may pass `horizon`.
            plans: Names for plans, or for mappings from subject to plan. By default, `self.plans`.

        Returns:
            `mean` and `draw`, over `subject, plan, after, outcome`. `mean` is the expected outcome, given what the
            simulator's docstring says. `draw` is one future measurement, with the same noise under every plan.
            Rules, usual care and events add `dose`, and events `incidence`, `event_free` and `event_free_time`.

        Example:
            >>> simulation = cdeite.datasets.feedback(20)
            >>> simulation.predict(at=8, after=[1, 4])["mean"].shape
            (20, 4, 2, 1)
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
        if self.adaptive and (self.adaptive.events or any(map(is_adaptive, plans.values()))):
            answers = [self.adaptive(decision, plan, times).expand_dims(plan=[name]) for name, plan in plans.items()]
            return xr.concat(answers, "plan").transpose("subject", "plan", "after", ...)
        courses = [decision.treatments(plan, times.max()) for plan in plans.values()]
        mean, draw = np.stack([*self.oracle(decision, courses, times)], axis=2)
        coords = {
            "subject": decision.cohort.subjects,
            "plan": list(plans),
            "after": times,
            "outcome": self.cohort.names("outcome"),
        }
        return xr.Dataset({"mean": (list(coords), mean), "draw": (list(coords), draw)}, coords)

    def effect(self, plan: Plans, *, versus: Plans, at: Any = None, after: Any) -> xr.Dataset:
        """The true effect of one plan against another.

        Args:
            plan: A plan, or a mapping from subject to plan.
            versus: The plan to compare it with.
            at, after: As in `predict`.

        Returns:
            `predict` under `plan` minus `predict` under `versus`, over `subject, after, outcome`.

        Example:
            >>> simulation = cdeite.datasets.feedback(20)
            >>> effect = simulation.effect(Plan().bolus("dose", 1), versus=Plan(), at=8, after=2)
            >>> round(float(effect["mean"].mean()), 2)
            -0.26
        """
        both = self.predict(at=at, after=after, plans={"plan": plan, "versus": versus})
        return both.sel(plan="plan", drop=True) - both.sel(plan="versus", drop=True)

    def log_likelihood(self, subject: ArrayLike, start: ArrayLike, stop: ArrayLike) -> Float[np.ndarray, "..."]:
        """The true log density of the treatment times and doses in [start, stop).

        Args:
            subject: One or more subjects.
            start, stop: The ends of each window.

        Returns:
            An array of the arguments' broadcast shape. Its negative is the log of the unstabilised
            inverse-propensity weight.

        Example:
            >>> cdeite.datasets.feedback(20).log_likelihood([0, 1, 2], 4, 8).shape
            (3,)
        """
        return self._window("", subject, start, stop)

    def log_weight(self, subject: ArrayLike, start: ArrayLike, stop: ArrayLike) -> Float[np.ndarray, "..."]:
        """The log of the true stabilised weight over [start, stop). The weights have mean 1.

        The numerator is the same simulator's policy at `confounding=0`, which reads past treatments only.

        Args:
            subject: One or more subjects.
            start, stop: The ends of each window.

        Returns:
            An array of the arguments' broadcast shape.

        Example:
            >>> cdeite.datasets.feedback(20, confounding=0).log_weight([0, 1], 4, 8)
            array([0., 0.])
        """
        return self._window("reference_", subject, start, stop) - self._window("", subject, start, stop)

    def intensity_at(
        self, subject: ArrayLike, time: ArrayLike, variable: str | None = None
    ) -> Float[np.ndarray, "..."]:
        """The true rate at which a variable is measured, just before a time.

        Args:
            subject: One or more subjects.
            time: One or more times.
            variable: An outcome or a covariate. By default, the first outcome.

        Returns:
            Expected measurements per unit time, in the broadcast shape of `subject` and `time`. 0 outside follow-up.

        Example:
            >>> cdeite.datasets.feedback(20).intensity_at(0, [5, 100])
            array([2., 0.])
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
        """The log likelihood under the policy whose columns in `propensity` start with `prefix`."""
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


def generator(subjects: int, seed: int, **options: float) -> np.random.Generator:
    """Check a simulator's arguments, and seed its generator."""
    require_whole(1, subjects=subjects)
    require_whole(0, seed=seed)
    for name, option in options.items():
        if not isinstance(option, Real) or not 0 <= float(option) < math.inf:
            raise DataError(f"{name}={option!r} must be a finite number of at least 0.")
    return np.random.default_rng(seed)


def common_noise(seed: int, decision: Decision, after: After, width: int) -> Float[np.ndarray, "subjects after width"]:
    """Common random numbers: standard normals set by the seed, the subject and the time, whatever else is asked."""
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
