"""A committee of networks, perhaps with the linear path and followers beside them."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from cdeite.models.base import Committee
from cdeite.models.filter import Network
from cdeite.models.forecast import Forecast, Forecaster, Future, State
from cdeite.models.state_space import LinearStateSpace


class Ensemble(Committee):
    linear_share: Tensor  # For each outcome.

    def __init__(self, networks: Sequence[Network], linear: LinearStateSpace | None) -> None:
        super().__init__(networks)
        self.networks, self.linear = list(networks), linear
        self.followers = nn.ModuleDict()  # They follow a record beside the others, for the rollouts to read.
        self.register_buffer("linear_share", torch.zeros(self.layout.outcomes, dtype=torch.float64))

    @property
    def everyone(self) -> list[Forecaster]:
        return [*self.networks, *([self.linear] if self.linear else []), *map(self.follower, self.followers)]

    def follower(self, name: str) -> Forecaster:
        return cast(Forecaster, self.followers[name])

    @torch.no_grad()
    @np.errstate(all="ignore")
    def forecast(self, states: Sequence[State], future: Future) -> Forecast:
        pooled, share = super().forecast(states, future), self.linear_share.numpy()
        if not self.linear:
            return pooled
        linear = self.linear.forecast(states[len(self.networks)], future)
        return Forecast.mixture([pooled, linear], np.stack([1 - share, share]))
