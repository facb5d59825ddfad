"""Rank candidate plans, or search a grid of doses, schedules and rules."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from cdeite.choosing.aims import SCORE_DRAWS, Aim
from cdeite.choosing.candidates import Label, candidates, dose_grids, rule_grids
from cdeite.estimators.endpoints import RESERVED
from cdeite.estimators.estimator import Estimator
from cdeite.estimators.fitted import CHUNK_EVENTS, Fitted, named
from cdeite.estimators.results import Answer, require_level, weakest
from cdeite.models.data import chunks
from cdeite.parts import require_between
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.plan import Plan
from irregular_data.policy import delivered
from irregular_data.variables import dosed

CHUNK_DRAWS = 8_000_000  # Of posterior draws in memory at once.
Limits = Mapping[str, float]


@lists_options
def rank(
    model: Estimator,
    cohort: Cohort,
    plans: Mapping[str, Plans],
    *,
    aim: Aim,
    at: Any = None,
    after: Any,
    limits: Limits | None = None,
    allow_flagged: bool = False,
    level: float = 0.9,
) -> xr.Dataset:
    """Score every plan for every subject, and name the best one that is allowed. Each history is encoded once.

    Args:
        model: A fitted estimator.
        cohort, plans, at, after, level: As for `Estimator.predict`.
        aim: What makes one plan better than another.
        limits: By the last time in `after`, the most of each treatment (a rate's integral), and the highest
            incidence of each event.
        allow_flagged: Let a plan win although the data do not support it.

    Returns:
        Over (subject, plan): `score`, `lower`, `upper`, `rank`, `probability_best`, `allowed` and the flags; and each
        subject's `best` plan.

    Example:
        >>> plans = {"none": Plan.stop(), "fluid": Plan().bolus("fluid", 500)}
        >>> ranking = cdeite.rank(model, cohort, plans, aim=cdeite.Aim.nearest("map", 75), at=6, after=[1, 2])
    """
    fitted, plans, limits = _fitted(model), named(plans), limits or {}
    require_level(level)
    _require_sound(fitted, aim, limits)
    decision, parts = fitted.decide(cohort, at), []
    times = fitted.times(after, cohort.clock)
    draws = len(plans) * len(times) * SCORE_DRAWS
    for subjects in chunks(np.maximum(decision.cohort.counts / CHUNK_EVENTS, draws / CHUNK_DRAWS), 1):
        answer = fitted.respond(decision.take(subjects), times, plans)
        parts.append(_ranked(answer, aim.score(answer), aim, limits, allow_flagged, level))
    result = xr.concat(parts, "subject")
    stranded = int((result["best"] == "").sum())
    summary = {"aim": f"{'lowest' if aim.sign > 0 else 'highest'} {aim}", "without_a_plan": stranded}
    return result.drop_attrs().assign_attrs(summary, level=level, time_unit=cohort.time_unit)


@lists_options
def search(
    model: Estimator,
    cohort: Cohort,
    doses: Mapping[str, Sequence[float]] | None = None,
    *,
    starts: Sequence[float] = (0,),
    every: float | Sequence[float] | None = None,
    count: int | Sequence[int] | None = None,
    rules: Mapping[str, Mapping[str, Any]] | None = None,
    combine: int = 1,
    base: Plan | None = None,
    aim: Aim,
    at: Any = None,
    after: Any,
    limits: Limits | None = None,
    allow_flagged: bool = False,
    level: float = 0.9,
) -> xr.Dataset:
    """`rank` the plans that add a dose or a rule for each of some drugs to `base`. That is a candidate too, "none".

    Args:
        doses: For each drug, the amounts to try. A rate runs on from its start.
        starts: The times since the decision to try.
        every, count: The times between boluses, and how many are given, to try. By default there is only one.
        rules: For each drug, the arguments of `Plan.rule`, with lists to try, and each `threshold` to stand for
            the {} in `when`, as in {"pressor": {"when": "map < {}", "threshold": [60, 65], "value": [0.05, 0.1]}}.
        combine: The most drugs in one plan. With repeats, rules or combinations, there may be 1,000 plans.
        base: By default, `Plan()`.
        model, cohort, aim, at, after, limits, allow_flagged, level: As for `rank`.

    Returns:
        What `rank` does, with each plan's `drug`, `amount` and `start`, and any `every`, `count` and `threshold`.

    Example:
        >>> ranking = cdeite.search(model, cohort, {"fluid": [250, 500]}, aim=cdeite.Aim.highest("map"), at=6, after=2)
    """
    base, kinds = Plan() if base is None else base, dosed(_fitted(model).scaling.variables)
    doses, rules = {} if doses is None else doses, {} if rules is None else rules
    if not (isinstance(doses, Mapping) and isinstance(rules, Mapping) and (doses or rules) and isinstance(base, Plan)):
        raise DataError(
            f"Give doses as in {{'fluid': [250, 500]}} or rules for each drug, and a Plan as base; got {doses!r:.200}, "
            f"{rules!r:.200} and {base!r}."
        )
    grids = [*dose_grids(kinds, doses, starts, every, count), *rule_grids(kinds, rules)]
    plans, labels = candidates(base, grids, combine)
    columns = dict(zip(Label._fields, map(list, zip(*labels, strict=True)), strict=True))
    unused = [name for name in ("every", "count", "threshold") if np.isnan(columns[name]).all()]
    ranking = rank(
        model, cohort, plans, aim=aim, at=at, after=after, limits=limits, allow_flagged=allow_flagged, level=level
    )
    return ranking.assign_coords({name: ("plan", each) for name, each in columns.items() if name not in unused})


def _ranked(
    answer: Answer, scores: np.ndarray, aim: Aim, limits: Limits, allow_flagged: bool, level: float
) -> xr.Dataset:
    decision, last = answer.decision, answer.after.argmax()
    support, reason = (part.reshape(*part.shape[:2], -1) for part in answer.flags)
    _, reason = weakest(support, reason, axis=2)
    flagged = reason != ""
    if answer.extras:
        dose = answer.extras["dose"][:, :, last]
    else:
        courses = (decision.treatments(plan, answer.after[last]) for plan in answer.plans.values())
        dose = np.concatenate([delivered(one, decision.cohort.variables, answer.after[[last]]) for one in courses], 1)
    names = answer.dosed
    amounts = dict(zip(names, np.moveaxis(dose, 2, 0), strict=True))
    if answer.events:
        incidence = answer.extras["incidence"][:, :, last, 0]
        amounts |= dict(zip(answer.events, np.moveaxis(incidence, 2, 0), strict=True))
    allowed = np.isfinite(scores).all(0) & (allow_flagged | ~flagged)
    for name, most in limits.items():
        over = ~(amounts[name] <= most * (1 + 1e-9))
        allowed, reason[over & ~flagged] = allowed & ~over, f"{name} is over its limit of {most:g}"

    costs = np.where(allowed, aim.sign * scores, np.inf)
    wins = allowed & (costs[1:] == costs[1:].min(2, keepdims=True))
    lower, upper = np.quantile(scores[1:], [(1 - level) / 2, (1 + level) / 2], 0)
    values = {
        "score": scores[0],
        "lower": lower,
        "upper": upper,
        "rank": np.where(allowed, costs[0].argsort(1, stable=True).argsort(1) + 1, np.nan),
        "probability_best": (wins / np.maximum(wins.sum(2, keepdims=True), 1)).mean(0),
        "allowed": allowed,
        "flagged": flagged,
        "reason": reason,
    }
    best = np.where(allowed.any(1), np.array(list(answer.plans), object)[costs[0].argmin(1)], "")
    result = answer.dataset(values, ("subject", "plan"), level).assign(best=("subject", best))
    result = result.assign(dose=(("subject", "plan", "treatment"), dose)).assign_coords(treatment=names)
    if answer.events:
        result = result.assign(incidence=(("subject", "plan", "event"), incidence))
    return result.assign_coords(event=list(answer.events)) if answer.events else result


def _fitted(model: object) -> Fitted:
    if not isinstance(model, Estimator):
        raise DataError(f"Ranking needs an estimator such as GCDE as its first argument; got a {type(model).__name__}.")
    if model.fitted.strategy.couples:
        raise DataError("Ranking chooses for each subject alone, but this model couples them. Compare with predict.")
    return model.fitted


def _require_sound(fitted: Fitted, aim: Aim, limits: Limits) -> None:
    if not isinstance(aim, Aim) or not isinstance(limits, Mapping):
        raise DataError(
            f"Give aim=Aim.lowest('volume') and limits={{'chemo': 5}} or the like; got {aim!r}, {limits!r}."
        )
    events = fitted.events
    aim.require_possible(fitted.ensemble)
    for name, most in limits.items():
        require_known("treatment or event to limit", name, [*dosed(fitted.scaling.variables), *events])
        require_between(0, 1 if name in events else math.inf, **{name: most})
    if fitted.unstated:
        raise DataError(
            f"Follow-up that ended in {list(fitted.unstated)} was taken as censored, so a harmful plan could look "
            f"best. Fit GCDE with those that are events named in `events`, or confirm it with events={events}."
        )
    # Fewer discharges can mean more deaths, so where there is death, it is the event to hold down.
    harms = ["death"] if "death" in events else events
    guarded = any(name in limits or aim == Aim.lowest(name) for name in harms)
    if (
        events
        and not guarded
        and not (aim.kind == "highest" and aim.name in (*events, *RESERVED) and aim.name != "death")
    ):
        raise DataError(
            f"Forecasts are for those still free of {events}, so this aim could favour a lethal plan. Aim at "
            f"Aim.lowest({harms[0]!r}) or Aim.highest('event_free'), or add limits={{{harms[0]!r}: 0.2}}."
        )
