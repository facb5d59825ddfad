"""Drug exposure in closed form."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int

from cdeite.datasets.policy import Values
from cdeite.datasets.simulation import After
from irregular_data.decision import Treatments
from irregular_data.variables import Variable

Drugs = Float[np.ndarray, "*rows channels 3"]
ORDERED, DEPOT, SITE = range(3)  # The last axis of `Drugs`: the rate ordered, and the level in each compartment.


def events_by_rank(
    offsets: Int[np.ndarray, " subjects+1"],
) -> Iterator[tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]]:
    """Everyone's first event, then everyone's second, and so on: the subjects that have one, and its position."""
    counts = np.diff(offsets)
    for rank in range(counts.max(initial=0)):
        rows = np.flatnonzero(counts > rank)
        yield rows, offsets[rows] + rank


class DepotKinetics:
    """A depot follows the ordered level, and the site of action follows the depot. A bolus enters the depot.

    There is a channel per treatment, or per category of a choice, whose ordered level is then 0 or 1.
    """

    def __init__(self, variables: Sequence[Variable], lags: Mapping[str, tuple[float, float]]) -> None:
        """`lags` has each treatment's time constants, of the depot and the site. They must differ."""
        channels = [
            (index, code if variable.categories else -1, variable.holds, *lags[variable.name])
            for index, variable in enumerate(variables)
            if variable.role == "treatment"
            for code in range(len(variable.categories) or 1)
        ]
        self.variable, self.code, self.holds, self.depot_lag, self.site_lag = map(np.array, zip(*channels, strict=True))

    def untreated(self, subjects: int) -> Drugs:
        return np.zeros((subjects, len(self.variable), 3))

    def flow(self, drugs: Drugs, elapsed: Float[np.ndarray, "*rows"]) -> Drugs:
        ordered, depot, site = np.moveaxis(drugs, -1, 0)
        depot_left, site_left = (np.exp(-elapsed[..., None] / lag) for lag in (self.depot_lag, self.site_lag))
        passed = (depot_left - site_left) * self.depot_lag / (self.depot_lag - self.site_lag)
        site = ordered + (site - ordered) * site_left + (depot - ordered) * passed
        depot = ordered + (depot - ordered) * depot_left
        return np.stack(np.broadcast_arrays(ordered, depot, site), axis=-1)

    def give(self, drugs: Drugs, variable: Int[np.ndarray, " rows"] | int, value: Values) -> Drugs:
        """Apply one event to each row. Measurements and NaN values change nothing."""
        value = value[:, None]
        given = (np.asarray(variable)[..., None] == self.variable) & ~np.isnan(value)
        level = np.where(self.code < 0, value, value == self.code)
        drugs = drugs.copy()
        drugs[..., ORDERED] = np.where(given & self.holds, level, drugs[..., ORDERED])
        drugs[..., DEPOT] += np.where(given & ~self.holds, value, 0)
        return drugs

    def exposure(self, drugs: Drugs, plan: Treatments, after: After) -> Float[np.ndarray, "subjects after channels"]:
        """The level at the site of action under a plan, from these drugs at the decision time."""
        drugs, now = drugs.copy(), np.zeros(len(drugs))
        drugs[..., ORDERED] = 0  # A plan restates whatever goes on running.
        levels = self.flow(drugs[:, None], after[None])[..., SITE]
        for rows, events in events_by_rank(plan.offsets):
            time = plan.time[events]
            drugs[rows] = self.give(self.flow(drugs[rows], time - now[rows]), plan.variable[events], plan.value[events])
            now[rows] = time
            ahead = np.maximum(after - time[:, None], 0)
            later = self.flow(drugs[rows, None], ahead)[..., SITE]
            levels[rows] = np.where(ahead[..., None] > 0, later, levels[rows])
        return levels
