"""Excel workbooks, as text columns that include the header and whatever is above it."""

import datetime
from collections.abc import Collection
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa

from irregular_data.errors import DataError, require_known
from irregular_data.names import key
from irregular_data.parsing.table import HEADER_ROWS, UNCOMPUTED


def read_sheet(path: Path, sheet: str | int | None, names: Collection[str]) -> list[pa.Array]:
    """The sheet that is asked for, or else the only one whose header has the first of these names and another."""
    from openpyxl import load_workbook

    # openpyxl shows either results or formulas, and a formula with no result only as an empty cell.
    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as results,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        for one in (*results.worksheets, *formulas.worksheets):
            one.reset_dimensions()  # Some programs state too few rows.
        titles = [one.title for one in results.worksheets]
        sheet = _only_sheet(results, path, names) if sheet is None else sheet
        title = titles[sheet] if isinstance(sheet, int) and -len(titles) <= sheet < len(titles) else sheet
        require_known(f"sheet of {path}:", title, titles)
        rows = [list(map(_text, *pair)) for pair in zip(results[title].rows, formulas[title].rows, strict=True)]
    return [pa.array(column, pa.string()) for column in zip_longest(*rows)]


def _only_sheet(book: Any, path: Path, names: Collection[str]) -> str:
    tops = {sheet.title: list(islice(sheet.values, HEADER_ROWS)) for sheet in book.worksheets}
    ids, *others = map(key, names)
    headers = {
        title: row
        for title, rows in tops.items()
        for row in rows
        if ids in map(key, row) and not (others and set(others).isdisjoint(map(key, row)))
    }
    first = next(iter(headers or tops))
    # Rows that overflow onto another sheet have no header: it opens with numbers or dates, as many columns wide.
    width = len(headers.get(first, ()))
    bare = [
        title
        for title, rows in tops.items()
        if rows and len(rows[0]) == width and any(not isinstance(cell, str | None) for cell in rows[0])
    ]
    if len(several := [title for title in tops if title in headers or title in bare]) > 1:
        raise DataError(
            f"{path} has rows on several sheets. Give sheet={several} to read them all, each under its own header, "
            f"or sheet={first!r} to read that one."
        )
    return first


def _text(cell: Any, written: Any) -> str | None:
    value = cell.value
    if value is None:  # A formula whose result is the empty text has the type "str".
        return UNCOMPUTED if written.data_type == "f" and cell.data_type == "n" else None
    if (
        isinstance(value, datetime.datetime)
        and value.time() == datetime.time()
        and "h" not in cell.number_format.lower()
    ):
        value = value.date()
    return str(value)
