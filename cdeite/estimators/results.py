"""Forecasts and effects as labelled datasets, with their intervals and flags."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from cdeite.diagnostics.calibration import Calibration, gaussian_width
from cdeite.diagnostics.checks import Check
from cdeite.diagnostics.intervals import half_width
from cdeite.diagnostics.positivity import THRESHOLD, grid
from cdeite.likelihoods.gaussian import as_parameters, gaussians
from cdeite.likelihoods.mixtures import LEVELS
from cdeite.models.ensemble import Ensemble
from cdeite.models.forecast import Forecast
from cdeite.strategies.base import Arrays, joined
from irregular_data.decision import Decision, Plans
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.policy import is_adaptive, split
from irregular_data.variables import dosed

DIMENSIONS = ("subject", "plan", "after", "outcome")
UNSURE = 0.5  # The standard error of a mean is a flag beyond this share of the outcome's spread in the cohort.
ONE_DEVIATION = 0.6827  # The level of a Gaussian interval that is one standard deviation each way.
FAILED = 0.4  # The support under a failed check. A worse fault in the question itself is named first.
Table = Float[np.ndarray, "subjects plans after outcomes"]
Queries = Float[np.ndarray, "*subjects after"]  # Times for all, or a row for each subject, padded with NaN.


def weakest(support: np.ndarray, reason: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest score along an axis, and the reason of the lowest that is flagged."""
    place = (support - (reason != "")).argmin(axis, keepdims=True)
    return support.min(axis), np.take_along_axis(reason, place, axis).squeeze(axis)


def require_level(level: object) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise DataError(f"level={level!r} must lie between 0 and 1, as in level=0.9.")


def feasible(ensemble: Ensemble, values: Float[np.ndarray, "*rows outcomes"]) -> Float[np.ndarray, "*rows outcomes"]:
    values = values.clip(*ensemble.layout.scaling.limits[:, : values.shape[-1]])
    return values.clip(*np.reshape([likelihood.bounds for likelihood in ensemble.likelihoods], (-1, 2)).T)


def flag_summary(reason: np.ndarray) -> str:
    flagged = reason[reason != ""].tolist()
    return f"{len(flagged)} of {reason.size} flagged: {'; '.join(sorted(set(flagged)))}" if flagged else "none"


