"""Numbers as people write them, with no guess where a spelling has two readings."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from irregular_data.parsing.options import Options
from irregular_data.parsing.table import Table, distinct, fit, flags, texts, trimmed

MISSING = ["", ".", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "___"]  # "none" is a category.
SPACES = r"[ '\x{2019}\x{a0}\x{202f}\x{2009}]"
BOUND = r"(?:[<>]=?|[≤≥])\s*"
PLAIN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
NAMED = {"true": 1.0, "false": 0.0, "inf": np.inf, "+inf": np.inf, "-inf": -np.inf, "infinity": np.inf}


class Cells(NamedTuple):
    """A column read as numbers. A cell is a number, a word, or neither if it is empty."""

    number: Float[np.ndarray, " rows"]
    word: Int[np.ndarray, " rows"] | None = None  # Indexes `words`, or is -1. None if no cell is a word.
    words: pa.Array | None = None

    @property
    def filled(self) -> Bool[np.ndarray, " rows"]:
        return ~np.isnan(self.number) if self.word is None else ~np.isnan(self.number) | (self.word >= 0)


def is_numeric(column: pa.Array) -> bool:
    kind = column.type
    return any(test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean))


def cells(table: Table, column: str, options: Options) -> Cells:
    if is_numeric(table[column]):
        return Cells(table[column].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    codes, values = distinct(table[column])
    words = trimmed(values)
    number = parse(table, words, codes, options)
    empty = flags(pc.is_in(pc.utf8_lower(words), pa.array(MISSING + [word.lower() for word in options.missing])))
    is_word = np.isnan(number) & ~empty
    if not is_word.any():
        return Cells(number[codes])
    return Cells(number[codes], np.where(is_word, is_word.cumsum() - 1, -1)[codes], words.filter(is_word))


def values_of(table: Table, options: Options) -> Cells:
    """The value column. Only here is a number in `missing`, such as -1, an empty cell: it may be a real time."""
    read = cells(table, "value", options)
    codes = [float(word) for word in options.missing if re.fullmatch(PLAIN, word)]
    return read._replace(number=np.where(np.isin(read.number, codes), np.nan, read.number)) if codes else read


def numbers(table: Table, column: str, options: Options) -> Float[np.ndarray, " rows"]:
    """A column that holds no words, with NaN for its empty cells or if it is absent."""
    if column not in table:
        return np.full(len(table), np.nan)
    read = cells(table, column, options)
    table.refuse(
        read.filled & ~np.isfinite(read.number),
        lambda row: f"{column} is {table.cell(column, row)!r}. Give a finite number, or list that text in missing=.",
    )
    return read.number


def with_bounds(table: Table, column: str, signs: np.ndarray) -> pa.Array:
    """The column with each row's sign, such as "<", before its value, for formats that keep the two apart."""
    signs = np.where(table.filled(column), signs, "")
    return pa.array(signs + texts(table[column]), pa.string()) if (signs != "").any() else table[column]


def parse(table: Table, words: pa.Array, codes: Int[np.ndarray, " rows"], options: Options) -> Float[np.ndarray, " n"]:
    """The number that each word spells, or NaN. `codes` says which word each row holds, or is -1."""
    shown = {options.decimal} if options.decimal else marks(table)
    if not shown & {",", "?"}:
        return _spelt(words, ".")
    point, comma = _spelt(words, "."), _spelt(words, ",")
    if options.decimal:
        return comma
    if shown - {"?"} == {","}:
        return np.where(np.isnan(comma), point, comma)
    if shown - {"?"} != {"."}:
        table.refuse(
            np.append(np.abs(point - comma) > 0, False)[codes],
            lambda row: (
                f"{words[codes[row]].as_py()!r} is {point[codes[row]]:g} with a decimal point and "
                f"{comma[codes[row]]:g} with a decimal comma. Say which with decimal='.' or decimal=','."
            ),
        )
    return np.where(np.isnan(point), comma, point)


def marks(table: Table) -> set[str]:
    """The decimal marks that the source has shown, and "?" for a comma that could be either."""
    columns = [trimmed(distinct(column)[1]) for name, column in table.columns.items() if _may_spell(name, column)]
    if table.habits & {",", "?"} or any(fit(words, rf"(?:{BOUND})?[^,a-zA-Z]*,\d.*").any() for words in columns):
        for words in columns:
            words = pc.replace_substring_regex(words, f"^{BOUND}", "")
            point, comma = _spelt(words, "."), _spelt(words, ",")
            shown = {".": np.isnan(comma) > np.isnan(point), ",": np.isnan(point) > np.isnan(comma)}
            shown["?"] = np.abs(comma) < np.abs(point)
            table.habits.update(mark for mark, cases in shown.items() if cases.any())
    return table.habits & {".", ",", "?"}


def _may_spell(name: str, column: pa.Array) -> bool:
    return (
        name not in ("subject", "person", "variable", "unit")
        and not is_numeric(column)
        and (not pa.types.is_temporal(column.type))
    )


def _spelt(words: pa.Array, mark: str) -> Float[np.ndarray, " words"]:
    """Each word's value if `mark` is its decimal mark. Thousands may be set off by the other mark or a space."""
    number = np.full(len(words), np.nan)
    left = np.arange(len(words))
    if mark == ".":  # Nearly every file, so it is spared the patterns below.
        plain = fit(words, PLAIN)
        number[plain] = words.filter(plain).cast(pa.float64()).to_numpy()
        left, words = left[~plain], words.filter(~plain)
    number[left] = np.append(list(NAMED.values()), np.nan)[
        pc.index_in(pc.utf8_lower(words), pa.array(list(NAMED))).fill_null(-1).to_numpy()
    ]
    if fit(words, r"[^a-zA-Z]*\d.*").any():
        group = f"(?:[{',' if mark == '.' else '.'}]|{SPACES})"
        words = pc.replace_substring(words, "\N{MINUS SIGN}", "-")
        digits = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
        valid = fit(words, rf"[+-]?(?:{digits}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")
        bare = pc.replace_substring(pc.replace_substring_regex(words.filter(valid), group, ""), mark, ".")
        number[left[valid]] = bare.cast(pa.float64()).to_numpy()
    return number
