"""Open files and frames as batches of rows, and find the columns asked for."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa

from irregular_data.errors import DataError
from irregular_data.names import key
from irregular_data.parsing.columns import Wanted
from irregular_data.parsing.delimited import read_delimited
from irregular_data.parsing.options import Options
from irregular_data.parsing.statistical import FORMATS, read_statistical
from irregular_data.parsing.table import HEADER_ROWS, Table, labels, to_arrow, trimmed
from irregular_data.parsing.workbooks import read_sheet

BATCH_ROWS = 1 << 19
WORKBOOKS = (".xlsx", ".xlsm")
TEXTUAL = ("subject", "person", "source", "target", "variable", "unit", "reason")  # Roles that hold names.
ENCODINGS = "Text that is not UTF-8 needs encoding=, such as 'cp1252' for Excel's Western CSV, or 'utf-16'."

Batches = Iterator[dict[str, pa.Array]]


def tables(source: Any, wanted: Wanted, options: Options, what: str = "") -> Iterator[Table]:
    """Every batch of a path, a pandas or polars frame, or a list of these. Errors call it `what`, if that is given."""
    parts = list(_parts(source, options))
    if not parts:
        raise DataError("The list of sources is empty. Give at least one path or frame.")
    wanted = replace(wanted, ignored=options.ignore_columns)
    if len(parts) == 1:
        wanted = replace(wanted, required={**wanted.required, **wanted.somewhere})
    absent = dict(wanted.somewhere)
    for origin, (one, name, sheet) in enumerate(parts):
        name, first, habits = f"{what} ({name})" if what else name, 1, set[str]()
        if isinstance(one, Path):
            batches = _file(one, name, wanted, options, sheet, habits)
        else:
            batches = _frame(one, name, wanted, options)
        for columns in batches:
            count = len(next(iter(columns.values())))
            yield wanted.checked(Table(name, columns, np.arange(first, first + count), habits, origin=origin))
            first += count
            absent = {role: column for role, column in absent.items() if role not in columns}
    for column in absent.values():
        raise DataError(f"None of the sources has a column {column!r}. Rename the column, or give the reader its name.")


def whole(source: Any, wanted: Wanted, options: Options, what: str = "") -> Table:
    """A source that is small enough to hold, as one table."""
    return joined(list(tables(source, wanted, options, what)))


def joined(parts: list[Table]) -> Table:
    first, *rest = parts
    if not rest:
        return first
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part.columns):
        kind, *others = {part[name].type for part in parts if name in part}
        pieces = [part[name] if name in part else pa.nulls(len(part), kind) for part in parts]
        columns[name] = to_arrow(pa.chunked_array(list(map(trimmed, pieces)) if others else pieces))
    return replace(first, columns=columns, rows=np.concatenate([part.rows for part in parts]))


def locate(folder: Path, stem: str) -> Path | None:
    """A table of a database's export, in whichever format and letter case it was saved."""
    files = {file.name.lower(): file for file in folder.glob("*")}
    return next((files[name] for end in (".parquet", ".csv", ".csv.gz") if (name := stem + end) in files), None)


def _parts(source: Any, options: Options) -> Iterator[tuple[Any, str, Any]]:
    """Each frame, file or sheet, with its name and which sheet it is."""
    several = isinstance(source, list | tuple)
    for number, one in enumerate(source if several else [source], 1):
        if not isinstance(one, str | os.PathLike):
            yield one, f"Frame {number}" if several else "The frame", None
        elif Path(one).suffix.lower() in WORKBOOKS and isinstance(options.sheet, list | tuple):
            yield from ((Path(one).expanduser(), f"{one}, sheet {sheet!r}", sheet) for sheet in options.sheet)
        else:
            yield Path(one).expanduser(), os.fspath(one), options.sheet


