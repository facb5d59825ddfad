"""Epistemic uncertainty from a variational posterior over a forecast's paths, and trimming by uncertainty."""

import math
from dataclasses import dataclass
from typing import ClassVar

import xarray as xr
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.heads.base import Head
from cdeite.models.batch import Batch
from cdeite.models.fields import annealing
from cdeite.parts import require_between
from irregular_data.errors import DataError, lists_options


@dataclass
class Epistemic(Head):
    """Make forecasts follow an SDE, drawn towards an Ornstein-Uhlenbeck prior. Its paths' spread widens the intervals.

    This is CF-ODE (De Brouwer, Gonzalez and Hyland, 2022). It adjusts for no confounding. The SDE is the decoder,
    or under g-computation the filter itself.

    Args:
        divergence: The weight of the paths' divergence from the prior. It is phased in over the first half of training.

    Example:
        >>> estimator = cdeite.GCDE(horizon=6, heads=[cdeite.heads.Epistemic()])
    """

    divergence: float = 1e-4
    diffusion: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_between(0, math.inf, divergence=self.divergence)

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""] | float:
        return self.divergence * annealing(batch.progress) * batch.divergence


@lists_options
def trim(result: xr.Dataset, keep: float = 0.5) -> xr.Dataset:
    """The share `keep` of a forecast's or an effect's subjects that the model is surest of, in their own order.

    Subjects are ranked by the mean width of their intervals for the mean, with each outcome counting alike.

    Args:
        result: What `predict` or `effect` returned.
        keep: The share of subjects to keep.

    Returns:
        The same dataset, with fewer subjects.

    Example:
        >>> cdeite.trim(model.predict(cohort, at=6, after=2), keep=0.25).sizes["subject"]
        4
    """
    require_between(0, 1, keep=keep)
    if not isinstance(result, xr.Dataset) or "subject" not in result.dims or "lower" not in result:
        raise DataError("trim ranks subjects by their intervals. Give it a result of `predict` or `effect`.")
    width = result["mean_upper"] - result["mean_lower"] if "mean_lower" in result else result["upper"] - result["lower"]
    usual = width.mean([name for name in width.dims if name != "outcome"])
    relative = (width / usual.where(usual > 0, 1)).mean(
        [name for name in width.dims if name != "subject"], skipna=False
    )
    return result.isel(subject=sorted(relative.values.argsort(kind="stable")[: math.ceil(keep * len(relative))]))
