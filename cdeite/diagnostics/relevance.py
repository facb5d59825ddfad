"""Which variables predict treatments or outcomes, by forward selection on each (Belloni and others, 2014).

A variable that predicts treatment is kept however little it says of the next outcome, and however seldom it is
measured. Leaving it out could confound every effect.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.likelihoods.instants import Instants, treatments
from cdeite.models.associations import (
    SUMMARIES,
    Observations,
    baseline_at_knots,
    critical_z,
    residuals,
    summaries_at_knots,
    z_scores,
)
from cdeite.models.data import Positions, TrainingData, chunks
from cdeite.models.state import concatenate, take
from cdeite.recurrences import LATEST_LIMIT
from irregular_data.alignment import UNMEASURED
from irregular_data.layout import Layout
from solvers.control import Control

SAMPLE_EVENTS, MOST_ROWS, MOST_CELLS = 600_000, 30_000, 20_000_000
FALSE_ALARMS = 0.2  # An idle variable that is kept costs little.
AMPLE = 12  # Readings. A cohort with no more than this keeps all, and one with more adds only predictors of treatment.
MOST_ROUNDS = 40


@dataclass(frozen=True)
class Relevance:
    """Each measured variable's strongest z-score, given those that were selected before it. The outcomes come first."""

    layout: Layout
    scores: Float[np.ndarray, "2 variables"]  # For predicting treatments, and outcomes.

    @classmethod
    def fit(cls, data: TrainingData) -> "Relevance":
        variable = variable_of_readings(data.layout)
        treated, *measured = designs(data, data.thinned(np.union1d(data.train, data.validation), SAMPLE_EVENTS))
        scores = [_select(design, variable, data.layout.outcomes) for design in (treated, *measured)]
        return cls(data.layout, np.stack([scores[0], np.max(scores[1:] or [0 * scores[0]], 0)]))

    @property
    def is_significant(self) -> np.ndarray:
        return self.scores > _threshold(self.layout.readings)

    @property
    def ranked(self) -> list[int]:
        """The variables to model closely: the outcomes, what predicts treatment, and then what predicts them."""
        (drives, predicts), widths = self.is_significant, np.bincount(variable_of_readings(self.layout))
        is_outcome = np.arange(len(widths)) < self.layout.outcomes
        order = np.lexsort((-np.nan_to_num(self.scores).max(0) * ~is_outcome, ~(drives | is_outcome), ~is_outcome))
        order = order[(is_outcome | drives | predicts | (widths.sum() <= AMPLE))[order]]
        return order[(is_outcome | drives)[order] | (widths[order].cumsum() <= AMPLE)].tolist()

    @property
    def columns(self) -> list[int]:
        """The readings of `ranked`. A category's first level follows from its others, so it is left out."""
        slots = self.layout.slots
        return [slot.column for variable in self.ranked for slot in slots if slot.variable == variable and slot.level]

    def table(self) -> pd.DataFrame:
        variables, drives = self.layout.scaling.variables[: self.scores.shape[1]], self.is_significant[0]
        columns = {
            "role": [variable.role for variable in variables],
            "treatment_z": self.scores[0],
            "outcome_z": self.scores[1],
            "drives_treatment": drives,
            "selected": np.isin(np.arange(len(variables)), self.ranked),
        }
        table = pd.DataFrame(columns, pd.Index([variable.name for variable in variables], name="variable"))
        return table.iloc[[*self.ranked, *np.flatnonzero(~table["selected"])]].drop(UNMEASURED, errors="ignore")


def designs(data: TrainingData, subjects: Positions) -> list[Observations]:
    """A sample of the moments at which treatment could change, and then of each outcome's readings."""
    width, random = SUMMARIES * data.layout.readings, np.random.default_rng(data.seed)
    share, parts = min(MOST_ROWS, MOST_CELLS // width) / len(subjects), []
    for some in chunks(data.cohort.counts[subjects] * width, MOST_CELLS):
        control, own = data.select(subjects[some]), []
        lane = control.knot_lane.numpy()
        known = torch.from_numpy(data.persons[subjects[some]][lane]), baseline_at_knots(control, data.horizon)
        summaries = summaries_at_knots(control)
        for knots, targets in (decisions(data.layout, control), *_readings(data.layout, control)):
            kept = random.permutation(len(knots))[: round(share * len(some))]
            own.append(Observations(*take((*known, summaries), knots[kept]), targets[kept]))
        parts.append(own)
    return [concatenate(each) for each in zip(*parts, strict=True)]


def decisions(layout: Layout, control: Control) -> tuple[Int[Tensor, " rows"], Float[Tensor, "rows 2*treatments"]]:
    """The knots at which treatment could change. For each treatment, its level after each, and whether it changed."""
    instants = Instants(control)
    happened, level, _, is_trial = treatments(layout, instants)
    return instants.decision[is_trial], torch.cat([level.clamp(max=LATEST_LIMIT), happened], 1)[is_trial]


def _readings(layout: Layout, control: Control) -> list[tuple[Int[Tensor, " rows"], Float[Tensor, "rows 1"]]]:
    """For each outcome, the knot before each of its readings, and their values."""
    readings, values = control.readings, control.readings.value.clamp(-LATEST_LIMIT, LATEST_LIMIT)
    own = (readings.channel == outcome for outcome in range(layout.outcomes))
    return [(control.previous[readings.step[one]], values[one, None]) for one in own]


def _select(
    design: Observations, variable: Int[np.ndarray, " readings"], outcomes: int
) -> Float[np.ndarray, " variables"]:
    scores, owner = np.zeros(variable.max() + 1), variable.repeat(SUMMARIES)
    table, is_open = torch.cat([design.summaries.flatten(1), design.targets], 1), np.ones(len(scores), bool)
    given = design.baseline
    for turn in range(min(outcomes + MOST_ROUNDS, len(scores)) * bool(design.targets.numel())):
        table = residuals(table, given)
        each = z_scores(design.person, table[:, : len(owner)], table[:, len(owner) :]).abs().amax(1).numpy()
        scores[is_open] = np.maximum.reduceat(each, owner.searchsorted(np.arange(len(scores))))[is_open]
        best = turn if turn < outcomes else np.where(is_open, scores, -1).argmax()
        if turn >= outcomes and not scores[best] > _threshold(len(variable)):
            break
        given, is_open[best] = table[:, np.flatnonzero(owner == best)], False
    return scores


def _threshold(readings: int) -> float:
    return critical_z(2 * SUMMARIES * max(readings, AMPLE), FALSE_ALARMS)


def variable_of_readings(layout: Layout) -> Int[np.ndarray, " readings"]:
    return np.array([slot.variable for slot in layout.slots[: layout.readings]])
