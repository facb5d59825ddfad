"""NONMEM's data files, whose comment lines, blanks between fields and optional header no CSV reader follows."""

import csv
import os
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from irregular_data.errors import DataError
from irregular_data.readers.names import key
from irregular_data.readers.options import Options
from irregular_data.readers.sources import Wanted, readable, whole
from irregular_data.readers.table import Table


def records(source: Any, wanted: Wanted, columns: Sequence[str] | None, ignore: str, options: Options) -> Table:
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() in (".parquet", ".xlsx"):
        return whole(source, wanted, options)
    name, path = os.fspath(source), Path(source).expanduser()
    with readable(path, name), pa.input_stream(path) as stream:
        lines = stream.read().decode(options.encoding).removeprefix("\ufeff").splitlines()
    top = next((index for index, line in enumerate(lines) if {"id", "time"} <= set(map(key, _fields(line)))), -1)
    if top < 0 and columns is None:
        raise DataError(f"{name} has no header with ID and TIME. Name its columns as $INPUT does, with columns=.")
    header = list(columns) if columns is not None else _fields(lines[top].lstrip("#@ "))
    # A first column called C is the custom for marking rows to skip.
    marks = "#" + ("A-Za-z@" if ignore == "@" else re.escape(ignore)) + ("Cc" if key(header[0]) == "c" else "")
    skipped = re.compile(rf'[\s"]*[{marks}]|[\s,;"]*$')
    kept = {number: line for number, line in enumerate(lines[top + 1 :], 1) if not skipped.match(line)}
    first = lines[top] if top >= 0 else next(iter(kept.values()), "")
    delimiter = next((mark for mark in ";,\t" if mark in first), None)
    rows = list(csv.reader(kept.values(), delimiter=delimiter)) if delimiter else [row.split() for row in kept.values()]
    Table(name, {}, np.array(list(kept))).refuse(
        np.array([any(row[len(header) :]) for row in rows], bool),
        f"it has more than {len(header)} fields. If it is a comment, give its first character as ignore=.",
    )
    cells = [pa.array(column[1:], pa.string()) for column in zip_longest(header, *rows)]
    found = wanted.find(header, name)
    return Table(name, {role: cells[index] for role, index in found.items()}, np.array(list(kept), np.int64))


def _fields(line: str) -> list[str]:
    gap = r"[,;\t]" if re.search(r"[,;\t]", line) else r"\s+"
    return [field.strip(' "#@') for field in re.split(gap, line.strip(" "))]
