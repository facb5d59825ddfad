"""The one call that integrates an ODE, CDE or SDE."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from solvers import engine
from solvers.brownian import Brownian
from solvers.choice import Solver
from solvers.control import Control, round_off
from solvers.fields import MLPField, SurpriseJump
from solvers.problem import Field, Jump, Problem
from solvers.windows import Integration, integrate


class SolverError(ArithmeticError):
    """A subject's state stopped being finite. The message names the subject and the time.

    Example:
        >>> import torch
        >>> cdeite.solve(torch.square, torch.ones(1, 1), cdeite.schedule(2, step=0.1))
        Traceback (most recent call last):
        solvers.solve.SolverError: The state of subject 0 stopped being finite near time ...
    """


@dataclass(frozen=True)
class Solution:
    """What `solve` returns. With noise, every tensor has a leading axis of draws.

    Attributes:
        final: Each subject's last state.
        at: The states at the queried times, NaN where the query was. None without queries.
        states: The state after each step, laid out like the control's steps. None unless they were kept.
        expected: The mean and log scale that the jump predicted for each reading.
        kl: Each path's divergence from the prior. None without a prior.

    Example:
        >>> import torch
        >>> solution = cdeite.solve(torch.neg, torch.ones(2, 1), cdeite.schedule([1, 2], step=0.5), at=[0.2, 0.4, 1])
        >>> solution.at.shape, solution.failed.tolist()
        (torch.Size([2, 3, 1]), [False, False])
    """

    final: Float[Tensor, "*draws batch hidden"]
    at: Float[Tensor, "*draws batch queries hidden"] | None
    states: Float[Tensor, "*draws steps hidden"] | None
    expected: Float[Tensor, "*draws readings 2"]
    kl: Float[Tensor, "*draws batch"] | None

    @property
    def failed(self) -> Bool[Tensor, "*draws batch"]:
        """Whose state stopped being finite."""
        return ~self.final.isfinite().all(-1)


def solve(
    field: Field,
    z0: Float[Tensor, "batch hidden"],
    control: Control,
    *,
    method: str | Solver = "midpoint",
    at: Float[Tensor, "batch queries"] | ArrayLike | None = None,
    before: bool = False,
    jump: Jump | None = None,
    simulate: bool = False,
    noise: Brownian | None = None,
    prior: Callable[[Tensor], Tensor] | None = None,
    keep_states: bool = False,
    throw: bool = True,
) -> Solution:
    """Integrate dz = field(z) dX, with each subject on its own steps.

    Args:
        field: Maps z, and the control's inputs and static features if it has any, to a tensor of
            (batch, hidden, channels), to (batch, hidden) if time is the only channel, or to `Terms`.
        z0: Each subject's first state. It sets the precision and the device.
        control: What drives each subject, from `schedule`, `Control.from_increments` or `Cohort.control`.
        method: A scheme's name, or a `Solver`.
        at: Times to report, for everyone or as a row per subject padded with NaN. They change nothing.
        before: Report the state just before a dose or reading at a queried time, not just after.
        jump: What readings do to the state; see `SurpriseJump`.
        simulate: Take the readings as standard noise, from which the jump draws readings of its own.
        noise: Drives the field's diffusion.
        prior: A drift, z -> (batch, hidden). `kl` is then the divergence of the path's law from that
            of the prior with the same diffusion and the same start.
        keep_states: Also return the state after every step.
        throw: Raise `SolverError` for a failed subject. Otherwise it is marked in `failed`.

    Returns:
        The final states and whatever else was asked for. Gradients reach `z0`, the field and the control.

    Example:
        >>> import torch
        >>> decay = cdeite.solve(lambda z: -z, torch.ones(1, 1), cdeite.schedule(1, step=0.1), method="rk4")
        >>> round(decay.final.item(), 4)
        0.3679
    """
    solver = Solver(method) if isinstance(method, str) else method
    if z0.ndim != 2 or len(z0) != len(control) or not z0.is_floating_point():
        raise ValueError(f"z0 must hold floats as ({len(control)} subjects, hidden); got {z0.dtype} {tuple(z0.shape)}.")
    control = control.to(z0.device, z0.dtype)
    _check(Problem(field, control, jump), z0, solver, noise, prior)
    times = None if at is None else _query_times(control, at)
    keys = None
    if noise is not None:
        keys = control.remember(_keys, noise)
        control, z0 = control.repeat(noise.draws), z0.repeat(noise.draws, 1)
        times = None if times is None else times.repeat(noise.draws, 1)

    run = Integration(solver, Problem(field, control, jump, simulate=simulate), keys)
    solution = _solve(run, z0, times, before, keep_states or prior is not None)
    # One sum is the cheap test; it can overflow on its own, so the slow test has the last word.
    if throw and not solution.final.detach().sum().isfinite() and solution.failed.any():
        raise _failure(run, z0, solution.failed.nonzero()[:, 0])
    if prior is not None and solution.states is not None:
        solution = replace(solution, kl=_path_kl(field, prior, control, torch.cat([z0, solution.states])))
    if noise is None:
        return solution
    parts = {name: part for name, part in vars(solution).items() if part is not None}
    split = {name: part.unflatten(0, (noise.draws, len(part) // noise.draws)) for name, part in parts.items()}
    return replace(solution, **split)


def _keys(control: Control, noise: Brownian) -> Int[Tensor, " draws*batch"]:
    return noise.keys(control.subjects).to(control.start.device)


def _solve(run: Integration, z0: Tensor, times: Tensor | None, before: bool, keep_states: bool) -> Solution:
    control = run.problem.control
    if times is None:
        final, states, expected = integrate(run, z0, None if keep_states else control.offsets[:0])
        return Solution(final, None, states if keep_states else None, expected, None)

    lanes, slots = (~times.isnan()).nonzero(as_tuple=True)
    asked = times[lanes, slots]
    taken = control.taken(lanes, asked, before)
    moved = taken.nonzero()[:, 0]
    steps = (control.offsets[lanes] + taken - 1)[moved]
    final, states, expected = integrate(run, z0, None if keep_states else steps)
    knots = z0.index_select(0, lanes).index_copy_(0, moved, states[steps] if keep_states else states)
    problem = Problem(run.problem.field, control.branch(lanes, taken, asked))
    answers = integrate(
        Integration(run.solver, problem, None if run.keys is None else run.keys[lanes]), knots, steps[:0]
    ).final
    if len(asked) < times.numel():
        answers = z0.new_full((*times.shape, z0.shape[1]), torch.nan).index_put((lanes, slots), answers)
    return Solution(final, answers.reshape(*times.shape, z0.shape[1]), states if keep_states else None, expected, None)


def _query_times(control: Control, at: Tensor | ArrayLike) -> Float[Tensor, "batch queries"]:
    given = at if isinstance(at, Tensor) else torch.tensor(np.array(at))
    times = torch.atleast_2d(given.to(control.start))
    if times.ndim != 2 or len(times) not in (1, len(control)):
        raise ValueError(f"at must be (queries,) or ({len(control)} subjects, queries); got {tuple(times.shape)}.")
    times = times.expand(len(control), -1)
    if given.is_floating_point() and given.dtype != times.dtype:
        times = _on_knots(control, times, given.dtype)
    within = times.clamp(control.start[:, None], control.knots[control.last_knot, None])
    if (outside := (times - within).abs() > round_off(within, control.step)).any():
        lane, slot = outside.nonzero()[0].tolist()
        raise ValueError(
            f"Subject {control.subjects[lane]} is asked at {times[lane, slot]:.10g}, but its control runs from "
            f"{control.start[lane]:.10g} to {control.knots[control.last_knot[lane]]:.10g}. "
            "Extend the control, or ask within it."
        )
    return within


def _on_knots(
    control: Control, times: Float[Tensor, "batch queries"], dtype: torch.dtype
) -> Float[Tensor, "batch queries"]:
    """A time that equals a knot in its own precision means that knot, and so is on the right side of a dose."""
    lanes, flat = torch.arange(len(times), device=times.device).repeat_interleave(times.shape[1]), times.flatten()
    taken = control.taken(lanes, flat)
    earlier, later = (control.knots[control.knot(lanes, n.minimum(control.lengths[lanes]))] for n in (taken, taken + 1))
    nearest = torch.where(flat - earlier <= later - flat, earlier, later)
    return torch.where(nearest.to(dtype) == flat, nearest, flat).view_as(times)


def _check(problem: Problem, z0: Tensor, solver: Solver, noise: Brownian | None, prior: object) -> None:
    """The kernels trust these sizes, so they are checked here."""
    field, control, jump = problem.field, problem.control, problem.jump
    static = control.static.shape[1]
    found = {"hidden": z0.shape[1], "channels": control.channels, "inputs": control.inputs.shape[1], "static": static}
    checks: list[tuple[MLPField | SurpriseJump, dict[str, int]]] = (
        [(field, found)] if isinstance(field, MLPField) else []
    )
    if isinstance(jump, SurpriseJump) and len(control.readings):
        checks.append((jump, {"hidden": z0.shape[1], "variables": control.variables, "static": static}))
    for part, sizes in checks:
        name = type(part).__name__
        if (own := {size: getattr(part, size) for size in sizes}) != sizes:
            raise ValueError(f"The {name} was built for {own}, but z0 and the control have {sizes}.")
        if (part.first.dtype, part.first.device) != (z0.dtype, z0.device):
            raise ValueError(f"The {name} is {part.first.dtype} on {part.first.device}; move it to z0 with .to(z0).")
    if len(control.readings) and jump is None:
        raise ValueError("The control has readings, which would be lost. Give a `jump`.")
    if isinstance(field, MLPField):
        diffuses = field.diffusion
    else:
        with torch.no_grad():
            given = torch.cat([z0.new_zeros(len(z0), control.inputs.shape[1]), control.static], 1)
            diffuses = engine.evaluate(field, z0, given).diffusion is not None
    if diffuses != (noise is not None) or (prior is not None and not diffuses):
        raise ValueError("A field with a diffusion needs noise=Brownian(...), and noise and a prior need such a field.")
    if diffuses and not solver.takes_noise:
        raise ValueError(f"{solver} cannot take noise. Use 'euler', 'heun' or backend='torchsde'.")


def _path_kl(field: Field, prior: Callable[[Tensor], Tensor], control: Control, knots: Tensor) -> Tensor:
    """Girsanov's integral of half the squared gap between the drifts over the diffusion, by left points."""
    timed = (control.durations > 0).nonzero()[:, 0]
    z, lane, duration = knots[control.previous[timed]], control.lane[timed], control.durations[timed, None].to(knots)
    given = torch.cat([control.inputs[timed], control.static[lane]], 1)
    terms = engine.evaluate(field, z, given)
    step = engine.Step(control.moves.select(timed).dense(control.channels), given, duration, None)
    gap = engine.slope(lambda *_: terms, z, step) - prior(z) * duration
    assert terms.diffusion is not None
    # Where the drifts agree there is no divergence, even with no noise.
    cost = (gap / torch.where(gap == 0, 1.0, terms.diffusion)).square() / (2 * duration)
    return knots.new_zeros(len(control)).index_add(0, lane, cost.sum(1))


@torch.no_grad()
def _failure(run: Integration, z0: Tensor, failed: Int[Tensor, " failed"]) -> SolverError:
    """Solve the first failed subject again, alone, to find when it failed."""
    lane = failed[:1]
    control = run.problem.control.select(lane)
    alone = Integration(run.solver, replace(run.problem, control=control), None if run.keys is None else run.keys[lane])
    good = int(torch.cat([z0[lane], integrate(alone, z0[lane], None).states]).isfinite().all(1).sum())
    begin, end = control.knots[max(good - 1, 0)], control.knots[min(good, control.steps)]
    inside = torch.lerp(begin, end, torch.linspace(0, 1, 21, dtype=torch.float64, device=z0.device))
    answers = _solve(alone, z0[lane], inside[None], True, False).at
    assert answers is not None
    time = inside[min(int(answers[0].isfinite().all(1).sum()), 20)]
    others = f" So did {len(failed) - 1} more." if len(failed) > 1 else ""
    return SolverError(
        f"The state of subject {control.subjects[0]} stopped being finite near time {time:.4g}.{others} Take smaller "
        "steps, use method='rosenbrock' if the field is stiff, or pass throw=False and read `failed`."
    )
