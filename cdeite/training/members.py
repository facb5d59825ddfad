"""Train an ensemble's families of models, and stack them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pandas as pd
import torch

from cdeite.heads.base import Head
from cdeite.heads.combination import Combination
from cdeite.likelihoods.gaussian import residual
from cdeite.models.batch import Adjustment
from cdeite.models.data import EPOCHS, Job, TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.training.natural_gradient import MOST_BATCH, LinearFit
from cdeite.training.stacking import stack

LINEAR_STEPS = 220

Result = TypeVar("Result")


def fit_ensemble(
    ensemble: Ensemble, heads: Sequence[Head], data: TrainingData, assess: Callable[[], Result]
) -> tuple[Result, pd.DataFrame | None]:
    """Returns what `assess` gives while the held-out persons are still unseen, and the table of any weights."""
    first, combined = ensemble.members[0], [Combination(heads, member, data) for member in ensemble.members]
    jobs = [member.learn(data, own) for member, own in zip(ensemble.members, combined, strict=True)]
    selected = _with_only(data, ensemble.nonlinear[0].columns) if ensemble.nonlinear else data
    jobs = [*(model.learn(selected, Adjustment()) for model in ensemble.nonlinear), *jobs]
    fit = ensemble.linear and LinearFit(ensemble.linear, selected.select, selected.mean_events, data.seed)
    data.run([fit.descend(data.train, linear_steps(data)), *jobs] if fit else jobs, "Fitting")
    with torch.no_grad():
        sample = data.select(data.sample)
        mean, log_scale = first.predictions(sample).unbind(1)
        ensemble.visits.learn(sample, residual(sample.readings.value, mean, log_scale.exp(), sample.readings.censored))
    if len(ensemble.families) > 1:
        stack(ensemble, data)
    assessed = assess()
    if fit and ensemble.linear:
        data.trainer.run([_refine(fit, data)], "Refining", torch.device("cpu"))
    return assessed, combined[0].table(first) if combined[0].weighing else None


def _with_only(data: TrainingData, columns: list[int]) -> TrainingData:
    """On the CPU, and without the other readings. A record's first row stays, since its clock starts there."""
    cohort, variables = data.cohort, [data.layout.slots[column].variable for column in columns]
    kept = np.isin(cohort.variable, variables) | cohort.is_treatment
    kept[cohort.offsets[:-1][cohort.counts > 0]] = True
    return replace(data, cohort=cohort.where(kept), device=torch.device("cpu"))


def _refine(fit: LinearFit, data: TrainingData) -> Job:
    """Once the held-out subjects have served, the linear model learns from them too."""
    everyone = np.union1d(data.train, data.validation)
    yield from fit.descend(everyone, linear_steps(data) // 9 + 1, begin=0.8)
    fit.draw_posterior(everyone, data.persons[everyone])


def linear_steps(data: TrainingData) -> int:
    """Fewer epochs shorten the linear model's fit too, but less so on a large cohort, whose epochs are long."""
    per_epoch = max(LINEAR_STEPS / EPOCHS, len(data.train) / MOST_BATCH)
    return int(min(per_epoch * (data.trainer.epochs or EPOCHS), LINEAR_STEPS))
