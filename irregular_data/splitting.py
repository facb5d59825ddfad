"""Random splits that keep each person whole, and depend only on the ids and the seed."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import NDArray

from irregular_data.errors import DataError


def choose(persons: NDArray[Any], fraction: float, seed: int) -> Bool[np.ndarray, " subjects"]:
    if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
        raise DataError(f"fraction={fraction!r} must be between 0 and 1.")
    rank, count = _shuffled(persons, 2, seed)
    return rank < np.clip(round(fraction * count), 1, count - 1)


def folds(persons: NDArray[Any], count: int, seed: int) -> Int[np.ndarray, " subjects"]:
    if not isinstance(count, Integral) or count < 2:
        raise DataError(f"count={count!r} must be a whole number of at least 2 folds.")
    return _shuffled(persons, count, seed)[0] % count


def _shuffled(persons: NDArray[Any], parts: int, seed: int) -> tuple[Int[np.ndarray, " subjects"], int]:
    """The place of each subject's person in a random order, and the number of persons."""
    found, which = np.unique(persons, return_inverse=True)
    if len(found) < parts:
        raise DataError(f"{parts} parts need at least {parts} persons, and the cohort has {len(found)}.")
    return np.random.default_rng(seed).permutation(len(found))[which], len(found)
