"""Common random numbers: the same for every subject and plan, and only extended by a longer future."""

import numpy as np
from jaxtyping import Float
from scipy.linalg import hadamard
from scipy.special import ndtri

BLOCK = 64  # Visits that are drawn at a time.
Noise = Float[np.ndarray, "draws block readings"]


def stratified(random: np.random.Generator, draws: int, *shape: int) -> Float[np.ndarray, " draws *shape"]:
    """Uniform numbers, of which each equal part of the unit interval gets one draw."""
    return (random.random((draws, *shape)).argsort(0) + random.random((draws, *shape))) / draws


def antithetic(random: np.random.Generator, draws: int, *shape: int) -> Float[np.ndarray, " draws *shape"]:
    """Evenly spread uniform numbers. The second half of the draws mirrors the first."""
    size = (draws // 2, *shape)
    first = 0.5 + random.choice([-1, 1], size) * (random.random(size).argsort(0) + 0.5) / draws
    return np.concatenate([first, 1 - first])


def normal_noise(random: np.random.Generator, draws: int, readings: int) -> Noise:
    """Antithetic, and with the tails that a rule's threshold needs."""
    noise = ndtri(antithetic(random, draws, BLOCK, readings))
    return noise / noise.std(0)


def orthogonal_signs(random: np.random.Generator, draws: int, readings: int) -> Noise:
    """Antithetic, ±1, and orthogonal between nearby visits, so that very few draws get a variance right."""
    pairs = draws // 2
    block, place = np.divmod(np.arange(BLOCK), pairs)
    signs = random.choice([-1, 1], (pairs, BLOCK, readings))[:, block] * hadamard(pairs)[:, place, None]
    # Flips that all pairs share keep them orthogonal, and break up the runs that a real record never has.
    signs *= random.choice([-1, 1], (BLOCK, readings))
    return np.concatenate([signs, -signs])
