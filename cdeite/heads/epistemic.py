"""Epistemic uncertainty from a variational posterior over the decoder's paths, and trimming by uncertainty."""

import math
from dataclasses import dataclass
from typing import ClassVar

import xarray as xr
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.heads.base import Head, require_between
from cdeite.models.batch import Batch
from irregular_data.errors import DataError, lists_options


@dataclass
class Epistemic(Head):
    """Make the decoder an SDE, drawn towards an Ornstein-Uhlenbeck prior. Its paths' spread widens the intervals.

    This is CF-ODE (De Brouwer, Gonzalez and Hyland, 2022). It adjusts for no confounding.

    Args:
        divergence: The weight of the paths' divergence from the prior. It is phased in over the first half of training.
    """

    divergence: float = 1e-4
    diffusion: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_between(0, math.inf, divergence=self.divergence)

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""]:
        assert batch.windows is not None
        assert batch.windows.divergence is not None
        ramp = min(max(4 * batch.progress - 1, 0), 1)
        return self.divergence * ramp * batch.windows.divergence.sum() / max(len(batch.windows.value), 1)


@lists_options
def trim(result: xr.Dataset, keep: float = 0.5) -> xr.Dataset:
    """The share `keep` of a forecast's or an effect's subjects that the model is surest of, in their own order.

    Subjects are ranked by the mean width of their intervals for the mean, with each outcome counting alike.
    """
    require_between(0, 1, keep=keep)
    if not isinstance(result, xr.Dataset) or "subject" not in result.dims or "lower" not in result:
        raise DataError("trim ranks subjects by their intervals. Give it a result of `predict` or `effect`.")
    width = result["mean_upper"] - result["mean_lower"] if "mean_lower" in result else result["upper"] - result["lower"]
    usual = width.mean([name for name in width.dims if name != "outcome"])
    doubt = (width / usual.where(usual > 0, 1)).mean([name for name in width.dims if name != "subject"], skipna=False)
    return result.isel(subject=sorted(doubt.values.argsort(kind="stable")[: math.ceil(keep * len(doubt))]))
