"""The base of estimators that bring their own forecaster, in place of an encoder and heads."""

from abc import abstractmethod
from collections.abc import Sequence
from os import PathLike
from typing import Any, ClassVar, Self

import torch

from cdeite.diagnostics.calibration import Calibration
from cdeite.diagnostics.positivity import Positivity
from cdeite.estimators.fitted import Fitted
from cdeite.estimators.model import Horizon, Model
from cdeite.models.base import Committee, Member
from cdeite.models.data import TrainingData
from cdeite.training.scales import on_best_scales
from irregular_data.cohort import Cohort
from irregular_data.errors import lists_options
from solvers.choice import Solver


class Standalone(Model):
    """Scales, intervals, flags and files are those of every estimator. A subclass keeps each option under its name.

    Args:
        networks: The number of bootstrap replicates, whose disagreement gives the intervals for means and effects.
        epochs: Passes over the cohort. By default they depend on its size.
    """

    member: ClassVar[type[Member]]
    infused: ClassVar[bool] = False  # As in `Layout`.

    def __init__(
        self,
        horizon: Horizon,
        *,
        seed: int = 0,
        device: str | torch.device = "cpu",
        networks: int = 2,
        epochs: int | None = None,
        **options: Any,
    ) -> None:
        self._require_options(options, Standalone)
        super().__init__(horizon, seed, device, networks, epochs)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: horizon={self.horizon}, {'fitted' if self._fitted else 'not fitted'}>"

    @abstractmethod
    def learn(self, data: TrainingData, seeds: Sequence[int]) -> Sequence[Member]:
        """A trained replicate for each seed."""

    def rescale(self, data: TrainingData) -> TrainingData:
        return on_best_scales(data)

    @lists_options
    def fit(
        self, cohort: Cohort, *, checkpoint: str | PathLike[str] | None = None, known_in_advance: Sequence[str] = ()
    ) -> Self:
        data, horizon = self._training_data(cohort, known_in_advance, Solver("midpoint"), self.infused)
        data = self._shared(data, repr((type(self).__name__, self.options | {"horizon": horizon})), checkpoint)
        with self._seeded():
            data = self.rescale(data)
            committee = Committee(self.learn(data, self._member_seeds)).eval()
        support = Positivity.fit(data.cohort, data.layout.scaling, horizon)
        self.adopt(committee, Calibration.fit(committee, data), support, horizon)
        return self

    def adopt(self, committee: Committee, calibration: Calibration, support: Positivity, horizon: float) -> None:
        """Become fitted, with what a fit or a file gives."""
        self.horizon, self._fitted = horizon, Fitted(committee, calibration, support, horizon)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that build this estimator again, on any device."""
        return {name: getattr(self, name) for name in self._option_names(Standalone) if name != "device"}
