"""Turn timed events into steps. Every event is a step boundary, so no solver can step over one."""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray

from solvers.compiling import compiled
from solvers.control import TIME, Control, Sparse

MAX_STEPS = 2_000_000_000  # Entries are indexed in 32 bits on the GPU.
DTYPES = (np.int64, np.float64, np.int8, np.int32, np.float64)  # Of the parts of `Events`.
SLACK = 1 + 1e-6  # A gap that overshoots a whole number of steps by round-off gets no extra step.


class Kind(IntEnum):
    """What an event does with its column and value."""

    ABOVE = -2  # Variable `column` is seen to be at least `value`,
    BELOW = -1  # or at most.
    READING = 0  # Variable `column` is seen to be `value`.
    DOSE = 1  # Channel `column` moves by `value` at once.
    RATE = 2  # Channel `column` moves at `value` per unit of time from now on.
    INPUT = 3  # Input `column` holds `value` from now on.


class Events(NamedTuple):
    """Each subject's events in time order, laid end to end. Ties act in the order listed."""

    offsets: Int[np.ndarray, " batch+1"]
    time: Float[np.ndarray, " events"]
    kind: Int[np.ndarray, " events"]
    column: Int[np.ndarray, " events"]
    value: Float[np.ndarray, " events"]

    @classmethod
    def sorted(cls, batch: int, lane: Int[np.ndarray, " events"], time: np.ndarray, *rest: np.ndarray) -> Events:
        """From events in any order, each with its subject's position. Ties keep their order."""
        order = np.lexsort((time, lane))
        return cls(np.searchsorted(lane[order], np.arange(batch + 1)), time[order], *(part[order] for part in rest))


def step_through(
    events: Events,
    start: Float[np.ndarray, " batch"],
    end: Float[np.ndarray, " batch"],
    *,
    step: float,
    growth: float = 0.0,
    channels: int = 1,
    inputs: int = 0,
    variables: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Control:
    """Step each subject from `start` to `end` through its events, which must lie between the two.

    A gap is crossed from its left end, so no step depends on a later event. Steps are `step` long,
    or `growth` times the time since the last event if that is more.
    """
    if not 0 < step < np.inf or not growth >= 0:
        raise ValueError(f"step must be positive and growth at least 0; got step={step}, growth={growth}.")
    if not growth and (needed := (end - start).sum() / step) > MAX_STEPS:
        raise ValueError(f"step={step} needs {needed:.3g} steps, over {MAX_STEPS:,}. Raise step, or set growth.")
    events = Events(*(np.ascontiguousarray(part, dtype) for part, dtype in zip(events, DTYPES, strict=True)))
    start, end = np.array(start, np.float64), np.array(end, np.float64)
    censored = None
    if events.kind.min(initial=0) < Kind.READING:  # Readings keep their order.
        kind = events.kind[events.kind <= Kind.READING]
        censored = torch.from_numpy((kind == Kind.ABOVE).astype(np.int8) - (kind == Kind.BELOW))
        events = events._replace(kind=events.kind.clip(min=0))

    def allocate(steps: int, moves: int, readings: int) -> Control:
        def sparse(entries: int) -> Sparse:
            offsets = torch.zeros(steps + 1, dtype=torch.int64)
            return Sparse(offsets, torch.empty(entries, dtype=torch.int32), torch.empty(entries, dtype=dtype))

        return Control(
            offsets=torch.zeros(len(start) + 1, dtype=torch.int64),
            start=torch.from_numpy(start),
            clock=torch.empty(steps, dtype=torch.float64),
            moves=sparse(moves),
            readings=replace(sparse(readings), censored=censored),
            inputs=torch.empty(steps, inputs, dtype=dtype),
            static=torch.empty(len(start), 0, dtype=dtype),
            subjects=np.arange(len(start)),
            channels=channels,
            variables=variables,
            step=step,
        )

    def walk(control: Control) -> tuple[int, int, int]:
        moves, readings = control.moves.arrays, control.readings.arrays
        arrays = (control.offsets.numpy(), control.clock.numpy(), control.inputs.numpy())
        return _walk(events, start, end, float(step), float(growth), channels, *arrays, moves, readings)

    control = allocate(*walk(allocate(0, 0, 0)))
    walk(control)
    return control


Rows = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]


@compiled
def _walk(
    events: Events,
    start: Float[np.ndarray, " batch"],
    end: Float[np.ndarray, " batch"],
    step: float,
    growth: float,
    channels: int,
    offsets: Int[np.ndarray, " batch+1"],
    clock: Float[np.ndarray, " steps"],
    inputs: Float[np.ndarray, "steps inputs"],
    moves: Rows,
    readings: Rows,
) -> tuple[int, int, int]:
    """Count the steps, moves and readings, and write them if there is room."""
    bounds, time, kind, column, value = events
    move_offsets, move_channel, move_value = moves
    read_offsets, read_channel, read_value = readings
    write = len(clock) > 0
    steps = moved = read = 0
    rates, held = np.zeros(channels), np.zeros(inputs.shape[1])
    for lane in range(len(start)):
        rates[:], held[:], rates[TIME] = 0, 0, 1
        now, last = start[lane], bounds[lane + 1]
        dosing, dosed = False, -1  # Whether the open step is a dose, and its highest channel so far.
        seen = -1  # The highest variable that the open step has read.
        for event in range(bounds[lane], last + 1):
            since, until = now, time[event] if event < last else end[lane]
            while True:
                flows = now < until
                if flows:
                    length = max(step, growth * (now - since))
                    arrival = until if until - now <= length * SLACK else max(now + length, np.nextafter(now, until))
                    for channel in range(channels):
                        if rates[channel] != 0:
                            if write:
                                move_channel[moved], move_value[moved] = channel, rates[channel] * (arrival - now)
                            moved += 1
                    now = arrival
                elif event == last or kind[event] >= Kind.RATE:
                    break
                elif steps > offsets[lane] and (
                    column[event] > seen if kind[event] == Kind.READING else dosing and column[event] > dosed
                ):
                    break  # The event joins the open step.
                if write:
                    clock[steps] = now
                    move_offsets[steps + 1], read_offsets[steps + 1] = moved, read
                    for index in range(len(held)):
                        inputs[steps, index] = held[index]
                steps += 1
                dosing, dosed, seen = not flows, -1, -1
            if event == last:
                break
            if kind[event] == Kind.READING:
                if write:
                    read_channel[read], read_value[read] = column[event], value[event]
                    read_offsets[steps] = read + 1
                read, seen, dosing = read + 1, column[event], False
            elif kind[event] == Kind.DOSE:
                if write:
                    move_channel[moved], move_value[moved] = column[event], value[event]
                    move_offsets[steps] = moved + 1
                moved, dosed = moved + 1, column[event]
            elif kind[event] == Kind.RATE:
                rates[column[event]] = value[event]
            else:
                held[column[event]] = value[event]
        offsets[lane + 1] = steps
    return steps, moved, read
