"""The luck of each simulated course. It is the same for every subject and plan, and a longer future only extends it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import ndtri

from cdeite.likelihoods.visits import GAPS, PATTERNS, Visits

DRAWS = 32


def uniforms(key: list[int], size: int, mirrored: bool = True) -> Float[np.ndarray, "draws size"]:
    """Evenly spread over the draws, which come in pairs that mirror each other or else agree."""
    random, half = np.random.default_rng(key), DRAWS // 2
    ranks = random.random((half, size)).argsort(0)
    if not mirrored:
        return np.tile((ranks + random.random((half, size))) / half, (2, 1))
    first = 0.5 + random.choice([-1, 1], (half, size)) * (ranks + 0.5) / DRAWS
    return np.concatenate([first, 1 - first])


class Rounds(NamedTuple):
    """Each draw's visits, in the model's time."""

    time: Float[np.ndarray, "draws visits"]
    seen: Bool[np.ndarray, "draws visits readings"]
    noise: Float[np.ndarray, "draws visits readings"]

    @classmethod
    def draw(cls, visits: Visits, end: float, seed: int) -> "Rounds":
        gaps, patterns, mixing = (buffer.cpu().numpy() for buffer in (visits.gaps, visits.patterns, visits.mixing))
        time = np.zeros(DRAWS)
        rows: list[tuple[np.ndarray, ...]] = []
        while time.min() <= end * 1.001:
            timing, choosing = uniforms([seed, len(rows), 0], 2, mirrored=False).T
            noise = ndtri(uniforms([seed, len(rows), 1], len(mixing)))
            time = time + gaps[(timing * GAPS).astype(int)]
            rows.append((time, patterns[(choosing * PATTERNS).astype(int)], noise / noise.std(0) @ mixing))
        return cls(*(np.stack(part, 1) for part in zip(*rows, strict=True)))
