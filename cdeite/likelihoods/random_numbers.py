"""Common random numbers: the same for every subject and plan, and only extended by a longer future.

A design gives those of some visits. Each draw has an antithetic twin, with the same visits and the opposite noise.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import hadamard
from scipy.special import ndtri

CHOICES = 64  # Of a gap between visits, and of which variables a visit reads.


class VisitDraws(NamedTuple):
    gap: Int[np.ndarray, "draws visits"]
    pattern: Int[np.ndarray, "draws visits"]
    noise: Float[np.ndarray, "draws visits readings"]  # With a mean of 0 and a variance of 1.


def antithetic(key: list[int], draws: int, size: int) -> Float[np.ndarray, "draws size"]:
    """Evenly spread uniform numbers. The second half of the draws mirrors the first."""
    random = np.random.default_rng(key)
    ranks = random.random((draws // 2, size)).argsort(0)
    first = 0.5 + random.choice([-1, 1], ranks.shape) * (ranks + 0.5) / draws
    return np.concatenate([first, 1 - first])


def stratified_design(seed: int, draws: int, visits: int, readings: int) -> VisitDraws:
    """A Latin hypercube at each visit. Its noise is normal, with the tails that a rule's threshold needs."""
    rows, pairs = [], draws // 2
    for visit in range(visits):
        random, noise = np.random.default_rng([seed, visit, 0]), ndtri(antithetic([seed, visit, 1], draws, readings))
        uniforms = (random.random((pairs, 2)).argsort(0) + random.random((pairs, 2))) / pairs
        rows.append((*np.tile(uniforms.T * CHOICES, 2).astype(int), noise / noise.std(0)))
    return VisitDraws(*(np.stack(part, 1) for part in zip(*rows, strict=True)))


def stratified_normals(seed: int, draws: int, visits: int, size: int) -> Float[np.ndarray, "draws visits size"]:
    """A Latin hypercube at each visit, which reaches any tail. A draw and its twin get the same numbers."""
    rows, shape = [], (draws // 2, size)
    for visit in range(visits):
        random = np.random.default_rng([seed, visit, 3])
        rows.append(ndtri((random.random(shape).argsort(0) + random.random(shape)) / shape[0]))
    return np.tile(np.stack(rows, 1), (2, 1, 1))


def orthogonal_design(seed: int, draws: int, visits: int, readings: int) -> VisitDraws:
    """Its noise is ±1, and orthogonal between nearby visits, so that very few draws get a variance right."""
    rows, pairs = [], draws // 2
    block, place = np.divmod(np.arange(visits), pairs)
    # Flips that all pairs share keep them orthogonal, and break up the runs that a real record never has.
    flips = np.sign(np.random.default_rng([seed, pairs]).normal(size=(visits, readings)))
    for pair in range(pairs):
        timing, choosing, noise = (np.random.default_rng([seed, pair, stream]) for stream in range(3))
        gap, pattern = timing.integers(CHOICES, size=visits), (choosing.random(visits) * CHOICES).astype(int)
        signs = flips * np.sign(noise.normal(size=flips.shape))[block] * hadamard(pairs)[pair, place, None]
        rows += [(gap, pattern, signs), (gap, pattern, -signs)]
    return VisitDraws(*map(np.stack, zip(*rows, strict=True)))
