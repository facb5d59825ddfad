"""Find the engine that runs a problem as a `Solver` asks."""

from functools import partial
from importlib import import_module

from torch import Tensor

from solvers import engine, fused
from solvers.choice import LIBRARIES, Solver
from solvers.problem import Engine, Problem
from solvers.schemes import SCHEMES


def fuses(solver: Solver, problem: Problem, z0: Tensor) -> bool:
    """Whether a fused kernel will run it. Raises if the solver demands one and none can."""
    if solver.backend not in ("auto", "fused") or solver.method not in SCHEMES:
        return False
    obstacle = fused.obstacle(problem, z0)
    if obstacle and solver.backend == "fused":
        raise ValueError(f"The fused kernel cannot run this: {obstacle}. Use backend='auto'.")
    return not obstacle


def engine_for(solver: Solver, problem: Problem, z0: Tensor) -> Engine:
    if solver.backend in LIBRARIES:  # A library is imported only once it is asked for.
        return partial(import_module(f"solvers.backends.{LIBRARIES[solver.backend]}").run, solver)
    if solver.method == "rosenbrock":
        return partial(engine.run, engine.rosenbrock_step)
    if fuses(solver, problem, z0):
        return partial(fused.run, SCHEMES[solver.method])
    return partial(engine.run, partial(engine.explicit_step, SCHEMES[solver.method]))
