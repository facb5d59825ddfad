"""The control: what drives each member of a ragged batch, step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import pad

TIME = 0  # The channel that carries time, for fields that relax and for noise.
Derived = TypeVar("Derived")
Times = TypeVar("Times", Tensor, np.ndarray)


def offsets_of(counts: Int[Tensor, " rows"]) -> Int[Tensor, " rows+1"]:
    """Where each row of a ragged tensor begins, and then where the last one ends."""
    return pad(counts.cumsum(0), (1, 0))


def round_off(times: Times, step: float) -> Times:
    """How far these times may have moved by passing through float32. It is never much of a step."""
    return (abs(times) * torch.finfo(torch.float32).eps).clip(max=step / 1000)


def spans(first: Int[Tensor, " rows"], offsets: Int[Tensor, " rows+1"]) -> Int[Tensor, " total"]:
    """Concatenate the ranges that begin at `first` and have the lengths of `offsets`."""
    shift = (first - offsets[:-1]).repeat_interleave(offsets.diff())
    return shift + torch.arange(len(shift), device=shift.device)


@dataclass(frozen=True, eq=False)
class Sparse:
    """A (steps, channels) matrix in compressed rows. A step lists a channel at most once."""

    offsets: Int[Tensor, " steps+1"]
    channel: Int[Tensor, " entries"]
    value: Float[Tensor, " entries"]
    censored: Int[Tensor, " entries"] | None = None  # int8: -1 if the truth is at most `value`, 1 at least, 0 exact.

    @classmethod
    def empty(cls, steps: int, like: Tensor) -> Sparse:
        offsets = like.new_zeros(steps + 1, dtype=torch.int64)
        return cls(offsets, like.new_zeros(0, dtype=torch.int32), like.new_zeros(0))

    def __len__(self) -> int:
        return len(self.channel)

    @property
    def arrays(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Views for compiled code."""
        return self.offsets.numpy(), self.channel.numpy(), self.value.detach().numpy()

    @property
    def sides(self) -> Int[Tensor, " entries"]:
        """`censored`, with zeros in place of None."""
        return torch.zeros_like(self.channel, dtype=torch.int8) if self.censored is None else self.censored

    @cached_property
    def step(self) -> Int[Tensor, " entries"]:
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self))

    @cached_property
    def by_channel(self) -> tuple[Int[Tensor, " entries"], Int[Tensor, " entries"]]:
        """The channels in rising order, and the entry that each came from."""
        return self.channel.sort(stable=True)

    def entries(self, steps: Int[Tensor, " kept"]) -> tuple[Int[Tensor, " kept+1"], Int[Tensor, " total"]]:
        """The offsets that these steps have on their own, and where their entries lie here."""
        first = self.offsets.index_select(0, steps)
        offsets = offsets_of(self.offsets[1:].index_select(0, steps) - first)
        return offsets, spans(first, offsets)

    def select(self, steps: Int[Tensor, " kept"]) -> Sparse:
        return self.take(*self.entries(steps))

    def take(self, offsets: Int[Tensor, " kept+1"], entries: Int[Tensor, " total"]) -> Sparse:
        """These entries, as steps with these offsets."""
        return self._map(offsets, lambda part: part.index_select(0, entries))

    def repeat(self, copies: int) -> Sparse:
        offsets = offsets_of(self.offsets.diff().repeat(copies))
        return self._map(offsets, lambda part: part.repeat(copies))

    def dense(self, channels: int, fill: float = 0.0) -> Float[Tensor, "steps channels"]:
        blank = self.value.new_full((len(self.offsets) - 1, channels), fill)
        return blank.index_put((self.step, self.channel.long()), self.value)

    def to(self, device: torch.device, dtype: torch.dtype) -> Sparse:
        return self._map(self.offsets.to(device), lambda part: part.to(device, dtype if part is self.value else None))

    def _map(self, offsets: Int[Tensor, " kept+1"], change: Callable[[Tensor], Tensor]) -> Sparse:
        censored = None if self.censored is None else change(self.censored)
        return Sparse(offsets, change(self.channel), change(self.value), censored)


