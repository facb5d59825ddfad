"""Compile every Triton kernel for sm_90 with the arguments of a real solve, and launch none."""

from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from cdeite import Brownian, MLPField, SurpriseJump, schedule
from solvers import fused
from solvers.control import Sparse
from solvers.fused import gpu
from solvers.fused.gpu import noise
from solvers.problem import Problem
from solvers.schemes import SCHEMES

TYPES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32", torch.int64: "*i64"}


def type_of(argument):
    if isinstance(argument, tuple):
        return type(argument)(*map(type_of, argument))
    return (
        TYPES[argument.dtype] if isinstance(argument, torch.Tensor) else "i32" if isinstance(argument, int) else "fp32"
    )


def compile_only(kernel, *arguments, grid, warmup, num_warps, **named):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    constants = {parameter.name: values[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
    signature = {name: "constexpr" if name in constants else type_of(values[name]) for name in kernel.arg_names}
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": num_warps})
    if compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]:
        print(kernel, "sm_90")


if __name__ == "__main__":
    JITFunction.run = compile_only
    control = schedule([1], step=1).to("cpu", torch.float32)
    readings = Sparse(control.moves.offsets, control.moves.channel, control.moves.value)
    control = replace(control, readings=readings, variables=1, inputs=torch.ones(1, 1))
    field = MLPField(32, 64, 1, inputs=1, activation="silu", relax=(0.1, 1), diffusion=True)
    increments = noise.increments(Brownian().keys(control.subjects), control, 32)
    problem = Problem(field, control, SurpriseJump(32, 64, 1), increments)
    for tiled in (False, True):
        gpu._shares_weights = lambda *_, tiled=tiled: tiled
        fused.run(SCHEMES["midpoint"], problem, torch.zeros(1, 32), gpu).states.sum().backward()
