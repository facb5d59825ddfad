"""Sequence models that were each fitted to a bootstrap of the persons, and that answer as one."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.likelihoods import Likelihood
from cdeite.likelihoods.gaussian import LOG_SCALES, gaussians
from cdeite.likelihoods.visits import Visits
from cdeite.models.base import SequenceModel
from cdeite.models.chart import Chart
from cdeite.models.forecast import Forecast, Future, mixture_moments
from cdeite.models.monitoring import Monitoring
from cdeite.models.state import State
from cdeite.models.state_regression import Predicted, StateRegression
from cdeite.models.state_space import LinearStateSpace
from cdeite.models.treatment import UsualCare
from solvers.control import Control

FAMILIES = ("networks", "nonlinear", "linear")  # The last two are state space models.

States = dict[str, State]  # By the names of `Ensemble.parts`.


class Expected(NamedTuple):
    """The distribution of everything that could be recorded now."""

    centre: Float[np.ndarray, "*lanes readings"]  # Of a reading, in standard units.
    variance: Float[np.ndarray, "*lanes readings"]
    parameters: Predicted  # Of the events' likelihoods, and of the outcomes' that are not Gaussian.


class Ensemble(nn.Module):
    """The members, perhaps blended with state space models, and the auxiliary models that a rollout needs."""

    shares: Float[Tensor, "families outcomes"]
    credence: Float[Tensor, "families outcomes"]  # The weight of each family's dissent in an interval.
    least_freedom: Float[Tensor, " 1"]  # Of the Student distribution of a mean's error.
    nonlinear: Any  # A list of sequence models.

    def __init__(
        self,
        members: Sequence[SequenceModel],
        nonlinear: Sequence[SequenceModel] = (),
        linear: LinearStateSpace | None = None,
    ) -> None:
        super().__init__()
        self.members, self.networks, self.nonlinear = list(members), nn.ModuleList(members), nn.ModuleList(nonlinear)
        self.layout, self.linear, self.visits = members[0].layout, linear, Visits(members[0].layout.readings)
        self.regression = StateRegression(self.layout, [], {})
        self.chart: Chart | None = None
        self.monitoring: Monitoring | None = None
        self.care: UsualCare | None = None
        self.register_buffer("shares", torch.eye(len(FAMILIES), 1, dtype=torch.float64).repeat(1, self.layout.outcomes))
        self.register_buffer("credence", self.shares.clone())
        self.register_buffer("least_freedom", torch.tensor([2.0]))

    @property
    def device(self) -> torch.device:
        return next(chain(self.networks.parameters(), self.networks.buffers())).device

    @property
    def families(self) -> dict[str, Sequence[SequenceModel]]:
        """Those that it has, in the order of `shares`."""
        return {name: models for name, models in self._all_families.items() if models}

    @property
    def parts(self) -> dict[str, Any]:
        """Everything that follows a record, and so has a state."""
        models = {f"{family} {n}": model for family, each in self.families.items() for n, model in enumerate(each)}
        others = {"chart": self.chart, "monitoring": self.monitoring, "care": self.care}
        return models | {name: part for name, part in others.items() if part is not None}

    @property
    def likelihoods(self) -> list[Likelihood]:
        """One for each outcome."""
        own = self.regression.outcomes
        return [own[index][0] if index in own else gaussian for index, gaussian in enumerate(gaussians(self.layout))]

    @torch.no_grad()
    def advance(self, states: States | None, control: Control) -> States:
        """The states at the end of the control, from these or from a record's start. Those left out stay out."""
        parts = self.parts
        return {name: parts[name].advance(state, control) for name, state in (states or dict.fromkeys(parts)).items()}

    def blend(self, credence: Float[Tensor, "families outcomes"], shares: Float[Tensor, "families outcomes"]) -> None:
        """Take these weights, and let go of any state space models that have no share."""
        self.credence, self.shares = credence, shares
        _, nonlinear, linear = self.shares.any(1)
        self.nonlinear, self.linear = self.nonlinear[: None if nonlinear else 0], self.linear if linear else None

    def without_draws(self, states: States) -> States:
        """The states that `emit` needs. A rollout corrects `forecast`, so one nonlinear model serves for them all."""
        kept = {name: state for name, state in states.items() if name == "nonlinear 0" or "nonlinear" not in name}
        return kept | ({"linear 0": self.linear.without_draws(states["linear 0"])} if self.linear else {})

    @torch.no_grad()
    def emit(self, states: States, static: Float[Tensor, "lanes static"]) -> Expected:
        emitted, weights = [], []
        for share, (family, models) in zip(self.shares.numpy(), self._all_families.items(), strict=True):
            present = {name: model for n, model in enumerate(models) if (name := f"{family} {n}") in states}
            for name, model in present.items():
                # Shares are learned for the outcomes only. A covariate takes their mean, among those that model it.
                weights.append(weight := np.zeros(self.layout.readings))
                weight[model.columns], weight[: len(share)] = share.mean() if len(share) else 1, share
                weight /= len(present)
                emitted.append(model.emit(states[name], static).cpu())
        shares = np.array(weights) / np.sum(weights, 0)
        mean, log_scale = torch.stack(emitted).unbind(-1)
        variances = torch.exp(2 * log_scale.clamp(*LOG_SCALES)).numpy()
        centre, variance = mixture_moments(shares[:, None], mean.numpy(), variances)
        if not self.regression.size:
            return Expected(centre, variance, np.zeros((len(centre), 1, 0)))
        return Expected(centre, variance, self.regression(self.regression.features(states["chart"], centre, static)))

    @torch.no_grad()
    def predictions_by_family(self, control: Control) -> Float[Tensor, "families readings 2"]:
        """The mean and log scale that each of `families` expected of each reading. Only outcomes are sure of one."""
        each = self.families.values()
        return torch.stack([torch.stack([model.predictions(control) for model in models]).mean(0) for models in each])

    def predictions(self, control: Control) -> Float[Tensor, "readings 2"]:
        shares = self.shares[[FAMILIES.index(name) for name in self.families]].float()
        outcome = control.readings.channel.clamp(max=self.layout.outcomes - 1)
        return (shares[:, outcome, None] * self.predictions_by_family(control)).sum(0)

    @torch.no_grad()
    @np.errstate(all="ignore")  # A lane that fails is flagged, by its NaN.
    def forecast(self, states: States, future: Future) -> Forecast:
        pooled, rows = [], [FAMILIES.index(name) for name in self.families]
        for family, models in self.families.items():
            parts = [model.forecast(states[f"{family} {n}"], future) for n, model in enumerate(models)]
            pooled.append(_pool(parts, models[0].resampling))
        shares, credence = self.shares.numpy()[rows], self.credence.numpy()[rows]
        blend = Forecast.mixture(pooled, shares, credence) if len(pooled) > 1 else pooled[0]
        return Forecast(*(part.take(future.first_alike, -3) for part in blend))

    @property
    def _all_families(self) -> dict[str, Sequence[SequenceModel]]:
        return dict(zip(FAMILIES, (self.members, self.nonlinear, [self.linear] if self.linear else []), strict=True))


def _pool(parts: Sequence[Forecast], resampling: float) -> Forecast:
    """The mean of bootstrap replicates errs by their variance, plus that variance over their count.

    Replicates whose weights went only part of the way to a bootstrap's differ by only that part as much.
    """
    if len(parts) == 1:
        return parts[0]
    weights = np.full((len(parts), parts[0].mean.shape[-1]), 1 / len(parts))
    return Forecast.mixture(parts, weights, weights * (len(parts) + 1) / (len(parts) - 1) / resampling**2)
