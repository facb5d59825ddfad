"""Solve a long control a window of steps at a time, keeping only what is asked for."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from solvers import brownian
from solvers.blow_up import fail_blow_ups
from solvers.choice import ADAPTIVE, Solver
from solvers.dispatch import engine_for, fuses
from solvers.problem import Problem, Trajectory

TAPED_STEPS = 256  # The most steps in a row whose activations the torch engine keeps.
CPU_FLOATS = 1 << 25  # The most state that the CPU kernel keeps.
GPU_BYTES_PER_FLOAT = 64  # Of the card's memory. A float of state stands for about 20 bytes of tape.


class Integration(NamedTuple):
    solver: Solver
    problem: Problem
    keys: Int[Tensor, " batch"] | None  # Each subject's noise, if there is any.


def integrate(run: Integration, z0: Tensor, wanted: Int[Tensor, " kept"] | None) -> Trajectory:
    """Keep the states after the `wanted` steps, or after all if that is None."""
    control = run.problem.control
    window = _window(run, z0)
    if control.longest <= window:
        return _piece(run, z0, wanted)

    wanted = torch.arange(control.steps, device=z0.device) if wanted is None else wanted
    owner = control.lane[wanted]
    position = wanted - control.offsets[owner]
    places = (position // window).argsort(stable=True)
    groups = places.split((position // window).bincount(minlength=-(-control.longest // window)).tolist())
    z, states, expected, entries = z0, [], [], []
    for index, group in enumerate(groups):
        skip = index * window
        lanes = (control.lengths > skip).nonzero()[:, 0]
        part, steps = control.cut(
            lanes, torch.full_like(lanes, skip), (control.lengths[lanes] - skip).clamp(max=window)
        )
        piece = Integration(
            run.solver, replace(run.problem, control=part), None if run.keys is None else run.keys[lanes]
        )
        local = torch.searchsorted(steps, wanted[group])
        result = checkpoint(_piece, piece, z[lanes], local, use_reentrant=False)
        z = z.index_copy(0, lanes, result.final)
        states.append(result.states)
        expected.append(result.expected)
        entries.append(control.readings.entries(steps)[1])
    return Trajectory(z, torch.cat(states)[places.argsort()], torch.cat(expected)[torch.cat(entries).argsort()])


def _window(run: Integration, z0: Tensor) -> int:
    control = run.problem.control
    if fuses(run.solver, run.problem, z0):
        excess = control.steps * z0.shape[1] / CPU_FLOATS
        if z0.is_cuda:  # That kernel also keeps a state's worth for each term.
            kept = (control.steps + len(control.moves) + 2 * len(control.readings)) * z0.shape[1]
            excess = kept * GPU_BYTES_PER_FLOAT / _gpu_memory(z0.device)
        return control.longest if excess <= 1 else max(8, int(control.steps / len(control) / excess))
    # A Hermite piece needs the step before it, which a window would cut off.
    return TAPED_STEPS if torch.is_grad_enabled() and run.solver.path != "hermite" else control.longest


@cache
def _gpu_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def _piece(run: Integration, z0: Tensor, wanted: Int[Tensor, " kept"] | None) -> Trajectory:
    solver, problem, keys = run
    if not problem.control.steps:
        return Trajectory(z0, z0[:0], z0.new_zeros(0, 2))
    if keys is not None:
        normals = 2 if solver.method == "srk" else 1  # That scheme also needs the noise's time integral.
        problem = replace(problem, noise=brownian.increments(keys, problem.control, normals * z0.shape[1]))
    trajectory = engine_for(solver, problem, z0)(problem, z0)
    # An adaptive method fails at a blow-up by itself, and the kernels' fields are bounded.
    if solver.method not in ADAPTIVE and not fuses(solver, problem, z0):
        trajectory = fail_blow_ups(problem, z0, trajectory)
    final, states, expected = trajectory
    if wanted is not None:
        states = states.index_select(0, wanted) if len(wanted) else states.new_empty(0, z0.shape[1])
    return Trajectory(final, states, expected)
