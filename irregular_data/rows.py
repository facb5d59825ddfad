"""Parsed rows, as a mapping of equally long arrays, and the few ways they are rearranged.

Rows have a subject, time, variable and value. They have a word, censored, end, reported, position or origin
only where one is needed, since a cohort's memory is mostly these arrays.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

Rows = dict[str, np.ndarray]

BLANK = {"word": np.int32(-1), "censored": np.int8(0), "end": np.nan, "reported": np.nan}


def select(rows: Rows, which: np.ndarray | slice) -> Rows:
    if isinstance(which, np.ndarray) and which.dtype == bool:
        which = slice(None) if which.all() else np.flatnonzero(which)
    return {name: column[which] for name, column in rows.items()}


def column(rows: Rows, name: str) -> np.ndarray:
    return rows[name] if name in rows else np.full(len(rows["subject"]), BLANK[name])


def join(parts: Sequence[Rows]) -> Rows:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: np.concatenate([column(part, name) for part in parts]) for name in names}


def changes(*keys: np.ndarray) -> Bool[np.ndarray, " rows"]:
    """Where a run of equal keys begins."""
    new = np.zeros(len(keys[0]), bool)
    new[:1] = True
    for key in keys:
        new[1:] |= key[1:] != key[:-1]
    return new


def moments(group: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """One integer that sorts as (group, time) does. Sorting it is several times faster than a lexsort."""
    steps = np.diff(group)
    if ((steps > 0) | ((steps == 0) & (time[1:] >= time[:-1]))).all():  # Most files are in this order already.
        return changes(group, time).cumsum()
    times, rank = np.unique(time, return_inverse=True)
    return (group - group.min()).astype(np.int64) * len(times) + rank
