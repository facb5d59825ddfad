"""Normal numbers looked up by a hashed key. The CPU and the GPU both build their Brownian motion from these."""

from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from solvers.compiling import compiled

DEPTH = 5  # Increments are exact in law unless two times fall within one 32nd of a cell.
NODES = 2 << DEPTH
POOL = 1 << 16  # So that one hash gives four places in the pool.
# SplitMix64's constants.
GOLDEN, FIRST, SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@cache
def pool(device: torch.device) -> Float[Tensor, " 2*pool"]:
    """A ring of normal numbers of variance 1/4, twice over. A vector of noise is the sum of four keyed stretches.

    The ring has a flat spectrum, so its autocorrelation is zero at every lag and units are exactly uncorrelated.
    """
    spectrum = np.exp(2j * np.pi * (mix(np.arange(POOL // 2 + 1, dtype=np.uint64)) / 2.0**64))
    spectrum[0], spectrum[-1] = 0, 1
    ring = np.fft.irfft(spectrum)
    return torch.tensor(np.tile(ring / (2 * ring.std()), 2), dtype=torch.float32, device=device)


@compiled
def mix(x: Any) -> Any:
    """Hash a uint64, or an array of them."""
    x = x + np.uint64(GOLDEN)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(FIRST)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(SECOND)
    return x ^ (x >> np.uint64(31))
