"""Open files and frames as batches of rows, and find the columns asked for."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa

from irregular_data.errors import DataError
from irregular_data.readers.names import key, lookalike, matches
from irregular_data.readers.options import Options
from irregular_data.readers.table import Table, labels, to_arrow

BATCH_ROWS = 1 << 19
HEADER_ROWS = 100  # How far down a file its header may be.

Batches = Iterator[dict[str, pa.Array]]


@dataclass(frozen=True)
class Wanted:
    """The columns to read, as mappings from the name they get to the name they have."""

    required: Mapping[str, str]
    optional: Mapping[str, str] = field(default_factory=dict)
    somewhere: Mapping[str, str] = field(default_factory=dict)  # Required of one source in a list, and not of each.
    others: bool = False  # Whether every other column comes too, under its own name after "=".

    def find(self, header: list[str], source: str) -> dict[str, int]:
        found = {}
        for role, name in {**self.required, **self.somewhere, **self.optional}.items():
            candidates = matches(str(name), header)
            if len(candidates) > 1:
                raise DataError(f"{source} has {len(candidates)} columns called {name!r}. Rename all but one.")
            if candidates:
                found[role] = header.index(candidates[0])
            elif role in self.required:
                raise _no_column(source, name, header)
        others = [index for index, name in enumerate(header) if self.others and name and index not in found.values()]
        for index in others:
            if found.setdefault(f"={header[index]}", index) != index:
                raise DataError(f"{source} has several columns called {header[index]!r}. Rename all but one.")
        return found


def _no_column(source: str, name: str, header: list[str]) -> DataError:
    close = lookalike(str(name), header)
    hint = f" Did you mean {close!r}?" if close else ""
    return DataError(
        f"{source} has no column {name!r}; it has {header[:30]}.{hint} Rename the column, or give the reader its name."
    )


def tables(source: Any, wanted: Wanted, options: Options) -> Iterator[Table]:
    """Every batch of a path, a pandas or polars frame, or a list of these."""
    several = isinstance(source, list | tuple)
    if several and not source:
        raise DataError("The list of sources is empty. Give at least one path or frame.")
    if not several:
        wanted = replace(wanted, required={**wanted.required, **wanted.somewhere})
    absent = dict(wanted.somewhere)
    for number, one in enumerate(source if several else [source], 1):
        if isinstance(one, str | os.PathLike):
            name = os.fspath(one)
            batches = _file(Path(one).expanduser(), name, wanted, options)
        else:
            name = f"Frame {number}" if several else "The frame"
            batches = _frame(one, name, wanted)
        first, habits = 1, set[str]()
        for columns in batches:
            count = len(next(iter(columns.values())))
            yield Table(name, columns, np.arange(first, first + count), habits)
            first += count
            absent = {role: column for role, column in absent.items() if role not in columns}
    for column in absent.values():
        raise DataError(f"None of the sources has a column {column!r}. Rename the column, or give the reader its name.")


def whole(source: Any, wanted: Wanted, options: Options) -> Table:
    """One source that is small enough to hold, as one table."""
    first, *rest = parts = list(tables(source, wanted, options))
    if not rest:
        return first
    columns = {name: to_arrow(pa.chunked_array([part[name] for part in parts])) for name in first.columns}
    return Table(first.source, columns, np.concatenate([part.rows for part in parts]))


def locate(folder: Path, stem: str) -> Path | None:
    """A table of a database's export, in whichever format and letter case it was saved."""
    files = {file.name.lower(): file for file in folder.glob("*")}
    return next((files[name] for end in (".parquet", ".csv", ".csv.gz") if (name := stem + end) in files), None)


def _frame(frame: Any, name: str, wanted: Wanted) -> Batches:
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
    arrays = {role: to_arrow(columns[index]) for role, index in found.items()}
    for first in range(0, max(len(frame), 1), BATCH_ROWS):
        yield {role: array.slice(first, BATCH_ROWS) for role, array in arrays.items()}


def _file(path: Path, name: str, wanted: Wanted, options: Options) -> Batches:
    with readable(path, name):
        if path.suffix.lower() in (".parquet", ".pq"):
            yield from _parquet(path, name, wanted)
        else:
            cells = _sheet if path.suffix.lower() in (".xlsx", ".xlsm") else _delimited
            yield from _below_header(cells(path, options), name, wanted)


@contextmanager
def readable(path: Path, name: str) -> Iterator[None]:
    """Turn a library's complaint about a file into a DataError."""
    if not path.is_file():
        raise DataError(f"There is no file {name!r}. Check the path.")
    try:
        yield
    except DataError:
        raise
    except (OSError, ValueError, LookupError, BadZipFile) as error:
        cause = " ".join(str(error).split("Possible")[0].split())[:400]
        raise DataError(
            f"{name} cannot be read: {cause} Check that the file is whole and has one kind of line end. "
            "Text that is not UTF-8 needs encoding='latin-1' or 'utf-16'."
        ) from error


def _parquet(path: Path, name: str, wanted: Wanted) -> Batches:
    import pyarrow.parquet as pq

    schema = pq.read_schema(path)
    found = wanted.find([column.strip() for column in schema.names], name)
    stored = {role: schema.names[index] for role, index in found.items()}
    # Text stays in the file's own dictionaries, so that a name is decoded once and not once a row.
    with pq.ParquetFile(path, read_dictionary=list(stored.values()), pre_buffer=False) as file:
        batches = file.iter_batches(BATCH_ROWS, columns=list(dict.fromkeys(stored.values())))
        for batch in batches if file.metadata.num_rows else [schema.empty_table()]:
            yield {role: to_arrow(batch[column]) for role, column in stored.items()}


def _sheet(path: Path, options: Options) -> Iterator[list[pa.Array]]:
    cells = pd.read_excel(path, options.sheet, header=None, dtype=object, na_filter=False, engine="openpyxl")
    yield [to_arrow(column) for _, column in cells.items()]


def _delimited(path: Path, options: Options) -> Iterator[list[pa.Array]]:
    import duckdb  # Frames are read without it.

    # Every line comes through as text. DuckDB finds the delimiter, but may not take any row for a comment.
    query = """from read_csv(getvariable('path'), encoding=getvariable('encoding'), header=false, all_varchar=true,
        null_padding=true, parallel=false, quote='"', comment='', hive_partitioning=false)"""
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.execute("set variable path = ?", [glob.escape(str(path.resolve()))])
            connection.execute("set variable encoding = ?", [options.encoding])
            for batch in connection.sql(query).to_arrow_reader(BATCH_ROWS):
                yield batch.columns
    except duckdb.Error as error:
        raise ValueError(str(error)) from error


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
