"""The fast path for MLPField and SurpriseJump: one kernel call per solve, on the CPU or a GPU."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from solvers.fields import MLPField, SurpriseJump
from solvers.fused.weights import Call, flow_weights, jump_weights, widen
from solvers.problem import Problem, Trajectory
from solvers.schemes import Scheme

GPU_LAYER = 128  # A block's weights have to fit in one program's registers.


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


def obstacle(problem: Problem, z0: Tensor) -> str | None:
    """Why no kernel can run this problem, if none can."""
    # A subclass or a hook may compute something else, which a kernel would silently ignore.
    if type(problem.field) is not MLPField or type(problem.jump) not in (SurpriseJump, type(None)):
        return "it takes only MLPField and SurpriseJump"
    parts = [part for part in (problem.field, problem.jump) if isinstance(part, nn.Module)]
    if any(part._forward_hooks or part._forward_pre_hooks for part in parts):
        return "it cannot run hooks"
    if torch.is_grad_enabled() and (problem.control.requires_grad or problem.simulate):
        return "it has no gradient for the control or for simulated readings"
    if z0.is_cuda and z0.dtype == torch.float32 and has_triton():
        if problem.jump is not None and problem.control.readings.censored is not None:
            return "it takes censored readings only on the CPU"
        largest = max(max(cast(MLPField, part).blocks.shape[1:]) for part in parts)
        return f"its layers hold at most {GPU_LAYER} units on CUDA" if largest > GPU_LAYER else None
    if not z0.is_cpu or z0.dtype not in (torch.float32, torch.float64):
        return "it takes float32 and float64 on the CPU, and float32 on CUDA with Triton"
    return None


def run(scheme: Scheme, problem: Problem, z0: Tensor, kernel: ModuleType | None = None) -> Trajectory:
    kernel = kernel or import_module("solvers.fused.gpu" if z0.is_cuda else "solvers.fused.cpu")
    field, control = cast(MLPField, problem.field), problem.control
    jump = cast(SurpriseJump, problem.jump) if len(control.readings) else None
    hidden = kernel.rounding(field.hidden)
    call = Call(
        flow=flow_weights(field, control.static, kernel.rounding),
        jump=jump_weights(jump, control.static, kernel.rounding) if jump else None,
        control=control,
        noise=z0.new_empty(0, hidden) if problem.noise is None else widen(problem.noise, hidden),
        scheme=scheme,
        smooth_flow=field.activation == "silu",
        smooth_jump=jump is not None and jump.activation == "silu",
        simulate=problem.simulate,
        training=torch.is_grad_enabled(),
    )
    final, states, expected = _Solve.apply(kernel, call, widen(z0, hidden), *call.flow, *(call.jump or ()))
    if hidden > field.hidden:
        final, states = final[:, : field.hidden], states[:, : field.hidden]
    return Trajectory(final, states, expected)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: ModuleType, call: Call, z0: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        trajectory, tape = kernel.forward(call, z0)
        context.kernel, context.call = kernel, call._replace(noise=z0)  # Saved below, where checkpoints can free it.
        context.set_materialize_grads(False)
        context.save_for_backward(z0, call.noise, *weights, *tape)
        context.weights = len(weights)
        return tuple(trajectory)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        z0, noise, *rest = context.saved_tensors  # This also checks that no weight changed meanwhile.
        shapes = (z0.shape, (0, z0.shape[1]), (len(context.call.control.readings), 2))
        pairs = zip(gradients, shapes, strict=True)
        d = Trajectory(*(z0.new_zeros(shape) if given is None else given.contiguous() for given, shape in pairs))
        d_z0, d_weights = context.kernel.backward(context.call._replace(noise=noise), z0, rest[context.weights :], d)
        return None, None, d_z0, *d_weights
