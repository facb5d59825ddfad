"""The interface of a head."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.models.base import SequenceModel
from cdeite.models.batch import Batch
from cdeite.models.data import TrainingData
from cdeite.parts import Part
from irregular_data.errors import DataError


class Head(Part):
    """A loss, a weight or a source of noise that is added in training. Override any of its methods.

    Example:
        >>> class SmallStates(cdeite.heads.Head):
        ...     def loss(self, module, batch):
        ...         return batch.states.square().mean()
        >>> estimator = cdeite.GCDE(horizon=6, heads=[SmallStates()])
    """

    diffusion: ClassVar[bool] = False  # Whether forecasts are to be paths of an SDE.
    pace: ClassVar[float] = 1.0  # The largest share of the usual learning rate at which its loss is stable.
    strategy: ClassVar[str] = ""  # The way of answering plans that it asks for, if any; see `strategy_for`.

    def prepare(self, data: TrainingData) -> None:
        """Runs once per fit, before any network is trained: the place to fit a nuisance model."""

    def build(self, network: SequenceModel) -> nn.Module:
        """The head's own parameters for one network, which are trained along with it."""
        return nn.Identity()

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""] | float:
        """A term to add to the loss, whose other terms are means over measurements."""
        return 0.0

    def log_weight(self, module: nn.Module, batch: Batch) -> Float[Tensor, " targets"] | float:
        """The log of a weight for each of `batch.targets`. The heads' weights multiply."""
        return 0.0

    def log_bounds(self, sample: Float[np.ndarray, " targets"]) -> tuple[float, float]:
        """What to clip `log_weight` to, given a sample of its values from before training."""
        return -math.inf, math.inf

    def stand_in(self) -> Part | None:
        """Heads act in training, so a saved model forecasts without them."""
        return None if self.strategy else AbsentHead(type(self).__name__, self.diffusion)


@dataclass
class AbsentHead(Head):
    name: str
    diffusion: bool = False  # type: ignore[misc]

    def prepare(self, data: TrainingData) -> None:
        raise DataError(
            f"This model was trained with the head {self.name}. Build a new estimator with it to fit again."
        )
