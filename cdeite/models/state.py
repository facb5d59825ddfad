"""A state is a named tuple of tensors with a row per lane. It may nest, and an ensemble's is a dict of them."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from solvers.control import Control

State = Any
Tree = TypeVar("Tree")


def map_state(function: Callable[..., Any], first: Tree, *others: Any) -> Tree:
    """Apply the function to each tensor or array of `first`, and to those in the same place in the others."""
    mapped: Any
    if isinstance(first, dict):
        mapped = {name: map_state(function, part, *(one[name] for one in others)) for name, part in first.items()}
    elif isinstance(first, tuple):
        parts = [map_state(function, *each) for each in zip(first, *others, strict=True)]
        mapped = getattr(first, "_make", tuple)(parts)
    else:
        mapped = function(first, *others)
    return mapped


def take(state: Tree, lanes: Int[Tensor, " kept"] | Int[np.ndarray, " kept"]) -> Tree:
    rows = torch.as_tensor(lanes)
    # Its gradient makes index_select much the quicker way to index a tensor.
    return map_state(
        lambda part: part.index_select(0, rows.to(part.device)) if torch.is_tensor(part) else part[lanes], state
    )


def assign(state: Tree, place: Any, values: Tree) -> None:
    map_state(lambda part, own: operator.setitem(part, place, own), state, values)


def concatenate(states: Sequence[Tree]) -> Tree:
    return map_state(lambda *parts: torch.cat(parts), *states)


def states_before(
    advance: Callable[[State, Control], State],
    state: State,
    control: Control,
    lane: Int[Tensor, " rows"],
    time: Float[Tensor, " rows"],
) -> Iterator[tuple[Int[Tensor, " some"], State]]:
    """Some of these rows at a time, with the state just before each. Rows are sorted by lane, then by time.

    Each lane is stepped through once, and no step is read before the rows ahead of it have been yielded.
    """
    time = torch.minimum(time, control.knots[control.last_knot][lane])  # Round-off must not lead into the next lane.
    active, done = torch.arange(len(control)), torch.zeros(len(control), dtype=torch.int64)
    counts, taken = lane.bincount(minlength=len(control)), control.taken(lane, time, before=True)
    first = counts.cumsum(0) - counts
    for rank in range(int(counts.max())):
        kept = (counts[active] > rank).nonzero()[:, 0]
        active, done = active[kept], done[kept]
        rows = first[active] + rank
        state, done = advance(take(state, kept), control.cut(active, done, taken[rows] - done)[0]), taken[rows]
        yield rows, advance(state, control.branch(active, done, time[rows]))


def beginning(control: Control) -> Control:
    """The same lanes with no steps, over which `advance(None, ...)` gives the starting states."""
    lanes = torch.arange(len(control))
    return control.cut(lanes, 0 * lanes, 0 * lanes)[0]