def _frame(frame: Any, name: str, wanted: Wanted, options: Options) -> Batches:
    if isinstance(frame, pd.DataFrame):
        if any(level is not None and level not in frame.columns for level in frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        header, columns = list(frame.columns), [column for _, column in frame.items()]
    elif hasattr(frame, "to_arrow") or isinstance(frame, pa.Table):
        frame = frame if isinstance(frame, pa.Table) else frame.to_arrow()
        header, columns = frame.column_names, frame.columns
    else:
        raise DataError(f"Cannot read a {type(frame).__name__}. Give a path, a pandas or polars frame, or a list.")
    found = wanted.find([str(column).strip() for column in header], name)
    try:
        arrays = {role: to_arrow(columns[index], options.encoding) for role, index in found.items()}
    except UnicodeDecodeError as error:
        raise DataError(f"{name} holds the bytes {error.object!r:.80}. {ENCODINGS}") from None
    for first in range(0, max(len(frame), 1), BATCH_ROWS):
        yield {role: array.slice(first, BATCH_ROWS) for role, array in arrays.items()}


def _file(path: Path, name: str, wanted: Wanted, options: Options, sheet: Any, habits: set[str]) -> Batches:
    def textual(header: list[str]) -> list[str]:
        """An outcome or a dose stays a number, even if its values are labelled no and yes."""
        numeric = {key(name) for name, kind in options.kinds.items() if kind != "choice"}
        return [
            header[index]
            for role, index in wanted.find(header, name).items()
            if role in TEXTUAL or (role.startswith("=") and key(role[1:]) not in numeric)
        ]

    suffix = path.suffix.lower()
    with readable(path, name):
        if suffix in (".parquet", ".pq"):
            yield from _parquet(path, name, wanted, options)
        elif suffix in FORMATS:
            yield from _frame(read_statistical(path, options.encoding, textual), name, wanted, options)
        elif suffix in WORKBOOKS:
            names = list({**wanted.required, **wanted.somewhere}.values())
            yield from _below_header(iter([read_sheet(path, sheet, names)]), name, wanted)
        else:
            yield from _below_header(read_delimited(path, options.encoding, BATCH_ROWS, habits), name, wanted)


@contextmanager
def readable(path: Path, name: str) -> Iterator[None]:
    """Turn a library's complaint about a file into a DataError."""
    if not path.is_file():
        raise DataError(f"There is no file {name!r}. Check the path.")
    try:
        yield
    except DataError:
        raise
    except (OSError, ValueError, LookupError, SyntaxError, BadZipFile) as error:
        cause = " ".join(str(error).split("Possible")[0].split())[:400]
        raise DataError(
            f"{name} cannot be read: {cause} Check that the file is whole, has one kind of line end and no stray "
            f"quote. {ENCODINGS}"
        ) from error


def _parquet(path: Path, name: str, wanted: Wanted, options: Options) -> Batches:
    import pyarrow.parquet as pq

    schema = pq.read_schema(path)
    found = wanted.find([column.strip() for column in schema.names], name)
    stored = {role: schema.names[index] for role, index in found.items()}
    # Text stays in the file's own dictionaries, so that a name is decoded once and not once a row.
    with pq.ParquetFile(path, read_dictionary=list(stored.values()), pre_buffer=False) as file:
        batches = file.iter_batches(BATCH_ROWS, columns=list(dict.fromkeys(stored.values())))
        for batch in batches if file.metadata.num_rows else [schema.empty_table()]:
            yield {role: to_arrow(batch[column], options.encoding) for role, column in stored.items()}


def _below_header(batches: Iterator[list[pa.Array]], name: str, wanted: Wanted) -> Batches:
    """The header is the first row that holds the most of the names asked for."""
    first = next(batches, [])
    top = [
        [(cell or "").strip() for cell in row]
        for row in zip(*(column[:HEADER_ROWS].to_pylist() for column in first), strict=True)
    ]
    if not top:
        raise DataError(f"{name} is empty. Give a file with a header and rows.")
    keys = {key(column) for column in wanted.required.values()}
    header = max(top, key=lambda row: (len(keys & set(map(key, row))), all(row[:2])))
    found = wanted.find(header, name)
    below: Iterable[list[pa.Array]] = chain([[column[top.index(header) + 1 :] for column in first]], batches)
    width, count = max(index for index, column in enumerate(header) if column) + 1, 0
    for columns in below:
        # A stray delimiter shifts a row's cells, and would otherwise cut 1,5 down to 1.
        for codes, words in map(labels, columns[width:]):
            Table(name, {}, np.arange(len(codes)) + count + 1).refuse(
                (np.array(words) != "")[codes], "it has more cells than the header. Quote cells that hold a delimiter."
            )
        count += len(columns[0])
        yield {role: columns[index] for role, index in found.items()}
