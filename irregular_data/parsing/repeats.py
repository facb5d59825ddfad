"""Tell doses that were copied, as by loading a table twice, from equal doses that were given together."""

import numpy as np
from jaxtyping import Bool, Int

from irregular_data.rows import changes

RUN = 3  # So many repeated rows in a row are no coincidence.


def copied_boluses(
    repeat: Int[np.ndarray, " repeats"],
    is_bolus: Bool[np.ndarray, " rows"],
    subject: Int[np.ndarray, " rows"],
    origin: Int[np.ndarray, " rows"],
) -> Int[np.ndarray, " copies"]:
    """Of the sorted rows that `repeat` the one before, the boluses that have the marks of a copy.

    Those are: a twin in another source, a run of repeated rows or of repeated boluses, and a whole record repeated.
    """
    dosed = is_bolus[repeat]
    copied = origin[repeat] != origin[repeat - 1]
    run, length = _runs(repeat)
    copied |= length >= RUN
    rows = np.searchsorted(subject, subject[repeat], "right") - np.searchsorted(subject, subject[repeat])
    copied |= (length > 1) & (np.bincount(run)[run] + length >= rows)
    rank = is_bolus.cumsum()
    length = _runs(rank[repeat[dosed]])[1]
    copied[dosed] |= (length >= RUN) | ((length > 1) & (dosed.sum() + length == rank[-1]))
    return repeat[copied & dosed]


def _runs(repeat: Int[np.ndarray, " repeats"]) -> tuple[Int[np.ndarray, " repeats"], Int[np.ndarray, " repeats"]]:
    """Each repeat's run of rows that are all repeated, and how many distinct rows that has."""
    original = repeat - np.arange(len(repeat))  # Its place among the distinct rows.
    run = np.cumsum(np.diff(original, prepend=original[:1]) > 1)
    return run, np.bincount(run[changes(original)])[run]
