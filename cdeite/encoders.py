"""Encoders: the sequence models that turn a record into a state."""

import math
from dataclasses import dataclass

from cdeite.models.encoder import Encoder
from cdeite.models.filter import Filter, FusedFilter
from cdeite.models.path_cde import ControlledFilter
from cdeite.parts import require_between, require_whole
from irregular_data.errors import DataError
from irregular_data.layout import Layout
from solvers.choice import Solver

__all__ = ["CDE", "ODE", "SDE", "Encoder", "PathCDE"]


@dataclass(frozen=True)
class CDE(Encoder):
    """dz = rate(z, u) (target(z, u) - z) dt + f(z, u) dX, and a jump by each measurement's innovation.

    u holds the running treatments, and X each treatment's running total.

    Args:
        hidden: The size of the state z.
        width: The size of each network's hidden layer.

    Example:
        >>> estimator = cdeite.GCDE(horizon=6, encoder=cdeite.encoders.CDE(hidden=64))
    """

    hidden: int = 32
    width: int = 32

    def __post_init__(self) -> None:
        require_whole(1, hidden=self.hidden, width=self.width)

    def build(self, layout: Layout, solver: Solver, seed: int) -> Filter:
        return FusedFilter(layout, solver, seed, self.hidden, self.width)


@dataclass(frozen=True)
class ODE(CDE):
    """The `CDE` with rates in u alone, so that only a bolus moves X. It takes the same `hidden` and `width`.

    Example:
        >>> estimator = cdeite.GCDE(horizon=6, encoder=cdeite.encoders.ODE())
    """

    infused = False


@dataclass(frozen=True)
class SDE(CDE):
    """The `CDE` plus noise, as a variational posterior over paths. Forecasts average over those paths.

    Args:
        divergence: The weight of the paths' Kullback-Leibler divergence from an Ornstein-Uhlenbeck prior. Each unit
            then learns a constant noise. With 0 there is no prior, and the noise depends on the state.

    Example:
        >>> estimator = cdeite.GCDE(horizon=6, encoder=cdeite.encoders.SDE(divergence=1e-3))
    """

    divergence: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(0, math.inf, divergence=self.divergence)

    def build(self, layout: Layout, solver: Solver, seed: int) -> Filter:
        model = FusedFilter(layout, solver, seed, self.hidden, self.width, noisy=True)
        model.divergence = self.divergence
        return model


@dataclass(frozen=True)
class PathCDE(CDE):
    """dz = f(z) dX, where the path X holds time, the doses so far, and each variable's last value and count.

    This is the neural CDE of Kidger and others (2020), on the online path of Morrill and others (2022).

    Args:
        interpolation: "rectilinear", which holds each value until the next. No smoother path is causal.

    Example:
        >>> estimator = cdeite.SCIPNet(horizon=6, encoder=cdeite.encoders.PathCDE())
    """

    interpolation: str = "rectilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interpolation != "rectilinear":
            raise DataError(
                f"interpolation={self.interpolation!r} is not offered: a path that slopes towards each value shows it "
                "before it is measured. Use 'rectilinear'."
            )

    def build(self, layout: Layout, solver: Solver, seed: int) -> Filter:
        return ControlledFilter(layout, solver, seed, self.hidden, self.width)
