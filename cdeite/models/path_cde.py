"""A neural CDE proper, dz = f(z) dX, in which measurements move the control path X as doses do."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from cdeite.models.base import Emission, SequenceModel
from cdeite.models.fields import MeanAndScale, relaxing_field
from cdeite.models.filter import Drift, Filter, Hidden, own_path
from cdeite.models.state import State
from cdeite.recurrences import LATEST_LIMIT, latest_readings
from irregular_data.layout import Layout
from solvers.choice import Solver
from solvers.control import Control, Sparse, offsets_of
from solvers.solve import Solution

Latest = Float[Tensor, "lanes readings"]


class PathState(NamedTuple):
    paths: Float[Tensor, "lanes paths hidden"]
    latest: Latest  # Where the control path's value channels stand.


class ControlledFilter(Filter):
    """X holds time, each treatment's running total, and each variable's last value and count of readings."""

    def __init__(self, layout: Layout, solver: Solver, seed: int, hidden: int, width: int) -> None:
        super().__init__(layout, hidden, solver, seed)
        self.field = relaxing_field(hidden, width, layout.channels + 2 * layout.readings, 0, layout.static)
        self.jump = None  # The path has no readings left, and the kernels take no other jump than their own.
        self.readout, self.width = MeanAndScale(hidden + layout.static, width, layout.readings), width
        with torch.no_grad():  # It starts by carrying each value forward, along the direction that reads it out.
            measured, means = slice(layout.channels, self.field.channels), self.readout.direct.weight[::2]
            self.field.blocks[measured] *= 0.15
            self.field.block_bias[measured], means[:, hidden:] = 0, 0
            means[:, :hidden] = direction = normalize(means[:, :hidden])
            self.field.block_bias[measured][::2] = direction / (1 + layout.readings / hidden)

    def expect(self, z: Hidden, static: Float[Tensor, "lanes static"]) -> Emission:
        return self.readout(torch.cat([z, static], 1))

    def integrate(
        self,
        z: Hidden,
        control: Control,
        seed: int,
        keep_states: bool = False,
        prior: Drift | None = None,
        latest: Latest | None = None,
    ) -> Solution:
        control = control.to(z.device)
        path, arrival, last = rectilinear(control, latest)
        solution = self._solve(z, path, seed, keep_states=True, prior=prior)
        states, readings = solution.states, control.readings
        assert states is not None
        steps, visit = readings.step.unique_consecutive(return_inverse=True)
        expected = self.expect(states.index_select(0, arrival[steps]), control.static[control.lane[steps]])
        return replace(solution, states=states.index_select(0, last), expected=expected[visit, readings.channel])

    def advance(self, state: State | None, control: Control) -> State:
        before = state.latest if state else torch.zeros(len(control), self.layout.readings)
        paths = self._advance_paths(state, control, partial(self.integrate, latest=before))
        return PathState(paths, latest_readings(control, before)[control.last_knot])

    def simulate(self, state: State, control: Control, after: Float[np.ndarray, "lanes after"]) -> Emission:
        """A visit at a time, since the path after a reading depends on its value."""
        return SequenceModel.simulate(self, state._replace(paths=own_path(state, control)[:, None]), control, after)


def rectilinear(
    control: Control, latest: Latest | None
) -> tuple[Control, Int[Tensor, " steps"], Int[Tensor, " steps"]]:
    """The control with no readings or inputs. Time moves up to each reading, and then its value and count move.

    So the path never shows a value before it is measured. Also returns, for each step, the new step that arrives at
    its time, and the one that completes it.
    """
    readings, device = control.readings, control.clock.device
    start = None if latest is None else latest.to(device).repeat(len(control) // len(latest), 1)
    before = latest_readings(control, start)[control.previous[readings.step], readings.channel]
    parts = 1 + (readings.offsets.diff() > 0).long()
    bounds = offsets_of(parts)
    change = readings.value.clamp(-LATEST_LIMIT, LATEST_LIMIT) - before
    own = control.channels + 2 * readings.channel
    step = torch.cat([bounds[control.moves.step], (bounds[readings.step] + 1).repeat_interleave(2)])
    channel = torch.cat([control.moves.channel, torch.stack([own, own + 1], 1).flatten()])
    value = torch.cat([control.moves.value, torch.stack([change, torch.ones_like(change)], 1).flatten()])
    order, clock = step.argsort(stable=True), control.clock.repeat_interleave(parts)
    path = replace(
        control,
        offsets=bounds[control.offsets],
        clock=clock,
        moves=Sparse(offsets_of(step.bincount(minlength=len(clock))), channel[order], value[order]),
        readings=Sparse.empty(len(clock), value),
        inputs=value.new_zeros(len(clock), 0),
        channels=control.channels + 2 * control.variables,
    )
    return path, bounds[:-1], bounds[1:] - 1