@dataclass(frozen=True, eq=False)
class Control:
    """What drives a solve: each subject's steps, laid end to end with no padding.

    Build one with `from_increments`, `schedule` or `Cohort.control`. A step first flows along its moves, while the
    inputs hold still. If it has readings, the state then jumps on them. A dose is a step of no duration.

    Attributes:
        offsets: Subject i owns the steps from `offsets[i]` up to `offsets[i + 1]`.
        start: When each subject starts. Times stay in float64, whatever the state's precision.
        clock: When each step ends.
        moves: For each step, the increments of the channels that changed.
        readings: For each step, the values measured at its end, or the limits of those that are censored.
        inputs: For each step, the values that the field is given besides the state.
        static: For each subject, the features that the field and the jump are given.
        subjects: Ids, which name failures and key the noise.
        channels: How many channels can move.
        variables: How many variables can be measured.
        step: The usual length of a step, which sets the resolution of noise.

    Example:
        >>> control = cdeite.schedule([1, 2], step=0.5)
        >>> control.lengths.tolist(), control.clock.tolist()
        ([2, 4], [0.5, 1.0, 0.5, 1.0, 1.5, 2.0])
    """

    offsets: Int[Tensor, " batch+1"]
    start: Float[Tensor, " batch"]
    clock: Float[Tensor, " steps"]
    moves: Sparse
    readings: Sparse
    inputs: Float[Tensor, "steps inputs"]
    static: Float[Tensor, "batch static"]
    subjects: NDArray[Any]
    channels: int
    variables: int = 0
    step: float = 1.0

    @classmethod
    def from_increments(
        cls,
        dx: Float[Tensor, "batch steps channels"],
        lengths: Int[Tensor, " batch"] | Sequence[int] | None = None,
        *,
        subjects: ArrayLike | None = None,
    ) -> Control:
        """Build a control from a padded tensor of increments. Its clock counts steps.

        Args:
            dx: How far each channel moves in each step. Zeros cost nothing, unless `dx` needs a gradient.
            lengths: How many steps each subject takes. By default, all.
            subjects: Ids, which name failures and key the noise. By default, positions.

        Returns:
            A control for `solve`.

        Example:
            >>> import torch
            >>> cdeite.Control.from_increments(torch.ones(2, 5, 3), lengths=[5, 2])
            Control(2 subjects, 7 steps, 3 channels)
        """
        dx = torch.as_tensor(dx)
        if dx.ndim != 3 or not dx.is_floating_point():
            raise ValueError(f"dx must hold floats as (batch, steps, channels); got {dx.dtype} {tuple(dx.shape)}.")
        batch, longest, channels = dx.shape
        counts = torch.as_tensor([longest] * batch if lengths is None else lengths, device=dx.device)
        if counts.shape != (batch,) or ((counts < 0) | (counts > longest) | (counts % 1 != 0)).any():
            raise ValueError(f"lengths must be {batch} whole numbers from 0 to {longest}; got {counts}.")
        lane, position = (torch.arange(longest, device=dx.device) < counts[:, None]).nonzero(as_tuple=True)
        rows = dx.flatten(0, 1).index_select(0, lane * longest + position)
        # A zero that needs a gradient has to be stepped like any other value.
        moved = torch.ones_like(rows, dtype=torch.bool) if dx.requires_grad else rows != 0
        step, channel = moved.nonzero(as_tuple=True)
        value = rows.flatten().index_select(0, step * channels + channel)
        if not value.isfinite().all():
            bad = int((~value.isfinite()).nonzero()[0])
            place = f"dx[{lane[step[bad]]}, {position[step[bad]]}, {channel[bad]}]"
            raise ValueError(f"{place} is {value[bad]}. Write 0 for a channel that did not move.")
        return cls(
            offsets=offsets_of(counts.long()),
            start=dx.new_zeros(batch, dtype=torch.float64),
            clock=position.double() + 1,
            moves=Sparse(offsets_of(moved.sum(1)), channel.int(), value),
            readings=Sparse.empty(len(rows), dx),
            inputs=dx.new_zeros(len(rows), 0),
            static=dx.new_zeros(batch, 0),
            subjects=np.arange(batch) if subjects is None else np.asarray(subjects),
            channels=channels,
        )

    def __len__(self) -> int:
        return len(self.start)

    def __repr__(self) -> str:
        return f"Control({len(self)} subjects, {self.steps} steps, {self.channels} channels)"

    @property
    def steps(self) -> int:
        return len(self.clock)

    @cached_property
    def lengths(self) -> Int[Tensor, " batch"]:
        return self.offsets.diff()

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max()) if len(self) else 0

    @cached_property
    def order(self) -> Int[Tensor, " batch"]:
        """Subjects from the longest record to the shortest, so that those still running are a prefix."""
        return self.lengths.argsort(descending=True, stable=True)

    @cached_property
    def lane(self) -> Int[Tensor, " steps"]:
        """The subject that each step belongs to."""
        return torch.repeat_interleave(self.lengths, output_size=self.steps)

    @cached_property
    def knot_lane(self) -> Int[Tensor, " batch+steps"]:
        """The subject that each of `knots` belongs to."""
        return torch.cat([torch.arange(len(self), device=self.lane.device), self.lane])

    @cached_property
    def previous(self) -> Int[Tensor, " steps"]:
        """Where each step begins, as a row of the subjects' starts followed by the steps' ends."""
        step = torch.arange(self.steps, device=self.offsets.device)
        return torch.where(step == self.offsets[self.lane], self.lane, len(self) + step - 1)

    @cached_property
    def knots(self) -> Float[Tensor, " batch+steps"]:
        return torch.cat([self.start, self.clock])

    @property
    def last_knot(self) -> Int[Tensor, " batch"]:
        """The row of `knots` at which each subject ends."""
        return self.knot(torch.arange(len(self), device=self.offsets.device), self.lengths)

    @cached_property
    def durations(self) -> Float[Tensor, " steps"]:
        return self.clock - self.knots[self.previous]

    @property
    def requires_grad(self) -> bool:
        return any(part.requires_grad for part in (self.moves.value, self.readings.value, self.inputs))

    def knot(self, lanes: Int[Tensor, " rows"], taken: Int[Tensor, " rows"]) -> Int[Tensor, " rows"]:
        """The row of `knots` that these subjects reach after so many steps."""
        return torch.where(taken == 0, lanes, len(self) + self.offsets[lanes] + taken - 1)

    def taken(
        self, lanes: Int[Tensor, " rows"], times: Float[Tensor, " rows"], before: bool = False
    ) -> Int[Tensor, " rows"]:
        """How many steps these subjects have ended by these times, or strictly before them."""
        first, lengths = self.offsets[lanes], self.lengths[lanes]
        count = torch.zeros_like(lanes)
        for bit in reversed(range(self.longest.bit_length())):
            trial = torch.minimum(count + (1 << bit), lengths)
            ends = self.clock.index_select(0, (first + trial - 1).clamp(min=0))
            count = torch.where(ends < times if before else ends <= times, trial, count)
        return count

    def branch(
        self, lanes: Int[Tensor, " rows"], taken: Int[Tensor, " rows"], times: Float[Tensor, " rows"]
    ) -> Control:
        """A side step from each of these knots to its time, which leaves the main path as it is."""
        inside = times > self.knots[self.knot(lanes, taken)]
        whole, _ = self.cut(lanes, taken, inside.long())
        share = ((times[inside] - whole.start[inside]) / whole.durations).to(self.inputs.dtype)
        moves = replace(whole.moves, value=whole.moves.value * share[whole.moves.step])
        return replace(whole, clock=times[inside], moves=moves, readings=Sparse.empty(whole.steps, share))

    def select(self, lanes: Int[Tensor, " rows"]) -> Control:
        """These subjects, in this order."""
        return self.cut(lanes, torch.zeros_like(lanes), self.lengths[lanes])[0]

    def cut(
        self, lanes: Int[Tensor, " rows"], skip: Int[Tensor, " rows"], keep: Int[Tensor, " rows"]
    ) -> tuple[Control, Int[Tensor, " kept"]]:
        """A stretch of each of these subjects' steps, and where those steps lie here."""
        offsets = offsets_of(keep)
        steps = spans(self.offsets[lanes] + skip, offsets)
        stretch = replace(
            self,
            offsets=offsets,
            start=self.knots[self.knot(lanes, skip)],
            clock=self.clock.index_select(0, steps),
            moves=self.moves.select(steps),
            readings=self.readings.select(steps),
            inputs=self.inputs.index_select(0, steps),
            static=self.static[lanes],
            subjects=self.subjects[lanes.cpu().numpy()],
        )
        return stretch, steps

    def repeat(self, copies: int) -> Control:
        """The whole batch, several times over."""
        return self if copies == 1 else self.remember(Control._repeat, copies)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Control:
        place = (torch.device(device), dtype or self.inputs.dtype)
        return self if place == (self.inputs.device, self.inputs.dtype) else self.remember(Control._move, *place)

    def remember(self, derive: Callable[..., Derived], *arguments: object) -> Derived:
        """derive(self, *arguments). The latest result is kept, since a training loop asks for it again."""
        if self.requires_grad or torch.is_inference_mode_enabled():
            return derive(self, *arguments)
        known = self._memory.get(derive)
        if known is None or known[0] != arguments:
            known = self._memory[derive] = (arguments, derive(self, *arguments))
        return known[1]

    @cached_property
    def _memory(self) -> dict[object, tuple[object, Any]]:
        return {}

    def _repeat(self, copies: int) -> Control:
        return replace(
            self,
            offsets=offsets_of(self.lengths.repeat(copies)),
            start=self.start.repeat(copies),
            clock=self.clock.repeat(copies),
            moves=self.moves.repeat(copies),
            readings=self.readings.repeat(copies),
            inputs=self.inputs.repeat(copies, 1),
            static=self.static.repeat(copies, 1),
            subjects=np.tile(self.subjects, copies),
        )

    def _move(self, device: torch.device, dtype: torch.dtype) -> Control:
        moved = replace(
            self,
            offsets=self.offsets.to(device),
            start=self.start.to(device),
            clock=self.clock.to(device),
            moves=self.moves.to(device, dtype),
            readings=self.readings.to(device, dtype),
            inputs=self.inputs.to(device, dtype),
            static=self.static.to(device, dtype),
        )
        moved.__dict__["longest"] = self.longest  # Known here, so a GPU need not be asked for it.
        return moved
