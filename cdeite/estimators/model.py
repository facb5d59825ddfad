"""What every estimator shares: its common options, the start of a fit, and the questions it answers."""

import datetime
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
import xarray as xr

from cdeite.estimators.averages import average_effect
from cdeite.estimators.fitted import Fitted, named, require_cohort
from cdeite.estimators.results import require_level
from cdeite.models.data import TrainingData, followed
from cdeite.training.checkpoints import checkpoint_stem, fingerprint
from cdeite.training.process_group import ProcessGroup
from irregular_data.clock import Clock
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.layout import Layout
from irregular_data.leaks import refuse_leaks
from irregular_data.plan import Plan
from irregular_data.privacy import pool_rare
from irregular_data.scaling import Scaling
from solvers.choice import Solver
from solvers.seeding import Seeded
from solvers.threads import one_thread_each

MAX_HORIZON = 10_000  # In usual gaps between outcomes, each of which a forecast steps through.

Horizon = float | datetime.timedelta


class Model(ABC):
    """Estimates E[outcome at `at` + `after`, had the plan been followed | the history up to `at`]."""

    def __init__(
        self, horizon: Horizon, seed: int, device: str | torch.device, networks: int, epochs: int | None
    ) -> None:
        if not isinstance(horizon, Real | datetime.timedelta | np.timedelta64):
            raise DataError(f"horizon={horizon!r} must be a number in the cohort's time unit, or a timedelta.")
        if not Clock("second").duration(horizon, "horizon"):
            raise DataError("horizon=0 leaves nothing to forecast. Give the furthest time you will ask about.")
        for name, number, least in (
            ("seed", seed, 0),
            ("networks", networks, 2),
            ("epochs", 1 if epochs is None else epochs, 1),
        ):
            if not isinstance(number, Integral) or number < least:
                raise DataError(f"{name}={number!r} must be a whole number of at least {least}.")
        self.horizon: Horizon = horizon
        self.seed, self.networks, self.epochs = int(seed), int(networks), epochs and int(epochs)
        self.device = _available(device)
        self._fitted: Fitted | None = None

    @abstractmethod
    def fit(
        self, cohort: Cohort, *, checkpoint: str | PathLike[str] | None = None, known_in_advance: Sequence[str] = ()
    ) -> Self:
        """Learn from a cohort.

        Args:
            checkpoint: A folder, from which the same call carries on where a killed fit had got to.
            known_in_advance: Features that foretell the end of a record, yet were really known at their time.
        """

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
                A timedelta counts from each record's start.
            after: Times since the decision, or a mapping from subject to those. Doses at such a time have yet to act.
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
        """`effect`, averaged over the patients at risk. The interval holds the model's doubt and the sample's."""
        require_level(level)
        return average_effect(self.fitted.answer(cohort, at, after, {"plan": plan, "versus": versus}), level)

    @lists_options
    def states(self, cohort: Cohort, *, at: Any = None) -> xr.DataArray:
        """The first network's latent state at the decision time, over (subject, unit)."""
        decision, committee = self.fitted.decide(cohort, at), self.fitted.ensemble
        first = committee.replicates[0]
        with torch.no_grad(), one_thread_each():
            latent = first.latent(first.advance(None, committee.layout.record(decision.history, decision.at)))
        return xr.DataArray(latent.cpu().numpy(), {"subject": decision.cohort.subjects}, ("subject", "unit"))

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
    def _member_seeds(self) -> list[int]:
        return np.random.SeedSequence(self.seed).generate_state(self.networks).tolist()

    def _option_names(self, base: type) -> list[str]:
        """The keywords that this class or `base` takes."""
        names = (name for kind in (type(self), base) for name in inspect.signature(kind).parameters)
        return [name for name in dict.fromkeys(names) if name not in ("heads", "options")]

    def _require_options(self, options: Mapping[str, Any], base: type) -> None:
        for name in options:
            require_known("option", name, self._option_names(base))

    def _training_data(
        self, cohort: Cohort, known_in_advance: Sequence[str], solver: Solver, infused: bool, takes_graph: bool = False
    ) -> tuple[TrainingData, float]:
        """The checked cohort on its default scales, and the horizon in its time unit."""
        require_cohort(cohort, takes_graph)
        cohort, ends = followed(cohort)
        _require_learnable(cohort)
        cohort, horizon = pool_rare(cohort), cohort.clock.duration(self.horizon, "horizon")
        refuse_leaks(cohort, known_in_advance)
        layout = Layout(Scaling.of(cohort, horizon=horizon), infused)
        if horizon > MAX_HORIZON * (gap := layout.scaling.time_scale):
            raise DataError(
                f"horizon={horizon:g} is over {MAX_HORIZON:,} times the usual gap between outcomes, {gap:g} "
                f"{cohort.time_unit}s. Check the time unit, or shorten the horizon."
            )
        return TrainingData(cohort, ends, layout, horizon / gap, solver, self.device, self.seed, self.epochs), horizon

    def _shared(self, data: TrainingData, settings: str, checkpoint: str | PathLike[str] | None) -> TrainingData:
        """Tie the fit to torchrun's other processes, and to what an earlier run of it left in the folder."""
        team, stem = ProcessGroup.join(self.device), None
        if team.size > 1 or checkpoint is not None:
            identity = fingerprint(data.cohort, data.ends, settings)
            stem = None if checkpoint is None else checkpoint_stem(checkpoint, identity)
        if team.size > 1:
            team.require_same(identity)
            self.device = team.state.device
        return replace(data, device=self.device, team=team, checkpoints=stem)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Train from this seed with gradients on, whatever the caller and other threads do with torch."""
        with Seeded(self.seed), one_thread_each(), torch.inference_mode(False), torch.enable_grad():
            yield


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
    if (count := len(np.unique(cohort.persons[measured]))) < 2:
        raise DataError(f"Only {count} person has an outcome. A fit needs one to learn from and one to check on.")
