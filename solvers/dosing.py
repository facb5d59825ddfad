"""A control from lists of doses and infusions, for ODEs and SDEs written by hand."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike

from solvers.control import Control, round_off
from solvers.schedule import Events, Kind, step_through


def schedule(
    end: ArrayLike,
    *,
    step: float,
    start: ArrayLike = 0.0,
    doses: ArrayLike = (),
    infusions: ArrayLike = (),
    channels: int | None = None,
    growth: float = 0.0,
    subjects: ArrayLike | None = None,
) -> Control:
    """Step each subject from its `start` to its `end`. Channel 0 is time, and doses move the others.

    Args:
        end: When each subject stops.
        step: The longest step. Every dose, and every start or stop of an infusion, ends a step too.
        start: When each subject starts, or one time for all.
        doses: Rows of (subject's position, time, channel, amount).
        infusions: Rows of (subject's position, start, stop, channel, rate). Overlaps add up.
        channels: How many there are, time included. By default, enough for the doses and infusions.
        growth: Lets a step be this share of the time since the last event, if that is over `step`.
            A gap of weeks then takes hundreds of steps, even if they start at seconds.
        subjects: Ids, which name failures and key the noise. By default, positions.

    Returns:
        A control for `solve`.

    Example:
        >>> cdeite.schedule([12, 24], step=6, doses=[(0, 6, 1, 100)])
        Control(2 subjects, 7 steps, 2 channels)
    """
    start, end = np.broadcast_arrays(np.atleast_1d(np.asarray(start, float)), np.asarray(end, float))
    if end.ndim != 1 or not (np.isfinite(end - start) & (start <= end)).all():
        raise ValueError(f"Give each subject a finite end at or after its start; got start={start}, end={end}.")
    if subjects is not None and np.shape(subjects) != end.shape:
        raise ValueError(f"Got {np.size(subjects)} subjects but {len(end)} ends. Give an end for each.")
    doses, infusions = (
        _rows("doses", doses, 4, start, end, step, channels),
        _rows("infusions", infusions, 5, start, end, step, channels),
    )
    lane, begin, stop, channel, rate = infusions.T
    opened = np.repeat([1, -1], len(rate))
    changes = np.column_stack(
        [np.tile(lane, 2), np.append(begin, stop), np.tile(channel, 2), np.tile(rate, 2) * opened]
    )
    order = np.lexsort((changes[:, 3], changes[:, 1], changes[:, 2], changes[:, 0]))
    changes, idle = changes[order], opened[order].cumsum() == 0
    # Sum each stretch of overlapping infusions on its own, so that round-off never leaves one running.
    stretches = np.split(changes[:, 3], np.flatnonzero(idle) + 1)
    changes[:, 3] = np.where(idle, 0, np.concatenate([stretch.cumsum() for stretch in stretches]))
    lane, time, channel, value = np.concatenate([doses[np.lexsort((doses[:, 3], doses[:, 2]))], changes]).T
    kind = np.repeat([Kind.DOSE, Kind.RATE], [len(doses), len(changes)])
    events = Events.sorted(len(end), lane, time, kind, channel, value)
    channels = channels or int(channel.max(initial=0)) + 1
    control = step_through(events, start, end, step=step, growth=growth, channels=channels, dtype=torch.float64)
    return control if subjects is None else replace(control, subjects=np.asarray(subjects))


def _rows(
    name: str, rows: ArrayLike, width: int, start: np.ndarray, end: np.ndarray, step: float, channels: int | None
) -> Float[np.ndarray, "rows width"]:
    table = np.asarray(rows, float).copy() if np.size(rows) else np.empty((0, width))
    if table.ndim != 2 or table.shape[1] != width:
        raise ValueError(f"{name} must be rows of {width} numbers; got shape {table.shape}.")

    def refuse(bad: Any, advice: str) -> None:
        if bad.any():
            raise ValueError(f"{name}[{bad.argmax()}] is {table[bad.argmax()].tolist()}. {advice}")

    lane, first, last, channel = table[:, 0], table[:, 1], table[:, -3], table[:, -2]
    refuse(~np.isfinite(table).all(1), "Give finite numbers.")
    refuse((lane % 1 != 0) | (lane < 0) | (lane >= len(end)), f"A subject's position is from 0 to {len(end) - 1}.")
    refuse(
        (channel % 1 != 0) | (channel < 1) | (channel >= (channels or np.inf)), "Use a channel from 1 to channels - 1."
    )
    refuse(last < first, "It stops before it starts.")
    times = table[:, 1:-2]
    within = times.clip(start[lane.astype(int), None], end[lane.astype(int), None])
    refuse((abs(times - within) > round_off(within, abs(step))).any(1), "Keep it within the subject's start and end.")
    times[:] = within
    return table
