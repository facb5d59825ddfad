"""Pick the part of a result to draw."""

from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from irregular_data.clock import Clock
from irregular_data.errors import DataError, require_known


def select(result: xr.Dataset, name: str, label: Any, default: int = 0) -> xr.Dataset:
    """The result at one label of `name`, or without a label at the position `default`."""
    if name not in result.coords:
        if label is not None:
            raise DataError(f"This result has no {name}s to choose {label!r} from. Leave out {name}=.")
        return result
    labels = np.ravel(result[name]).tolist()
    label = labels[default] if label is None and labels else label
    require_known(f"{name} of the result:", label, labels)
    return result.isel({name: labels.index(label)}, missing_dims="ignore")


def decision_times(result: xr.Dataset, clock: Clock) -> Float[np.ndarray, " subjects"]:
    """The result's `at`, which may hold timestamps, as numbers on the cohort's clock."""
    at = np.ravel(result["at"])
    return clock.from_microseconds(at.astype("datetime64[us]").astype(np.int64)) if clock.dated else at.astype(float)
