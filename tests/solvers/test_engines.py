"""The kernels and the libraries against the torch engine, and all of them against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torchcde

from cdeite import Brownian, Control, MLPField, Solver, solve
from solvers import windows

FULL = {"activation": "silu", "relax": (0.01, 30), "diffusion": True}


def outputs_and_gradients(field, jump, z0, control, method):
    ends = control.knots[control.last_knot]
    at = ends[:, None] * ends.new_tensor([0.9, 0.0, 0.37])
    noise = Brownian(3, 2) if field.diffusion else None
    solution = solve(field, z0, control, jump=jump, method=method, at=at, noise=noise, keep_states=True)
    outputs = [solution.final, solution.at, solution.states, solution.expected]
    loss = sum(output.sin().sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, [z0, *field.parameters(), *jump.parameters()])]


def assert_close(results, references, tolerance):
    for result, reference in zip(results, references, strict=True):
        assert reference.norm() > 0
        assert (result - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize("method", ["euler", "midpoint", "heun", "rk4"])
@pytest.mark.parametrize("options", [{}, FULL], ids=["plain", "full"])
def test_cpu_kernel_equals_the_torch_engine(random_problem, method, options):
    problem = random_problem(**options)
    fused, reference = (outputs_and_gradients(*problem, Solver(method, backend)) for backend in ("fused", "torch"))
    assert_close(fused, reference, 1e-9)


def test_cpu_kernel_takes_censored_readings_like_the_torch_engine(random_problem):
    *parts, plain = random_problem()
    sides = (torch.arange(len(plain.readings)) % 3 - 1).to(torch.int8)
    control = replace(plain, readings=replace(plain.readings, censored=sides))
    fused, reference = (outputs_and_gradients(*parts, control, Solver(backend=name)) for name in ("fused", "torch"))
    assert_close(fused, reference, 1e-9)
    assert not torch.allclose(fused[0], outputs_and_gradients(*parts, plain, Solver())[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("batch", "hidden", "width"),
    [(1, 1, 1), (3, 32, 64), (150, 33, 70), (9, 128, 128), (520, 100, 128)],
)
@pytest.mark.parametrize(("method", "options"), [("midpoint", FULL), ("rk4", {"activation": "silu"})])
def test_kernels_in_float32_at_any_size(random_problem, device, batch, hidden, width, method, options):
    problem = random_problem(batch, hidden, width, dtype=torch.float32, device=device, **options)
    fused, reference = (outputs_and_gradients(*problem, Solver(method, backend)) for backend in ("fused", "torch"))
    assert_close(fused, reference, 2e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_simulate_readings_like_the_torch_engine(random_problem, device):
    field, jump, z0, control = random_problem(dtype=torch.float32, device=device)
    with torch.no_grad():
        fused, reference = (
            solve(field, z0, control, jump=jump, simulate=True, method=Solver(backend=backend)).final
            for backend in ("fused", "torch")
        )
    assert_close([fused], [reference], 1e-5)


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_gradients_match_finite_differences(random_problem, backend):
    field, jump, z0, control = random_problem(batch=4, **FULL)

    def loss():
        solution = solve(field, z0, control, jump=jump, noise=Brownian(), method=Solver(backend=backend))
        return solution.final.sin().sum() + solution.expected.cos().sum()

    tensors = [z0, *field.parameters(), *jump.parameters()]
    for tensor, gradient in zip(tensors, torch.autograd.grad(loss(), tensors), strict=True):
        nudge = 1e-7 * torch.randn_like(tensor)
        with torch.no_grad():
            tensor += nudge
            above = loss()
            tensor -= 2 * nudge
            below = loss()
            tensor += nudge
        assert gradient.norm() > 0
        assert (above - below) / 2 == pytest.approx((gradient * nudge).sum().item(), rel=1e-4)


def test_gradients_reach_increments_that_are_zero():
    torch.manual_seed(0)
    field, z0 = MLPField(3, 4, 2).double(), torch.randn(2, 3, dtype=torch.float64)
    dx = torch.tensor([[[0.3, 0], [0, 0]], [[0, -0.2], [0.1, 0.1]]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda dx: solve(field, z0, Control.from_increments(dx, [2, 1])).final, dx)


def test_batch_mates_change_nothing(random_problem):
    field, jump, z0, control = random_problem(batch=70, dtype=torch.float32, relax=(0.1, 1))
    together = solve(field, z0, control, jump=jump).final
    lanes = torch.tensor([41, 3])
    np.testing.assert_allclose(
        solve(field, z0[lanes], control.select(lanes), jump=jump).final.detach(), together[lanes].detach(), atol=1e-5
    )


@pytest.mark.parametrize(
    ("backend", "place", "tolerance"),
    [
        ("fused", {}, 1e-10),
        ("torch", {}, 1e-10),
        pytest.param("fused", {"device": "cuda", "dtype": torch.float32}, 1e-5, marks=pytest.mark.gpu),
    ],
)
def test_checkpoints_change_nothing(random_problem, backend, place, tolerance, monkeypatch):
    problem = random_problem(batch=6, **place, **FULL)
    reference = outputs_and_gradients(*problem, Solver(backend=backend))
    monkeypatch.setattr(windows, "TAPED_STEPS", 4)
    monkeypatch.setattr(windows, "CPU_FLOATS", 10)
    monkeypatch.setattr(windows, "GPU_BYTES_PER_FLOAT", 1e12)
    assert_close(outputs_and_gradients(*problem, Solver(backend=backend)), reference, tolerance)


@pytest.mark.parametrize(("backend", "steps"), [("fused", 20_000), ("torch", 3_000)])
def test_a_long_record_keeps_little_for_its_backward_pass(backend, steps):
    torch.manual_seed(0)
    field, kept = MLPField(32, 64, 2, relax=(0.1, 1)), []
    control = Control.from_increments(torch.rand(1, steps, 2) / 10)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda x: x):
        final = solve(field, torch.zeros(1, 32), control, method=Solver("euler", backend)).final
    final.sum().backward()
    assert sum(kept) < 34 * steps  # No more than one state a step.
    assert all(0 < parameter.grad.norm() < torch.inf for parameter in field.parameters())


@pytest.mark.parametrize(
    ("library", "own", "tolerance"),
    [
        (Solver("midpoint", "torchdiffeq"), "midpoint", 1e-10),
        (Solver("midpoint", "torchcde"), "midpoint", 1e-10),
        (Solver("euler", "torchsde"), "euler", 1e-10),
        (Solver("heun", "torchsde"), "heun", 1e-10),
    ],
    ids=str,
)
def test_libraries_agree_with_our_schemes(random_problem, library, own, tolerance):
    problem = random_problem(batch=4, diffusion=library.backend == "torchsde")
    assert_close(outputs_and_gradients(*problem, library), outputs_and_gradients(*problem, own), tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"method": "dopri5", "backend": "torchdiffeq", "rtol": 1e-7, "atol": 1e-9}, 1e-5),
        ({"method": "dopri5", "backend": "torchcde", "rtol": 1e-7, "atol": 1e-9}, 1e-5),
        ({"method": "midpoint", "backend": "torchsde"}, 0.05),  # Its adjoint is exact only as the step shrinks.
    ],
    ids=["torchdiffeq", "torchcde", "torchsde"],
)
def test_adjoints_agree_with_backpropagation(random_problem, options, tolerance):
    problem = random_problem(batch=3, events=3, activation="silu", diffusion=options["backend"] == "torchsde")
    adjoint, direct = (outputs_and_gradients(*problem, Solver(**options, adjoint=flag)) for flag in (True, False))
    assert_close(adjoint, direct, tolerance)


@pytest.mark.parametrize("path", ["linear", "hermite"])
def test_paths_equal_torchcde_on_the_whole_record(path):
    torch.manual_seed(0)
    field, z0 = MLPField(4, 8, 3, activation="silu").double(), torch.randn(2, 4, dtype=torch.float64)
    knots = torch.randn(2, 5, 3, dtype=torch.float64)
    spline = torchcde.LinearInterpolation(knots)
    if path == "hermite":
        spline = torchcde.CubicSpline(torchcde.hermite_cubic_coefficients_with_backward_differences(knots))
    settings = {"method": "midpoint", "options": {"step_size": 1 / 128}, "adjoint": False}
    with torch.no_grad():
        theirs = torchcde.cdeint(spline, lambda _, z: field(z), z0, spline.interval, **settings)[:, -1]
        method = Solver("dopri5", "torchcde", rtol=1e-7, path=path)
        ours = solve(field, z0, Control.from_increments(knots.diff(dim=1)), method=method).final
    np.testing.assert_allclose(ours, theirs, atol=2e-4)