@dataclass(frozen=True, eq=False)
class Answer:
    ensemble: Ensemble
    calibration: Calibration
    decision: Decision
    plans: Mapping[str, Plans]
    after: Queries
    horizon: float
    forecast: Forecast
    scores: Arrays  # For each reason to flag a forecast. They may only broadcast to its shape.
    extras: Arrays  # As in `Estimate`.
    # Flags that leave the score alone, since they depend on the other times asked, and the score must not.
    slips: dict[str, np.ndarray] = field(default_factory=dict)
    # Where the question has no answer.
    void: Bool[np.ndarray, "#subjects #after"] = field(default_factory=lambda: np.zeros((1, 1), bool))
    checks: Sequence[Check] = ()  # Of the fit. One that failed flags its outcome.

    @classmethod
    def join(cls, parts: Sequence[Answer], decision: Decision, after: Queries) -> Answer:
        """The answers for runs of the decision's subjects, as one."""
        forecast, extras = Forecast.join([part.forecast for part in parts], -4), joined([part.extras for part in parts])
        scores = joined([part.scores for part in parts])
        return replace(parts[0], decision=decision, after=after, forecast=forecast, scores=scores, extras=extras)

    @property
    def events(self) -> list[str]:
        return self.ensemble.regression.events

    @property
    def times(self) -> Float[np.ndarray, "subjects after"]:
        return np.broadcast_to(self.after, (len(self.decision), self.after.shape[-1]))

    def at(self, after: Queries) -> Answer:
        """Each subject at its own times, which are among this answer's."""
        if after.ndim == 1:
            return self
        shape = self.forecast.mean.shape[:3]
        place = (*np.ogrid[: shape[0], : shape[1], :1][:2], self.after.searchsorted(np.nan_to_num(after))[:, None])
        return replace(
            self,
            after=after,
            forecast=Forecast(*(part[..., *place, :] for part in self.forecast)),
            scores={name: np.broadcast_to(score, shape)[place] for name, score in self.scores.items()},
            extras={name: extra[place] for name, extra in self.extras.items()},
        )

    def without(self, void: Bool[np.ndarray, "subjects after"]) -> Answer:
        """With NaN in place of these numbers."""
        if not void.any():
            return self
        forecast = Forecast(*(np.where(void[:, None, :, None], np.nan, part) for part in self.forecast))
        extras = {name: np.where(void.T[:, None], np.nan, extra.T).T for name, extra in self.extras.items()}
        return replace(self, forecast=forecast, extras=extras, void=void)

    def prediction(self, level: float) -> xr.Dataset:
        self._require_outcomes()
        reach, intervals = self.reach(self.deviations, level), []
        for index, likelihood in enumerate(self.ensemble.likelihoods):
            intervals.append(likelihood.around(self.mean[..., index], reach[..., index]))
        mean_lower, mean_upper = feasible(self.ensemble, np.stack(intervals, -1))
        (lower, upper), (support, reason) = feasible(self.ensemble, self._quantiles(level)), self.flags
        values = {
            "mean": self.mean,
            "lower": lower,
            "upper": upper,
            "mean_lower": mean_lower,
            "mean_upper": mean_upper,
        }
        values |= {"support": support, "flagged": reason != "", "reason": reason}
        shared = {name: plan for name, plan in self.plans.items() if isinstance(plan, Plan) and not plan.adaptive}
        shared = {name: plan for name, plan in shared.items() if not plan.shifts}  # Their doses differ by subject.
        doses = {str(name): self._doses(plan) for name, plan in shared.items()}
        bases = {str(name): plan.base for name, plan in shared.items()}
        result = self.dataset(values, DIMENSIONS, level, doses=json.dumps(doses), bases=json.dumps(bases))
        if self.events:
            result["event_free"] = (DIMENSIONS[:3], self.extras["event_free"][..., 0])
        if any(map(is_adaptive, self.plans.values())):
            result.coords["treatment"] = self.dosed
            result["dose"] = ((*DIMENSIONS[:3], "treatment"), self.extras["dose"])
        return result

    def reach(self, deviations: np.ndarray, level: float) -> np.ndarray:
        """The half-width of an interval for anything with these posterior draws."""
        return half_width(deviations, level, self.ensemble.least_freedom.item())

    def width(self, level: float) -> Table:
        """A measurement interval's half-width in standard deviations."""
        return self.calibration.width(level, np.nan_to_num(self.times[:, None]) / self.horizon, self._changed)

    @cached_property
    def _changed(self) -> Bool[np.ndarray, "subjects plans after"]:
        """Whether treatment has changed since the decision."""
        decision, until, times = self.decision, np.nanmax(self.after), self.times[:, None]
        first = [decision.first_change(split(decision, plan, until)[0]) for plan in self.plans.values()]
        changed = np.stack(first, 1)[..., None] < times
        if self.extras:  # What a rule changes shows only in the simulated doses.
            columns = [self.ensemble.layout.scaling.positions[name] for name in self.dosed]
            steady = np.nan_to_num(decision.running[:, None, None, columns]) * times[..., None]
            changed |= ~np.isclose(self.extras["dose"], steady, atol=0).all(-1)
        return changed

    @cached_property
    def deviations(self) -> Float[np.ndarray, "draws subjects plans after outcomes"]:
        """The forecast's own, and one for any error that its models share after a change of treatment."""
        if not self.calibration.shared.any():
            return self.forecast.deviations
        _, centre, variance, deviations = self.forecast
        reach = self.calibration.shared * self.width(ONE_DEVIATION) * np.sqrt(variance) * self._changed[..., None]
        return np.concatenate([deviations, [(self._in_units(centre + reach) - self._in_units(centre - reach)) / 2]])

    @property
    def dosed(self) -> list[str]:
        return list(dosed(self.decision.cohort.variables))

    def effect(self, level: float) -> xr.Dataset:
        """The first plan minus the second."""
        mean, deviations = self.contrast
        reach = self.reach(deviations, level)
        support, reason = self.weaker
        values = {"mean": mean, **self.around_effect(mean, reach)}
        flags = {"support": support, "flagged": reason != "", "reason": reason}
        result = self.dataset(values | flags, ("subject", "after", "outcome"), level)
        if self.events:
            result["event_free"] = (("subject", "after"), self.survival_gain)
        return result

    def around_effect(self, mean: np.ndarray, reach: np.ndarray) -> dict[str, np.ndarray]:
        """No effect is greater than its outcome's whole range."""
        low, high = feasible(self.ensemble, np.array([[-np.inf], [np.inf]]).repeat(mean.shape[-1], 1))
        return {"lower": np.maximum(mean - reach, low - high), "upper": np.minimum(mean + reach, high - low)}

    @property
    def survival_gain(self) -> Float[np.ndarray, "subjects after"]:
        return np.subtract(*self.extras["event_free"][..., 0].swapaxes(0, 1))

    @cached_property
    def _standard_error(self) -> Table:
        return np.sqrt(np.square(self.deviations).sum(0))

    @property
    def contrast(self) -> tuple[np.ndarray, np.ndarray]:
        """The first plan's means minus the second's, and the deviations of that."""
        self._require_outcomes()
        mean, deviations = self.mean, self.deviations
        return mean[:, 0] - mean[:, 1], deviations[:, :, 0] - deviations[:, :, 1]

    @cached_property
    def flags(self) -> tuple[Table, np.ndarray]:
        """The lowest score, and its reason where that is a flag."""
        mean, centre, variance, _ = self.forecast
        failed = ~np.isfinite(mean + variance + self._standard_error)
        spread = self._in_units(np.maximum(centre, 0) + 0.5) - self._in_units(np.maximum(centre, 0) - 0.5)
        unsure = np.nan_to_num(1 / (1 + (self._standard_error / (UNSURE * spread)).clip(max=1e6) ** 4))
        scores = {name: score[..., None] for name, score in self.scores.items()} | {"the solve failed": 1.0 - failed}
        outcomes = np.array(self.decision.cohort.names("outcome"), object)
        for check in (check for check in self.checks if not check.passed):
            if check.outcome in self.events:  # An outcome is among the event-free, so this touches them all.
                scores[check.meaning] = np.array(FAILED)
            elif check.outcome in outcomes:
                scores[check.meaning] = np.where(outcomes == check.outcome, FAILED, 1)
        support, worst = np.ones(mean.shape), np.zeros(mean.shape, np.int64)
        # What the data lack explains more than the model's uncertainty, which is named only when it stands alone.
        for index, score in enumerate(scores.values()):
            worst[score < support] = index
            support = np.minimum(support, score)
        worst[support >= THRESHOLD] = len(scores)
        support = np.minimum(support, unsure)
        reasons = np.array([*scores, "the model is too unsure of this forecast"], object)
        reason = np.where(support < THRESHOLD, reasons[worst], "")
        for text, slipped in self.slips.items():
            reason = np.where(slipped[..., None] & (support > 0), text, reason)
        return support, reason

    @property
    def of_events(self) -> Answer:
        """Events come between visits too, so the visits' grid does not limit them."""
        return replace(self, scores={reason: score for reason, score in self.scores.items() if reason != grid.REASON})

    @property
    def weaker(self) -> tuple[np.ndarray, np.ndarray]:
        return weakest(*self.flags, axis=1)

    def _require_outcomes(self) -> None:
        if not self.ensemble.layout.outcomes:
            raise DataError(
                f"This model has no measured outcome to forecast, only the events {self.events}. Call survival or "
                "survival_effect, or fit on a cohort that was read with outcomes=."
            )

    def _in_units(self, scaled: Table) -> Table:
        scales = self.ensemble.layout.scaling.scales[: scaled.shape[-1]]
        return np.stack([scale.invert(scaled[..., index]) for index, scale in enumerate(scales)], -1)

    def _quantiles(self, level: float) -> Float[np.ndarray, "2 subjects plans after outcomes"]:
        """The bounds of an interval for a measurement. A Gaussian's are widened as held-out errors showed."""
        parameters, tail = as_parameters(self.forecast.centre, self.forecast.variance), (1 - level) / 2
        parameters[..., 1] += np.log(np.maximum(self.width(level) / gaussian_width(level), 1e-300))
        levels = np.array([tail, 1 - tail])
        bounds = [
            gaussian.quantile(parameters[..., index, :], levels[:, None, None, None])
            for index, gaussian in enumerate(gaussians(self.ensemble.layout))
        ]
        for place, outcome in enumerate(self.ensemble.regression.outcomes):
            own = self.extras["quantiles"][..., place, abs(LEVELS - levels[:, None]).argmin(1)]
            bounds[outcome] = np.where(np.isnan(self.mean[..., outcome]), np.nan, np.moveaxis(own, -1, 0))
        return np.stack(bounds, -1)

    @cached_property
    def mean(self) -> Table:
        return feasible(self.ensemble, self.forecast.mean)

    def _doses(self, plan: Plan) -> list[tuple[float, str, float | str]]:
        variables, until = self.decision.cohort.variables, np.nanmax(self.after)
        events = [(time, variables[index], value) for time, index, value in plan.events(variables, until)]
        return [
            (time, given.name, given.categories[int(value)] if given.categories else value)
            for time, given, value in events
        ]

    def dataset(
        self, values: dict[str, np.ndarray], dimensions: tuple[str, ...], level: float, **notes: Any
    ) -> xr.Dataset:
        cohort = self.decision.cohort
        labels = {
            "subject": cohort.subjects,
            "plan": list(self.plans),
            "after": (("subject", "after")[-self.after.ndim :], self.after),
            "outcome": cohort.names("outcome"),
        }
        coordinates: dict[str, Any] = {name: labels[name] for name in dimensions}
        if "subject" in dimensions:
            coordinates["at"] = ("subject", cohort.clock.labels(self.decision.at))
        # The summary comes first, so that a printed result shows it.
        flags = flag_summary(np.where(values["flagged"], values["reason"], ""))
        attributes = {"flags": flags, "level": level, "time_unit": cohort.time_unit, **notes}
        if self.events and "outcome" in dimensions:
            attributes["among"] = f"those still free of {' and '.join(self.events)} under each plan"
        return xr.Dataset({name: (dimensions, array) for name, array in values.items()}, coordinates, attributes)
