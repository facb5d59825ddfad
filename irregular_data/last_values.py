"""The last observation carried forward: each variable's latest value as of any time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from irregular_data.cohort_data import CohortData
from solvers.compiling import compiled


class LastValues(NamedTuple):
    """Both are NaN for a variable that has no event yet."""

    value: Float[np.ndarray, "queries variables"]
    time: Float[np.ndarray, "queries variables"]


def last_values(
    cohort: CohortData, owner: Int[np.ndarray, " queries"], time: Float[np.ndarray, " queries"]
) -> LastValues:
    """Each variable's last event at or before each `time`, in the record of the subject at position `owner`.

    Queries in order of subject and time take one pass over the events.
    """
    arrays = (cohort.offsets, cohort.time, cohort.variable, cohort.value, owner, time)
    dtypes = (np.int64, float, np.int16, float, np.int64, float)
    # Numba would compile again for each other type, and for strided or read-only arrays.
    plain = (np.require(array, dtype, ["C", "W"]) for array, dtype in zip(arrays, dtypes, strict=True))
    return LastValues(*_carry_forward(*plain, len(cohort.variables)))


@compiled
def _carry_forward(
    offsets: Int[np.ndarray, " subjects+1"],
    time: Float[np.ndarray, " events"],
    variable: Int[np.ndarray, " events"],
    value: Float[np.ndarray, " events"],
    owner: Int[np.ndarray, " queries"],
    when: Float[np.ndarray, " queries"],
    variables: int,
) -> tuple[np.ndarray, np.ndarray]:
    values, times = np.full((len(owner), variables), np.nan), np.full((len(owner), variables), np.nan)
    event = 0
    for query in range(len(owner)):
        if query > 0 and owner[query] == owner[query - 1] and when[query] >= when[query - 1]:
            for index in range(variables):
                values[query, index], times[query, index] = values[query - 1, index], times[query - 1, index]
        else:
            event = offsets[owner[query]]
        while event < offsets[owner[query] + 1] and time[event] <= when[query]:
            values[query, variable[event]], times[query, variable[event]] = value[event], time[event]
            event += 1
    return values, times
