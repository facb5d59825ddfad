"""The moments of a Gaussian reading that is only known to lie beyond a limit.

Its `side` is -1 if it lies below, and 1 if above. With a = side * (limit - mean) / deviation, all follow from the
normal hazard h(a): the z-score has the mean side * h and the mean square 1 + a h. The hazard's slope h (h - a) is the
share that the bound gives of an exact reading's information.
"""

import math

import torch
from torch import Tensor

from solvers.vectors import inline

FURTHEST = 4.0  # In deviations. A limit further out moves a filter no more than one here, as it may be an artefact.
IDLE = -10.0  # A limit this far on the other side says nothing.


def hazard(a: Tensor) -> Tensor:
    return math.sqrt(2 / math.pi) / torch.special.erfcx(a.clamp(min=IDLE) / math.sqrt(2))


def expected_innovation(miss: Tensor, deviation: Tensor, side: Tensor) -> Tensor:
    """The first of `moments`, in torch. `miss` is the limit less the mean."""
    return side * deviation * hazard((side * miss / deviation).clamp(max=FURTHEST))


@inline
def _tail(miss: float, variance: float, side: int) -> tuple[float, float, float]:
    """a, the hazard and its slope."""
    a = min(max(side * miss / math.sqrt(variance), IDLE), FURTHEST)
    h = math.sqrt(2 / math.pi) * math.exp(-a * a / 2) / math.erfc(a / math.sqrt(2))
    return a, h, h * (h - a)


@inline
def moments(miss: float, variance: float, side: int) -> tuple[float, float, float]:
    """The expected innovation, the share of information, and the expected squared z-score."""
    a, h, slope = _tail(miss, variance, side)
    return side * math.sqrt(variance) * h, slope, 1 + a * h


@inline
def moments_adjoint(miss: float, variance: float, side: int, d: tuple[float, float, float]) -> tuple[float, float]:
    """The gradients of the miss and the variance, from those of `moments`."""
    (a, h, slope), signed = _tail(miss, variance, side), side * math.sqrt(variance)
    d_a = (d[0] * signed * slope + d[1] * (slope * (2 * h - a) - h) + d[2] * (h + a * slope)) * (a < FURTHEST)
    return d_a / signed, (d[0] * signed * h - d_a * a) / (2 * variance)
