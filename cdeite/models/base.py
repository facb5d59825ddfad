"""Forecasters that were each fitted to a bootstrap of the persons, and answer as one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.models.filter import Network
from cdeite.models.forecast import Forecast, Forecaster, Future, State
from irregular_data.layout import Layout
from solvers.control import Control


class Member(nn.Module, ABC):
    """A forecaster that a file can rebuild, from its layout, its `shape` and its `state_dict`."""

    def __init__(self, layout: Layout, seed: int, **shape: Any) -> None:
        """`shape` holds the subclass's other arguments, as JSON can."""
        super().__init__()
        self.layout, self.seed, self.shape = layout, seed, shape

    @abstractmethod
    def advance(self, state: State | None, control: Control) -> State: ...

    @abstractmethod
    def forecast(self, state: State, future: Future) -> Forecast: ...

    @abstractmethod
    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        """The part of the state that sums up a history."""


class Committee(nn.Module):
    def __init__(self, replicates: Sequence[Member | Network]) -> None:
        super().__init__()
        self.registered, self.layout = nn.ModuleList(replicates), replicates[0].layout
        self.replicates = list(replicates)

    @property
    def device(self) -> torch.device:
        return next(chain(self.registered.parameters(), self.registered.buffers())).device

    @property
    def everyone(self) -> list[Forecaster]:
        """Those that follow a record, the replicates first."""
        return [*self.replicates]

    @torch.no_grad()
    def advance(self, states: Sequence[State] | None, control: Control) -> list[State]:
        """Everyone's state at the end of the control, from these states or from a record's start."""
        return [one.advance(states[index] if states else None, control) for index, one in enumerate(self.everyone)]

    @torch.no_grad()
    @np.errstate(all="ignore")  # A lane that fails is flagged, by its NaN.
    def forecast(self, states: Sequence[State], future: Future) -> Forecast:
        parts = [one.forecast(state, future) for one, state in zip(self.replicates, states, strict=False)]
        # The mean of bootstrap replicates errs by their variance, plus that variance over their count.
        doubt = (len(parts) + 1) / max(len(parts) - 1, 1)
        return Forecast.mixture(parts, np.full((len(parts), self.layout.outcomes), 1 / len(parts)), doubt)
