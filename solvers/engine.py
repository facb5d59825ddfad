"""The torch engine: the definition of a solve, for any field on any device."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad

from solvers.control import TIME
from solvers.fields import Terms
from solvers.problem import Field, Jump, Problem, Trajectory
from solvers.schemes import Scheme
from solvers.truncated import expected_innovation

State = Float[Tensor, "batch hidden"]
IMPLICIT_GROWTH = 0.1  # The most growth in a step, in logs, that `rosenbrock_step` treats implicitly.
_FORWARD_MODE = threading.Lock()  # Torch has one level of forward derivatives for all threads.


class Step(NamedTuple):
    """One step of the subjects that are still running."""

    dx: Float[Tensor, "batch channels"]
    given: Float[Tensor, "batch inputs+static"]
    duration: Float[Tensor, "batch 1"]
    noise: State | None


Stepper = Callable[[Field, State, Step], State]


def evaluate(field: Field, z: State, given: Float[Tensor, "batch inputs+static"]) -> Terms:
    result = field(z, given) if given.shape[1] else field(z)
    terms = result if isinstance(result, Terms) else Terms(result)
    return terms._replace(matrix=terms.matrix[..., None]) if terms.matrix.ndim == 2 else terms


def increments(field: Field, z: State, step: Step) -> tuple[State, State | None]:
    """The drive and the decay over a whole step, with the field frozen at z: dz = drive - decay * z."""
    matrix, rate, diffusion = evaluate(field, z, step.given)
    if matrix.shape != (*z.shape, step.dx.shape[1]):
        expected = (*z.shape, step.dx.shape[1])
        raise ValueError(f"The field must return (batch, hidden, channels) = {expected}; got {tuple(matrix.shape)}.")
    drive = (matrix * step.dx[:, None]).sum(-1)
    if diffusion is not None and step.noise is not None:
        drive = drive + diffusion * step.noise
    return drive, None if rate is None else rate * step.dx[:, TIME, None]


def slope(field: Field, z: State, step: Step, damped: bool = False) -> State:
    """dz/ds, where s runs from 0 to 1 over the step. Damping keeps a fixed step stable at any rate."""
    drive, decay = increments(field, z, step)
    if damped:
        return advance(z, drive, decay) - z
    return drive if decay is None else drive - decay * z


def advance(z: State, drive: State, decay: State | None) -> State:
    """Solve dz/ds = drive - decay * z exactly from s = 0 to 1."""
    if decay is None:
        return z + drive
    small = decay.abs() < 1e-3  # The quotient's gradient cancels badly here, so use its series.
    safe = torch.where(small, 1.0, decay)
    share = torch.where(small, 1 + decay * (-1 / 2 + decay * (1 / 6 - decay / 24)), -torch.expm1(-safe) / safe)
    return z + share * (drive - decay * z)


def explicit_step(scheme: Scheme, field: Field, z: State, step: Step) -> State:
    def mix(weights: tuple[float, ...], stages: list[tuple[State, State | None]]) -> State:
        used = [(weight, *stage) for weight, stage in zip(weights, stages, strict=True) if weight]
        drives = [weight * drive for weight, drive, _ in used]
        decays = [weight * decay for weight, _, decay in used if decay is not None]
        return advance(z, sum(drives[1:], drives[0]), sum(decays[1:], decays[0]) if decays else None)

    stages = [increments(field, z, step)]
    for node in scheme.nodes[1:]:
        stages.append(increments(field, mix((node,), stages[-1:]), step))
    return mix(scheme.weights, stages)


def rosenbrock_step(field: Field, z: State, step: Step) -> State:
    """ROS2 (Verwer and others, 1999): linearly implicit, of order 2, and stable on any stiff field."""
    batch, hidden = z.shape
    identity = torch.eye(hidden, dtype=z.dtype, device=z.device)
    # One copy of the batch per direction. torch.func would be shorter, but cannot run under a checkpoint.
    copies = Step(step.dx.repeat(hidden, 1), step.given.repeat(hidden, 1), step.duration.repeat(hidden, 1), None)
    with _FORWARD_MODE, forward_ad.dual_level():
        nudged = forward_ad.make_dual(z.repeat(hidden, 1), identity.repeat_interleave(batch, 0))
        columns = forward_ad.unpack_dual(slope(field, nudged, copies) + 0 * nudged).tangent
    assert columns is not None
    jacobian = columns.unflatten(0, (hidden, batch)).permute(1, 2, 0)
    # The scheme damps fast growth as it does fast decay. It has order 2 with any matrix, so take the growth out.
    growth = torch.linalg.eigvals(jacobian.detach().nan_to_num(0, 0, 0)).real.amax(1).clamp(min=0)
    shift = (growth / IMPLICIT_GROWTH).floor() * IMPLICIT_GROWTH  # In whole amounts, so that it has no gradient.
    system = identity - (1 + 0.5**0.5) * (jacobian - shift[:, None, None] * identity)
    first = torch.linalg.solve_ex(system, slope(field, z, step)[..., None]).result[..., 0]
    second = torch.linalg.solve_ex(system, (slope(field, z + first, step) - 2 * first)[..., None]).result[..., 0]
    return z + 1.5 * first + 0.5 * second


def _filled(jump: Jump, z: State, readings: Tensor, sides: Tensor, static: Tensor) -> Tensor:
    """The readings, with each censored one as what the jump expects of it beyond its limit."""
    mean, log_scale = jump(z, readings, static, False)[1].unbind(-1)
    beyond = mean + expected_innovation(readings.nan_to_num() - mean, (log_scale * (sides != 0)).exp(), sides)
    return torch.where(sides == 0, readings, beyond)


def run(stepper: Stepper, problem: Problem, z0: State) -> Trajectory:
    """Step all subjects together, each through its own steps, dropping each as its record ends."""
    control = problem.control
    rank = control.order.argsort()
    position = torch.arange(control.steps, device=z0.device) - control.offsets[control.lane]
    packed = (position * len(control) + rank[control.lane]).argsort()
    running = position.bincount().tolist()  # Waits for the device here, so that the loop never does.

    def by_position(rows: Tensor) -> tuple[Tensor, ...]:
        return rows[packed].split(running)

    moves, inputs = by_position(control.moves.dense(control.channels)), by_position(control.inputs)
    durations = by_position(control.durations.to(z0.dtype)[:, None])
    noises = None if problem.noise is None else by_position(problem.noise)
    jump = problem.jump if len(control.readings) else None
    readings = by_position(control.readings.dense(control.variables, torch.nan)) if jump else ()
    sides: tuple[Tensor, ...] = ()
    if jump and control.readings.censored is not None:
        sides = by_position(replace(control.readings, value=control.readings.censored).dense(control.variables))
    z, static = z0[control.order], control.static[control.order]
    states, predictions = [], []
    for index, count in enumerate(running):
        given = torch.cat([inputs[index], static[:count]], 1)
        step = Step(moves[index], given, durations[index], noises[index] if noises else None)
        z = stepper(problem.field, z[:count], step)
        if jump:
            values = _filled(jump, z, readings[index], sides[index], static[:count]) if sides else readings[index]
            z, prediction = jump(z, values, static[:count], problem.simulate)
            predictions.append(prediction)
        states.append(z)

    unpacked = packed.argsort()
    path = torch.cat(states)[unpacked]
    final = torch.cat([z0, path])[control.last_knot]
    if not jump:
        return Trajectory(final, path, z0.new_zeros(0, 2))
    return Trajectory(final, path, torch.cat(predictions)[unpacked[control.readings.step], control.readings.channel])
