"""The parameters of every likelihood but the Gaussian, as a Bayesian regression on what the ensemble knows."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.likelihoods import Hazard, Likelihood
from cdeite.models.chart import ChartState, chart_levels, chart_sizes
from cdeite.recurrences import LATEST_LIMIT
from irregular_data.layout import Layout

POSTERIOR_DRAWS = 16
KNOTS = (-1.0, 0.0, 1.0, 2.0)  # Where a parameter may bend, in the centred score of a first, straight fit.

Features = Float[Tensor, "rows features"]
Predicted = Float[np.ndarray, "*rows 1+draws parameters"]  # At the fit, then at each posterior draw.


def bends(index: Float[Tensor, "*rows"]) -> Float[Tensor, "*rows knots"]:
    return (index[..., None] - torch.tensor(KNOTS)).relu()


def expansions(index: Float[Tensor, "*rows"], exposures: Float[Tensor, "*#rows some"]) -> Float[Tensor, "*rows more"]:
    """Its bends, and its products with the exposures: a harm that adds to a risk is a greater ratio in the well."""
    return torch.cat([bends(index), index[..., None].clamp(-LATEST_LIMIT, LATEST_LIMIT) * exposures], -1)


def modifications(static: Float[Tensor, "rows static"], exposures: Float[Tensor, "rows some"]) -> Features:
    """Each static feature times each exposure: a drug may help men and harm women."""
    return (static[:, :, None] * exposures[:, None]).flatten(1)


class StateRegression(nn.Module):
    """Its parameters are each event's log hazard, and then those of the outcomes that have their own likelihood."""

    index: Float[Tensor, "features parameters"]
    weights: Float[Tensor, "features+more 1+draws parameters"]

    def __init__(self, layout: Layout, events: Sequence[str], likelihoods: Mapping[str, Likelihood]) -> None:
        super().__init__()
        self.events, self.likelihoods = list(events), dict(likelihoods)
        *starts, self.size = accumulate([one.size for one in likelihoods.values()], initial=len(events))
        # By the outcome's position: its likelihood, and where that one's parameters are.
        self.outcomes = {
            layout.scaling.positions[name]: (likelihood, slice(start, start + likelihood.size))
            for (name, likelihood), start in zip(likelihoods.items(), starts, strict=True)
        }
        readings, *rising = chart_sizes(layout)
        self.is_level = chart_levels(layout)
        count, self.draws = 1 + 4 * readings + layout.static + 2 * sum(rising), POSTERIOR_DRAWS * bool(self.size)
        # The features about treatments, without their squares and with them. The record's age follows each run.
        self.exposures = list(range(count - 2 * sum(rising), count - sum(rising) - 1))
        self.treatments = [*self.exposures, *(column + sum(rising) for column in self.exposures)]
        self.static = list(range(1 + 4 * readings, 1 + 4 * readings + layout.static))
        count += layout.static
        self.register_buffer("index", torch.zeros(count, self.size))
        more = len(KNOTS) + len(self.exposures) * (1 + layout.static)
        self.register_buffer("weights", torch.zeros(count + more, 1 + self.draws, self.size))

    def features(self, chart: ChartState, expected: Float[np.ndarray, "lanes readings"], static: Tensor) -> Features:
        """Static features and readings, expected and latest, bend at their usual values: both extremes can be bad.

        Doses are in logs. A level is taken as it is, since its 0 is only a point on its scale.
        """
        readings = torch.cat([torch.from_numpy(expected).float().clamp(-LATEST_LIMIT, LATEST_LIMIT), chart.latest], 1)
        amounts = torch.cat([chart.running, chart.doses, chart.age], 1)
        rising = amounts.clamp(-LATEST_LIMIT, LATEST_LIMIT).where(self.is_level, amounts.log1p())
        columns = [torch.ones_like(chart.age), readings, readings.abs(), static, rising, rising.square()]
        return torch.cat([*columns, static.abs()], 1)

    def forward(self, rows: Features) -> Predicted:
        more = expansions(rows @ self.index, rows[:, None, self.exposures])
        straight, bent, modified = self.weights.tensor_split([len(self.index), len(self.index) + more.shape[2]])
        scores = torch.tensordot(rows, straight, 1) + torch.einsum("ltk,kdt->ldt", more, bent)
        scores += torch.tensordot(modifications(rows[:, self.static], rows[:, self.exposures]), modified, 1)
        return scores.double().numpy()

    def hazards(self, predicted: Predicted) -> Float[np.ndarray, "*rows 1+draws events"]:
        """Per unit of the model's time."""
        return Hazard().rate(predicted[..., : len(self.events), None])
