"""Ids of subjects and persons. Integers stay int64; anything else, such as 007, makes them all text."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int
from numpy.typing import NDArray

from irregular_data.errors import DataError
from irregular_data.parsing.numbers import MISSING
from irregular_data.parsing.table import Table, distinct, fit, flags, trimmed

SCIENTIFIC = r"-?\d(?:[.,]\d+)?[eE]\+\d+"
TOTAL = r"(?i)(?:(?:.* |sub-?)?totals?|total [a-z (].*|sum|mean|average|median|gesamt|summe)\W*"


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
            if fit(words, SCIENTIFIC).any():
                words = pa.array(map(_written_out, words.to_pylist()), pa.string())
                rounded = fit(words, SCIENTIFIC)
            words = pc.replace_substring_regex(words, r"^(-?\d+)\.00?$", r"\1")
            table.refuse_errors(column, codes, words)
            if (totals := fit(words, TOTAL)).any():
                table.refuse(totals[codes], f"the {column} {{{column}!r}} is a summary of other rows. Remove the row.")
            absent = flags(pc.is_in(pc.utf8_lower(words), pa.array(MISSING)))
            if (absent | fit(words, r"-?\d+")).all():  # Among other texts, NA may be somebody's id.
                words = pc.if_else(absent, "", words)
    used = np.bincount(codes, minlength=len(words)) > 0
    empty = pc.binary_length(words).to_numpy() == 0
    if (used & (empty | rounded)).any():
        fix = "list the column in ignore_columns=" if column == "person" else "remove the row"
        table.refuse(empty[codes], f"the {column} is empty. Fill it in, or {fix}.")
        table.refuse(
            rounded[codes],
            lambda row: f"the {column} {table.cell(column, row)!r} has lost digits. Save ids as integers or text.",
        )
    return (used.cumsum(dtype=np.int32) - 1)[codes], words.filter(used)


def _written_out(word: str) -> str:
    """1.0000E+00 as 1, if it shows every digit. R writes 1e+05, in lower case, only where that is exact and shorter."""
    if len(word) > 40 or not re.fullmatch(SCIENTIFIC, word, re.ASCII) or len(word.partition("+")[2]) > 3:
        return word
    number = Decimal(word.replace(",", "."))
    digits = f"{number:f}"
    if number.as_tuple().exponent in range(-40, 1) or ("e" in word and len(word) < len(digits) <= 15):
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return word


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


def loosely(ids: pa.Array) -> pa.Array:
    """Without what a spreadsheet or a typist changes: leading zeros and letter case."""
    return pc.utf8_ltrim(pc.utf8_lower(ids), "0")


def refuse_respelt(parts: Sequence[pa.Array], origins: Sequence[int], source: str) -> None:
    """007 in one source and 7 in another would part a subject from its doses. In one source, they are two subjects."""
    if len(set(origins)) < 2:
        return
    ids, origin = pa.concat_arrays(parts), np.repeat(origins, list(map(len, parts)))
    rows = pa.table({"id": ids, "loose": loosely(ids), "origin": origin}).to_pandas().drop_duplicates()
    told_apart = rows["loose"][rows.duplicated(["loose", "origin"])]
    rows = rows[~rows["loose"].isin(told_apart)].drop_duplicates("id")
    for loose in rows["loose"][rows.duplicated("loose")][:1]:
        one, other, *_ = rows["id"][rows["loose"] == loose]
        raise DataError(
            f"{source}: one source has the subject {one!r} and another {other!r}. Spell them alike, or further apart "
            "if they are two subjects."
        )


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
