"""An encoder plus heads: the estimator that every named method is a preset of."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
import xarray as xr

from cdeite.diagnostics.calibration import Calibration
from cdeite.diagnostics.positivity import Positivity
from cdeite.encoders import CDE, Encoder
from cdeite.estimators.fitted import Fitted, named
from cdeite.estimators.model import Horizon, Model
from cdeite.estimators.survival import survival
from cdeite.heads import GComputation, GraphCoupling, Head
from cdeite.models.ensemble import Ensemble
from cdeite.models.filter import Decoder, Network
from cdeite.models.state_space import LinearStateSpace
from cdeite.strategies.auxiliary import choose_events, fit_followers
from cdeite.strategies.graph import Coupled, couple, in_blocks
from cdeite.streaming import Stream
from cdeite.training.jobs import run_jobs
from cdeite.training.members import fit_ensemble, refine
from cdeite.training.natural_gradient import linear_path_for
from cdeite.training.scales import on_best_scales
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError, lists_options
from irregular_data.layout import Layout
from irregular_data.neighbours import without_outcomes
from irregular_data.plan import Plan
from solvers.choice import Solver


class Estimator(Model):
    """An encoder and some heads.

    With no heads this is a regression on the history and the plan, which is not adjusted for confounding.

    Args:
        horizon: The furthest that forecasts will reach, in the training cohort's time unit or as a timedelta.
        solver: A scheme's name, or a `Solver`.
        networks: The size of the ensemble, whose disagreement gives the intervals for means and effects.
        epochs: Passes over the cohort. By default they depend on its size.
        events: The reasons for ending follow-up that are events, and not censoring. By default, death and discharge.
        usual_care: Also learn how the cohort was treated, for `Plan.usual()`.
    """

    @lists_options
    def __init__(
        self,
        encoder: Encoder | None = None,
        heads: Sequence[Head] = (),
        *,
        horizon: Horizon,
        seed: int = 0,
        device: str | torch.device = "cpu",
        solver: str | Solver = "midpoint",
        networks: int = 4,
        epochs: int | None = None,
        events: Sequence[str] | None = None,
        usual_care: bool = False,
    ) -> None:
        super().__init__(horizon, seed, device, networks, epochs)
        self.encoder, self.heads = CDE() if encoder is None else encoder, list(heads)
        if not isinstance(self.encoder, Encoder) or not all(isinstance(head, Head) for head in self.heads):
            raise DataError(f"Give instances, as in encoder=encoders.CDE(); got {encoder!r} and {heads!r}.")
        if self._gcomputation and (clash := [head for head in self.heads if head.needs_decoder]):
            raise DataError(f"{clash[0]!r} acts on the regression that GComputation replaces. Leave out one of them.")
        self.solver = Solver(solver) if isinstance(solver, str) else solver
        self.events = None if events is None else [*dict.fromkeys(map(str, np.ravel(events)))]
        self.usual_care = bool(usual_care)
        if (self.events or usual_care) and not self._simulates:
            raise DataError("events and usual_care need simulated courses, which this estimator lacks. Use GCDE.")

    def __repr__(self) -> str:
        state = "fitted" if self._fitted else "not fitted"
        return f"<{type(self).__name__}: {self.encoder}, heads={self.heads}, horizon={self.horizon}, {state}>"

    @lists_options
    def fit(
        self, cohort: Cohort, *, checkpoint: str | PathLike[str] | None = None, known_in_advance: Sequence[str] = ()
    ) -> Self:
        data, horizon = self._training_data(
            cohort, known_in_advance, self.solver, self.encoder.infused, self._coupling is not None
        )
        events, unstated = choose_events(data.cohort, self.events, self._simulates)
        settings = (self.encoder, self.heads, horizon, self.seed, self.solver, self.networks, self.epochs)
        data = self._shared(data, repr((*settings, events, self.usual_care)), checkpoint)
        if self._coupling:
            data = in_blocks(data, self._coupling)
        heads = [copy.copy(head) for head in self.heads]  # Another model may share the originals.
        with self._seeded():
            data = on_best_scales(data)
            cohort, layout = data.cohort, data.layout
            if self._coupling:
                data = couple(data)
                cohort, layout = without_outcomes(data.cohort), data.layout
            for head in heads:
                head.prepare(data)
            wants_linear = self._gcomputation is not None and self._gcomputation.linear
            ensemble = self.assemble(
                layout, linear_path_for(layout, data.select(data.sample)) if wants_linear else None
            )
            linear_fit = fit_ensemble(ensemble, heads, data)
        calibration = Calibration.fit(ensemble, data)
        if linear_fit:
            run_jobs([refine(linear_fit, data)], "Refining", torch.device("cpu"))
        if self._simulates:
            fit_followers(ensemble, data, events, self.usual_care)
        self.heads, self.horizon = heads, horizon
        self.adopt(ensemble, calibration, Positivity.fit(cohort, layout.scaling, horizon), horizon, unstated)
        return self

    def adopt(
        self, ensemble: Ensemble, calibration: Calibration, support: Positivity, horizon: float, unstated: Sequence[str]
    ) -> None:
        """Become fitted, with what a fit or a file gives."""
        parts = (ensemble, calibration, support, horizon)
        self._fitted = Coupled(*parts, self._coupling) if self._coupling else Fitted(*parts, unstated=tuple(unstated))

    def assemble(self, layout: Layout, linear: LinearStateSpace | None) -> Ensemble:
        """Untrained networks of this estimator's shape."""
        diffusion, networks = any(head.diffusion for head in self.heads), []
        for seed in self._member_seeds:
            decoder = None if self._gcomputation else Decoder(layout, self.encoder, diffusion)
            networks.append(Network(layout, self.encoder, self.solver, decoder, seed).to(self.device, torch.float32))
        return Ensemble(networks, linear)

    @lists_options
    def survival(
        self,
        cohort: Cohort,
        *,
        at: Any = None,
        after: Any,
        plans: Mapping[str, Plans] | Plan | None = None,
        level: float = 0.9,
    ) -> xr.Dataset:
        """Each event's cumulative incidence, the chance of no event, and the restricted mean time without one."""
        return survival(self.fitted, cohort, at, after, named(plans), level)

    @lists_options
    def survival_effect(
        self, cohort: Cohort, plan: Plans, *, versus: Plans, at: Any = None, after: Any, level: float = 0.9
    ) -> xr.Dataset:
        """`survival` under `plan` minus that under `versus`."""
        return survival(self.fitted, cohort, at, after, {"plan": plan, "versus": versus}, level, contrast=True)

    def stream(self, cohort: Cohort, **options: Any) -> Stream:
        """Follow these patients, and new ones, as their events arrive. `options` say how to read those events."""
        if self._coupling:
            raise DataError("A stream follows each subject alone, but this model couples them. Call predict instead.")
        return Stream(self.fitted, cohort, **options)

    @property
    def ensemble(self) -> Ensemble:
        return cast(Ensemble, self.fitted.ensemble)

    @property
    def weights_(self) -> pd.DataFrame:
        """Raw and clipped weights on a sample of training windows. `attrs` has the share clipped and the ESS."""
        decoder = self.ensemble.networks[0].decoder
        if decoder is None or decoder.weights is None:
            raise DataError("This model has no weights. Fit it with a weighting head; a saved model keeps none.")
        return decoder.weights

    @property
    def _simulates(self) -> bool:
        """Whether it can roll one subject forward alone, as rules and events need."""
        return self._gcomputation is not None and self._coupling is None

    @property
    def _coupling(self) -> GraphCoupling | None:
        return next((head for head in self.heads if isinstance(head, GraphCoupling)), None)

    @property
    def _gcomputation(self) -> GComputation | None:
        return next((head for head in self.heads if isinstance(head, GComputation)), None)
