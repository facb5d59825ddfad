"""What every binned forecaster does: cut a history and its plans into bins, and answer between edges."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.models.base import Member
from cdeite.models.binned.batches import Course, Grid, ends
from cdeite.models.binned.bins import CARRIED, SLACK, Bins, Doses, completed, joined, summarise
from cdeite.models.binned.propensities import Weights
from cdeite.models.data import TrainingData
from cdeite.models.forecast import Forecast, Future, State
from cdeite.training.jobs import Job
from irregular_data.layout import Layout
from solvers.control import Control

Gaussians = Float[Tensor, "*rows 2"]  # Mean and log scale.


@dataclass(frozen=True, eq=False)
class PlannedDoses:
    """Each lane's plan, on a clock that counts bins from the last edge of its history."""

    future: Future
    width: float
    lead: Float[np.ndarray, "lanes 1"]  # When the decision falls.
    pending: Doses  # What the history gave from that edge on, at the decision's own instant too.

    def __call__(self, passed: Int[np.ndarray, "..."], stop: Float[np.ndarray, "..."]) -> Doses:
        """The doses from these edges up to these times. The arrays broadcast to (lanes, any)."""
        start, stop = (self.width * (time - self.lead).clip(0) for time in (passed, stop))
        lane, device = np.arange(len(self.lead))[:, None], self.pending.device
        doses = summarise(self.future.control, lane, start, stop, self.width, device).doses
        is_first = torch.as_tensor(passed == 0, device=device)[..., None]
        return torch.where(is_first, joined(self.pending[:, None], doses), doses)


class Binned(Member):
    context: ClassVar[int] = 256
    depth: ClassVar[float] = np.inf  # How many bins it can learn to look ahead in a fit of the usual length.

    def __init__(self, layout: Layout, seed: int, *, width: float, regular: bool, reach: int, **shape: Any) -> None:
        super().__init__(layout, seed, width=width, regular=regular, reach=reach, **shape)
        self.grid = Grid(width, regular, reach, self.context)

    def weights(self) -> Weights | None:
        """Untrained propensity models, if the loss is weighted. The replicates share them."""
        return None

    @abstractmethod
    def learn(self, data: TrainingData, weights: Weights | None) -> Job: ...

    @abstractmethod
    def encode(self, bins: Bins, edges: Int[Tensor, " records"], static: Float[Tensor, "records static"]) -> State:
        """What each record's rows leave in memory."""

    @abstractmethod
    def project(
        self, memory: State, sights: Tensor, static: Tensor, course: Course, plans: PlannedDoses
    ) -> Float[Tensor, "draws queries outcomes 2"]:
        """Each outcome's mean and log scale, in equally likely futures."""

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def advance(self, state: State | None, control: Control) -> State:
        assert state is None, "Bins end at the decision, so an earlier decision's state is of no use."
        grid, lane, device = self.grid, np.arange(len(control)), self.device
        last, end = grid.last_edge(control), ends(control)
        edges = np.minimum(grid.edges_until(last), grid.context)
        bins, lengths = grid.bins(control, last, edges, device), torch.as_tensor(edges, device=device)
        pending = summarise(control, lane, last, end + 2 * SLACK * grid.width, grid.width, device).doses
        lead = torch.from_numpy(((end - last) / grid.width).clip(0))
        return lead, pending, bins.sights[lane, edges - 1], *self.encode(bins, lengths, control.static.to(device))

    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        return state[3]

    def forecast(self, state: State, future: Future) -> Forecast:
        lead, pending, sights, *memory = (part[future.owner] for part in state)
        plans, device = PlannedDoses(future, self.grid.width, lead.numpy()[:, None], pending), self.device
        stop = plans.lead + future.after / self.grid.width
        passed = np.ceil(stop - SLACK).astype(np.int64).clip(1) - 1
        share, rest = (stop - passed)[..., None], plans(passed, stop)
        # On a regular grid only edges were ever seen. Between them lies a straight line, from the edge before
        # to what the next edge would be with no further order.
        if between := self.grid.regular and (share < 1 - SLACK).any():
            earlier = (passed - 1).clip(0)
            rest, passed = torch.cat([completed(rest), plans(earlier, earlier + 1.0)], 1), np.hstack([passed, earlier])
        whole = np.arange(max(passed.max(), 1))
        lane = torch.arange(len(future), device=device).repeat_interleave(passed.shape[1])
        course = Course(
            plans(whole, whole + 1.0), lane, torch.tensor(passed.ravel(), device=device), rest.flatten(0, 1)
        )
        expected = self.project(tuple(memory), sights, future.control.static.to(device), course, plans)
        answers = expected.unflatten(1, passed.shape).cpu().double().numpy()
        if between:
            later, before = np.split(answers, 2, 2)
            now = later.copy()
            now[..., 0] = sights[:, None, CARRIED, : self.layout.outcomes].cpu().numpy()
            before = np.where(np.split(passed, 2, 1)[0][..., None, None] == 0, now, before)
            answers = before + share[..., None] * (later - before)
        answers = answers[:, _first_alike(future)]
        return Forecast.of_draws(self.layout, answers[..., 0], np.exp(2 * answers[..., 1]))


def _first_alike(future: Future) -> list[int]:
    """For each lane, the first that asks the same. Round-off varies along a batch, and must not pass for an effect."""
    first: dict[tuple[bytes, ...], int] = {}
    offsets, *columns = future.treatments
    events = np.column_stack(columns)
    questions = zip(future.owner, future.after, np.split(events, offsets[1:-1]), strict=True)
    return [first.setdefault(tuple(part.tobytes() for part in one), lane) for lane, one in enumerate(questions)]
