"""Collect a simulator's events and true intensities as it runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from cdeite.datasets.policy import DosingPolicy, FixedDose, Values
from cdeite.datasets.simulation import Oracle, Simulation
from irregular_data.clock import Clock
from irregular_data.cohort import Cohort, offsets_of
from irregular_data.plan import Plan
from irregular_data.variables import Variable

Subjects = Int[np.ndarray, " rows"]
Times = Values | float


class RowBuffer:
    """A table whose rows are added a batch at a time."""

    def __init__(self) -> None:
        self.batches: list[dict[str, Any]] = []

    def add(self, **columns: Any) -> None:
        self.batches.append(dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True)))

    def by_subject(self, time: str) -> dict[str, np.ndarray]:
        """The columns, sorted by subject, then by the column `time`, and then by variable."""
        columns = {name: np.concatenate([batch[name] for batch in self.batches]) for name in self.batches[0]}
        order = np.lexsort((columns["variable"], columns[time], columns["subject"]))
        return {name: column[order] for name, column in columns.items()}


class Recorder:
    """Builds a `Simulation`. A `variable` is a position in `variables`, and a NaN `value` is no event."""

    def __init__(self, variables: tuple[Variable, ...], time_unit: str) -> None:
        self.variables, self.clock = variables, Clock(time_unit)
        self.events, self.propensity, self.intensity = RowBuffer(), RowBuffer(), RowBuffer()
        self.endings: list[tuple[Subjects, Values, str]] = []

    def leave(self, subject: Subjects, time: Values, reason: str) -> None:
        self.endings.append((subject, time, reason))

    def measure(
        self, subject: Subjects, start: Times, stop: Times, variable: int, value: Values, intensity: Times
    ) -> None:
        """A stretch of constant observation intensity, and what was measured at its end."""
        self._add_events(subject, stop, variable, value)
        self.intensity.add(subject=subject, variable=variable, start=start, stop=stop, intensity=intensity, value=value)

    def treat(
        self,
        subject: Subjects,
        start: Times | None,
        stop: Times,
        variable: int,
        value: Values,
        policy: DosingPolicy,
        reference: DosingPolicy,
    ) -> None:
        """A stretch of constant treatment intensity, or with no `start` a decision point, and what was given."""
        self._add_events(subject, stop, variable, value)
        point = start is None
        self.propensity.add(
            subject=subject,
            variable=variable,
            start=stop if point else start,
            stop=stop,
            intensity=0.0 if point else policy.propensity,
            probability=policy.propensity if point else np.nan,
            value=value,
            log_density=policy.log_density(value, point),
            reference_intensity=0.0 if point else reference.propensity,
            reference_log_density=reference.log_density(value, point),
        )

    def decide(
        self,
        rng: np.random.Generator,
        subject: Subjects,
        time: float,
        variable: int,
        probability: Values,
        amount: float = 1.0,
        reference: Values | float = 0.5,
    ) -> Values:
        """Give `amount` with this probability (`reference` without confounding). Returns the doses, 0 for none."""
        policy = DosingPolicy(probability, FixedDose(amount))
        dose = policy.decide(rng, len(subject))
        self.treat(subject, None, time, variable, dose, policy, DosingPolicy(reference, policy.dose))
        return np.nan_to_num(dose)

    def finish(
        self, static: Mapping[str, Any], end: Values, at: Times, horizon: float, plans: dict[str, Plan], oracle: Oracle
    ) -> Simulation:
        """Follow-up runs from 0 to `end` or an event. The cohort declares every variable and category."""
        end, reasons = end.astype(float), np.full(len(end), None)
        for subject, time, reason in self.endings:
            end[subject], reasons[subject] = time, reason
        events, subjects = self.events.by_subject("time"), np.arange(len(end))
        offsets = offsets_of(np.bincount(events["subject"], minlength=len(end)))
        cohort = Cohort(
            subjects=subjects,
            variables=self.variables,
            clock=self.clock,
            offsets=offsets,
            time=events["time"].astype(float),
            variable=events["variable"].astype(np.int16),
            value=events["value"],
            static=pd.DataFrame(static, index=pd.RangeIndex(len(end))),
            last=events["time"][offsets[1:] - 1].astype(float),
            followed=pd.DataFrame({"start": 0.0, "stop": end, "reason": pd.Series(reasons, dtype=object)}),
        )
        decisions = pd.Series(at, subjects, float)[at < end].to_dict()
        propensity, intensity = self._frame(self.propensity), self._frame(self.intensity)
        intensity = intensity[intensity["stop"] > 0].reset_index(drop=True)  # Everyone is measured at time 0.
        return Simulation(cohort, horizon, dict(plans), decisions, propensity, intensity, oracle)

    def _add_events(self, subject: Subjects, time: Times, variable: int, value: Values) -> None:
        seen = ~np.isnan(value)
        self.events.add(
            subject=subject[seen], time=np.broadcast_to(time, seen.shape)[seen], variable=variable, value=value[seen]
        )

    def _frame(self, table: RowBuffer) -> pd.DataFrame:
        columns, names = table.by_subject("stop"), [variable.name for variable in self.variables]
        return pd.DataFrame(columns | {"variable": pd.Categorical.from_codes(columns["variable"], names)}, copy=False)
