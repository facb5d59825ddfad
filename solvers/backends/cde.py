"""torchcde, on one piece of path at a time, since at a knot it reads the slope of the piece before."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import torchcde
from jaxtyping import Float
from torch import Tensor

from solvers import engine
from solvers.backends.diffeq import isolated, options
from solvers.choice import ADAPTIVE, Solver
from solvers.control import TIME, Control
from solvers.engine import State, Step
from solvers.problem import Field, Problem, Trajectory


def run(solver: Solver, problem: Problem, z0: State) -> Trajectory:
    control = problem.control
    if solver.path == "hermite":
        problem = replace(problem, control=replace(control, inputs=torch.cat([_leads(control), control.inputs], 1)))
    return engine.run(partial(isolated, partial(_step, solver)), problem, z0)


def _leads(control: Control) -> Float[Tensor, "steps channels"]:
    """What each step would move at the previous step's speed. First steps and doses keep their own."""
    dx, durations = control.moves.dense(control.channels), control.durations
    before = torch.where(control.previous < len(control), 0.0, durations.roll(1))
    smooth = (before > 0) & (durations > 0)
    ratio = (durations / torch.where(smooth, before, 1.0)).to(dx.dtype)
    return torch.where(smooth[:, None], dx.roll(1, 0) * ratio[:, None], dx)


def _step(solver: Solver, field: Field, z: State, step: Step) -> State:
    origin, channels, settings = torch.zeros_like(step.dx), step.dx.shape[1], options(solver, field, step)
    if solver.path == "hermite":
        knots = torch.stack([-step.given[:, :channels], origin, step.dx], 1)
        paths = [torchcde.CubicSpline(torchcde.hermite_cubic_coefficients_with_backward_differences(knots)[:, 1:])]
        step = step._replace(given=step.given[:, channels:])
    else:
        time = step.dx * (torch.arange(channels, device=z.device) == TIME)
        legs = [time, step.dx - time] if solver.path == "rectilinear" else [step.dx]
        paths = [torchcde.LinearInterpolation(torch.stack([origin, leg], 1)) for leg in legs]
    damped = solver.method not in ADAPTIVE
    system = SimpleNamespace(prod=lambda _, z, speed: engine.slope(field, z, step._replace(dx=speed), damped))
    for path in paths:
        if solver.adjoint:
            settings["adjoint_params"] += tuple(buffer for buffer in path.buffers() if buffer.requires_grad)
        z = torchcde.cdeint(path, system, z, path.interval, adjoint=solver.adjoint, **settings)[:, -1]
    return z
