"""What every binned model does: cut a history and its plans into bins, and answer between edges."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from cdeite.models.base import SequenceModel
from cdeite.models.binned.batches import BinnedPlan, BinnedRecords, Binning, ends
from cdeite.models.binned.bins import CARRIED, SLACK, Bins, Doses, Observed, completed, joined, summarise, unmeasured
from cdeite.models.binned.layers import Memory
from cdeite.models.forecast import Forecast, Future
from cdeite.models.state import State, take
from irregular_data.layout import Layout
from solvers.control import Control


class BinnedState(NamedTuple):
    memory: Memory  # At the last edge.
    observed: Observed  # Likewise.
    lead: Float[Tensor, " lanes"]  # The time since that edge, in bins.
    since: Bins  # What that time holds, with the doses of this very instant.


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


class Binned(SequenceModel):
    resumable = False  # Bins end at the decision, so an earlier decision's state has other edges.
    context: ClassVar[int] = 256
    depth: ClassVar[float] = np.inf  # How many bins it can learn to look ahead in a fit of the usual length.

    def __init__(self, layout: Layout, seed: int, *, width: float, regular: bool, reach: int, **shape: Any) -> None:
        super().__init__(layout, shape.get("hidden", 0), seed)
        self.shape = {"width": width, "regular": regular, "reach": reach, **shape}
        self.binning = Binning(width, regular, reach, self.context, shape.get("whole_past", False))

    def prepare(self, sample: BinnedRecords) -> None:
        """Set what is counted from the cohort, and not trained."""

    @abstractmethod
    def encode(self, bins: Bins, edges: Int[Tensor, " records"], static: Float[Tensor, "records static"]) -> Memory:
        """What each record's rows leave in memory."""

    @abstractmethod
    def project(
        self, memory: Memory, observed: Tensor, static: Tensor, course: BinnedPlan, plans: PlannedDoses
    ) -> Float[Tensor, "draws queries outcomes 2"]:
        """Each outcome's mean and log scale, in equally likely futures."""

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def advance(self, state: State | None, control: Control) -> State:
        grid, lane, device = self.binning, np.arange(len(control)), self.device
        last, end = grid.last_edge(control), ends(control)
        edges = np.minimum(grid.edges_until(last), grid.context)
        bins, lengths = grid.bins(control, last, edges, device), torch.as_tensor(edges, device=device)
        pending = summarise(control, lane, last, end + 2 * SLACK * grid.width, grid.width, device).doses
        observed, lead = bins.observed[lane, edges - 1], torch.from_numpy(((end - last) / grid.width).clip(0))
        since = Bins(pending, unmeasured(observed, pending[:, -1:]))
        return BinnedState(self.encode(bins, lengths, control.static.to(device)), observed, lead, since)

    def predictions(self, control: Control) -> Float[Tensor, "readings 2"]:
        """Each reading itself. With no innovations to correlate, simulated noise is independent between variables."""
        return pad(control.readings.value[:, None], (0, 1))

    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        return state.memory[0]

    def forecast(self, state: State, future: Future) -> Forecast:
        memory, observed, lead, (pending, _) = take(state, future.owner)
        plans, device = PlannedDoses(future, self.binning.width, lead.numpy()[:, None], pending), self.device
        stop = plans.lead + future.after / self.binning.width
        passed = np.ceil(stop - SLACK).astype(np.int64).clip(1) - 1
        share, rest = (stop - passed)[..., None], plans(passed, stop)
        # On a regular grid only edges were ever seen. Between them lies a straight line, from the edge before
        # to what the next edge would be with no further order.
        if between := self.binning.regular and (share < 1 - SLACK).any():
            earlier = (passed - 1).clip(0)
            rest, passed = torch.cat([completed(rest), plans(earlier, earlier + 1.0)], 1), np.hstack([passed, earlier])
        whole = np.arange(max(passed.max(), 1))
        lane = torch.arange(len(future), device=device).repeat_interleave(passed.shape[1])
        course = BinnedPlan(
            plans(whole, whole + 1.0), lane, torch.tensor(passed.ravel(), device=device), rest.flatten(0, 1)
        )
        expected = self.project(memory, observed, future.control.static.to(device), course, plans)
        answers = expected.unflatten(1, passed.shape).cpu().double().numpy()
        if between:
            later, before = np.split(answers, 2, 2)
            now = later.copy()
            now[..., 0] = observed[:, None, CARRIED, : self.layout.outcomes].cpu().numpy()
            before = np.where(np.split(passed, 2, 1)[0][..., None, None] == 0, now, before)
            answers = before + share[..., None] * (later - before)
        return Forecast.of_draws(self.layout, answers[..., 0], np.exp(2 * answers[..., 1]))
