"""Where bins lie, and training records cut into them."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.models.batch import Targets
from cdeite.models.binned.bins import SLACK, Bins, Doses, summarise
from cdeite.models.data import Positions, TrainingData
from solvers.control import Control, offsets_of, spans


class BinnedPlan(NamedTuple):
    """Doses from a decision on, and the times asked about, each as some whole bins and then a part of one."""

    doses: Float[Tensor, "lanes bins doses"]
    lane: Int[Tensor, " queries"]
    passed: Int[Tensor, " queries"]
    rest: Doses


class BinnedWindows(NamedTuple):
    """Decisions at edges of a batch's records, with the doses really given. The queries are its visits."""

    record: Int[Tensor, " lanes"]
    origin: Int[Tensor, " lanes"]
    bins: Bins  # The lanes' whole bins.
    visit: Int[Tensor, " queries"]
    decided: Float[Tensor, " queries"]  # The time of each one's decision.
    course: BinnedPlan


@dataclass(frozen=True, eq=False)
class BinnedRecords:
    """Row k of a record is the bin that ends at its edge k. A visit is a time with readings."""

    control: Control
    width: float
    bins: Bins
    first: Float[Tensor, " records"]  # The time of edge 0.
    edges: Int[Tensor, " records"]  # How many rows are not padding.
    step: Int[Tensor, " visits"]  # Of the control.
    record: Int[Tensor, " visits"]
    edge: Int[Tensor, " visits"]  # The last one before the visit.
    before: Bins  # From that edge up to the visit, without its readings or the doses that they prompt.
    values: Float[Tensor, "visits readings"]  # NaN where not read.

    @property
    def static(self) -> Float[Tensor, "records static"]:
        return self.control.static

    @property
    def rows(self) -> int:
        return self.bins.doses.shape[1]

    @property
    def is_real(self) -> Tensor:
        return torch.arange(self.rows, device=self.edges.device) < self.edges[:, None]

    def visits(self, record: Tensor, origin: Tensor, bins: int) -> tuple[Tensor, Tensor]:
        """The first visit after each of these edges, and how many there are in so many bins."""
        keys = self.record * (self.rows + bins) + self.edge
        first, last = (torch.searchsorted(keys, record * (self.rows + bins) + origin + ahead) for ahead in (0, bins))
        return first, last - first

    def windows(self, count: int, reach: int, random: np.random.Generator) -> BinnedWindows:
        """Drawn from the whole batch. A quota for each record would favour those that are about to end."""
        places = self.is_real.nonzero()
        record, origin = places[torch.from_numpy(random.integers(len(places), size=count))].T
        rows = (origin[:, None] + 1 + torch.arange(max(reach - 1, 1), device=origin.device)).clamp(max=self.rows - 1)
        first, counts = self.visits(record, origin, reach)
        visit, lane = spans(first, offsets_of(counts)), torch.repeat_interleave(counts)
        bins = self.bins.at(record[:, None], rows)
        course = BinnedPlan(bins.doses, lane, self.edge[visit] - origin[lane], self.before.doses[visit])
        # Just before the edge, so that round-off cannot leave out a dose that was given on it.
        decided = (self.first[record] + self.width * (origin - SLACK)).clamp(min=0)
        return BinnedWindows(record, origin, bins, visit, decided[lane], course)

    def targets(self, visit: Int[Tensor, " rows"], origin: Tensor, losses: Float[Tensor, "rows outcomes"]) -> Targets:
        """The outcomes that were read at these visits."""
        values = self.values[visit, : losses.shape[1]]
        row, outcome = values.isfinite().nonzero().T
        return Targets(self.step[visit[row]], origin[row], outcome, values[row, outcome], losses[row, outcome])

    def at_knots(self, states: Float[Tensor, "records rows hidden"]) -> Float[Tensor, "knots hidden"]:
        """For each knot of the control, the state at the last edge by then, or zeros outside the rows."""
        lane = torch.cat([torch.arange(len(states), device=states.device), self.control.lane])
        edge = ((self.control.knots - self.first[lane]) / self.width + SLACK).floor().long()
        return pick(states, lane, edge.clamp(0, self.rows - 1)) * ((edge >= 0) & (edge < self.edges[lane]))[:, None]


@dataclass(frozen=True)
class Binning:
    width: float  # In the model's time.
    regular: bool  # Whether readings fall on its edges.
    reach: int  # Bins in the horizon.
    context: int  # The most rows of a record that are read at once.
    whole_past: bool = False  # Whether the first row reaches back to the record's start. Not in older saved models.

    def last_edge(self, control: Control) -> Float[np.ndarray, " records"]:
        """The end of each record or, on a regular grid, the last time in step with its last reading."""
        end = ends(control)
        if not self.regular:
            return end
        latest, step = np.zeros(len(control)), control.readings.step
        np.maximum.at(latest, control.lane[step].numpy(), control.clock[step].numpy())
        return latest + self.width * np.floor((end - latest) / self.width + SLACK)

    def edges_until(self, last: Float[np.ndarray, " records"]) -> Int[np.ndarray, " records"]:
        """How many edges it takes to reach back to the start of each record."""
        return np.ceil(last / self.width - SLACK).astype(np.int64).clip(0) + 1

    def bins(self, control: Control, last: np.ndarray, edges: np.ndarray, device: torch.device) -> Bins:
        """So many rows of each record, up to its last edge. Padding follows them."""
        stop = last[:, None] + self.width * (np.arange(edges.max()) + 1 - edges[:, None])
        start = stop - self.width
        if self.whole_past:
            start[:, 0] = start[:, 0].clip(max=0)
        return summarise(control, np.arange(len(control))[:, None], start, stop, self.width, device)

    def cut(self, data: TrainingData, subjects: Positions, random: np.random.Generator | None = None) -> BinnedRecords:
        """With `random`, edges fall anywhere, as decisions will, and a long record gives any stretch of itself."""
        control, width = data.select(subjects), self.width
        last = self.last_edge(control)
        if not self.regular:
            # Counted from the start, since edges in step with the end would tell when the record ends.
            phase = width * random.random(len(last)) if random else 0.0
            last = width * np.floor((last + phase) / width + SLACK) - phase
        whole = self.edges_until(last)
        edges = np.minimum(whole, self.context)
        last = last - width * (random.integers(whole - edges + 1) if random else whole - edges)

        steps = control.readings.offsets.diff().nonzero()[:, 0]
        record, time = control.lane[steps].numpy(), control.clock[steps].numpy()
        first = last - width * (edges - 1)
        edge = np.ceil((time - first[record]) / width - SLACK).astype(np.int64) - 1
        kept = (edge >= 0) & (edge < edges[record]) & (time > 0)
        steps, record, time, edge = steps[kept], record[kept], time[kept], edge[kept]
        before = summarise(control, record, first[record] + width * edge, time, width, data.device, closed=False)
        values = control.readings.dense(control.variables, torch.nan)[steps].to(data.device)
        placed, bins = partial(torch.as_tensor, device=data.device), self.bins(control, last, edges, data.device)
        visits = placed(steps), placed(record), placed(edge), before, values
        return BinnedRecords(control.to(data.device), width, bins, placed(first), placed(edges), *visits)


def ends(control: Control) -> Float[np.ndarray, " records"]:
    return control.knots[control.last_knot].numpy()


def pick(states: Float[Tensor, "lanes bins any"], lane: Tensor, position: Tensor) -> Float[Tensor, "rows any"]:
    """states[lane, position], with a gradient that is quicker to add up."""
    return states.flatten(0, 1).index_select(0, lane * states.shape[1] + position)
