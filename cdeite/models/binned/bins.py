"""What a bin holds. A part of a bin holds the same, which is how times between edges are reached.

A bin has the doses in [start, stop) and the readings in (start, stop]. Its own times are in bin widths.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from irregular_data.layout import Layout
from solvers.compiling import compiled
from solvers.control import TIME, Control
from solvers.schedule import Rows

SLACK = 1e-6  # Times this close, in bin widths, are one time.
LONG = 1.001  # In bin widths. No round-off makes one bin as long as this.

# For each bolus and then each rate or choice: its amount, that amount weighted by the time since it was given,
# and the level in force at the end. Last comes the length of the stretch.
Doses = Float[Tensor, "*rows doses"]
Observed = Float[Tensor, "*rows 4 readings"]
# The last value; how it differed from the one before, if the bin has it; whether it does; and 1 / (1 + its age).
CARRIED, CHANGE, SEEN, FRESH = range(4)


class Bins(NamedTuple):
    doses: Doses
    observed: Observed

    def at(self, *index: Any) -> "Bins":
        return Bins(self.doses[index], self.observed[index])


def dose_columns(layout: Layout) -> int:
    return layout.channels - 1 + layout.inputs


def summarise(
    control: Control,
    lane: Int[np.ndarray, "..."],
    start: Float[np.ndarray, "..."],
    stop: Float[np.ndarray, "..."],
    width: float,
    device: torch.device,
    closed: bool = True,
) -> Bins:
    """These stretches of the records. The arrays broadcast. Unless `closed`, readings at `stop` are left out."""
    rows = np.broadcast_arrays(lane, start / width, stop / width)
    shape, (lane, start, stop) = rows[0].shape, (part.flatten() for part in rows)
    offsets, clock, boluses = control.offsets.numpy(), control.clock.numpy() / width, control.channels - 1
    doses = np.zeros((len(lane), 3 * (boluses + control.inputs.shape[1]) + 1), np.float32)
    observed = np.zeros((len(lane), 4, control.variables), np.float32)
    _add_doses(offsets, clock, control.moves.arrays, control.inputs.numpy(), lane, start, stop, doses)
    _carry(offsets, clock, control.readings.arrays, lane, start, stop, SLACK if closed else -SLACK, observed)
    return Bins(*(torch.from_numpy(part.reshape(*shape, *part.shape[1:])).to(device) for part in (doses, observed)))


@compiled
def _add_doses(
    offsets: np.ndarray,
    clock: np.ndarray,
    moves: Rows,
    held: np.ndarray,
    lane: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    out: np.ndarray,
) -> None:
    entries, channel, amount = moves
    columns = out.shape[1] // 3
    for row in range(len(lane)):
        first, last = offsets[lane[row]], offsets[lane[row] + 1]
        out[row, -1] = stop[row] - start[row]
        for step in range(first + np.searchsorted(clock[first:last], start[row] - SLACK), last):
            begin = clock[step - 1] if step > first else 0.0
            if begin >= stop[row]:
                break
            low, high = max(begin, start[row]), min(clock[step], stop[row])
            for index in range(held.shape[1]):
                column, given = columns - held.shape[1] + index, held[step, index] * max(high - low, 0.0)
                out[row, column] += given
                out[row, columns + column] += given * (stop[row] - (low + high) / 2)
                if begin < stop[row] - SLACK:
                    out[row, 2 * columns + column] = held[step, index]
            for entry in range(entries[step], entries[step + 1]):
                if channel[entry] != TIME and clock[step] < stop[row] - SLACK:
                    out[row, channel[entry] - 1] += amount[entry]
                    out[row, columns + channel[entry] - 1] += amount[entry] * (stop[row] - clock[step])


@compiled
def _carry(
    offsets: np.ndarray,
    clock: np.ndarray,
    readings: Rows,
    lane: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    margin: float,
    out: np.ndarray,
) -> None:
    """One pass along a record serves all its rows, while they come in time order."""
    entries, variable, value = readings
    carried, change, when = np.zeros(out.shape[2]), np.zeros(out.shape[2]), np.zeros(out.shape[2])
    step = 0
    for row in range(len(lane)):
        if row == 0 or lane[row] != lane[row - 1] or stop[row] < stop[row - 1]:
            step, carried[:], change[:], when[:] = offsets[lane[row]], 0, 0, -np.inf
        while step < offsets[lane[row] + 1] and clock[step] <= stop[row] + margin:
            for entry in range(entries[step], entries[step + 1]):
                index = variable[entry]
                change[index] = value[entry] - carried[index] if when[index] > -np.inf else 0.0
                carried[index], when[index] = value[entry], clock[step]
            step += 1
        for index in range(len(carried)):
            out[row, CARRIED, index], out[row, FRESH, index] = carried[index], 1 / (1 + stop[row] - when[index])
            if when[index] > start[row] + SLACK:
                out[row, CHANGE, index], out[row, SEEN, index] = change[index], 1


def parts(doses: Doses) -> tuple[Tensor, ...]:
    """Amounts, amounts weighted by age, levels, and the length."""
    return doses.split([doses.shape[-1] // 3] * 3 + [1], -1)


def joined(first: Doses, second: Doses) -> Doses:
    """One stretch and then another, as one."""
    (amount, aged, level, length), (more, more_aged, next_level, rest) = parts(first), parts(second)
    level = torch.where(rest > SLACK, next_level, level)
    return torch.cat([amount + more, aged + amount * rest + more_aged, level, length + rest], -1)


def steady(level: Tensor, length: Float[Tensor, "*rows 1"], bolus: Tensor | float = 0.0) -> Doses:
    """A stretch that begins with these boluses and holds these levels."""
    return torch.cat([bolus + level * length, (bolus + level * length / 2) * length, level, length], -1)


def averaged(doses: Doses) -> Doses:
    """A stretch that is longer than a bin, as one bin at its mean pace."""
    amount, aged, level, length = parts(doses)
    bins = torch.where(length > LONG, length, 1.0)
    return torch.cat([amount / bins, aged / bins**2, level, length / bins], -1)


def completed(doses: Doses) -> Doses:
    """A part of a bin carried on to its edge with no new order."""
    *_, level, length = parts(doses)
    return joined(doses, steady(level, 1 - length))


def aged(observed: Observed, length: Float[Tensor, "*rows 1"] | float) -> Observed:
    """What is known further into the same bin, with no new reading."""
    carried, change, seen, fresh = observed.unbind(-2)
    return torch.stack(torch.broadcast_tensors(carried, change, seen, fresh / (1 + fresh * length)), -2)


def unmeasured(observed: Observed, length: Float[Tensor, "*rows 1"] | float) -> Observed:
    """What is known after a further stretch with no reading, which begins a new bin."""
    return aged(observed * observed.new_tensor([1, 0, 0, 1])[:, None], length)


def measured(
    observed: Observed,
    values: Float[Tensor, "*rows readings"],
    seen: Bool[Tensor, "*rows readings"],
    when: Float[Tensor, "*rows 1"],
) -> Observed:
    """What is known after a further bin with one visit, this far into it."""
    change = (values - observed[..., CARRIED, :]) * (observed[..., FRESH, :] > 0)
    read = torch.stack([values, change, torch.ones_like(values), (1 / (2 - when)).expand_as(values)], -2)
    return torch.where(seen[..., None, :], read, unmeasured(observed, 1.0))
