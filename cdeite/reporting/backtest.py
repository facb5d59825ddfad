"""Forecasts from past decision times, set beside the measurements that followed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from cdeite import simple_forecasts
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from irregular_data.errors import DataError
from irregular_data.plan import Plan

GRID = 24  # Forecasts are made at this many steps, and interpolated to each measurement's own time.

Times = dict[Any, Any]


@dataclass(frozen=True, eq=False)
class Backtest:
    """Each subject is asked about up to `rounds` times, at measurements spread over its record."""

    model: Any
    cohort: Cohort
    windows: Float[np.ndarray, "windows 2"]  # Of time since the decision. Each has one target: the nearest its middle.
    rounds: int

    @cached_property
    def times(self) -> list[Times]:
        """An `at` for each round."""
        cohort, random = self.cohort, np.random.default_rng(0)
        record = cohort.where(cohort.variable < len(cohort.names("outcome")))
        record = record.take(np.flatnonzero(record.counts > 1))
        if not len(record):
            raise DataError("No subject has two measurements of an outcome, so no forecast can be checked.")
        # A random order, so that any one round mixes early and late decisions.
        strata = random.permuted(np.tile(np.arange(self.rounds), (len(record), 1)), axis=1).T
        shares = (strata + random.random(strata.shape)) / self.rounds
        at = record.time[record.offsets[:-1] + (shares * (record.counts - 1)).astype(int)]
        result = []
        for index, row in enumerate(at):
            new = (row != at[:index]).all(0)
            result.append(dict(zip(record.subjects[new].tolist(), pd.Index(cohort.clock.shown(row[new])), strict=True)))
        return [times for times in result if times]

    @cached_property
    def decisions(self) -> list[Decision]:
        return [Decision.of(self.cohort, at) for at in self.times]

    @cached_property
    def targets(self) -> pd.DataFrame:
        """The measurements to forecast: `round`, `subject`, `outcome`, `window`, `after`, `value` and `side`."""
        parts, outcomes = [], np.array(self.cohort.names("outcome"), object)
        for index, decision in enumerate(self.decisions):
            cohort, owner = decision.cohort, decision.cohort.owner
            after = cohort.time - decision.at[owner]
            # The simple forecasts need a value to start from, and every method gets the same targets.
            usable = (cohort.variable < len(outcomes)) & np.isfinite(decision.latest[owner, cohort.variable])
            for window, (low, high) in enumerate(self.windows):
                rows = np.flatnonzero(usable & (after > low) & (after <= high))
                rows = rows[np.abs(after[rows] - (low + high) / 2).argsort(kind="stable")]
                columns = {"subject": cohort.subjects[owner[rows]], "outcome": outcomes[cohort.variable[rows]]}
                part = pd.DataFrame(
                    columns | {"after": after[rows], "value": cohort.value[rows], "side": cohort.sides[rows]}
                )
                parts.append(part.drop_duplicates(list(columns)).assign(round=index, window=window))
        return pd.concat(parts, ignore_index=True)

    def forecast(self, plan: Plan, level: float = 0.9) -> pd.DataFrame:
        """The targets with the model's `mean`, `lower`, `upper`, `support`, `flagged` and `reason` under `plan`."""
        grid, parts = np.linspace(0, self.windows.max(), GRID + 1), []
        for index, at in enumerate(self.times):
            rows = self.targets[self.targets["round"] == index]
            result = self.model.predict(self.cohort, at=at, after=grid, plans={"plan": plan}, level=level)
            result = result.isel(plan=0).transpose("subject", "outcome", "after")
            place = tuple(result.indexes[name].get_indexer(rows[name]) for name in ("subject", "outcome"))
            step = np.minimum((rows["after"].to_numpy() / grid[1]).astype(int), GRID - 1)
            share = rows["after"].to_numpy() / grid[1] - step
            columns = {name: result[name].values[*place, step] for name in ("support", "flagged", "reason")}
            for name in ("mean", "lower", "upper"):
                values = result[name].values
                columns[name] = _as_shown((1 - share) * values[*place, step] + share * values[*place, step + 1], rows)
            parts.append(rows.assign(**columns))
        return pd.concat(parts)

    def references(self, tuning: Cohort) -> pd.DataFrame:
        """Simple forecasts of each target: `last value`, and `smoothed value` as tuned on `tuning`."""
        table = pd.DataFrame(np.nan, self.targets.index, ["last value", "smoothed value"])
        for outcome, own in self.targets.groupby("outcome"):
            constant = simple_forecasts.best_time_constant(tuning, outcome, self.windows.max())
            for index, rows in own.groupby("round"):
                last = simple_forecasts.last_value(self.cohort, outcome, self.times[index])
                smooth = simple_forecasts.smoothed(self.cohort, outcome, constant, self.times[index])
                table.loc[rows.index] = np.column_stack([last.loc[rows["subject"]], smooth.loc[rows["subject"]]])
        return table.apply(_as_shown, targets=self.targets)


def _as_shown(forecast: Any, targets: pd.DataFrame) -> np.ndarray:
    """A forecast beyond a censored target's limit agrees with it, so it is scored as the limit."""
    limit = targets["value"].to_numpy()
    return np.where(targets["side"].to_numpy() * (forecast - limit) > 0, limit, forecast)


def rms(errors: Any) -> float:
    """A failed forecast makes this NaN, where pandas would leave it out."""
    return float(np.sqrt(np.mean(np.square(np.asarray(errors, float)))))
