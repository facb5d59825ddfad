"""Train an ensemble's members, and stack a linear state space model with them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from cdeite.heads.base import Head
from cdeite.heads.combination import Combination
from cdeite.likelihoods.gaussian import TAIL
from cdeite.models.data import EPOCHS, Job, TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.models.state_space import LinearStateSpace
from cdeite.training.natural_gradient import MOST_BATCH, LinearFit

LINEAR_STEPS = 220
SHARES = np.linspace(0.0005, 0.9995, 1000)

Result = TypeVar("Result")


def fit_ensemble(
    ensemble: Ensemble, heads: Sequence[Head], data: TrainingData, assess: Callable[[], Result]
) -> tuple[Result, pd.DataFrame | None]:
    """Returns what `assess` gives while the held-out persons are still unseen, and the table of any weights."""
    first, combined = ensemble.members[0], [Combination(heads, member, data) for member in ensemble.members]
    jobs = [member.learn(data, own) for member, own in zip(ensemble.members, combined, strict=True)]
    fit = ensemble.linear and LinearFit(ensemble.linear, data.select, data.mean_events, data.seed)
    data.run([fit.descend(data.train, linear_steps(data)), *jobs] if fit else jobs, "Fitting")
    with torch.no_grad():
        sample = data.select(data.sample)
        mean, log_scale = first.predictions(sample).unbind(1)
        ensemble.visits.learn(sample, (sample.readings.value - mean) / log_scale.exp())
    if fit:
        ensemble.linear_share.copy_(torch.tensor(_linear_shares(ensemble, fit.model, data)))
    assessed = assess()
    if fit:
        data.trainer.run([_refine(fit, data)], "Refining", torch.device("cpu"))
    return assessed, combined[0].table(first) if combined[0].weighing else None


def _refine(fit: LinearFit, data: TrainingData) -> Job:
    """Once the held-out subjects have served, the linear model learns from them too."""
    everyone = np.union1d(data.train, data.validation)
    yield from fit.descend(everyone, linear_steps(data) // 9 + 1, begin=0.8)
    fit.draw_posterior(everyone, data.persons[everyone])


def linear_steps(data: TrainingData) -> int:
    """Fewer epochs shorten the linear model's fit too, but less so on a large cohort, whose epochs are long."""
    per_epoch = max(LINEAR_STEPS / EPOCHS, len(data.train) / MOST_BATCH)
    return int(min(per_epoch * (data.trainer.epochs or EPOCHS), LINEAR_STEPS))


@torch.no_grad()
def _linear_shares(ensemble: Ensemble, linear: LinearStateSpace, data: TrainingData) -> list[float]:
    """Stacking on held-out next measurements: the posterior mean of the best blend.

    The prior rises as the square of the linear model's share. Where data are too few to tell the two
    apart, they are also too few for a network to learn an effect in full.
    """
    control = data.select(data.validation)
    neural = torch.stack([member.predictions(control) for member in ensemble.members]).mean(0)
    shares = []
    for outcome in range(data.layout.outcomes):
        used, expected, _ = linear.filter(control, lead=outcome)
        own = control.readings.channel[used] == outcome
        used, rival = used[own], neural[used[own]]
        scale = torch.minimum(expected[own, 1], rival[:, 1]).exp()
        gap = ((expected[own, 0] - rival[:, 0]) / scale).double().numpy()
        miss = ((control.readings.value[used] - rival[:, 0]) / scale).double().numpy()
        # A reading far from both forecasts counts for less. One far from only one counts fully against it.
        weight = TAIL / np.maximum(np.minimum(abs(miss), abs(miss - gap)), TAIL)
        gap, miss = gap * weight, miss * weight
        person = data.persons[data.validation][control.lane[control.readings.step[used]].numpy()]
        power = gap @ gap + 1e-9
        best = gap @ miss / power
        # With few persons the clustered error can be small by chance, so the plain one is its floor.
        error = max(np.linalg.norm(np.bincount(person, gap * (miss - best * gap))) / power, power**-0.5)
        misfit = ((SHARES - best) / error) ** 2 / 2
        shares.append(float(np.nan_to_num(SHARES @ softmax(2 * np.log(SHARES) - misfit))))
    return shares
