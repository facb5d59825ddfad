"""xarray datasets, on a shared time axis or padded with a time for each subject and visit."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.names import key
from irregular_data.parsing.columns import MEANINGS
from irregular_data.parsing.options import (
    Bounds,
    Censored,
    Conversions,
    DateOnly,
    Decimal,
    Hold,
    Missing,
    Names,
    Options,
    Outcomes,
    Repeats,
    Sheet,
    Ties,
    listed,
)
from irregular_data.readers.visits import read_visits

if TYPE_CHECKING:
    import xarray as xr

EXTRAS = ("person", "reported", "end")
DECLARED = ("outcomes", "treatments", "covariates", "static")


@lists_options
def read_xarray(
    dataset: xr.Dataset,
    *,
    outcomes: Outcomes | None = None,
    treatments: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    subject: str = "subject",
    time: str = "time",
    end: str | None = None,
    reported: str | None = None,
    person: str | None = None,
    covariates: Names = None,
    static: Names = None,
    categorical: Names = None,
    follow_up: Any = None,
    units: Mapping[str, str] | None = None,
    convert: Conversions | None = None,
    bounds: Bounds | None = None,
    ties: Ties | None = None,
    repeats: Repeats | None = None,
    date_only: DateOnly | None = None,
    max_hold: Hold = None,
    missing: Missing = None,
    censored: Censored = None,
    decimal: Decimal = None,
    dayfirst: bool | None = None,
    time_format: str | None = None,
    encoding: str = Options.encoding,
    sheet: Sheet = None,
    ignore_columns: Names = None,
) -> Cohort:
    """Read a dataset whose variables lie over subjects and times. Those over subjects alone are static.

    An option that is None takes what the dataset's attributes say, so one from `Cohort.to_xarray` needs none.

    Args:
        dataset: Its NaNs are no events.
        outcomes, treatments, time_unit: As in `read_events`.
        subject: The dimension of subjects.
        time: A shared axis, or a coordinate over subjects and visits.
        end, reported, person: Variables or coordinates, like the columns of `read_visits`.
        covariates, static, categorical, follow_up, units, convert, bounds, ties, repeats, date_only, max_hold, missing,
            censored, decimal, dayfirst, time_format, encoding, sheet, ignore_columns: As in `read_events`.

    Returns:
        The cohort. Print it to see what was merged or left out.

    Example:
        >>> len(cdeite.read_xarray(cohort.to_xarray()))
        16
    """
    given = {name: value for name, value in locals().items() if value is not None and name != "dataset"}
    if not hasattr(dataset, "data_vars"):
        raise DataError(f"Cannot read a {type(dataset).__name__}. Give a Dataset, as from xarray.open_dataset(path).")
    require_known("subject dimension", subject, list(dataset.dims))
    require_known("time coordinate", time, list(dataset.variables))
    dims = list(dict.fromkeys([subject, *dataset[time].dims]))
    for name, variable in dataset.data_vars.items():
        if extra := [dim for dim in variable.dims if dim not in dims]:
            raise DataError(f"{name!r} has the dimension {extra[0]!r}. Split it with .to_dataset(dim=), or drop it.")
    options = _stated(dataset, subject) | given
    per_subject = [str(name) for name, variable in dataset.data_vars.items() if variable.dims == (subject,)]
    declared = {key(name) for role in DECLARED for name in listed(options.get(role)) or []}
    unstated = [name for name in dataset.variables if key(name) in EXTRAS and key(name) not in declared]
    roles = {
        subject,
        time,
        *map(options.get, EXTRAS),
        *(name for name in unstated if "role" not in dataset[name].attrs),
    }
    static = options.setdefault("static", [name for name in per_subject if name not in roles])
    # Static features get a frame of their own, so that they are not repeated at every visit.
    apart = [name for name in dataset.data_vars if name in (listed(static) or []) and dataset[name].dims == (subject,)]
    frames = [dataset.drop_vars(apart).to_dataframe(dims), *([dataset[apart].to_dataframe()] if apart else [])]
    # Other coordinates only label the axes, but one named like an option is for `read_visits` to judge.
    alike = "|".join(MEANINGS[role].names for role in EXTRAS if not options.get(role))
    unused = [name for name in [*dataset.coords, *dims] if name not in roles and not re.fullmatch(alike, key(name))]
    frames = [_zoned(frame.reset_index().drop(columns=unused, errors="ignore"), dataset) for frame in frames]
    return read_visits(frames, **options)


def _stated(dataset: xr.Dataset, subject: str) -> dict[str, Any]:
    """The options that the dataset's attributes and coordinates give."""
    attrs = {str(name): variable.attrs for name, variable in dataset.data_vars.items()}
    options: dict[str, Any] = {name: dataset.attrs.get(name) for name in ("time_unit", "ties")}
    options["outcomes"] = None  # For the reader to ask for, unless the roles are stated.
    if any("role" in own for own in attrs.values()):  # A cohort's own export, whose times are exact.
        options["date_only"] = "midnight"
        for role in ("outcome", "treatment"):
            options[f"{role}s"] = {n: own.get("kind", "auto") for n, own in attrs.items() if own.get("role") == role}
    if covariates := [name for name, own in attrs.items() if own.get("role") == "covariate"]:
        options["covariates"] = covariates + [name for name, own in attrs.items() if "role" not in own]
    options["categorical"] = [name for name, own in attrs.items() if own.get("kind") == "category"]
    options["units"] = {name: own["units"] for name, own in attrs.items() if "units" in own}
    # In a dataset from elsewhere, `bounds` is the name of another variable.
    options["bounds"] = {name: own["bounds"] for name, own in attrs.items() if {"role", "bounds"} <= own.keys()}
    options |= {name: name for name in ("person", "reported") if name in dataset.coords}
    if "follow_up_start" in dataset.coords:
        columns = {name: dataset[f"follow_up_{name}"].values for name in ("start", "stop", "reason")}
        options["follow_up"] = _zoned(pd.DataFrame({"subject": dataset[subject].values} | columns), dataset)
    return options


def _zoned(frame: pd.DataFrame, dataset: xr.Dataset) -> pd.DataFrame:
    """NumPy's timestamps have no zone, so a dataset states it in an attribute."""
    zone = dataset.attrs.get("time_zone")
    return frame.assign(**{name: frame[name].dt.tz_localize(zone) for name in frame.select_dtypes("datetime")})
