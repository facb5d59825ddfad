"""What a head can do."""

import math
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.models.batch import Batch
from cdeite.models.data import TrainingData
from cdeite.models.filter import Network
from irregular_data.errors import DataError, require_known


class Head:
    """Override any of these. Heads act during training, so a saved model forecasts without them."""

    diffusion: ClassVar[bool] = False  # Whether the decoder is to be an SDE.
    pace: ClassVar[float] = 1.0  # The largest share of the usual learning rate at which its loss is stable.

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        if is_dataclass(cls) and cls.__module__.startswith("cdeite."):
            for name in options:
                require_known("option", name, [setting.name for setting in fields(cls) if setting.init])
        return super().__new__(cls)

    @property
    def weighs(self) -> bool:
        return type(self).log_weight is not Head.log_weight

    @property
    def needs_decoder(self) -> bool:
        return self.diffusion or self.weighs

    def prepare(self, data: TrainingData) -> None:
        """Runs once per fit, before any network is trained: the place to fit a nuisance model."""

    def build(self, network: Network) -> nn.Module:
        """The head's own parameters for one network, which are trained along with it."""
        return nn.Identity()

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""] | float:
        """A term to add to the loss, whose other terms are means over measurements."""
        return 0.0

    def log_weight(self, module: nn.Module, batch: Batch) -> Float[Tensor, " targets"] | float:
        """The log of a weight for each target of `batch.windows`. The heads' weights multiply."""
        return 0.0

    def log_bounds(self, sample: Float[np.ndarray, " targets"]) -> tuple[float, float]:
        """What to clip `log_weight` to, given a sample of its values from before training."""
        return -math.inf, math.inf


def require_between(least: float, most: float, **settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, Real) or not math.isfinite(value) or not least <= float(value) <= most:
            span = f"from {least:g} to {most:g}" if math.isfinite(most) else f"of at least {least:g}"
            raise DataError(f"{name}={value!r} must be a finite number {span}.")
