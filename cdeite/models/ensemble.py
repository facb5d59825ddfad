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
from cdeite.models.state import State
from cdeite.models.state_regression import Predicted, StateRegression, features
from cdeite.models.state_space import LinearStateSpace
from cdeite.models.treatment import UsualCare
from solvers.control import Control

States = dict[str, State]  # By the names of `Ensemble.parts`.


class Expected(NamedTuple):
    """The distribution of everything that could be recorded now."""

    centre: Float[np.ndarray, "*lanes readings"]  # Of a reading, in standard units.
    variance: Float[np.ndarray, "*lanes readings"]
    parameters: Predicted  # Of the events' likelihoods, and of the outcomes' that are not Gaussian.


class Ensemble(nn.Module):
    """The members, perhaps blended with a linear model, and the auxiliary models that a rollout needs."""

    linear_share: Float[Tensor, " outcomes"]

    def __init__(self, members: Sequence[SequenceModel], linear: LinearStateSpace | None = None) -> None:
        super().__init__()
        self.members, self.networks = list(members), nn.ModuleList(members)
        self.layout, self.linear, self.visits = members[0].layout, linear, Visits(members[0].layout.readings)
        self.regression = StateRegression(self.layout, [], {})
        self.chart: Chart | None = None
        self.care: UsualCare | None = None
        self.register_buffer("linear_share", torch.zeros(self.layout.outcomes, dtype=torch.float64))

    @property
    def device(self) -> torch.device:
        return next(chain(self.networks.parameters(), self.networks.buffers())).device

    @property
    def parts(self) -> dict[str, Any]:
        """Everything that follows a record, and so has a state."""
        others = {"linear": self.linear, "chart": self.chart, "care": self.care}
        return self._by_name | {name: part for name, part in others.items() if part is not None}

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

    def without_draws(self, states: States) -> States:
        """The states that `emit` needs. Only `forecast` reads the linear model's posterior draws."""
        return states | ({"linear": self.linear.without_draws(states["linear"])} if self.linear else {})

    @torch.no_grad()
    def emit(self, states: States, static: Float[Tensor, "lanes static"]) -> Expected:
        emitted = [member.emit(states[name], static).cpu() for name, member in self._by_name.items()]
        shares = np.full((len(emitted), self.layout.readings), 1 / len(emitted))
        if self.linear:  # Shares are learned for the outcomes only, and its covariates take their mean.
            share, learned = np.zeros(self.layout.readings), self.linear_share.numpy()
            share[self.linear.columns], share[: len(learned)] = learned.mean(), learned
            emitted, shares = (
                [*emitted, self.linear.emit(states["linear"], static)],
                np.vstack([shares * (1 - share), share]),
            )
        mean, log_scale = torch.stack(emitted).unbind(-1)
        variances = torch.exp(2 * log_scale.clamp(*LOG_SCALES)).numpy()
        centre, variance = mixture_moments(shares[:, None], mean.numpy(), variances)
        if not self.regression.size:
            return Expected(centre, variance, np.zeros((len(centre), 1, 0)))
        return Expected(centre, variance, self.regression(features(states["chart"], centre, static)))

    @torch.no_grad()
    @np.errstate(all="ignore")  # A lane that fails is flagged, by its NaN.
    def forecast(self, states: States, future: Future) -> Forecast:
        parts = [member.forecast(states[name], future) for name, member in self._by_name.items()]
        # The mean of bootstrap replicates errs by their variance, plus that variance over their count.
        inflation, share = (len(parts) + 1) / max(len(parts) - 1, 1), self.linear_share.numpy()
        pooled = Forecast.mixture(parts, np.full((len(parts), len(share)), 1 / len(parts)), inflation)
        if self.linear:
            linear = self.linear.forecast(states["linear"], future)
            pooled = Forecast.mixture([pooled, linear], np.stack([1 - share, share]))
        return Forecast(*(part.take(future.first_alike, -3) for part in pooled))

    @property
    def _by_name(self) -> dict[str, SequenceModel]:
        return {f"member {index}": member for index, member in enumerate(self.members)}
