"""A cohort as a pandas frame or an xarray dataset, in the user's names, ids and times."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from irregular_data.cohort_data import CohortData
from irregular_data.errors import DataError
from irregular_data.rows import changes
from irregular_data.variables import SIGNS, Variable

if TYPE_CHECKING:
    import xarray as xr

MAX_CELLS = 500_000_000


def to_frame(cohort: CohortData) -> pd.DataFrame:
    names = [variable.name for variable in cohort.variables]
    value = cohort.value.astype(object) if any(one.categories for one in cohort.variables) else cohort.value.copy()
    for index, variable in enumerate(cohort.variables):
        if variable.categories:
            value[cohort.variable == index] = _values(variable, cohort.value[cohort.variable == index])
    if cohort.censored is not None:
        value = value.astype(object)
        value[cohort.censored != 0] = _spelt(cohort, cohort.censored != 0)
    static = cohort.static.melt(var_name=0, value_name=1, ignore_index=False).dropna()
    owner = np.concatenate([static.index.to_numpy(np.int64), cohort.owner])

    def times(events: Float[np.ndarray, " events"]) -> Any:
        return cohort.clock.shown(np.concatenate([np.full(len(static), np.nan), events]))

    columns = {
        "subject": cohort.subjects[owner],
        "time": times(cohort.time),
        "variable": np.concatenate([static[0], np.array(names, object)[cohort.variable]]),
        "value": np.concatenate([static[1], value]) if len(static) else value,
    }
    if cohort.reported is not None:
        columns["reported"] = times(cohort.reported)
    if cohort.person is not None:
        columns["person"] = cohort.person[owner]
    return pd.DataFrame(columns).take(owner.argsort(kind="stable")).reset_index(drop=True)


def to_xarray(cohort: CohortData) -> xr.Dataset:
    import xarray as xr

    times = {"time": cohort.time} | ({} if cohort.reported is None else {"reported": cohort.reported})
    owner = cohort.owner
    # A visit's events act in the order of the variables, so an event out of that order opens another.
    new = changes(owner, *times.values()) | (np.diff(cohort.variable, prepend=-1) <= 0)
    number = new.cumsum()
    visit = number - number[cohort.offsets[owner]]
    shape = (len(cohort), int(visit.max(initial=-1)) + 1)
    if (cells := shape[0] * shape[1] * len(cohort.variables)) > MAX_CELLS:
        raise DataError(f"Padding makes {cells:,} cells, over {MAX_CELLS:,}. Export a subset, or use to_frame().")

    def padded(values: Float[np.ndarray, " events"], keep: Any = slice(None)) -> Float[np.ndarray, "subjects visits"]:
        grid = np.full(shape, np.nan)
        grid[owner[keep], visit[keep]] = values[keep]
        return grid

    dims, labels = ("subject", "visit"), cohort.clock.labels
    coords: dict[str, Any] = {"subject": cohort.subjects}
    coords |= {name: (dims, labels(padded(values))) for name, values in times.items()}
    if cohort.person is not None:
        coords["person"] = ("subject", cohort.person)
    if cohort.followed is not None:
        coords |= {
            f"follow_up_{end}": ("subject", labels(cohort.followed[end].to_numpy())) for end in ("start", "stop")
        }
        coords["follow_up_reason"] = ("subject", cohort.followed["reason"].fillna("").to_numpy(object))
    data: dict[str, Any] = {}
    for index, variable in enumerate(cohort.variables):
        attrs: dict[str, Any] = {"role": variable.role, "kind": variable.kind}
        attrs |= {"units": variable.unit} if variable.unit else {}
        attrs |= {"bounds": list(variable.bounds)} if variable.bounds else {}
        values = _values(variable, padded(cohort.value, own := cohort.variable == index))
        if cohort.censored_shares[index]:
            values = np.full(shape, "", object)
            values[owner[own], visit[own]] = _spelt(cohort, own)
        data[variable.name] = (dims, values, attrs)
    for name, column in cohort.static.items():
        kind = "category" if isinstance(column.dtype, pd.CategoricalDtype) else "auto"
        values = column.astype(object).fillna("") if kind == "category" else column
        data[str(name)] = ("subject", values.to_numpy(), {"role": "static", "kind": kind})
    if len({*data, *coords, "visit"}) < len(cohort.variables) + cohort.static.shape[1] + len(coords) + 1:
        raise DataError(f"Variables, static features and {[*coords, 'visit']} share a name. Use to_frame().")
    attrs = {"time_unit": cohort.time_unit, "ties": "row_order"} | ({"time_zone": "UTC"} if cohort.clock.zoned else {})
    return xr.Dataset(data, coords, attrs)


def _spelt(cohort: CohortData, rows: Bool[np.ndarray, " events"]) -> list[str]:
    return [f"{SIGNS[side]}{value}" for side, value in zip(cohort.sides[rows], cohort.value[rows], strict=True)]


def _values(variable: Variable, values: np.ndarray) -> np.ndarray:
    """Categories as their labels, with the empty text for a gap."""
    if not variable.categories:
        return values
    return np.array([*variable.categories, ""], object)[np.nan_to_num(values, nan=-1).astype(int)]
