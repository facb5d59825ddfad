"""A cohort as a classical control path in its own units, for people who build their own CDEs."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from irregular_data.cohort_data import CohortData
from irregular_data.errors import DataError, require_known
from irregular_data.history import decision_times, known_by
from solvers.compiling import compiled
from solvers.control import Control
from solvers.schedule import DTYPES, Events, Kind, step_through

PIECES = {"rectilinear": 0, "linear": 1, "hermite": 8}  # Straight pieces between two measurements.
NUMBER, CATEGORY, BOLUS, RATE, CHOICE = range(5)
FORMS = {"category": CATEGORY, "bolus": BOLUS, "rate": RATE, "level": RATE, "choice": CHOICE}


def cohort_control(cohort: CohortData, interpolation: str, at: Any) -> Control:
    """Time, then for each variable in order: a number's value and its count of measurements, a count
    per level of a category, a dose's running total, or the time spent on each level of a choice."""
    require_known("interpolation", interpolation, PIECES)
    if at is not None:
        asked, times = decision_times(cohort, at)
        return _control(asked.where(known_by(asked, times)), times, PIECES[interpolation])
    if PIECES[interpolation]:
        raise DataError(f"A {interpolation} path shows each value before it is measured. Give `at`, to cut it there.")
    if "control" not in cohort.cache:
        cohort.cache["control"] = _control(cohort, np.nan_to_num(cohort.last), 0)
    return cohort.cache["control"]


def _control(cohort: CohortData, end: Float[np.ndarray, " subjects"], pieces: int) -> Control:
    forms = np.array([FORMS.get(variable.kind, NUMBER) for variable in cohort.variables])
    widths = np.where(forms == NUMBER, 2, [len(variable.categories) or 1 for variable in cohort.variables])
    first = np.append(1, 1 + widths.cumsum())
    most = 2 * len(cohort.time)
    events = Events(np.zeros_like(cohort.offsets), *(np.empty(most, dtype) for dtype in DTYPES[1:]))
    _write(cohort.offsets, cohort.time, cohort.variable, cohort.value, end, forms, first, not pieces, events)
    if pieces:
        lane = np.repeat(np.arange(len(cohort)), np.diff(events.offsets))
        parts = [(lane, *(part[: len(lane)] for part in events[1:]))]
        parts += [_slopes(cohort, index, first[index], pieces) for index, form in enumerate(forms) if form == NUMBER]
        events = Events.sorted(len(cohort), *map(np.concatenate, zip(*parts, strict=True)))
    start = np.fmin(cohort.starts, end)
    control = step_through(events, start, end, step=(end - start).max(initial=0) or 1.0, channels=first[-1])
    return replace(control, subjects=cohort.subjects)


@compiled
def _write(
    offsets: Int[np.ndarray, " subjects+1"],
    time: Float[np.ndarray, " rows"],
    variable: Int[np.ndarray, " rows"],
    value: Float[np.ndarray, " rows"],
    end: Float[np.ndarray, " subjects"],
    forms: Int[np.ndarray, " variables"],
    first: Int[np.ndarray, " variables+1"],
    jumps: bool,
    out: Events,
) -> None:
    """Write up to two events per row. Unless values jump, only a number's first value is written."""
    written = 0
    previous, seen_at = np.empty(len(forms)), np.empty(len(forms))
    for lane in range(len(offsets) - 1):
        previous[:], seen_at[:] = 0, np.nan
        for row in range(offsets[lane], offsets[lane + 1]):
            if time[row] > end[lane]:  # The stop that `max_hold` inserts may follow the last row.
                break
            index, number = variable[row], value[row]
            form, channel = forms[index], first[index]
            kind = Kind.RATE if form >= RATE else Kind.DOSE
            if form == CHOICE or (form == NUMBER and (jumps or not seen_at[index] < time[row])):
                out.time[written], out.kind[written] = time[row], kind
                out.column[written] = channel + int(previous[index]) if form == CHOICE else channel
                out.value[written] = 0 if form == CHOICE else number - previous[index]
                written += 1
            out.time[written], out.kind[written] = time[row], kind
            out.column[written] = channel + (1 if form == NUMBER else 0 if form in (BOLUS, RATE) else int(number))
            out.value[written] = number if form in (BOLUS, RATE) else 1
            written += 1
            previous[index], seen_at[index] = number, time[row]
        out.offsets[lane + 1] = written


def _slopes(cohort: CohortData, index: int, channel: int, pieces: int) -> tuple[np.ndarray, ...]:
    """A number's speed between its measurements: Hermite cubics with backward differences, in straight pieces."""
    rows = np.flatnonzero(cohort.variable == index)
    lane, time, value = cohort.owner[rows], cohort.time[rows], cohort.value[rows]
    gap = np.where(np.diff(lane, append=-1) == 0, np.diff(time, append=0), 0)
    slope = np.divide(np.diff(value, append=0), gap, out=np.zeros(len(gap)), where=gap > 0)
    entry = np.where(np.roll(gap, 1) > 0, np.roll(slope, 1), slope)
    share = np.linspace(0, 1, pieces + 1)
    bend = np.diff(share * (1 - share) ** 2) * pieces
    speed = np.where(gap[:, None] > 0, slope[:, None] + (entry - slope)[:, None] * bend, 0).ravel()
    times = (time[:, None] + gap[:, None] * share[:-1]).ravel()
    return lane.repeat(pieces), times, np.full(len(times), Kind.RATE), np.full(len(times), channel), speed
