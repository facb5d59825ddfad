"""Tests of a fit on held-out persons. If it models each next reading rightly, nothing earlier predicts its errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.diagnostics.relevance import MOST_CELLS, Relevance, decisions, variable_of_readings
from cdeite.likelihoods.gaussian import LOG_SCALES, TAIL, residual
from cdeite.models.associations import (
    SUMMARIES,
    Table,
    baseline_at_knots,
    critical_z,
    fading_totals,
    residuals,
    summaries_at_knots,
    z_scores,
)
from cdeite.models.chart import MEMORIES
from cdeite.models.data import Positions, TrainingData
from cdeite.models.ensemble import Ensemble
from solvers.control import Control

FALSE_ALARMS = 0.025  # For each kind of check, over all outcomes.
# Every model is a little wrong, and a large cohort would show it. Less than this explains 0.25% of the errors.
LEAST_CORRELATION = 0.05
LEAST_ERROR = 0.01  # In the outcome's spread. With no measurement noise, the most trifling fault has some correlation.
UNITS, RIDGE, MOST_EVENTS = 200, 1000.0, 300_000  # Of the model of the errors, and of the records that it learns from.
PASSES = {
    "record": "did not clearly follow anything in the record",
    "doses": "did not clearly follow the unpredicted part of any dose",
    "training": "could not clearly be foretold by a second model",
}


class Check(NamedTuple):
    check: str
    outcome: str
    figure: float  # The largest z-score.
    passed: bool
    meaning: str


class Errors(NamedTuple):
    """A fit's errors in some records, and what was known before each."""

    control: Control
    person: Int[Tensor, " readings"]
    expected: Float[Tensor, "readings 2"]
    errors: Float[Tensor, " readings"]  # In standard deviations.
    baseline: Table  # At each knot, as are the summaries.
    summaries: Float[Tensor, "knots readings summaries"]

    @classmethod
    def of(cls, ensemble: Ensemble, data: TrainingData, subjects: Positions) -> "Errors":
        subjects = data.thinned(subjects, min(MOST_CELLS // (SUMMARIES * data.layout.readings), MOST_EVENTS))
        control = data.select(subjects)
        readings, expected = control.readings, ensemble.predictions(control)
        errors = residual(readings.value, expected[:, 0], expected[:, 1].clamp(*LOG_SCALES).exp(), readings.censored)
        person = torch.from_numpy(data.persons[subjects])[control.lane[readings.step]]
        known = baseline_at_knots(control, data.horizon), summaries_at_knots(control)
        return cls(control, person, expected, errors.nan_to_num(TAIL).clamp(-TAIL, TAIL), *known)

    def known(self, columns: Sequence[int]) -> Table:
        """At each knot, the baseline and the summaries of these readings."""
        return torch.cat([self.baseline, self.summaries[:, list(columns)].flatten(1)], 1)

    def before(self, outcome: int, at_knots: Table) -> Table:
        """The rows just before this outcome's readings."""
        readings = self.control.readings
        return at_knots[self.control.previous[readings.step[readings.channel == outcome]]]


@torch.no_grad()
def check_fit(ensemble: Ensemble, data: TrainingData, relevance: Relevance) -> list[Check]:
    layout, names = data.layout, [variable.name for variable in data.layout.scaling.variables]
    held_out, trained = (Errors.of(ensemble, data, subjects) for subjects in (data.validation, data.train))
    record, selected = held_out.known(range(layout.readings)), sorted(relevance.columns)
    record[:, 1:] -= record[:, 1:].mean(0)
    known = ["the time, the static features or the doses"] * held_out.baseline.shape[1]
    known += [f"earlier values of {names[variable]}" for variable in variable_of_readings(layout).repeat(SUMMARIES)]
    doses = _unpredicted_doses(data, held_out.control, held_out.known(selected))
    checks = []
    for outcome, name in enumerate(names[: layout.outcomes]):
        if not (own := held_out.control.readings.channel == outcome).any():
            continue
        least = max(LEAST_CORRELATION, LEAST_ERROR / held_out.expected[own, 1].exp().nanmean().item())
        kinds = {
            "record": (held_out.before(outcome, record), known, "can be foretold from {}, so it has more to learn"),
            "doses": (
                held_out.before(outcome, doses),
                data.cohort.names("treatment") * len(MEMORIES),
                "follow the unpredicted part of the doses of {}, so that effect is probably biased",
            ),
            "training": (
                _learned_errors(trained, held_out, outcome, selected),
                ["a second model"],
                "can be foretold by {}, so it needs more training",
            ),
        }
        for kind, (rows, labels, failure) in kinds.items():
            if labels:
                figure, culprit = _test(held_out.person[own], rows, held_out.errors[own, None], layout.outcomes, least)
                finding = PASSES[kind] if culprit is None else failure.format(labels[culprit])
                meaning = f"on held-out persons its errors in {name} {finding}"
                checks.append(Check(kind, name, figure, culprit is None, meaning))
    return checks


def _learned_errors(trained: Errors, held_out: Errors, outcome: int, columns: Sequence[int]) -> Float[Tensor, "rows 1"]:
    """The held-out errors, as a ridge regression on random features learns to expect them from the training errors.

    It pools many small faults, and bends and interactions, that no one feature would show.
    """
    tables = []
    for part in (trained, held_out):
        expected = part.expected[part.control.readings.channel == outcome]
        change = expected[:, :1] - part.before(outcome, part.summaries[:, outcome, :1])
        tables.append(torch.cat([part.before(outcome, part.known(columns)), expected, change], 1).nan_to_num(0, 0, 0))
    centre, spread = tables[0].mean(0), tables[0].std(0, correction=0) + 1e-3
    weights = torch.tensor(np.random.default_rng(0).normal(size=(1 + len(centre), UNITS)), dtype=torch.float32)
    for place, table in enumerate(tables):
        table = ((table - centre) / spread).nan_to_num(0).clamp(-TAIL, TAIL)
        tables[place] = torch.cat(
            [table, torch.addmm(weights[0] / 2, table, weights[1:] / len(centre) ** 0.5).relu()], 1
        )
    (past, new), errors = tables, trained.errors[trained.control.readings.channel == outcome]
    gram = (past.T @ past).double() + RIDGE * torch.eye(past.shape[1])
    return new @ torch.linalg.solve(gram, (past.T @ errors[:, None]).double()).float()


def _unpredicted_doses(data: TrainingData, control: Control, known: Table) -> Table:
    """At each knot, fading totals of what a regression on the record missed of each treatment.

    That part of a dose is as good as randomised, so errors follow it only if the model has its effect wrong.
    """
    knots, targets = decisions(data.layout, control)
    doses, is_step = targets[:, : targets.shape[1] // 2], knots >= len(control)
    missed = torch.zeros(control.steps, doses.shape[1])
    missed[knots[is_step] - len(control)] = residuals(doses, known[knots])[is_step]
    return fading_totals(control, missed, data.horizon)


def _test(
    person: Int[Tensor, " rows"], features: Table, errors: Table, outcomes: int, least: float
) -> tuple[float, int | None]:
    """The largest z-score, and the feature that is surely related to the errors by a correlation over `least`."""
    z = z_scores(person, features, errors)[:, 0].abs()
    correlation = (errors[:, 0] @ features).abs() / (features.norm(dim=0) * errors.norm() + 1e-9)
    failing = z * (z > critical_z(outcomes * len(z), FALSE_ALARMS)) * (correlation > least)
    return z.max().item(), int(failing.argmax()) if failing.any() else None
