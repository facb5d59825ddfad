"""Tests of a fit on held-out persons. If it models each next reading rightly, nothing earlier predicts its errors."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from cdeite.diagnostics.associations import (
    SUMMARIES,
    Table,
    baseline_at_knots,
    critical_z,
    fading_totals,
    residuals,
    summaries_at_knots,
    z_scores,
)
from cdeite.diagnostics.relevance import MOST_CELLS, Relevance, decisions
from cdeite.likelihoods.gaussian import LOG_SCALES, TAIL
from cdeite.models.chart import MEMORIES
from cdeite.models.data import TrainingData
from cdeite.models.ensemble import Ensemble
from solvers.control import Control

FALSE_ALARMS = 0.04  # For each of the two kinds of check, over all outcomes.
# Every model is a little wrong, and a large cohort would show it. Less than this explains 0.25% of the errors.
LEAST_CORRELATION = 0.05


class Check(NamedTuple):
    check: str
    outcome: str
    figure: float  # The largest z-score.
    passed: bool
    meaning: str


@torch.no_grad()
def check_fit(ensemble: Ensemble, data: TrainingData, relevance: Relevance) -> list[Check]:
    layout, names = data.layout, [variable.name for variable in data.layout.scaling.variables]
    subjects = data.thinned(data.validation, MOST_CELLS // (SUMMARIES * layout.readings))
    control = data.select(subjects)
    readings, (mean, log_scale) = control.readings, ensemble.predictions(control).unbind(1)
    errors = ((readings.value - mean) / log_scale.clamp(*LOG_SCALES).exp()).nan_to_num(TAIL).clamp(-TAIL, TAIL)
    person = torch.from_numpy(data.persons[subjects])[control.lane[readings.step]]

    baseline, summaries = baseline_at_knots(control, data.horizon), summaries_at_knots(control)
    owner = np.array([slot.variable for slot in layout.slots[: layout.readings]])
    record = torch.cat([baseline, summaries.flatten(1)], 1)
    record[:, 1:] -= record[:, 1:].mean(0)
    known = ["the time, the static features or the doses"] * baseline.shape[1]
    known += [f"earlier values of {names[variable]}" for variable in owner.repeat(SUMMARIES)]
    selected = torch.cat([baseline, summaries[:, torch.tensor(np.isin(owner, relevance.ranked))].flatten(1)], 1)
    kinds = {
        "record": (record, known, "its errors in {} can be foretold from {}, so it has more to learn"),
        "doses": (
            _unpredicted_doses(data, control, selected),
            data.cohort.names("treatment") * len(MEMORIES),
            "its errors in {} follow the unpredicted part of the doses of {}, so that effect is probably biased",
        ),
    }
    checks = []
    for outcome, name in enumerate(names[: layout.outcomes]):
        own = readings.channel == outcome
        for kind, (features, labels, failure) in kinds.items():
            if labels and own.any():
                rows = features[control.previous[readings.step[own]]]
                figure, culprit = _test(person[own], rows, errors[own, None], layout.outcomes)
                meaning = f"the {kind} gave no sign of a fault in its forecasts of {name}"
                meaning = meaning if culprit is None else failure.format(name, labels[culprit])
                checks.append(Check(kind, name, figure, culprit is None, f"on held-out persons {meaning}"))
    return checks


def _unpredicted_doses(data: TrainingData, control: Control, known: Table) -> Table:
    """At each knot, fading totals of what a regression on the record missed of each treatment.

    That part of a dose is as good as randomised, so errors follow it only if the model has its effect wrong.
    """
    knots, targets = decisions(data.layout, control)
    doses, is_step = targets[:, : targets.shape[1] // 2], knots >= len(control)
    missed = torch.zeros(control.steps, doses.shape[1])
    missed[knots[is_step] - len(control)] = residuals(doses, known[knots])[is_step]
    return fading_totals(control, missed, data.horizon)


def _test(person: Int[Tensor, " rows"], features: Table, errors: Table, outcomes: int) -> tuple[float, int | None]:
    """The largest z-score, and the feature that is both surely and materially related to the errors, if any."""
    z = z_scores(person, features, errors)[:, 0].abs()
    correlation = (errors[:, 0] @ features).abs() / (features.norm(dim=0) * errors.norm() + 1e-9)
    failing = z * (z > critical_z(outcomes * len(z), FALSE_ALARMS)) * (correlation > LEAST_CORRELATION)
    return z.max().item(), int(failing.argmax()) if failing.any() else None
