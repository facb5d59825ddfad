"""Delimited text, as batches of text columns that include the header and whatever is above it."""

import codecs
import glob
import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc

from irregular_data.errors import DataError

# Every line comes through as text. DuckDB finds the delimiter, but may not take any row for a comment.
ARGUMENTS = """getvariable('path'), header=false, all_varchar=true, null_padding=true, parallel=false, quote='"',
    comment='', hive_partitioning=false"""


def read_delimited(path: Path, encoding: str, rows: int, habits: set[str]) -> Iterator[list[pa.Array]]:
    import duckdb  # Frames are read without it.

    try:
        with _in_utf8(path, encoding) as text, duckdb.connect(config={"autoinstall_known_extensions": False}) as base:
            base.execute("set variable path = ?", [glob.escape(str(text.resolve()))])
            if not text.stat().st_size:
                return
            [(delimiter,)] = base.sql(f"select Delimiter from sniff_csv({ARGUMENTS})").fetchall()
            if delimiter == ";":  # Semicolons are used where the comma is the decimal mark, so 1.000 may be 1000.
                habits.add("?")
            for batch in base.sql(f"from read_csv({ARGUMENTS})").to_arrow_reader(rows):
                _refuse_quoted_rows(batch.columns, delimiter, path)
                yield batch.columns
    except duckdb.Error as error:
        raise ValueError(str(error)) from error


@contextmanager
def _in_utf8(path: Path, encoding: str) -> Iterator[Path]:
    """The file, or a private copy for as long as it is read: DuckDB knows few encodings."""
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
        yield path
        return
    with TemporaryDirectory() as folder:
        copy = Path(folder, "text.csv")
        with io.TextIOWrapper(pa.input_stream(path), encoding) as text, copy.open("w", encoding="utf-8") as out:
            shutil.copyfileobj(text, out)
        yield copy


def _refuse_quoted_rows(columns: list[pa.Array], delimiter: str, path: Path) -> None:
    """Two stray quotes make one cell of every row between them. In prose, a space and a word follow a comma."""
    for column in columns:
        text = bytes(column.buffers()[-1] or b"")
        if b"\n" not in text and b"\r" not in text:  # Nearly every column, so it is spared the patterns below.
            continue
        cells = column.filter(pc.match_substring_regex(column, r"[\r\n]"))
        enough = pc.greater_equal(pc.count_substring(cells, delimiter), len(columns) - 1)
        terse = pc.greater_equal(pc.count_substring_regex(cells, rf"[{delimiter}](?:[^ ]| \d|$)"), 2)
        for cell in cells.filter(pc.and_(enough, terse))[:1].to_pylist():
            raise DataError(
                f"{path}: quotes make one cell of what look like several rows, starting {cell[:80]!r}. Remove the "
                'stray " on either side. If it really is one cell, read the file with pandas and give the frame.'
            )
