"""Decide whether each outcome is modelled as it is or in logs."""

from dataclasses import replace

import numpy as np
import torch

from cdeite.likelihoods.gaussian import TAIL, gaussians, residual
from cdeite.models.data import TrainingData
from cdeite.training.members import linear_steps
from cdeite.training.natural_gradient import LinearFit, linear_model_for
from irregular_data.scaling import Scale, Scaling

SAMPLE_EVENTS = 60_000


def on_best_scales(data: TrainingData) -> TrainingData:
    return _on(_choose_scaling(data, linear_steps(data) // 4 + 1), data)


def on_plain_scales(data: TrainingData) -> TrainingData:
    """With nothing in logs."""
    cohort, scaling = data.cohort, data.layout.scaling

    def plain(values: np.ndarray) -> Scale:
        return Scale.of_measurements(values, np.arange(len(values)), "continuous")

    scales = tuple(
        scale if scale.shift is None else plain(cohort.value[cohort.variable == index])
        for index, scale in enumerate(scaling.scales)
    )
    static = tuple(
        replace(one, scale=plain(cohort.static[one.name].dropna().to_numpy(float))) if one.scale else one
        for one in scaling.static
    )
    return _on(replace(scaling, scales=scales, static=static), data)


def _on(scaling: Scaling, data: TrainingData) -> TrainingData:
    return replace(data, layout=replace(data.layout, scaling=scaling))


def _choose_scaling(data: TrainingData, steps: int) -> Scaling:
    """Box and Cox's comparison, by the likelihood of a short fit of the linear model on each scale.

    Simpler tests mistake the spread that drugs and closer watching cause for the spread of a skewed outcome.
    """
    default, outcomes = data.layout.scaling, data.layout.outcomes
    sample = data.thinned(data.train, SAMPLE_EVENTS)
    plain, logged = (
        replace(default, scales=Scaling.of(data.cohort, kind).scales) for kind in ("continuous", "positive")
    )
    if plain == logged or not outcomes:
        return plain
    rivals = [_on(scaling, replace(data, cohort=data.cohort.take(sample))) for scaling in (plain, logged)]
    fits, everyone = [], np.arange(len(sample))
    for rival in rivals:
        if (model := linear_model_for(rival.layout, range(outcomes))) is None:
            return default
        fits.append(LinearFit(model, rival.select, data.mean_events, data.seed))
    data.trainer.run([fit.descend(everyone, steps) for fit in fits], "Choosing scales", torch.device("cpu"))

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
    control = fit.select(subjects)
    used, expected, _ = fit.model.filter(control)
    outcome, value, expected = control.readings.channel[used], control.readings.value[used].double(), expected.double()
    losses = torch.empty_like(value)
    for index, likelihood in enumerate(gaussians(fit.model.layout)):
        own = outcome == index
        losses[own] = -likelihood.log_prob(expected[own], torch.from_numpy(likelihood.scale.invert(value[own].numpy())))
    sides, (mean, deviation) = control.readings.sides[used], (expected[:, 0], expected[:, 1].exp())
    # The chance of a bound is the same in any units.
    losses = torch.where(sides == 0, losses, -torch.special.log_ndtr(sides * (mean - value) / deviation))
    is_artefact = ~(residual(value, mean, deviation, sides).abs() < 2 * TAIL)
    return outcome.numpy(), losses.masked_fill(is_artefact, torch.nan).numpy()
