"""Choose the bin width: the data's own grid, or the best of a few at predicting each next outcome."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cdeite.models.binned.bins import SLACK
from cdeite.models.binned.rollout import Recursive
from cdeite.models.data import TrainingData
from cdeite.training.jobs import run_jobs

CANDIDATES = (0.5, 1.0, 2.0)  # In usual gaps between outcomes.
MOST_BINS = 128  # In the horizon.
FINEST_GRID = 1 / 6  # In usual gaps. A finer grid is only the precision of the clock.
PILOT_UNITS, PILOT_UPDATES = 16, 100


def visit_gaps(data: TrainingData) -> np.ndarray:
    control = data.select(data.sample)
    steps = control.readings.step
    gaps = control.clock[steps].diff()[control.lane[steps].diff() == 0].numpy()
    return gaps[gaps > SLACK]


def grid_of(data: TrainingData, width: float) -> dict[str, Any]:
    """The arguments that put a forecaster on bins of this width."""
    gaps = visit_gaps(data) / width
    regular = bool(len(gaps) and (abs(gaps - gaps.round()) < SLACK).mean() > 0.99)
    return {"width": width, "regular": regular, "reach": max(math.ceil(data.horizon / width - SLACK), 1)}


def choose_width(data: TrainingData, depth: float) -> float:
    """Widths that cut the horizon into more than `depth` bins are tried only if they all do."""
    narrowest, gaps = data.horizon / MOST_BINS, visit_gaps(data)
    step = float(np.quantile(gaps, 0.02, method="lower")) if len(gaps) else 0.0
    if step >= max(FINEST_GRID - SLACK, narrowest) and grid_of(data, step)["regular"]:
        return float(np.median(gaps / (gaps / step).round().clip(1)))
    widths = np.unique(np.array(CANDIDATES) * max(min(1, data.horizon / 2), narrowest / min(CANDIDATES))).tolist()
    widths = [width for width in widths if data.horizon / width <= depth] or widths[-1:]
    if len(widths) == 1:
        return widths[0]
    data, pilots = replace(data, checkpoints=None), []
    for width in widths:
        pilots.append(Recursive(data.layout, data.seed, hidden=PILOT_UNITS, **grid_of(data, width)).to(data.device))
        pilots[-1].load_state_dict(pilots[0].state_dict())  # So that they differ only in their bins.
    run_jobs([pilot.learn(data, None, PILOT_UPDATES) for pilot in pilots], "Choosing bins", data.device)
    until = widths[0] * (Recursive.context - 1)  # Every pilot is scored on the same readings.
    with torch.no_grad():
        losses = [pilot.held_out_losses(pilot.grid.batch(data, data.validation), until) for pilot in pilots]
    totals = data.team.mean(torch.from_numpy(np.array(losses))).numpy()
    # Wide bins are cheaper and take fewer steps to the horizon, so narrower ones have to be clearly better.
    gaps = totals - totals[totals.sum(1).argmin()]
    return widths[np.flatnonzero(gaps.sum(1) <= np.linalg.norm(gaps, axis=1))[-1]]
