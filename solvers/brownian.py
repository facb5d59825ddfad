"""Brownian motion as a pure function of seed, subject, draw and time.

Time is cut into cells with one keyed normal each. A time inside a cell is reached by halving the
cell, with a keyed bridge at each halving, so any two grids see the same path.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from solvers.compiling import compiled, compiler
from solvers.control import Control
from solvers.fused import has_triton
from solvers.normals import NODES, POOL, mix, pool
from solvers.threads import in_parallel, thread_count


@dataclass(frozen=True)
class Brownian:
    """The noise of an SDE. A subject's path is the same in any batch, on any query grid and on any device.

    Args:
        seed: With a subject's id, the draw and the control's `step`, all that a path depends on.
        draws: How many independent paths each subject gets.

    Example:
        >>> import torch
        >>> def field(z):
        ...     return cdeite.Terms(-z, diffusion=torch.ones_like(z))
        >>> control = cdeite.schedule([1, 2], step=0.5)
        >>> cdeite.solve(field, torch.zeros(2, 1), control, noise=cdeite.Brownian(draws=10)).final.shape
        torch.Size([10, 2, 1])
    """

    seed: int = 0
    draws: int = 1

    def __post_init__(self) -> None:
        if self.draws < 1:
            raise ValueError(f"draws must be at least 1; got {self.draws}.")

    def keys(self, subjects: NDArray[Any]) -> Int[Tensor, " draws*batch"]:
        """A 64-bit key for each draw of each subject."""
        if subjects.dtype.kind not in "iu":
            digests = b"".join(hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in subjects)
            subjects = np.frombuffer(digests, "<u8")
        seeded = mix(mix(np.array([self.seed]).astype(np.uint64)) + subjects.astype(np.uint64))
        return torch.from_numpy(mix(seeded + np.arange(self.draws, dtype=np.uint64)[:, None]).ravel().view(np.int64))


def increments(keys: Int[Tensor, " batch"], control: Control, hidden: int) -> Float[Tensor, "steps hidden"]:
    """The change of each subject's Brownian motion over each of its steps."""
    like = control.inputs
    if hidden > POOL:
        raise ValueError(f"Noise has at most {POOL:,} dimensions; the state has {hidden:,}.")
    if like.is_cuda and like.dtype == torch.float32 and has_triton():
        from solvers.fused.gpu import noise  # Imports Triton, which need not be installed.

        return noise.increments(keys, control, hidden)
    out = torch.empty(control.steps, hidden, dtype=like.dtype)
    arrays = (
        keys.cpu().numpy(),
        control.offsets.cpu().numpy(),
        control.start.cpu().numpy(),
        control.clock.cpu().numpy(),
    )
    table, threads = pool(torch.device("cpu")).numpy(), thread_count(control.steps, least=500)
    in_parallel(lambda first: _fill(first, threads, *arrays, float(control.step), table, out.numpy()), range(threads))
    return out.to(like.device)


@compiler(inline="always")
def _add_normals(key: Any, cell: int, node: int, weight: float, table: np.ndarray, out: np.ndarray) -> None:
    bits = mix(np.uint64(key) + np.uint64(cell * NODES + node))
    mask = np.uint64(POOL - 1)
    a, b, c, d = bits & mask, bits >> np.uint64(16) & mask, bits >> np.uint64(32) & mask, bits >> np.uint64(48)
    for unit in range(np.uint64(len(out))):
        out[unit] += weight * ((table[a + unit] + table[b + unit]) + (table[c + unit] + table[d + unit]))


@compiled
def _fill(
    first: int,
    stride: int,
    keys: Int[np.ndarray, " batch"],
    offsets: Int[np.ndarray, " batch+1"],
    start: Float[np.ndarray, " batch"],
    clock: Float[np.ndarray, " steps"],
    width: float,
    table: Float[np.ndarray, " 2*pool"],
    out: Float[np.ndarray, "steps hidden"],
) -> None:
    root, hidden = np.sqrt(width), out.shape[1]
    behind, inside = np.empty(hidden), np.empty(hidden)  # Minus the last point's rise within its cell; this one's.
    for lane in range(first, len(keys), stride):
        key, previous, before = keys[lane], 0, np.nan
        for step in range(offsets[lane] - 1, offsets[lane + 1]):
            begins = step < offsets[lane]
            position = (start[lane] if begins else clock[step]) / width
            if position == before:
                out[step] = 0
                continue
            cell = int(np.floor(position + 1e-9))
            share, before = position - cell, position
            for crossed in range(cell if begins else previous, cell):
                _add_normals(key, crossed, 0, 1.0, table, behind)
            inside[:] = 0
            # Lévy's construction: a straight line, plus a tent for each interval that holds the point.
            node, span = 0, 1.0
            while share > 1e-9:
                if node == 0:
                    weight = share
                elif node < NODES // 2:
                    weight = np.sqrt(span) * min(share, 1 - share)
                else:
                    weight = np.sqrt(span * share * (1 - share))  # All the variance that is left.
                _add_normals(key, cell, node, weight, table, inside)
                if node >= NODES // 2:
                    break
                if node:
                    right = int(share > 0.5 - 1e-9)
                    node, share, span = 2 * node + right, 2 * share - right, span / 2
                else:
                    node = 1
            for unit in range(hidden):
                if not begins:
                    out[step, unit] = root * (behind[unit] + inside[unit])
                behind[unit] = -inside[unit]
            previous = cell
