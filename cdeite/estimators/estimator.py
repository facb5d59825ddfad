"""An encoder plus heads: the estimator that every named method is a preset of."""

from __future__ import annotations

import copy
import datetime
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import xarray as xr

from cdeite.encoders import CDE, Encoder
from cdeite.estimators.calibration import Calibration
from cdeite.estimators.coupled import Coupled, couple, in_blocks
from cdeite.estimators.fitted import Fitted, named, require_cohort
from cdeite.estimators.fitting import fit_ensemble, linear_steps, refine
from cdeite.estimators.results import require_level
from cdeite.estimators.survival import survival
from cdeite.estimators.transform import choose_scaling
from cdeite.heads import GComputation, GraphCoupling, Head
from cdeite.models.ensemble import Ensemble
from cdeite.models.linear_fit import linear_path_for
from cdeite.models.linear_path import LinearPath
from cdeite.models.network import Decoder, Network
from cdeite.rollouts.followers import choose_events, fit_followers
from cdeite.streaming import Stream
from cdeite.support import Support
from cdeite.training.checkpoints import checkpoint_stem, fingerprint
from cdeite.training.data import TrainingData, followed
from cdeite.training.jobs import run_jobs
from cdeite.training.team import Team
from irregular_data.clock import Clock
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError, lists_options
from irregular_data.layout import Layout
from irregular_data.neighbours import without_outcomes
from irregular_data.plan import Plan
from irregular_data.scaling import Scaling
from solvers.choice import Solver
from solvers.threads import one_thread_each

MAX_HORIZON = 10_000  # In usual gaps between outcomes, each of which a forecast steps through.


