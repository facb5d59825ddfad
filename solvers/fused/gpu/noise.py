"""The Brownian motion of `solvers.brownian`, number for number, in Triton."""

import triton
import triton.language as tl
from jaxtyping import Float, Int
from torch import Tensor

from solvers import normals
from solvers.control import Control
from solvers.fused.gpu import on_device, rounding

NODES = tl.constexpr(normals.NODES)
GOLDEN, FIRST, SECOND = map(tl.constexpr, (normals.GOLDEN, normals.FIRST, normals.SECOND))


def increments(keys: Int[Tensor, " batch"], control: Control, hidden: int) -> Float[Tensor, "steps hidden"]:
    out = control.inputs.new_empty(control.steps, rounding(hidden))
    positions, table = control.knots / control.step, normals.pool(out.device)
    with on_device(out):
        fill[(len(control),)](
            keys, control.offsets, positions, table, out, control.step**0.5, out.shape[1], num_warps=1
        )
    return out[:, :hidden]


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x += tl.full((), GOLDEN, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full((), FIRST, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), SECOND, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _normals(key: tl.tensor, cell: tl.tensor, node: tl.tensor, table: tl.tensor, hidden: tl.constexpr) -> tl.tensor:
    bits, unit = _mix((key + cell * NODES + node).to(tl.uint64, bitcast=True)), tl.arange(0, hidden)
    total = tl.zeros((hidden,), tl.float32)
    for part in tl.static_range(4):
        total += tl.load(table + ((bits >> (16 * part)) & 0xFFFF).to(tl.int32) + unit)
    return total


@triton.jit
def _place(key: tl.tensor, position: tl.tensor, table: tl.tensor, hidden: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The cell of a position, and the path's rise from the start of that cell."""
    cell = tl.floor(position + 1e-9).to(tl.int64)
    share, inside = position - cell, tl.zeros((hidden,), tl.float32)
    if share > 1e-9:
        inside = share.to(tl.float32) * _normals(key, cell, 0, table, hidden)
    node, span = tl.full((), 1, tl.int64), tl.full((), 1, tl.float32)
    while (share > 1e-9) & (node < NODES):
        left, right = share.to(tl.float32), (1 - share).to(tl.float32)
        variance = tl.where(node < NODES // 2, tl.minimum(left, right) * tl.minimum(left, right), left * right)
        inside += tl.sqrt(span * variance) * _normals(key, cell, node, table, hidden)
        side = (share + 1e-9 > 0.5).to(tl.int64)
        node, share, span = 2 * node + side, 2 * share - side, span / 2
    return cell, inside


@triton.jit
def fill(
    keys: tl.tensor,
    offsets: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    root: float,
    hidden: tl.constexpr,
) -> None:
    lane, batch = tl.program_id(0), tl.num_programs(0)
    key = tl.load(keys + lane)
    previous, behind = _place(key, tl.load(positions + lane), table, hidden)
    for step in range(tl.load(offsets + lane), tl.load(offsets + lane + 1)):
        cell, inside = _place(key, tl.load(positions + batch + step), table, hidden)
        rise = inside - behind
        for crossed in range(previous, cell):
            rise += _normals(key, crossed, 0, table, hidden)
        tl.store(out + step * hidden + tl.arange(0, hidden), root * rise)
        previous, behind = cell, inside
