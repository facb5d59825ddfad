"""torchsde's schemes on our noise, since its own changes with the batch and the queries."""

from functools import partial
from typing import Any

import torch
import torchsde
from torch import Tensor, nn

from solvers import engine
from solvers.backends import adjoint_inputs
from solvers.choice import ITO, Solver
from solvers.engine import State, Step
from solvers.problem import Field, Problem, Trajectory


def run(solver: Solver, problem: Problem, z0: State) -> Trajectory:
    return engine.run(partial(_step, solver), problem, z0)


def _step(solver: Solver, field: Field, z: State, step: Step) -> State:
    # The step is rescaled to unit length, with standard noise, so that subjects can share a call.
    root = step.duration.sqrt()
    noise = torch.zeros_like(z) if step.noise is None else step.noise / torch.where(root > 0, root, 1.0).to(z.dtype)
    increment, *area = noise.split(z.shape[1], 1)
    settings: dict[str, Any] = {"bm": _Noise(increment, area[0] if area else increment), "method": solver.method}
    if solver.adjoint:
        settings["adjoint_params"] = adjoint_inputs(field, step)
    integrate = torchsde.sdeint_adjoint if solver.adjoint else torchsde.sdeint
    system = _System(field, step._replace(noise=None), "ito" if solver.method in ITO else "stratonovich")
    return integrate(system, z, z.new_tensor([0.0, 1.0]), dt=1.0, **settings)[-1]


class _System(nn.Module):
    noise_type = "diagonal"

    def __init__(self, field: Field, step: Step, sde_type: str) -> None:
        super().__init__()
        self.field, self.step, self.sde_type = field, step, sde_type

    def f(self, _: Tensor, z: State) -> State:
        return engine.slope(self.field, z, self.step, damped=True)

    def g(self, _: Tensor, z: State) -> State:
        diffusion = engine.evaluate(self.field, z, self.step.given).diffusion
        # Milstein differentiates this, so it has to depend on z even where it is constant.
        return 0 * z if diffusion is None else 0 * z + diffusion * self.step.duration.sqrt()


class _Noise:
    """One step's increment, and its time integral from a second, independent normal."""

    levy_area_approximation = "space-time"

    def __init__(self, increment: State, independent: State) -> None:
        self.increment, self.integral = increment, increment / 2 + independent / 12**0.5
        self.shape = increment.shape

    def __call__(self, *_: Tensor, return_U: bool = False, return_A: bool = False) -> Any:
        return (self.increment, self.integral) if return_U else self.increment