class Estimator:
    """Estimates E[outcome at `at` + `after`, had the plan been followed | the history up to `at`].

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
        horizon: float | datetime.timedelta,
        seed: int = 0,
        device: str | torch.device = "cpu",
        solver: str | Solver = "midpoint",
        networks: int = 4,
        epochs: int | None = None,
        events: Sequence[str] | None = None,
        usual_care: bool = False,
    ) -> None:
        if not Clock("second").duration(horizon, "horizon"):
            raise DataError("horizon=0 leaves nothing to forecast. Give the furthest time you will ask about.")
        for name, number, least in (
            ("seed", seed, 0),
            ("networks", networks, 2),
            ("epochs", 1 if epochs is None else epochs, 1),
        ):
            if not isinstance(number, Integral) or number < least:
                raise DataError(f"{name}={number!r} must be a whole number of at least {least}.")
        self.encoder, self.heads = CDE() if encoder is None else encoder, list(heads)
        if not isinstance(self.encoder, Encoder) or not all(isinstance(head, Head) for head in self.heads):
            raise DataError(f"Give instances, as in encoder=encoders.CDE(); got {encoder!r} and {heads!r}.")
        if self._gcomputation and (clash := [head for head in self.heads if head.needs_decoder]):
            raise DataError(f"{clash[0]!r} acts on the regression that GComputation replaces. Leave out one of them.")
        self.horizon, self.seed, self.networks, self.epochs = horizon, int(seed), int(networks), epochs and int(epochs)
        self.device, self.solver = _available(device), Solver(solver) if isinstance(solver, str) else solver
        self.events = None if events is None else [*dict.fromkeys(map(str, np.ravel(events)))]
        self.usual_care = bool(usual_care)
        if (self.events or usual_care) and not self._simulates:
            raise DataError("events and usual_care need simulated courses, which this estimator lacks. Use GCDE.")
        self._fitted: Fitted | None = None

    def __repr__(self) -> str:
        state = "fitted" if self._fitted else "not fitted"
        return f"<{type(self).__name__}: {self.encoder}, heads={self.heads}, horizon={self.horizon}, {state}>"

    @lists_options
    def fit(self, cohort: Cohort, *, checkpoint: str | PathLike[str] | None = None) -> Self:
        """With a `checkpoint` folder, the same call carries on from where a killed fit had got to."""
        require_cohort(cohort, takes_graph=self._coupling is not None)
        cohort, ends = followed(cohort)
        _require_learnable(cohort)
        events, unstated = choose_events(cohort, self.events, self._simulates)
        layout, horizon = (
            Layout(Scaling.of(cohort), self.encoder.infused),
            cohort.clock.duration(self.horizon, "horizon"),
        )
        if horizon > MAX_HORIZON * (gap := layout.scaling.time_scale):
            raise DataError(
                f"horizon={horizon:g} is over {MAX_HORIZON:,} times the usual gap between outcomes, {gap:g} "
                f"{cohort.time_unit}s. Check the time unit, or shorten the horizon."
            )
        team, stem = Team.join(self.device), None
        if team.size > 1 or checkpoint is not None:
            settings = (self.encoder, self.heads, horizon, self.seed, self.solver, self.networks, self.epochs)
            identity = fingerprint(cohort, ends, repr((*settings, events, self.usual_care)))
            stem = None if checkpoint is None else checkpoint_stem(checkpoint, identity)
        if team.size > 1:
            team.require_same(identity)
            self.device = team.state.device
        data = TrainingData(
            cohort, ends, layout, horizon / gap, self.solver, self.device, self.seed, self.epochs, team, stem
        )
        if self._coupling:
            data = in_blocks(data, self._coupling)
        heads = [copy.copy(head) for head in self.heads]  # Another model may share the originals.
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(self.seed)
            layout = replace(layout, scaling=choose_scaling(data, linear_steps(data) // 4 + 1))
            data = replace(data, layout=layout)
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
        self.adopt(ensemble, calibration, Support.fit(cohort, layout.scaling, horizon), horizon, unstated)
        return self

    def adopt(
        self, ensemble: Ensemble, calibration: Calibration, support: Support, horizon: float, unstated: Sequence[str]
    ) -> None:
        """Become fitted, with what a fit or a file gives."""
        parts = (ensemble, calibration, support, horizon)
        self._fitted = Coupled(*parts, self._coupling) if self._coupling else Fitted(*parts, unstated=tuple(unstated))

    def assemble(self, layout: Layout, linear: LinearPath | None) -> Ensemble:
        """Untrained networks of this estimator's shape."""
        diffusion, networks = any(head.diffusion for head in self.heads), []
        for seed in np.random.SeedSequence(self.seed).generate_state(self.networks).tolist():
            decoder = None if self._gcomputation else Decoder(layout, self.encoder, diffusion)
            networks.append(Network(layout, self.encoder, self.solver, decoder, seed).to(self.device, torch.float32))
        return Ensemble(networks, linear)

    @lists_options
    def predict(
        self,
        cohort: Cohort,
        *,
        at: Any = None,
        after: Any,
        plans: Mapping[str, Plans] | Plan | None = None,
        level: float = 0.9,
    ) -> xr.Dataset:
        """Forecasts over (subject, plan, after, outcome). Times are in this cohort's unit.

        Args:
            at: The decision time: one for all, a mapping from subject to time, or by default each last event.
            after: Times since the decision. At each, measurements come before that instant's doses.
            plans: Names for plans, or for mappings from subject to plan. By default, `Plan()`.
        """
        require_level(level)
        return self.fitted.answer(cohort, at, after, named(plans)).prediction(level, self.fitted.calibration)

    @lists_options
    def effect(
        self, cohort: Cohort, plan: Plans, *, versus: Plans, at: Any = None, after: Any, level: float = 0.9
    ) -> xr.Dataset:
        """The expected outcome under `plan` minus that under `versus`, over (subject, after, outcome)."""
        require_level(level)
        return self.fitted.answer(cohort, at, after, {"plan": plan, "versus": versus}).effect(level)

    @lists_options
    def average_effect(
        self, cohort: Cohort, plan: Plans, *, versus: Plans, at: Any = None, after: Any, level: float = 0.9
    ) -> xr.Dataset:
        """`effect`, averaged over patients like these. The interval holds the model's doubt and the sample's."""
        require_level(level)
        return self.fitted.answer(cohort, at, after, {"plan": plan, "versus": versus}).average_effect(level)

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

    @lists_options
    def states(self, cohort: Cohort, *, at: Any = None) -> xr.DataArray:
        """The first network's latent state at the decision time, over (subject, unit)."""
        decision, network = self.fitted.decide(cohort, at), self.fitted.ensemble.networks[0]
        with torch.no_grad(), one_thread_each():
            (paths,) = network.advance(None, network.layout.record(decision.history, decision.at))
        return xr.DataArray(paths.mean(1).cpu().numpy(), {"subject": decision.cohort.subjects}, ("subject", "unit"))

    def stream(self, cohort: Cohort, **options: Any) -> Stream:
        """Follow these patients, and new ones, as their events arrive. `options` say how to read those events."""
        if self._coupling:
            raise DataError("A stream follows each subject alone, but this model couples them. Call predict instead.")
        return Stream(self.fitted, cohort, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. It holds no patient's rows or ids."""
        from cdeite.estimators.storage import save

        save(self, path)

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise DataError(f"This {type(self).__name__} is not fitted. Call fit(cohort) first.")
        return self._fitted

    @property
    def weights_(self) -> pd.DataFrame:
        """Raw and clipped weights on a sample of training windows. `attrs` has the share clipped and the ESS."""
        decoder = self.fitted.ensemble.networks[0].decoder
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


def _available(name: str | torch.device) -> torch.device:
    if str(name).split(":")[0] not in ("cpu", "cuda"):
        raise DataError(f"Unknown device {name!r}. Choose from ['cpu', 'cuda', 'cuda:1', ...].")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DataError(f"device={name!r}, but torch sees {torch.cuda.device_count()} GPUs. Use device='cpu'.")
    return device


def _require_learnable(cohort: Cohort) -> None:
    occurs = np.zeros(len(cohort.variables), bool)
    is_dose = np.array([variable.kind in ("bolus", "rate") for variable in cohort.variables])
    occurs[cohort.variable[~is_dose[cohort.variable] | (cohort.value > 0)]] = True
    for variable, present in zip(cohort.variables, occurs, strict=True):
        if variable.role != "covariate" and not present:
            found = [other.name for other, there in zip(cohort.variables, occurs, strict=True) if there]
            raise DataError(
                f"The {variable.role} {variable.name!r} never occurs in this cohort, whose variables are {found}. "
                "Check its spelling, or leave it out."
            )
    measured = np.unique(
        cohort.offsets.searchsorted(np.flatnonzero(cohort.variable < len(cohort.names("outcome"))), "right") - 1
    )
    if (count := len(measured if cohort.person is None else np.unique(cohort.person[measured]))) < 2:
        raise DataError(f"Only {count} person has an outcome. A fit needs one to learn from and one to check on.")
