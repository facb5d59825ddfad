"""The one estimator, of which every named method is a preset."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, is_dataclass, replace
from numbers import Real
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import xarray as xr

import cdeite
from cdeite.diagnostics.checks import Check
from cdeite.encoders import CDE, Encoder
from cdeite.estimators.averages import average, average_effect
from cdeite.estimators.endpoints import choose_events
from cdeite.estimators.fitted import Fitted, named, require_cohort
from cdeite.estimators.fitting import Method, learnable
from cdeite.estimators.probabilities import probability
from cdeite.estimators.results import require_level
from cdeite.estimators.samples import sample
from cdeite.estimators.saving import save
from cdeite.estimators.survival import survival
from cdeite.heads import Head
from cdeite.likelihoods.base import Likelihood, require_admissible
from cdeite.models.data import TrainingData
from cdeite.models.ensemble import FAMILIES
from cdeite.parts import Part, is_built_in, require_whole, setting_names
from cdeite.strategies.choice import strategy_for
from cdeite.training.checkpoints import shared_checkpoints
from cdeite.training.loop import Loop
from cdeite.training.process_group import ProcessGroup
from cdeite.training.settings import TrainingSettings
from irregular_data.clock import Clock
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.layout import Layout
from irregular_data.plan import Plan
from solvers.choice import Solver

Horizon = float | datetime.timedelta


@dataclass(eq=False, repr=False)
class Estimator(Part):
    """Estimates E[outcome at `at` + `after`, had the plan been followed | the history up to `at`].

    With no heads this is a regression on the history and the plan, which is not adjusted for confounding.

    Args:
        encoder: The sequence model, from `cdeite.encoders`.
        heads: What to add in training, from `cdeite.heads`. A preset adds these to its own.
        horizon: The furthest that forecasts will reach, in the training cohort's time unit or as a timedelta.
        seed: On one device, the same seed gives the same model.
        device: "cpu" or "cuda".
        solver: A scheme's name, or a `Solver`.
        networks: The size of the ensemble, whose disagreement gives the intervals for means and effects.
        epochs: Passes over the cohort. By default they depend on its size.
        settings: The learning rate, and the rest of how networks are trained.
        events: The reasons for ending follow-up that are events, and not censoring. By default, death and discharge.
        usual_care: Also learn how the cohort was treated, for `Plan.usual()`.
        likelihoods: By name, any outcome's distribution. By default it is found from its kind and its values.

    Example:
        >>> estimator = cdeite.Estimator(heads=[cdeite.heads.IntensityWeights()], horizon=6)
        >>> estimator.set_params(encoder__hidden=16, settings__learning_rate=0.01).encoder
        CDE(hidden=16, width=32)
    """

    encoder: Encoder = field(default=CDE())
    heads: Sequence[Head] = ()
    _: KW_ONLY
    horizon: Horizon
    seed: int = 0
    device: str | torch.device = "cpu"
    solver: str | Solver = "midpoint"
    networks: int = 4
    epochs: int | None = None
    settings: TrainingSettings = field(default=TrainingSettings())
    events: Sequence[str] | None = None
    usual_care: bool = False
    likelihoods: Mapping[str, Likelihood] | None = None
    _fitted: Fitted | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        """Settings are checked but never changed, as `sklearn.clone` requires."""
        if not isinstance(self.horizon, Real | datetime.timedelta | np.timedelta64):
            raise DataError(f"horizon={self.horizon!r} must be a number in the cohort's time unit, or a timedelta.")
        if not Clock("second").duration(self.horizon, "horizon"):
            raise DataError("horizon=0 leaves nothing to forecast. Give the furthest time you will ask about.")
        require_whole(0, seed=self.seed)
        require_whole(2, networks=self.networks)
        require_whole(1, epochs=1 if self.epochs is None else self.epochs)
        _require_device(self.device)
        likelihoods = self.likelihoods or {}
        families = likelihoods.values() if isinstance(likelihoods, Mapping) else None
        for name, parts, kind, example in (
            ("encoder", [self.encoder], Encoder, "encoders.CDE()"),
            ("heads", self.heads, Head, "[heads.Balancing()]"),
            ("settings", [self.settings], TrainingSettings, "TrainingSettings(learning_rate=0.01)"),
            ("likelihoods", families, Likelihood, "{'y': likelihoods.Bernoulli()}"),
        ):
            if not np.iterable(parts) or not all(isinstance(part, kind) for part in parts or ()):
                raise DataError(f"Give instances, as in {name}={example}; got {getattr(self, name)!r:.200}.")
        if not self.method.strategy.simulates and (self._events or self.usual_care or likelihoods):
            raise DataError(
                "events, usual_care and likelihoods need simulated courses, which this estimator lacks. Use GCDE."
            )

    def __repr__(self) -> str:
        own = ((name, value) for name, value in self.get_params(deep=False).items() if name != "device")
        given = [f"{name}={value!r}" for name, value in own if repr(value) != repr(getattr(type(self), name, None))]
        return f"<{type(self).__name__}({', '.join(given)}), {'fitted' if self._fitted else 'not fitted'}>"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments that build this estimator. With `deep`, also those of its parts, as in "encoder__hidden"."""
        own = {name: getattr(self, name) for name in setting_names(type(self))}
        parts = [(name, part) for name, part in own.items() if deep and is_dataclass(part)]
        return own | {f"{name}__{key}": getattr(part, key) for name, part in parts for key in setting_names(type(part))}

    def set_params(self, **params: Any) -> Self:
        """Change any of `get_params`, and forget any fit. If a value is bad, nothing changes."""
        changed = self.get_params(deep=False)
        for name in sorted(params):  # A part comes before its own settings.
            own, _, inner = name.partition("__")
            nested = [f"{part}__{key}" for part, value in changed.items() for key in setting_names(type(value))]
            require_known("option", name, [*changed, *nested])
            changed[own] = replace(changed[own], **{inner: params[name]}) if inner else params[name]
        vars(self).update(vars(type(self)(**changed)), _fitted=None)
        return self

    @lists_options
    def fit(
        self, cohort: Cohort, *, checkpoint: str | PathLike[str] | None = None, known_in_advance: Sequence[str] = ()
    ) -> Self:
        """Learn from a cohort.

        Args:
            cohort: The training records.
            checkpoint: A folder, from which the same call carries on where a killed fit had got to.
            known_in_advance: Features that foretell the end of a record, yet were really known at their time.

        Returns:
            This estimator, fitted.

        Example:
            >>> fitted = cdeite.GCDE(horizon=4, epochs=1, networks=2).fit(cohort)
        """
        self.__post_init__()
        method = self.method
        method.strategy.check(require_cohort(cohort))
        horizon = cohort.clock.duration(self.horizon, "horizon")
        cohort, scaling = learnable(cohort, horizon, known_in_advance)
        require_admissible(cohort, self.likelihoods or {})
        events, unstated = choose_events(cohort, self._events, method.strategy.simulates)
        identity = repr((type(self).__name__, self.get_params(deep=False) | {"horizon": horizon, "device": None}))
        group = ProcessGroup.join(torch.device(self.device))
        loop = Loop(self.settings, self.epochs, group, shared_checkpoints(cohort, identity, group, checkpoint))
        layout, span = Layout(scaling, method.encoder.infused), horizon / scaling.time_scale
        data = TrainingData(cohort, layout, span, method.solver, group.device, int(self.seed), loop, events)
        self._fitted = replace(method.fit(data, self.networks, horizon), unstated=unstated)
        return self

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
        """Forecast each outcome under each plan.

        Args:
            cohort: The records asked about. Times are in its unit.
            at: The decision time: one for all, a mapping from subject to time, or by default each last event.
                A timedelta counts from each record's start. A condition, such as "map < 65", asks about those who ever
                meet it, each at the first time that they do.
            after: Times since the decision, or a mapping from subject to those. Doses at such a time have yet to act.
            plans: Names for plans, or for mappings from subject to plan. By default, `Plan()`.
            level: Of the intervals.

        Returns:
            Over (subject, plan, after, outcome): `mean`; `lower` and `upper` for a measurement; `mean_lower` and
            `mean_upper` for the mean; and `support`, `flagged` and `reason`.

        Example:
            >>> model.predict(cohort, at=6, after=[1, 4], plans={"stop": Plan.stop()})["mean"].shape
            (16, 1, 2, 1)
        """
        require_level(level)
        return self.fitted.answer(cohort, at, after, named(plans)).prediction(level)

    @lists_options
    def effect(
        self, cohort: Cohort, plan: Plans, *, versus: Plans, at: Any = None, after: Any, level: float = 0.9
    ) -> xr.Dataset:
        """The expected outcome under one plan minus that under another.

        Args:
            plan, versus: The two plans, or mappings from subject to plan.
            cohort, at, after, level: As for `predict`.

        Returns:
            Over (subject, after, outcome): `mean`, `lower` and `upper`; and `support`, `flagged` and `reason`.

        Example:
            >>> effect = model.effect(cohort, Plan().bolus("fluid", 500), versus=Plan(), at=6, after=[1, 4])
        """
        require_level(level)
        return self.fitted.answer(cohort, at, after, {"plan": plan, "versus": versus}).effect(level)

    @lists_options
    def average(
        self,
        cohort: Cohort,
        *,
        at: Any = None,
        after: Any,
        plans: Mapping[str, Plans] | Plan | None = None,
        by: str | None = None,
        level: float = 0.9,
    ) -> xr.Dataset:
        """The cohort's mean outcomes and risks, had everyone at risk followed each plan.

        Where the cohort's own follow-up after `at` supports a plan, the answer is doubly robust. `method` says so.

        Args:
            by: A static feature, each of whose values is a subgroup.
            cohort, at, after, plans, level: As for `predict`.

        Returns:
            Over (plan, after), and `by`: each outcome's `mean`, `lower` and `upper`; each event's `incidence` and
            `observed_incidence`, `event_free` and `event_free_time`; and `method`, `subjects` and the flags.

        Example:
            >>> model.average(cohort, at=6, after=[1, 4], plans={"stop": Plan.stop()})["mean"].shape
            (1, 2, 1)
        """
        return average(self.fitted, cohort, at, after, named(plans), by, level)

    @lists_options
    def average_effect(
        self,
        cohort: Cohort,
        plan: Plans,
        *,
        versus: Plans,
        at: Any = None,
        after: Any,
        by: str | None = None,
        level: float = 0.9,
    ) -> xr.Dataset:
        """`average` under one plan against that under another.

        Args:
            by: As for `average`.
            cohort, plan, versus, at, after, level: As for `effect`.

        Returns:
            Over `after`, and `by`: the difference in each outcome's `mean`, with `lower` and `upper`; each event's
            `risk_difference` and `risk_ratio`; the differences in `event_free` and `event_free_time`; and `method`,
            `subjects`, `flagged_share`, `flagged` and `reason`.

        Example:
            >>> average = model.average_effect(cohort, Plan().bolus("fluid", 500), versus=Plan(), at=6, after=1)
        """
        return average_effect(self.fitted, cohort, at, after, {"plan": plan, "versus": versus}, by, level)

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
        """Forecast the model's events. The arguments are those of `predict`.

        Returns:
            Over (subject, plan, after), each with a `_lower` and an `_upper`: each event's cumulative `incidence`,
            the probability `event_free`, and the restricted mean `event_free_time`.

        Example:
            >>> stays = cdeite.datasets.icu(30, events=True).cohort
            >>> fitted = cdeite.GCDE(horizon=2, epochs=1, networks=2).fit(stays)
            >>> risks = fitted.survival(stays.subset([0]), at=1, after=2)
        """
        return survival(self.fitted, cohort, at, after, named(plans), level)

    @lists_options
    def survival_effect(
        self, cohort: Cohort, plan: Plans, *, versus: Plans, at: Any = None, after: Any, level: float = 0.9
    ) -> xr.Dataset:
        """`survival` under `plan` minus that under `versus`, over (subject, after). The arguments are `effect`'s."""
        return survival(self.fitted, cohort, at, after, {"plan": plan, "versus": versus}, level, contrast=True)

    @lists_options
    def sample(
        self,
        cohort: Cohort,
        *,
        at: Any = None,
        after: Any,
        plans: Mapping[str, Plans] | Plan | None = None,
        draws: int = 200,
    ) -> xr.Dataset:
        """Simulate whole courses: what a measurement at each time would show, jointly over the times.

        Args:
            cohort, at, after, plans: As for `predict`, with the same times for every subject.
            draws: The courses for each subject and plan. A draw has the same random numbers under every plan.

        Returns:
            Over (subject, plan, draw, after): each outcome's `value`, each treatment's total `dose` so far, and with
            events, `event` and `event_free`. After an event, values and doses are NaN. The flags are `predict`'s.

        Example:
            >>> model.sample(cohort, at=6, after=[1, 2, 4], draws=50)["value"].shape
            (16, 1, 50, 3, 1)
        """
        return sample(self.fitted, cohort, at, after, named(plans), draws)

    @lists_options
    def probability(
        self,
        cohort: Cohort,
        condition: str,
        *,
        at: Any = None,
        after: Any,
        plans: Mapping[str, Plans] | Plan | None = None,
        draws: int = 200,
    ) -> xr.Dataset:
        """The chance that measurements meet a condition.

        Args:
            condition: As in a rule, such as "map < 65" or "map >= 65 and map <= 85".
            cohort, at, after, plans, draws: As for `sample`.

        Returns:
            Over (subject, plan, after): `probability`, that it holds then, among the event-free; `probability_by`,
            that a visit or a measurement then has shown it, before any event; the expected `time` spent event-free
            with it holding; and `support`, `flagged` and `reason`.

        Example:
            >>> model.probability(cohort, "map < 65", at=6, after=[1, 4], draws=50)["probability_by"].shape
            (16, 1, 2)
        """
        return probability(self.fitted, cohort, condition, at, after, named(plans), draws)

    @lists_options
    def states(self, cohort: Cohort, *, at: Any = None) -> xr.DataArray:
        """The first network's latent state at the decision time `at`, over (subject, unit).

        Example:
            >>> model.states(cohort, at=6).shape
            (16, 32)
        """
        decision = self.fitted.decide(cohort, at)
        latent = self.fitted.ensemble.members[0].latent(self.fitted.states(decision)["networks 0"])
        return xr.DataArray(latent.cpu().numpy(), {"subject": decision.cohort.subjects}, ("subject", "unit"))

    @lists_options
    def stream(
        self,
        cohort: Cohort,
        *,
        ignore_unknown: bool = False,
        subject: str = "subject",
        time: str = "time",
        variable: str = "variable",
        value: str = "value",
        end: str = "end",
        reported: str = "reported",
        unit: str | None = "unit",
        convert: Mapping[str, Mapping[str, float | Callable[[Any], Any] | None]] | None = None,
        censored: str | None = None,
        repeats: str | None = None,
        date_only: str | None = None,
        missing: str | Sequence[str] | None = None,
        decimal: str | None = None,
        dayfirst: bool | None = None,
        time_format: str | None = None,
        encoding: str | None = None,
        sheet: str | int | list[str | int] | None = None,
        ignore_columns: str | Sequence[str] | None = None,
    ) -> cdeite.Stream:
        """Follow these patients, and new ones, as their events arrive.

        Args:
            cohort: The records to start from. It also sets the clock and the kind of id.
            ignore_unknown: Leave out variables that the model does not know.
            subject, time, variable, value, end, reported, unit: The columns of the events that will arrive.
            convert, censored, repeats, date_only, missing, decimal, dayfirst, time_format, encoding, sheet,
                ignore_columns: As for `read_events`.

        Returns:
            A stream, whose answers are those of `predict` on each whole record.

        Example:
            >>> live = model.stream(cohort.subset([0]))
        """
        options = {name: given for name, given in locals().items() if name not in ("self", "cohort")}
        return cdeite.Stream(self.fitted, cohort, options)  # By its public name, since streams are built on estimators.

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file to `path`, whole or not at all. It holds no patient's rows or ids.

        Example:
            >>> model.save("model.cdeite")
        """
        kind: Any = next(kind for kind in type(self).__mro__ if is_built_in(kind))
        save(kind(**{name: getattr(self, name) for name in setting_names(kind) if name != "device"}), self.fitted, path)

    def summary(self) -> pd.DataFrame:
        """Which variables the fit relies on.

        Returns:
            A row for each measured variable. `treatment_z` and `outcome_z` say how surely it predicts each, given
            those found before it, and `drives_treatment` is the verdict on the first. The state space models read
            those that are `selected`, and networks read all. `attrs["shares"]` has each family's share of each outcome.

        Example:
            >>> model.summary().index[0]
            'map'
        """
        ensemble, relevance = self.fitted.ensemble, self.fitted.relevance
        if relevance is None:
            raise DataError("This model's file is too old to hold a summary. Fit it again.")
        table = relevance.table()
        table.attrs["shares"] = {
            name: dict(zip(FAMILIES, shares, strict=True))
            for name, shares in zip(table.index, ensemble.shares.T.tolist(), strict=False)
        }
        return table

    @property
    def checks_(self) -> pd.DataFrame:
        """The fit's tests on held-out persons: `check`, `outcome`, a z-score as `figure`, `passed` and `meaning`."""
        return pd.DataFrame(self.fitted.checks, columns=list(Check._fields))

    @property
    def history_(self) -> pd.DataFrame:
        """A row for each check of each network in training: its `update`, `training_loss` and `held_out_loss`."""
        return self.fitted.history

    @property
    def likelihoods_(self) -> dict[str, Likelihood]:
        """By name, the likelihood of each outcome that is not Gaussian."""
        return dict(self.fitted.ensemble.regression.likelihoods)

    @property
    def weights_(self) -> pd.DataFrame:
        """Raw and clipped weights on a sample of training targets. `attrs` has the share clipped and the ESS."""
        if self.fitted.weights is None:
            raise DataError("This model has no weights. Fit it with a weighting head; a saved model keeps no weights.")
        return self.fitted.weights

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise DataError(f"This {type(self).__name__} is not fitted. Call fit(cohort) first.")
        return self._fitted

    @property
    def method(self) -> Method:
        heads, solver = (
            [*self._own_heads(), *self.heads],
            Solver(self.solver) if isinstance(self.solver, str) else self.solver,
        )
        return Method(self._own_encoder(), heads, strategy_for(heads, self.likelihoods or {}, self.usual_care), solver)

    @property
    def _events(self) -> list[str] | None:
        return None if self.events is None else [*dict.fromkeys(map(str, np.ravel(self.events)))]

    def _own_encoder(self) -> Encoder:
        """A preset overrides this or `_own_heads`."""
        return self.encoder

    def _own_heads(self) -> list[Head]:
        return []


def _require_device(name: str | torch.device) -> None:
    if str(name).split(":")[0] not in ("cpu", "cuda"):
        raise DataError(f"Unknown device {name!r}. Choose from ['cpu', 'cuda', 'cuda:1', ...].")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DataError(f"device={name!r}, but torch sees {torch.cuda.device_count()} GPUs. Use device='cpu'.")
