"""The discrete-time estimators by name. Each is a binned forecaster, under the contract of every estimator."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, cast

from cdeite.estimators.model import Horizon
from cdeite.estimators.standalone import Standalone
from cdeite.heads.base import require_between
from cdeite.models.binned.decoders import Balanced, Weighted
from cdeite.models.binned.direct import Iterated, Unadjusted
from cdeite.models.binned.member import Binned
from cdeite.models.binned.msm import Marginal
from cdeite.models.binned.rollout import Recursive
from cdeite.models.binned.transformer import Transformer
from cdeite.models.binned.widths import MOST_BINS, choose_width, grid_of
from cdeite.models.data import TrainingData
from cdeite.training.jobs import run_jobs
from irregular_data.clock import Clock
from irregular_data.errors import DataError

__all__ = ["CRN", "GRU", "MSM", "RMSN", "CausalTransformer", "GNet", "IteratedGComputation"]

MEANS = {"noisy": False}  # These methods feed back their own predictions, and simulate no noise.


class Baseline(Standalone):
    """An estimator that bins the records.

    Args:
        bin_width: In the training cohort's time unit, or a timedelta. By default it is chosen on held-out subjects.
    """

    member: ClassVar[type[Binned]]
    rollout: ClassVar[Mapping[str, bool]] = {}  # Saved with each member, since intervals are calibrated to it.

    def __init__(self, horizon: Horizon, *, bin_width: Horizon | None = None, **options: Any) -> None:
        super().__init__(horizon, **options)
        if bin_width is not None and not Clock("second").duration(bin_width, "bin_width"):
            raise DataError("bin_width=0 holds nothing. Give a positive width, or None to have one chosen.")
        self.bin_width = bin_width

    @property
    def bin_width_(self) -> float:
        """The width in use, in the training cohort's time unit."""
        return cast(Binned, self.fitted.ensemble.replicates[0]).grid.width * self.fitted.scaling.time_scale

    def learn(self, data: TrainingData, seeds: Sequence[int]) -> list[Binned]:
        own = {name: value for name, value in self.options.items() if name in ("hidden", "alpha")}
        shape = grid_of(data, self._width(data)) | own | dict(self.rollout)
        members = [self.member(data.layout, seed, **shape).to(data.device) for seed in seeds]
        if (weights := members[0].weights()) is not None:
            run_jobs([weights.to(data.device).learn(data)], "Fitting propensities", data.device)
        run_jobs([member.learn(data, weights) for member in members], "Fitting", data.device)
        return members

    def _width(self, data: TrainingData) -> float:
        if self.bin_width is None:
            return choose_width(data, self.member.depth)
        width, unit = data.cohort.clock.duration(self.bin_width, "bin_width"), data.layout.scaling.time_scale
        if width < (least := data.horizon * unit / MOST_BINS) * (1 - 1e-9):
            raise DataError(
                f"bin_width={width:g} cuts the horizon into more than {MOST_BINS} bins. "
                f"Give at least {least:g} {data.cohort.time_unit}s, or shorten the horizon."
            )
        self.bin_width = width  # As a number, like the horizon, so that a file can hold it.
        return width / unit


class NeuralBaseline(Baseline):
    """A baseline built on a sequence model.

    Args:
        hidden: The size of the state.
    """

    def __init__(self, horizon: Horizon, *, bin_width: Horizon | None = None, hidden: int = 32, **options: Any) -> None:
        super().__init__(horizon, bin_width=bin_width, **options)
        if not isinstance(hidden, Integral) or hidden < 1:
            raise DataError(f"hidden={hidden!r} must be a whole number of at least 1.")
        self.hidden = int(hidden)


class MSM(Baseline):
    """A marginal structural model (Robins, Hernán and Brumback, 2000): linear, with stabilised weights."""

    member = Marginal


class RMSN(NeuralBaseline):
    """A recurrent marginal structural network (Lim, Alaa and van der Schaar, 2018): LSTMs with stabilised weights."""

    member, rollout = Weighted, MEANS


class GNet(NeuralBaseline):
    """G-Net (Li and others, 2021): g-computation, by simulating outcomes and covariates a bin at a time."""

    member = Recursive


class IteratedGComputation(NeuralBaseline):
    """G-computation by iterated regression, after IGC-Net (Hess and others, 2024). One model serves every plan."""

    member = Iterated


class GRU(NeuralBaseline):
    """An encoder and a decoder that regress later outcomes on the doses given meanwhile. It is not adjusted."""

    member = Unadjusted


class CRN(NeuralBaseline):
    """The counterfactual recurrent network (Bica and others, 2020): LSTMs whose states are balanced.

    Args:
        alpha: What the reversed gradient's factor rises to. With 0 nothing is balanced.
    """

    member, rollout = Balanced, MEANS

    def __init__(
        self,
        horizon: Horizon,
        *,
        bin_width: Horizon | None = None,
        hidden: int = 32,
        alpha: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(horizon, bin_width=bin_width, hidden=hidden, **options)
        require_between(0, math.inf, alpha=alpha)
        self.alpha = float(alpha)


class CausalTransformer(NeuralBaseline):
    """The Causal Transformer (Melnychuk, Frauen and Feuerriegel, 2022).

    Args:
        alpha: What the weight of the confusion loss rises to. With 0 nothing is balanced.
    """

    member, rollout = Transformer, MEANS

    def __init__(
        self,
        horizon: Horizon,
        *,
        bin_width: Horizon | None = None,
        hidden: int = 32,
        alpha: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(horizon, bin_width=bin_width, hidden=hidden, **options)
        require_between(0, math.inf, alpha=alpha)
        self.alpha = float(alpha)
