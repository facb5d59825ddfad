"""NONMEM's data files, whose comment lines, blanks between fields and optional header no CSV reader follows."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Bool

from irregular_data.errors import DataError
from irregular_data.names import key
from irregular_data.parsing.columns import Wanted
from irregular_data.parsing.numbers import MISSING
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.sources import readable, whole
from irregular_data.parsing.table import Table, distinct, fit, trimmed
from irregular_data.readers.nonmem_labels import ITEMS, Columns, Labels

BINARY = (".parquet", ".pq", ".xlsx", ".xlsm", ".sas7bdat", ".xpt", ".sav")  # A .dta is NONMEM's text, not Stata's.
MOST_ABOVE = 1000  # Lines above the header.
COMMENTS = "rows marked as comments"
BLANK = f"(?i:0|{'|'.join(map(re.escape, MISSING))})"
NUMERIC = re.compile(r"[-+]?[\d.][-+\d.,:eE]*")


class _EveryColumn(Wanted):
    def find(self, header: list[str], source: str) -> dict[str, int]:
        return {f"{index}={name}": index for index, name in enumerate(header)}


def records(source: Any, columns: Columns, ignore: str, occasion: str, parser: TableParser) -> tuple[Table, Labels]:
    """The rows that are no comment. Data items go by their labels, and other columns by their names after "="."""
    if not isinstance(ignore, str) or len(ignore) != 1:
        raise DataError(f"ignore={ignore!r} must be one character. To filter rows by value, pass a filtered frame.")
    columns = columns.replace(",", " ").split() if isinstance(columns, str) else columns
    marks = "#" + ("A-Za-z@" if ignore == "@" else re.escape(ignore))
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() not in BINARY:
        table = _text(source, columns, marks, parser)
    else:
        table = whole(source, _EveryColumn({name: name for name in ("ID", "TIME")}), parser.options)
    header = [name.partition("=")[2] for name in table.columns]
    if header != [str(index) for index in range(len(header))] and _is_record(" ".join(header)):
        raise DataError(f"{table.source} has the record {header[:30]} for a header. Add a row of names above it.")
    labels = Labels(header, columns, occasion, parser.options.ignore_columns, table.source)
    cells = [*table.columns.values(), *[pa.nulls(len(table), pa.string())] * len(labels.names)]

    # A column called C is the custom for marking rows to skip, as is a C in a first column that holds nothing else.
    skipped = _spelt(cells[0], f"[{marks}].*")
    for name, index in list(labels.others.items()):
        leads, called = index == 0, key(name) == "c"
        if leads or called:
            marked, blank = _spelt(cells[index], "[Cc].*" if called else "C"), _spelt(cells[index], BLANK)
            if (leads and called) or ((marked | blank).all() and blank.any()):
                skipped |= marked
                del labels.others[name]
    named = {{"ID": "subject", "TIME": "time"}.get(item, item): index for item, index in labels.items.items()}
    named |= {f"={name}": index for name, index in labels.others.items()}
    table = replace(table, columns={name: cells[index] for name, index in named.items()})
    return parser.keep(table, ~skipped, COMMENTS), labels


def _spelt(column: pa.Array, pattern: str) -> Bool[np.ndarray, " rows"]:
    codes, values = distinct(column)
    return fit(trimmed(values), pattern)[codes]


def _text(source: Any, columns: Columns, marks: str, parser: TableParser) -> Table:
    name, path = os.fspath(source), Path(source).expanduser()
    with readable(path, name), pa.input_stream(path) as stream:
        lines = re.split(r"\r\n?|\n", stream.read().decode(parser.options.encoding).removeprefix("\ufeff"))
    comment = re.compile(rf'[\s"]*[{marks}]')
    positional = isinstance(columns, Sequence)
    top = _header(lines, comment, positional)
    if top < 0 and not positional:
        raise DataError(f"{name} has no header with ID and TIME. Name its columns as $INPUT does, with columns=.")
    filled = {number: line for number, line in enumerate(lines[top + 1 :], 1) if line.strip(' \t,;"')}
    heading = set(lines[: top + 1])  # $TABLE repeats it every 900 rows.
    kept = {number: line for number, line in filled.items() if not comment.match(line) and line not in heading}
    parser.audit[COMMENTS] += len(filled) - len(kept)

    title = lines[top].lstrip("#@ ") if top >= 0 else ""
    first = next(iter(kept.values()), title)
    header = _fields(title, _delimiter(title), f"{name}, the header")
    delimiter = _delimiter(title) if title and _delimiter(title) in first else _delimiter(first)
    rows = [_fields(line, delimiter, f"{name}, row {number}") for number, line in kept.items()]
    # Semicolons are used where the comma is the decimal mark, so 1.000 may be 1000.
    table = Table(name, {}, np.array(list(kept), np.int64), {"?"} if delimiter == ";" else set())
    if positional:  # As in NONMEM, fields past the end of $INPUT are dropped.
        header = [""] * max(len(columns or ()), 1)
    else:
        table.refuse(
            np.array([any(row[len(header) :]) for row in rows], bool),
            f"it has more than {len(header)} fields. If it is a comment, give its first character as ignore=. If not, "
            "name the fields by position with columns=.",
        )
    cells = zip_longest(header, *(row[: len(header)] for row in rows))
    return table.with_columns(
        **{f"{index}={column[0].strip()}": pa.array(column[1:], pa.string()) for index, column in enumerate(cells)}
    )


def _words(line: str) -> list[str]:
    return re.findall(r'[^\s,;"#@=]+', line)


def _is_record(line: str) -> bool:
    """Whether it has at least three numbers, and is no sentence that happens to hold some."""
    numeric = [bool(NUMERIC.fullmatch(word)) for word in _words(line)]
    return sum(numeric) >= max(3, len(numeric) / 2)


def _header(lines: list[str], comment: re.Pattern[str], positional: bool) -> int:
    """Of the lines above the first record, the one with the most labels, or -1. A comment is the last resort."""
    above = list(takewhile(lambda line: comment.match(line) or not _is_record(line), lines[:MOST_ABOVE]))
    labels = set(map(key, ITEMS))
    counts = [len(labels.intersection(map(key, set(_words(line))))) for line in above]
    if max(counts, default=0) >= (2 if positional else 1):
        ranks = [
            (count > 1, not comment.match(line), count, -len(line)) for line, count in zip(above, counts, strict=True)
        ]
        return ranks.index(max(ranks))
    return 0 if above and _words(above[0]) and not any(map(NUMERIC.fullmatch, _words(above[0]))) else -1


def _delimiter(line: str) -> str:
    return next((mark for mark in ";\t," if mark in line), " ")


def _fields(line: str, delimiter: str, place: str) -> list[str]:
    """Each line is split alone, so that a stray quote cannot swallow the rows below it."""
    if delimiter == " ":
        line = " ".join(line.split())
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line.rstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise DataError(
            f"{place}: the quotes in {line[:80]!r} do not close. Remove them, or the line break in the cell."
        ) from error
