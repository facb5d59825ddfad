"""The Triton kernels: on a GPU if there is one, and otherwise interpreted and compiled ahead of time."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from cdeite import Brownian, Solver, schedule, solve
from solvers import brownian, engine, fused
from solvers.problem import Problem
from solvers.schemes import SCHEMES

pytest.importorskip("triton")
from solvers.fused import gpu
from solvers.fused.gpu import noise

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.mark.parametrize(
    ("method", "options"),
    [("midpoint", {"activation": "silu", "relax": (0.01, 30), "diffusion": True}), ("heun", {})],
    ids=["full", "plain"],
)
@pytest.mark.parametrize("tiled", [False, True])
def test_triton_kernel_equals_the_torch_engine(random_problem, method, options, tiled, monkeypatch):
    monkeypatch.setattr(gpu, "_shares_weights", lambda *_: tiled)
    field, jump, z0, control = random_problem(batch=3, events=5, dtype=torch.float32, device=DEVICE, **options)
    problem = Problem(field, control, jump, z0.new_empty(control.steps, 5).normal_() if options else None)
    engines = [
        partial(fused.run, SCHEMES[method], kernel=gpu),
        partial(engine.run, partial(engine.explicit_step, SCHEMES[method])),
    ]
    results = []
    for run in engines:
        outputs = run(problem, z0)
        loss = sum(output.sin().sum() for output in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, [z0, *field.parameters(), *jump.parameters()])])
    for result, reference in zip(*results, strict=True):
        assert (result - reference).norm() < 1e-4 * reference.norm()


@pytest.mark.filterwarnings("ignore:overflow")
def test_triton_noise_equals_the_cpu_noise():
    control = schedule([3, 0.9], start=[-1.2, 0], step=0.5, growth=1, doses=[(0, 0.125, 1, 1), (1, 0.31, 1, 1)])
    keys = Brownian(5).keys(control.subjects)
    on_device = noise.increments(keys.to(DEVICE), control.to(DEVICE, torch.float32), 6).cpu()
    torch.testing.assert_close(on_device, brownian.increments(keys, control, 6).float())


def test_kernels_compile_for_hopper():
    # Triton reads TRITON_INTERPRET on import, so compiling needs a process of its own.
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    script = Path(__file__).with_name("compile_for_hopper.py")
    report = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert report.stdout.split().count("sm_90") == 9, report.stderr


@pytest.mark.gpu
def test_a_fused_solve_never_waits_for_the_gpu(random_problem):
    field, jump, z0, control = random_problem(dtype=torch.float32, device="cuda", relax=(0.1, 1))

    def step(control):
        solve(field, z0, control, jump=jump, method=Solver(backend="fused"), throw=False).final.sum().backward()

    step(replace(control))  # Compiles.
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(control)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert z0.grad.isfinite().all()


@pytest.mark.gpu
def test_the_torch_engine_waits_no_more_often_for_a_longer_record(random_problem):
    def waits(events):
        field, jump, z0, control = random_problem(events=events, dtype=torch.float32, device="cuda", relax=(0.1, 1))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                solve(field, z0, control, jump=jump, method=Solver(backend="torch")).final.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert waits(60) == waits(5)
