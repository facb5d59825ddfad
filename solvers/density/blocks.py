"""Products of square matrices whose rows are one vector each."""

import numpy as np

from solvers.linear import STATES
from solvers.vectors import Vector, element, inline, kernel, loader, store

Array = np.ndarray
_load = loader(STATES)


@inline
def row(matrix: Array, index: int) -> Vector:
    return _load(matrix, index, 0)


@inline
def put(matrix: Array, index: int, vector: Vector) -> None:
    store(matrix, index, 0, vector)


@inline
def add(matrix: Array, index: int, vector: Vector) -> None:
    store(matrix, index, 0, _load(matrix, index, 0) + vector)


@inline
def times(vector: Vector, matrix: Array) -> Vector:
    """vector @ matrix, in two sums so that neither waits for the other."""
    even, odd = element(vector, 0) * row(matrix, 0), element(vector, 1) * row(matrix, 1)
    for k in range(2, STATES, 2):
        even += element(vector, k) * row(matrix, k)
        odd += element(vector, k + 1) * row(matrix, k + 1)
    return even + odd


@kernel
def add_product(out: Array, keep: float, left: Array, right: Array) -> None:
    """out = keep * out + left @ right, where `keep` is 0 or 1. Only `left` may be a transposed view."""
    for i in range(0, STATES, 4):
        first = row(right, 0)
        a, b, c, d = left[i, 0] * first, left[i + 1, 0] * first, left[i + 2, 0] * first, left[i + 3, 0] * first
        for k in range(1, STATES):
            own = row(right, k)
            a, b, c, d = (
                a + left[i, k] * own,
                b + left[i + 1, k] * own,
                c + left[i + 2, k] * own,
                d + left[i + 3, k] * own,
            )
        if keep:
            a, b, c, d = a + row(out, i), b + row(out, i + 1), c + row(out, i + 2), d + row(out, i + 3)
        put(out, i, a)
        put(out, i + 1, b)
        put(out, i + 2, c)
        put(out, i + 3, d)


@kernel
def transpose(out: Array, matrix: Array) -> None:
    for i in range(STATES):
        for k in range(STATES):
            out[i, k] = matrix[k, i]


@inline
def copy(out: Array, matrix: Array) -> None:
    for i in range(len(matrix)):
        put(out, i, row(matrix, i))
