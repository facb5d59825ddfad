"""A batch of rows from one source, as Arrow columns that still hold what the source held."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from irregular_data.errors import DataError

HEADER_ROWS = 100  # How far down a file its header may be.
NARROW = {ord(sign) + 0xFEE0: sign for sign in "0123456789.-"}  # From the full-width forms of East Asian keyboards.
UNCOMPUTED = "#UNCOMPUTED!"  # Stands for a formula that was saved with no result.
SHEET_ERROR = rf"{UNCOMPUTED}|#(?:REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|CALC!|###+)|Err:\d{{3}}"
RECALCULATE = "which is a formula's error, or one with no saved result. Correct it, or open and save the workbook."


@dataclass(frozen=True)
class Table:
    source: str
    columns: dict[str, pa.Array]
    rows: Int[np.ndarray, " rows"]  # Counted from 1, below the header.
    # What the source has shown so far of how it writes numbers and dates. Its batches share this.
    habits: set[str] = field(default_factory=set)
    clocked: tuple[str, ...] = ()  # Columns of times that are on the cohort's clock already.
    origin: int = 0  # Which source of a list it is from.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> pa.Array:
        return self.columns[column]

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def take(self, positions: Int[np.ndarray, " kept"]) -> Table:
        columns = {name: column.take(positions) for name, column in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[positions])

    def where(self, keep: Bool[np.ndarray, " rows"]) -> Table:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def with_columns(self, **columns: Any) -> Table:
        """Add or replace columns, given as arrays or as one text for every row."""
        return replace(self, columns=self.columns | {name: self._column(new) for name, new in columns.items()})

    def with_times(self, **columns: Float[np.ndarray, " rows"]) -> Table:
        """Add or replace columns of times that a reader has worked out on the cohort's clock."""
        return replace(self.with_columns(**columns), clocked=(*self.clocked, *columns))

    def only(self, *names: str) -> Table:
        return replace(self, columns={name: self[name] for name in names if name in self})

    def filled(self, column: str) -> Bool[np.ndarray, " rows"]:
        """Which cells are neither null nor blank. An absent column has none."""
        if column not in self:
            return np.zeros(len(self), bool)
        if self[column].type in (pa.float64(), pa.int64()) or pa.types.is_temporal(self[column].type):
            return ~flags(self[column].is_null(nan_is_null=True))
        codes, values = distinct(self[column])
        return (pc.binary_length(trimmed(values)).to_numpy() > 0)[codes]

    def without_blank_rows(self) -> Table:
        return self.where(np.any([self.filled(name) for name in self.columns], axis=0))

    def cell(self, column: str, position: int) -> Any:
        return self[column][position].as_py()

    def place(self, position: int) -> str:
        subject = self.cell("subject", position) if "subject" in self else None
        return f"{self.source}, row {self.rows[position]}" + ("" if subject in (None, "") else f" (subject {subject})")

    def refuse(self, bad: Bool[np.ndarray, " rows"], problem: str | Callable[[int], str]) -> None:
        """Raise if any row is bad. A text may quote the first one's cells, as in "{value!r}"."""
        if not bad.any():
            return
        first, others = int(bad.argmax()), int(bad.sum()) - 1
        if isinstance(problem, str):
            message = problem.format_map({name: self.cell(name, first) for name in self.columns})
        else:
            message = problem(first)
        raise DataError(f"{self.place(first)}: {message}" + (f" ({others:,} more like it.)" if others else ""))

    def refuse_errors(self, column: str, codes: Int[np.ndarray, " rows"], words: pa.Array) -> None:
        """A spreadsheet's error is no name. `codes` says which of the words each row holds."""
        if (broken := fit(words, SHEET_ERROR)).any():
            self.refuse(broken[codes], f"the {column} is {{{column}}}, {RECALCULATE}")

    def _column(self, values: Any) -> pa.Array:
        if isinstance(values, str):
            return pa.DictionaryArray.from_arrays(np.zeros(len(self), np.int32), [values])
        return to_arrow(values)


def to_arrow(values: Any, encoding: str = "utf-8") -> pa.Array:
    """A column of any library as one Arrow array. Python objects of mixed types, and bytes, become text."""
    if isinstance(values, pa.Array | pa.ChunkedArray) and "binary" in str(values.type):
        values = values.to_numpy(zero_copy_only=False)
    if isinstance(values, pd.Series | np.ndarray):
        if isinstance(values, pd.Series) and isinstance(values.dtype, pd.CategoricalDtype):
            codes, categories = values.array.codes, values.array.categories.to_series()
            return pa.DictionaryArray.from_arrays(codes, to_arrow(categories, encoding), mask=codes < 0)
        if values.dtype == object and pd.api.types.infer_dtype(values) != "string":
            words = [value.decode(encoding) if isinstance(value, bytes) else str(value) for value in values]
            values = pa.array(words, pa.string(), mask=np.asarray(pd.isna(values)))
        else:
            values = pa.array(values, from_pandas=True)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def distinct(column: pa.Array) -> tuple[Int[np.ndarray, " rows"], pa.Array]:
    """Each row's position among the column's distinct values, which end with a null.

    Parsing those in place of the rows is what makes text cheap.
    """
    if pa.types.is_null(column.type) or pa.types.is_string_view(column.type):
        column = column.cast(pa.string())
    encoded = column.dictionary_encode()
    values, codes = encoded.dictionary, encoded.indices
    if codes.null_count:
        codes = codes.cast(pa.int32()).fill_null(len(values))
    return codes.to_numpy(), pa.concat_arrays([values, pa.nulls(1, values.type)])


def trimmed(values: pa.Array) -> pa.Array:
    """As text with no outer spaces, plain digits, and each accent in its one composed form."""
    words = pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("")
    accented = ~flags(pc.string_is_ascii(words))
    if accented.any():
        composed = [unicodedata.normalize("NFC", word).translate(NARROW) for word in words.filter(accented).to_pylist()]
        words = pc.replace_with_mask(words, accented, pa.array(composed))
    return words


def labels(column: pa.Array) -> tuple[Int[np.ndarray, " rows"], list[str]]:
    """Each row's position in a list of texts. A null is the empty text."""
    codes, values = distinct(column)
    return codes, trimmed(values).to_pylist()


def texts(column: pa.Array) -> np.ndarray:
    """Each row's text, as an array of objects."""
    codes, words = labels(column)
    return np.array(words, object)[codes]


def flags(values: pa.Array) -> Bool[np.ndarray, " rows"]:
    return values.to_numpy(zero_copy_only=False)


def fit(words: pa.Array, pattern: str) -> Bool[np.ndarray, " words"]:
    """Which words are wholly of this pattern."""
    return flags(pc.match_substring_regex(words, f"^(?:{pattern})$"))
