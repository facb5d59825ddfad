"""Decide whether each outcome is modelled as it is or in logs."""

from dataclasses import replace

import numpy as np
import torch

from cdeite.models.data import TrainingData
from cdeite.models.forecast import TAIL
from cdeite.models.state_space import Parameters
from cdeite.training.jobs import run_jobs
from cdeite.training.members import linear_steps
from cdeite.training.natural_gradient import LinearFit, linear_path_for
from irregular_data.scaling import Scaling

SAMPLE_EVENTS = 60_000


def on_best_scales(data: TrainingData) -> TrainingData:
    return replace(data, layout=replace(data.layout, scaling=_choose_scaling(data, linear_steps(data) // 4 + 1)))


def _choose_scaling(data: TrainingData, steps: int) -> Scaling:
    """Box and Cox's comparison, by the likelihood of a short fit of the linear path on each scale.

    Simpler tests mistake the spread that drugs and closer watching cause for the spread of a skewed outcome.
    """
    default, outcomes = data.layout.scaling, data.layout.outcomes
    sample = data.train[:: 1 + int(data.mean_events * len(data.train)) // SAMPLE_EVENTS]
    plain, logged = (
        replace(default, scales=Scaling.of(data.cohort, kind).scales) for kind in ("continuous", "positive")
    )
    if plain == logged:
        return plain
    rivals = [
        replace(
            data, cohort=data.cohort.take(sample), ends=data.ends[sample], layout=replace(data.layout, scaling=scaling)
        )
        for scaling in (plain, logged)
    ]
    fits, everyone = [], np.arange(len(sample))
    for rival in rivals:
        if (path := linear_path_for(rival.layout, rival.select(everyone), covariates=0)) is None:
            return default
        fits.append(LinearFit(path, rival.select, data.mean_events, data.seed))
    run_jobs([fit.descend(everyone, steps) for fit in fits], "Choosing scales", torch.device("cpu"))

    scales = list(default.scales)
    (outcome, plain_loss), (_, logged_loss) = (_losses(fit, everyone) for fit in fits)
    for index in range(outcomes):
        gains = (plain_loss - logged_loss)[outcome == index]
        gains = gains[np.isfinite(gains)]
        # Near a tie the plain scale wins: effects then add up in the user's own units.
        scales[index] = (logged if gains.sum() > np.linalg.norm(gains) else plain).scales[index]
    return replace(default, scales=tuple(scales))


@torch.no_grad()
def _losses(fit: LinearFit, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each reading's outcome, and its negative log density in the user's units: NaN for an artefact."""
    path, control = fit.path, fit.select(subjects)
    used, expected, _ = path.filter(
        Parameters(path.shapes, path.points[0].expand(len(control), -1), control.static), control
    )
    outcome, value = control.readings.channel[used].numpy(), control.readings.value[used].double().numpy()
    mean, log_scale = expected.double().numpy().T
    surprise = (value - mean) / np.exp(log_scale)
    losses = np.where(abs(surprise) < 2 * TAIL, surprise**2 / 2 + log_scale, np.nan)
    for index, scale in enumerate(path.layout.scaling.scales[: path.layout.outcomes]):
        stretch = 0 if scale.shift is None else value[outcome == index] * scale.spread + scale.centre
        losses[outcome == index] += np.log(scale.spread) + stretch
    return outcome, losses
