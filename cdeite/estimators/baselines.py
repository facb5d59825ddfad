"""The discrete-time methods by name. Each is an `Estimator` whose sequence model cuts the records into bins."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from cdeite import heads
from cdeite.encoders import CDE, Encoder
from cdeite.estimators.estimator import Horizon
from cdeite.estimators.presets import Preset
from cdeite.heads import Head
from cdeite.models.binned.autoregression import Generative
from cdeite.models.binned.decoders import Decoded
from cdeite.models.binned.direct import Iterated, Unadjusted
from cdeite.models.binned.encoder import BinnedEncoder
from cdeite.models.binned.member import Binned
from cdeite.models.binned.msm import Marginal
from cdeite.models.binned.transformer import Transformer
from cdeite.parts import require_between, require_whole
from irregular_data.errors import DataError

__all__ = ["CRN", "GRU", "MSM", "RMSN", "CausalTransformer", "GNet", "IteratedGComputation"]

PROPENSITY_UPDATES = 100  # The baselines' own fits are short, and their treatment models' are in proportion.
STRENGTH_PER_ALPHA = 0.01  # So that the usual alphas are mild regularisers. Real balance costs much accuracy.
MEANS = {"noisy": False}  # These methods feed back their own predictions, and simulate no noise.


@dataclass(eq=False, repr=False, kw_only=True)
class Baseline(Preset):
    """An estimator that bins the records.

    Args:
        bin_width: In the training cohort's time unit, or a timedelta. By default it is chosen on held-out subjects.
    """

    kind: ClassVar[type[Binned]]
    encoder: Encoder = field(default=CDE(), init=False)
    networks: int = 2
    bin_width: Horizon | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(head.strategy == heads.GComputation.strategy for head in self.heads):
            raise DataError(f"{type(self).__name__} has its own way to forecast. Leave out GComputation, or use GNet.")

    @property
    def bin_width_(self) -> float:
        """The width in use, in the training cohort's time unit."""
        return cast(Binned, self.fitted.ensemble.members[0]).binning.width * self.fitted.scaling.time_scale


class MSM(Baseline):
    """A marginal structural model (Robins, Hernán and Brumback, 2000): linear, with stabilised weights.

    Args:
        horizon, bin_width: How far it forecasts, and on what bins. The other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.baselines.MSM(horizon=6, bin_width=1)
    """

    def _own_encoder(self) -> Encoder:
        return BinnedEncoder(Marginal, self.bin_width, {})

    def _own_heads(self) -> list[Head]:
        return [heads.TreatmentWeights(updates=PROPENSITY_UPDATES)]


@dataclass(eq=False, repr=False, kw_only=True)
class NeuralBaseline(Baseline):
    """A baseline that is built on a neural network.

    Args:
        hidden: The size of the state.
    """

    shape: ClassVar[dict[str, Any]] = {}
    hidden: int = 32

    def _own_encoder(self) -> Encoder:
        require_whole(1, hidden=self.hidden)
        return BinnedEncoder(self.kind, self.bin_width, {"hidden": int(self.hidden), **self.shape})


class RMSN(NeuralBaseline):
    """A recurrent marginal structural network (Lim, Alaa and van der Schaar, 2018): LSTMs with stabilised weights.

    Args:
        horizon, bin_width, hidden: Its reach, bins and size. The other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.baselines.RMSN(horizon=6, bin_width=1)
    """

    kind, shape = Decoded, MEANS

    def _own_heads(self) -> list[Head]:
        return [heads.TreatmentWeights(updates=PROPENSITY_UPDATES)]


class GNet(NeuralBaseline):
    """G-Net (Li and others, 2021): g-computation, by simulating outcomes and covariates a bin at a time.

    Args:
        horizon, bin_width, hidden: Its reach, bins and size. The other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.baselines.GNet(horizon=6, bin_width=1, usual_care=True)
    """

    kind = Generative

    def _own_heads(self) -> list[Head]:
        return [heads.GComputation(linear=False)]


class IteratedGComputation(NeuralBaseline):
    """G-computation by iterated regression, after IGC-Net (Hess and others, 2024). One model serves every plan.

    Args:
        horizon, bin_width, hidden: Its reach, bins and size. The other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.baselines.IteratedGComputation(horizon=6, epochs=30)
    """

    kind = Iterated


class GRU(NeuralBaseline):
    """An encoder and a decoder that regress later outcomes on the doses given meanwhile. It is not adjusted.

    Args:
        horizon, bin_width, hidden: Its reach, bins and size. The other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.baselines.GRU(horizon=6, heads=[cdeite.heads.IntensityWeights()])
    """

    kind = Unadjusted


@dataclass(eq=False, repr=False, kw_only=True)
class CRN(NeuralBaseline):
    """The counterfactual recurrent network (Bica and others, 2020): LSTMs whose states are balanced.

    Args:
        alpha: The strength of `heads.Balancing`, in hundredths. With 0 nothing is balanced.
        horizon, bin_width, hidden: Its reach, bins and size. The other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.baselines.CRN(horizon=6, alpha=0.5)
    """

    kind, shape = Decoded, MEANS
    alpha: float = 0.1

    def _own_heads(self) -> list[Head]:
        require_between(0, math.inf, alpha=self.alpha)
        return [heads.Balancing(self.alpha * STRENGTH_PER_ALPHA)] if self.alpha else []


@dataclass(eq=False, repr=False, kw_only=True)
class CausalTransformer(NeuralBaseline):
    """The Causal Transformer (Melnychuk, Frauen and Feuerriegel, 2022).

    Args:
        alpha: The strength of `heads.Balancing`, in hundredths. With 0 nothing is balanced.
        horizon, bin_width, hidden: Its reach, bins and size. The other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.baselines.CausalTransformer(horizon=6, epochs=30)
    """

    kind, shape = Transformer, MEANS
    alpha: float = 0.01

    def _own_heads(self) -> list[Head]:
        require_between(0, math.inf, alpha=self.alpha)
        return [heads.Balancing(self.alpha * STRENGTH_PER_ALPHA)] if self.alpha else []
