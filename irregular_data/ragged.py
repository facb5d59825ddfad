"""Index ragged NumPy arrays, whose rows of unequal length lie end to end.

`solvers.control` has the same two functions for tensors on any device. These keep torch out of reading.
"""

import numpy as np
from jaxtyping import Int


def offsets_of(counts: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows+1"]:
    """Where each row begins, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def spans(first: Int[np.ndarray, " rows"], counts: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " total"]:
    """Concatenate the ranges that begin at `first` and have these lengths."""
    offsets = offsets_of(counts)
    return np.repeat(first - offsets[:-1], counts) + np.arange(offsets[-1])
