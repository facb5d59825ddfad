"""The peers, each as a list of settings to try. All take the same steps, so all should give the same numbers.

They get their increments and their noise ready-made and on the device, and a plain two-layer field.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from workloads import Workload

Run = Callable[[], tuple[Any, Any]]


def _weights(work: Workload) -> list[Tensor]:
    field = work.field
    parts = (field.first, field.first_bias, field.blocks.transpose(0, 1).flatten(1), field.block_bias.flatten())
    return [part.detach().clone().requires_grad_() for part in parts]


def _torch_run(work: Workload, integrate: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> list[Run]:
    first, first_bias, last, last_bias = weights = _weights(work)

    def field(z: Tensor) -> Tensor:
        return (
            torch.addmm(last_bias, torch.addmm(first_bias, z, first).relu(), last).tanh().view(len(z), -1, z.shape[1])
        )

    def run() -> tuple[Tensor, Tensor]:
        loss = integrate(field).square().mean()
        return loss, torch.autograd.grad(loss, weights)[0]

    return [run]


def _slope(work: Workload) -> Callable[..., Tensor]:
    """The change over a step. It finds the step by counting calls, which spares a GPU the wait for the time."""
    _, dx, noise = work.padded
    calls = iter(np.arange(len(dx) + 1).repeat(1 if work.method == "euler" else 2).clip(max=len(dx) - 1).tolist())

    def slope(field: Callable[[Tensor], Tensor], _: Tensor, z: Tensor) -> Tensor:
        step, blocks = next(calls), field(z)
        if noise is None:
            return (dx[step, :, None] @ blocks)[:, 0]
        return (dx[step, :, None] @ blocks[:, :-1])[:, 0] + blocks[:, -1] * noise[step]

    return slope


def torchdiffeq(work: Workload) -> list[Run]:
    from torchdiffeq import odeint

    z0, dx, _ = work.padded
    settings = {"t": z0.new_tensor([0, len(dx)]), "method": work.method, "options": {"step_size": 1}}
    return _torch_run(work, lambda field: odeint(partial(_slope(work), field), z0, **settings)[-1])


def torchcde(work: Workload) -> list[Run]:
    from torchcde import LinearInterpolation, cdeint

    z0, dx, noise = work.padded
    if noise is not None:
        return []
    path = LinearInterpolation(torch.cat([torch.zeros_like(dx[:1]), dx.cumsum(0)]).transpose(0, 1))
    # Without perturb it reads the previous piece's slope at each knot.
    settings = {"adjoint": False, "method": work.method, "options": {"step_size": 1, "perturb": True}}

    def integrate(field: Callable[[Tensor], Tensor]) -> Tensor:
        system = SimpleNamespace(prod=lambda _, z, speed: (speed[:, None] @ field(z))[:, 0])
        return cdeint(path, system, z0, path.interval, **settings)[:, -1]

    return _torch_run(work, integrate)


def torchsde(work: Workload) -> list[Run]:
    from torchsde import sdeint

    z0, dx, noise = work.padded
    if noise is None:
        return []

    class Noise:
        shape, levy_area_approximation = z0.shape, "none"

        def __init__(self) -> None:
            self.step = -1

        def __call__(self, *_: Tensor) -> Tensor:
            self.step += 1
            return noise[self.step]

    def integrate(field: Callable[[Tensor], Tensor]) -> Tensor:
        motion = Noise()

        def f_and_g(_: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
            blocks = field(z)
            return (dx[motion.step, :, None] @ blocks[:, :-1])[:, 0], blocks[:, -1]

        system = SimpleNamespace(noise_type="diagonal", sde_type="ito", f_and_g=f_and_g)
        return sdeint(system, z0, z0.new_tensor([0, len(dx)]), bm=motion, method="euler", dt=1.0)[-1]

    return _torch_run(work, integrate)


def torchode(work: Workload) -> list[Run]:
    import torchode as to
    from torchode.single_step_methods.runge_kutta import ButcherTableau

    z0, dx, noise = work.padded
    if noise is not None:
        return []

    class Midpoint(to.Heun):
        TABLEAU = ButcherTableau.from_lists(c=[0.0, 0.5], a=[[], [0.5]], b=[0.0, 1.0], b_err=[0.0, 0.0])

    def integrate(field: Callable[[Tensor], Tensor]) -> Tensor:
        method, ones = Midpoint(to.ODETerm(partial(_slope(work), field))), z0.new_ones(len(z0))
        method.tableau = Midpoint.TABLEAU
        problem = to.InitialValueProblem(z0, 0 * ones, len(dx) * ones)
        return to.AutoDiffAdjoint(method, to.FixedStepController()).solve(problem, dt0=ones).ys[:, -1]

    return _torch_run(work, integrate)


def _jax_run(work: Workload, integrate: Callable[..., Any]) -> Run:
    import jax

    def convert(tensor: Tensor | None) -> Any:
        device = jax.devices("gpu" if work.z0.is_cuda else "cpu")[0]
        return None if tensor is None else jax.device_put(tensor.detach().cpu().numpy(), device)

    def loss(weights: list[Any], z0: Any, dx: Any, noise: Any) -> Any:
        first, first_bias, last, last_bias = weights

        def slope(z: Any, step: tuple[Any, Any]) -> Any:
            blocks = jax.numpy.tanh(jax.nn.relu(z @ first + first_bias) @ last + last_bias).reshape(
                len(z), -1, z.shape[1]
            )
            drive = (step[0][..., None] * blocks[:, : dx.shape[2]]).sum(1)
            return drive if noise is None else drive + blocks[:, -1] * step[1]

        return (integrate(slope, z0, (dx, noise)) ** 2).mean()

    arguments = ([convert(weight) for weight in _weights(work)], *map(convert, work.padded))
    compiled = jax.jit(jax.value_and_grad(loss))

    def run() -> tuple[Any, Any]:
        value, gradients = jax.block_until_ready(compiled(*arguments))
        return value, gradients[0]

    run.device_bytes = lambda: compiled.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    return run


def jax_scan(work: Workload) -> list[Run]:
    import jax

    def integrate(unroll: int, recompute: bool, slope: Callable[..., Any], z0: Any, steps: Any) -> Any:
        def body(z: Any, step: Any) -> tuple[Any, None]:
            return z + slope(z if work.method == "euler" else z + slope(z, step) / 2, step), None

        return jax.lax.scan(jax.checkpoint(body) if recompute else body, z0, steps, unroll=unroll)[0]

    settings = [(1, False), (1, True)] + [(8, False)] * work.z0.is_cuda
    return [_jax_run(work, partial(integrate, *setting)) for setting in settings]


def diffrax(work: Workload) -> list[Run]:
    import diffrax as dfx
    import jax

    def integrate(slope: Callable[..., Any], z0: Any, steps: Any) -> Any:
        count = len(steps[0])
        term = dfx.ODETerm(lambda t, z, _: slope(z, jax.tree.map(lambda rows: rows[t.astype(int)], steps)))
        solver = dfx.Euler() if work.method == "euler" else dfx.Midpoint()
        grid, adjoint = dfx.StepTo(np.arange(count + 1.0)), dfx.RecursiveCheckpointAdjoint(checkpoints=count)
        settings = {"stepsize_controller": grid, "adjoint": adjoint, "max_steps": count, "throw": False}
        return dfx.diffeqsolve(term, solver, 0.0, float(count), None, z0, **settings).ys[-1]

    return [_jax_run(work, integrate)]


PEERS = {peer.__name__: peer for peer in (jax_scan, diffrax, torchcde, torchdiffeq, torchsde, torchode)}
