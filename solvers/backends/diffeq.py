"""torchdiffeq, with each subject held to its own tolerance and failing alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchdiffeq
from torch import Tensor

from solvers import engine
from solvers.backends import adjoint_inputs
from solvers.choice import ADAPTIVE, Solver
from solvers.engine import State, Step
from solvers.problem import Field, Problem, Trajectory

MAX_SUBSTEPS = 10_000


def run(solver: Solver, problem: Problem, z0: State) -> Trajectory:
    return engine.run(partial(isolated, partial(_step, solver)), problem, z0)


def _step(solver: Solver, field: Field, z: State, step: Step) -> State:
    integrate = torchdiffeq.odeint_adjoint if solver.adjoint else torchdiffeq.odeint
    damped = solver.method not in ADAPTIVE
    span = z.new_tensor([0.0, 1.0])
    return integrate(lambda _, z: engine.slope(field, z, step, damped), z, span, **options(solver, field, step))[-1]


def options(solver: Solver, field: Field, step: Step) -> dict[str, Any]:
    chosen: dict[str, Any] = {"method": solver.method, "rtol": solver.rtol, "atol": solver.atol}
    if solver.adjoint:
        chosen["adjoint_params"] = adjoint_inputs(field, step)
    if solver.method in ADAPTIVE:
        # Landing on the step's end keeps the solver from meeting a blow-up that lies beyond it.
        limits = {"first_step": 1.0, "max_num_steps": MAX_SUBSTEPS, "step_t": step.dx.new_tensor([0.0, 1.0])}
        chosen["options"] = {"norm": _worst_subject, **limits}
        if solver.adjoint:
            chosen["adjoint_options"] = {"norm": _worst_part, **limits}
    return chosen


def _worst_subject(error: State) -> Tensor:
    """The library's own norm averages over the batch, which lets easy subjects hide a hard one."""
    return error.detach().square().mean(-1).max().sqrt().nan_to_num(torch.inf)


def _worst_part(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.stack([_worst_subject(torch.atleast_2d(part)) for part in parts if part.numel()]).max()


def isolated(stepper: Callable[[Field, State, Step], State], field: Field, z: State, step: Step) -> State:
    """The library aborts a whole batch for one subject, so halve the batch until that one is alone."""
    try:
        return stepper(field, z, step)
    except AssertionError as error:
        if not str(error).startswith(("underflow in dt", "non-finite values", "max_num_steps")):
            raise
    if len(z) == 1:
        return torch.full_like(z, torch.nan)
    halves = (slice(len(z) // 2), slice(len(z) // 2, None))
    parts = [Step(step.dx[half], step.given[half], step.duration[half], None) for half in halves]
    return torch.cat([isolated(stepper, field, z[half], part) for half, part in zip(halves, parts, strict=True)])
