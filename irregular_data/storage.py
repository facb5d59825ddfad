"""A cohort as one safetensors file: its arrays, and JSON for the rest. Loading runs no code from the file."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from irregular_data.archive import read_archive, write_archive
from irregular_data.clock import STEP, Clock
from irregular_data.cohort_data import CohortData, Data
from irregular_data.errors import DataError
from irregular_data.graph import Graph
from irregular_data.variables import Variable

KEY, VERSION = "cdeite.cohort", 4
EVENTS = ("time", "variable", "value", "reported", "censored")
ARRAYS = ("subjects", "offsets", "last", "person", *EVENTS)


def save_cohort(cohort: CohortData, path: str | os.PathLike[str]) -> None:
    arrays = {name: array for name in ARRAYS if (array := getattr(cohort, name)) is not None}
    categories = {}
    for name, column in cohort.static.items():
        categorical = isinstance(column.dtype, pd.CategoricalDtype)
        categories[name] = list(column.cat.categories) if categorical else None
        arrays[f"static/{name}"] = (column.cat.codes if categorical else column).to_numpy()
    if cohort.followed is not None:
        arrays |= {name: cohort.followed[name].to_numpy() for name in ("start", "stop", "reason")}
    if cohort.graph is not None:
        arrays |= {f"graph/{name}": column for name, column in cohort.graph._asdict().items()}
    header = {
        "version": _format(cohort),
        "variables": [asdict(variable) for variable in cohort.variables],
        "clock": asdict(cohort.clock),
        "static": categories,
        "audit": cohort.audit,
        "rules": cohort.rules,
        "texts": {name: array.tolist() for name, array in arrays.items() if array.dtype == object},
    }
    numbers = {name: array for name, array in arrays.items() if array.dtype != object}
    write_archive(path, numbers, {KEY: json.dumps(header)})


def _format(cohort: CohortData) -> int:
    """The oldest that holds this cohort, so that older releases can open it if they can understand it."""
    if cohort.time_unit == STEP or "events" in cohort.rules or any(one.kind == "level" for one in cohort.variables):
        return 4
    return 2 if cohort.censored is None else 3


def open_cohort(kind: type[Data], path: str | os.PathLike[str], mapped: bool) -> Data:
    """What `save_cohort` wrote, as an instance of `kind`. If `mapped`, its events stay on disk."""
    name, path = os.fspath(path), Path(path).expanduser()
    if not path.is_file():
        raise DataError(f"There is no file {name!r}. Give the path that `Cohort.save` wrote.")
    arrays, texts = read_archive(path, "cohort", [KEY], EVENTS if mapped else ())
    try:
        if (header := json.loads(texts[KEY]))["version"] <= VERSION:
            return kind(**_fields(header, arrays))
    except (KeyError, TypeError, ValueError) as error:  # Format 1 has no checksum to show it.
        raise DataError(f"{name!r} is damaged ({error}). Copy it or save it again.") from error
    raise DataError(f"{name} has format {header['version']}, and this cdeite reads {VERSION}. Upgrade cdeite.")


def _fields(header: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    arrays |= {name: np.array(texts, object) for name, texts in header["texts"].items()}
    static = pd.DataFrame(index=pd.RangeIndex(len(arrays["subjects"])))
    for name, categories in header["static"].items():
        column = arrays.pop(f"static/{name}")
        static[name] = column if categories is None else pd.Categorical.from_codes(column, categories)
    if "start" in arrays:
        columns = {name: arrays.pop(name) for name in ("start", "stop", "reason")}
        arrays["followed"] = pd.DataFrame({name: pd.Series(one, dtype=one.dtype) for name, one in columns.items()})
    if "graph/source" in arrays:
        arrays["graph"] = Graph(*(arrays.pop(f"graph/{name}") for name in Graph._fields))
    return arrays | {
        "variables": tuple(map(Variable.from_dict, header["variables"])),
        "clock": Clock(**header["clock"]),
        "static": static,
        "audit": header["audit"],
        "rules": header.get("rules", {}),
    }
