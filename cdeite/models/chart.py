"""What a reader of the chart knows without a model: last values, running treatments, recent doses and the time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from cdeite.likelihoods.gaussian import SELDOM
from cdeite.models.state import take
from cdeite.recurrences import LATEST_LIMIT, carry_forward, latest_readings, recur
from irregular_data.layout import Layout
from solvers.control import Control, Sparse
from solvers.schedule import Kind

MEMORIES = (0.25, 2.0)  # Of the fading totals of each treatment, in horizons.

Assays = Sequence[tuple[int, int, float]]  # A reading, a side on which it is censored, and the limit in standard units.


class ChartState(NamedTuple):
    latest: Float[Tensor, "lanes readings"]
    running: Float[Tensor, "lanes inputs"]
    doses: Float[Tensor, "lanes sources*memories"]
    age: Float[Tensor, "lanes 1"]  # Of the record, in the model's time.


def chart_sizes(layout: Layout) -> tuple[int, ...]:
    """Of the fields of its state."""
    return layout.readings, layout.inputs, layout.count(Kind.DOSE, Kind.INPUT) * len(MEMORIES), 1


def chart_levels(layout: Layout) -> Bool[Tensor, " amounts"]:
    """Which columns of `running`, `doses` and `age`, side by side, belong to a treatment that may be negative."""
    held = [layout.scaling.variables[slot.variable].kind == "level" for slot in layout.slots if slot.kind == Kind.INPUT]
    sources = [False] * layout.count(Kind.DOSE) + held
    return torch.tensor([*held, *(source for source in sources for _ in MEMORIES), False])


def assays_of(readings: Sparse) -> Assays:
    """Where limits vary, the one that lets most be told."""
    found = []
    for side in (-1, 1):
        for column in readings.channel[readings.sides == side].unique().tolist():
            own = (readings.channel == column) & (readings.sides == side)
            if own.sum() > SELDOM * (readings.channel == column).sum():
                found.append((column, side, side * (side * readings.value[own]).quantile(0.9).item()))
    return found


class Chart(nn.Module):
    def __init__(
        self, layout: Layout, horizon: float, measured_until: float | None = None, assays: Assays = ()
    ) -> None:
        """`measured_until` is the age at which real records' measurements cease, if follow-up goes on."""
        super().__init__()
        self.layout, self.horizon, self.measured_until = layout, horizon, measured_until
        self.shape = {"horizon": horizon, "measured_until": measured_until, "assays": assays}
        # A simulated reading is charted as a real one would be: no further than the assay can tell.
        self.limits = torch.tensor([[-LATEST_LIMIT], [LATEST_LIMIT]]).repeat(1, layout.readings)
        for column, side, limit in assays:
            self.limits[int(side > 0), column] = limit
        self.boluses = [slot.column for slot in layout.slots if slot.kind == Kind.DOSE]

    def advance(self, state: ChartState | None, control: Control) -> ChartState:
        return take(self.at_knots(state, control), control.last_knot)

    def at_knots(self, state: ChartState | None, control: Control) -> ChartState:
        state = state or ChartState(*(torch.zeros(len(control), size) for size in chart_sizes(self.layout)))
        duration, lane = control.durations.float()[:, None], control.knot_lane
        running = carry_forward(control, torch.where(duration > 0, control.inputs, torch.nan), state.running)
        faded = -torch.expm1(-duration / (self.horizon * torch.tensor(MEMORIES)))[:, None]
        pulses = control.moves.dense(control.channels)[:, self.boluses, None].expand(-1, -1, len(MEMORIES))
        added = torch.cat([pulses, control.inputs[..., None] * faded], 1)
        doses = recur(control, state.doses, (1 - faded).expand_as(added).flatten(1), added.flatten(1))
        age = state.age[lane] + (control.knots - control.start[lane]).float()[:, None]
        return ChartState(latest_readings(control, state.latest).clamp(*self.limits), running, doses, age)

    def is_measured(self, state: ChartState) -> Bool[np.ndarray, " lanes"]:
        """A visit at an age when real records have none would show the hazards a state that they never saw."""
        return state.age[:, 0].numpy() <= (np.inf if self.measured_until is None else self.measured_until + 1e-3)
