"""A fitted model's forecasters as one: the networks, and perhaps the linear path beside them."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from cdeite.models.forecast import Forecast, Forecaster, Future, State
from cdeite.models.linear_path import LinearPath
from cdeite.models.network import Network
from solvers.control import Control


class Ensemble(nn.Module):
    linear_share: Tensor  # For each outcome.

    def __init__(self, networks: Sequence[Network], linear: LinearPath | None) -> None:
        super().__init__()
        self.registered, self.networks, self.linear = nn.ModuleList(networks), list(networks), linear
        self.layout = networks[0].layout
        self.followers = nn.ModuleDict()  # They follow a record beside the members, for the rollouts to read.
        self.register_buffer("linear_share", torch.zeros(self.layout.outcomes, dtype=torch.float64))

    @property
    def members(self) -> list[Forecaster]:
        return [*self.networks, self.linear] if self.linear else [*self.networks]

    def follower(self, name: str) -> Forecaster:
        return cast(Forecaster, self.followers[name])

    @torch.no_grad()
    def advance(self, states: Sequence[State] | None, control: Control) -> list[State]:
        """Each member's and follower's state at the end of the control, from these states or from a record's start."""
        everyone = [*self.members, *map(self.follower, self.followers)]
        return [one.advance(states[index] if states else None, control) for index, one in enumerate(everyone)]

    @torch.no_grad()
    @np.errstate(all="ignore")  # A lane that fails is flagged, by its NaN.
    def forecast(self, states: Sequence[State], future: Future) -> Forecast:
        parts = [member.forecast(state, future) for member, state in zip(self.members, states, strict=False)]
        count, share = len(self.networks), self.linear_share.numpy()
        # The networks are bootstrap replicates. Their mean errs by their variance, plus that variance over their count.
        doubt = (count + 1) / max(count - 1, 1)
        pooled = Forecast.mixture(parts[:count], np.full((count, len(share)), 1 / count), doubt)
        return Forecast.mixture([pooled, parts[-1]], np.stack([1 - share, share])) if self.linear else pooled
