"""Ids of subjects and persons. Integers stay int64; anything else, such as 007, makes them all text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int
from numpy.typing import NDArray

from irregular_data.readers.numbers import MISSING
from irregular_data.readers.table import Table, distinct, fit, flags, trimmed


def read_ids(table: Table, column: str) -> tuple[Int[np.ndarray, " rows"], pa.Array]:
    """Each row's position in an array of ids, as text. Every id in it is some row's."""
    codes, values = distinct(table[column])
    if pa.types.is_floating(values.type):  # Integers that shared a column with an empty cell.
        number = values.to_numpy(zero_copy_only=False)
        exact = 2.0 ** (np.finfo(number.dtype).nmant + 1)
        rounded = np.abs(number) >= exact
        words = pa.array(["" if math.isnan(value) else f"{value:.16g}" for value in number.tolist()])
    else:
        words = trimmed(values)
        rounded = np.zeros(len(words), bool)
        if not pa.types.is_integer(values.type):
            rounded = fit(words, r"-?\d(?:[.,]\d+)?[eE]\+\d+")
            words = pc.replace_substring_regex(words, r"^(-?\d+)\.0$", r"\1")
            absent = flags(pc.is_in(pc.utf8_lower(words), pa.array(MISSING)))
            if (absent | fit(words, r"-?\d+")).all():  # Among other texts, NA may be somebody's id.
                words = pc.if_else(absent, "", words)
    used = np.bincount(codes, minlength=len(words)) > 0
    empty = pc.binary_length(words).to_numpy() == 0
    if (used & (empty | rounded)).any():
        table.refuse(empty[codes], f"the {column} is empty. Fill it in, or remove the row.")
        table.refuse(
            rounded[codes],
            lambda row: f"the {column} {table.cell(column, row)!r} has lost digits. Save ids as integers or text.",
        )
    return (used.cumsum(dtype=np.int32) - 1)[codes], words.filter(used)


def unite(parts: Sequence[pa.Array]) -> tuple[NDArray[Any], list[Int[np.ndarray, " ids"]]]:
    """The sorted distinct ids of several arrays, and where each array's are among them."""
    words = pa.concat_arrays(parts)
    ids = words.to_numpy(zero_copy_only=False)
    if fit(words, r"0|-?[1-9]\d{0,18}").all():
        try:
            ids = words.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:  # Past 64 bits, so they stay text.
            ids = ids.astype(object)
    found, positions = np.unique(ids, return_inverse=True)
    return found, np.split(positions.astype(np.int32), np.cumsum([len(part) for part in parts])[:-1])


def id_texts(table: Table, column: str) -> NDArray[Any]:
    """Each row's id as text, or the empty text where it has none."""
    found, filled = np.full(len(table), "", object), table.filled(column)
    if filled.any():
        codes, words = read_ids(table.only(column).where(filled), column)
        found[filled] = words.to_numpy(zero_copy_only=False)[codes]
    return found


def as_text(ids: NDArray[Any]) -> pa.Array:
    return pa.array(ids).cast(pa.string())


def find(table: Table, column: str, ids: pa.Array) -> Int[np.ndarray, " rows"]:
    """Where each row's id is among `ids`, which are text, or -1."""
    codes, words = read_ids(table, column)
    return pc.index_in(words, ids).fill_null(-1).to_numpy()[codes]
