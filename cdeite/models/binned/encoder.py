"""Build binned models, on the data's own grid or on the bins that best predict each next outcome."""

import datetime
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from cdeite.grid import ON_GRID, Grid
from cdeite.models.base import SequenceModel
from cdeite.models.batch import Adjustment, totals
from cdeite.models.binned.autoregression import Generative
from cdeite.models.binned.bins import SLACK
from cdeite.models.binned.member import Binned
from cdeite.models.data import TrainingData
from cdeite.models.encoder import Encoder
from irregular_data.clock import Clock
from irregular_data.errors import DataError
from irregular_data.layout import Layout
from solvers.choice import Solver

CANDIDATES = (0.5, 1.0, 2.0)  # In usual gaps between outcomes.
MOST_BINS = 128  # In the horizon.
FINEST_GRID = 1 / 6  # In usual gaps. A finer grid is only the precision of the clock.
PILOT_UNITS, PILOT_UPDATES = 16, 100

Model = TypeVar("Model", bound=Binned)


@dataclass(frozen=True)
class BinnedEncoder(Encoder):
    infused, takes_censored = False, False
    kind: type[Binned]
    bin_width: float | datetime.timedelta | None
    shape: Mapping[str, Any]  # The model's other arguments.

    def __post_init__(self) -> None:
        if self.bin_width is not None and not Clock("second").duration(self.bin_width, "bin_width"):
            raise DataError("bin_width=0 holds nothing. Give a positive width, or None to have one chosen.")

    def members(self, data: TrainingData, seeds: Sequence[int]) -> list[Binned]:
        width, cohort = self._width(data), data.cohort
        longest = data.layout.age(cohort, cohort.ends, cohort.ends)[cohort.counts > 0].max()
        # Only records that outlast the window can teach a network what the doses before it do.
        past = {"whole_past": True, "totals": bool(longest / width > self.kind.context - 1 + SLACK)}
        shape = binning_of(data, width) | past | dict(self.shape)
        return [_prepared(self.kind(data.layout, seed, **shape), data) for seed in seeds]

    def regression(self, member: SequenceModel) -> SequenceModel:
        return member

    def restore(self, layout: Layout, solver: Solver, seed: int, shape: Mapping[str, Any]) -> SequenceModel:
        return self.kind(layout, seed, **shape)

    def _width(self, data: TrainingData) -> float:
        if self.bin_width is None:
            return choose_width(data, self.kind.depth)
        width, unit = data.cohort.clock.duration(self.bin_width, "bin_width"), data.layout.scaling.time_scale
        if width < (least := data.horizon * unit / MOST_BINS) * (1 - 1e-9):
            raise DataError(
                f"bin_width={width:g} cuts the horizon into more than {MOST_BINS} bins. "
                f"Give at least {least:g} {data.cohort.time_unit}s, or shorten the horizon."
            )
        return width / unit


def _prepared(model: Model, data: TrainingData) -> Model:
    model.to(data.device).prepare(model.binning.cut(data, data.sample))
    return model


def visit_gaps(data: TrainingData) -> Float[Tensor, " gaps"]:
    control = data.select(data.sample)
    steps = control.readings.step
    gaps = control.clock[steps].diff()[control.lane[steps].diff() == 0]
    return gaps[gaps > SLACK]


def binning_of(data: TrainingData, width: float) -> dict[str, Any]:
    """The arguments that put a model on bins of this width."""
    regular = bool((Grid(width).distance(visit_gaps(data)) < SLACK).double().mean() > ON_GRID)
    return {"width": width, "regular": regular, "reach": max(math.ceil(data.horizon / width - SLACK), 1)}


def choose_width(data: TrainingData, depth: float) -> float:
    """Widths that cut the horizon into more than `depth` bins are tried only if they all do."""
    narrowest, gaps = data.horizon / MOST_BINS, visit_gaps(data)
    step = Grid.of(torch.arange(len(gaps)), gaps).spacing  # Gaps alone, since each record may have its own phase.
    if step >= max(FINEST_GRID - SLACK, narrowest) and binning_of(data, step)["regular"]:
        return step
    widths = np.unique(np.array(CANDIDATES) * max(min(1, data.horizon / 2), narrowest / min(CANDIDATES))).tolist()
    widths = [width for width in widths if data.horizon / width <= depth] or widths[-1:]
    if len(widths) == 1:
        return widths[0]
    pilots = [Generative(data.layout, data.seed, hidden=PILOT_UNITS, **binning_of(data, width)) for width in widths]
    for pilot, width in zip(pilots, widths, strict=True):
        pilot.load_state_dict(pilots[0].state_dict())  # So that they differ only in their bins.
        pilot.label = f"pilot on bins of {width * data.layout.scaling.time_scale:.3g}"
    data.run([_prepared(pilot, data).learn(data, Adjustment(), PILOT_UPDATES) for pilot in pilots], "Choosing bins")
    until = widths[0] * (Generative.context - 1)  # Every pilot is scored on the same readings.
    losses = data.trainer.mean(torch.stack([_held_out_losses(pilot, data, until) for pilot in pilots])).numpy()
    # Wide bins are cheaper and take fewer steps to the horizon, so narrower ones have to be clearly better.
    excess = losses - losses[losses.sum(1).argmin()]
    return widths[np.flatnonzero(excess.sum(1) <= np.linalg.norm(excess, axis=1))[-1]]


@torch.no_grad()
def _held_out_losses(pilot: Generative, data: TrainingData, until: float) -> Float[Tensor, " subjects"]:
    """On each next outcome. Error further ahead, under the doses really given, would reward confounding."""
    records = pilot.binning.cut(data, data.validation)
    each = pilot.next_losses(records, pilot.states(records))[:, : data.layout.outcomes].sum(1).double()
    return totals(each * (records.control.clock[records.step] <= until), records.record, len(data.validation)).cpu()
