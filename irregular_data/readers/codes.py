"""The whole numbers by which databases name items and concepts."""

import numpy as np
import pyarrow as pa

from irregular_data.parsing.numbers import numbers
from irregular_data.parsing.options import Options
from irregular_data.parsing.table import Table, labels


def with_codes(table: Table, column: str, options: Options) -> Table:
    """The column as plain digits. Saved as 221906.0 or 221,906, a code would match no name and lose its rows."""
    if all(code.isdecimal() or not code for code in labels(table[column])[1]):
        return table
    code = numbers(table, column, options)
    table.refuse((code % 1 > 0) | (np.abs(code) > 2**53), f"the {column} {{{column}!r}} is no id. Save it as digits.")
    return table.with_columns(**{column: pa.array(code, from_pandas=True).cast(pa.int64())})
