"""LipCDE and LipSCDE."""

import math
import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, cast

import pandas as pd
import xarray as xr

from cdeite.estimators.model import Horizon
from cdeite.estimators.standalone import Standalone
from cdeite.heads import TreatmentWeights
from cdeite.heads.base import require_between
from cdeite.models.data import TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.models.lipcde.network import LipschitzMember, LipschitzNetwork
from cdeite.training.members import fit_ensemble
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options

MOST_SUBSTITUTE = 64


class LipCDE(Standalone):
    """After LipCDE (Cao and others, 2023): a weighted regression on the plan, which reads a substitute confounder.

    The substitute is computed from the record, and is a heuristic. It neither identifies nor bounds an effect under
    hidden confounding, the intervals ignore such confounding, and each hidden cause has to affect several treatments.

    Args:
        substitute: The substitute's dimensions. With 0 there is none, and the rest is the same.
        lipschitz: The bound on the branch that gives the substitute, and on each network in the fields.
        truncate: The share of the inverse-propensity weights that is clipped at each end.
        options: `seed`, `device`, `networks` and `epochs`.
    """

    member, infused = LipschitzMember, True
    diffusion: ClassVar[bool] = False

    def __init__(
        self, horizon: Horizon, *, substitute: int = 2, lipschitz: float = 4.0, truncate: float = 0.01, **options: Any
    ) -> None:
        super().__init__(horizon, **options)
        if not isinstance(substitute, Integral) or not 0 <= substitute <= MOST_SUBSTITUTE:
            raise DataError(f"substitute={substitute!r} must be a whole number from 0 to {MOST_SUBSTITUTE}.")
        require_between(0.01, math.inf, lipschitz=lipschitz)
        require_between(0, 0.5, truncate=truncate)
        self.substitute: int = int(substitute)
        self.lipschitz: float = float(lipschitz)
        self.truncate: float = float(truncate)

    def learn(self, data: TrainingData, seeds: Sequence[int]) -> list[LipschitzMember]:
        if self.substitute and len(treatments := data.cohort.names("treatment")) < 2:
            warnings.warn(
                f"A substitute confounder rests on what several treatments share, but this cohort has {treatments}. "
                "Read the result as adjusted for the record alone, or pass substitute=0.",
                stacklevel=4,
            )
        weights = TreatmentWeights(truncate=self.truncate)
        weights.prepare(data)
        shape = {"substitute": self.substitute, "lipschitz": self.lipschitz, "diffusion": self.diffusion}
        members = [LipschitzMember(data.layout, seed, **shape).to(data.device) for seed in seeds]
        fit_ensemble(Ensemble([member.network for member in members], None), [weights], data)
        return members

    @lists_options
    def confounders(self, cohort: Cohort, *, at: Any = None) -> xr.DataArray:
        """The first network's substitute at the decision time, over (subject, unit). Its axes have no meaning."""
        if self._network.branch is None:
            raise DataError("This model was fitted with substitute=0, so it has none. Fit it with substitute=2.")
        return self.states(cohort, at=at)[:, self._network.hidden :]

    @property
    def weights_(self) -> pd.DataFrame:
        """Raw and clipped weights on a sample of training windows, as in `Estimator.weights_`."""
        if (weights := self._network.decoder.weights) is None:
            raise DataError("A saved model keeps no weights, since they name subjects. Fit it again to see them.")
        return weights

    @property
    def _network(self) -> LipschitzNetwork:
        return cast(LipschitzMember, self.fitted.ensemble.replicates[0]).network


class LipSCDE(LipCDE):
    """After LipSCDE (Cao, Enouen and Liu, 2023): `LipCDE` with diagonal noise in its encoder, averaged over paths."""

    diffusion = True
