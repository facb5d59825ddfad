"""The propensity to get each drug, or to go without it, in windows of time after a decision.

It is a logistic regression on a summary of the history. The flags keep its coefficients, and the report cross-fits it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from cdeite.diagnostics.positivity.exposure import DOSE, TOTALS, USED, Drugs
from cdeite.diagnostics.positivity.limits import TINY, Arrays, Ratios
from cdeite.diagnostics.positivity.summary import Summary
from irregular_data.cohort import Cohort
from irregular_data.privacy import HANDFUL

RARE = 0.02  # The propensity below which something is almost never done.
# The windows' edges, in horizons. They fall just short, so that round-off never moves a dose across one.
EDGES = np.array([0, 1 / 4, 1 / 2, 1]) * (1 - 1e-6)
DECISIONS = 6000  # How many the models learn from. With many drugs there are fewer.
MOST_VARIABLES, MOST_LEVELS, MOST_STATIC = 12, 100, 24
CERTAIN = 30.0  # A logit.
CLIP = 2.5  # Standard deviations, so that a propensity is never extrapolated far past the data.
GIVEN = 0  # On the axis of `Actions` whose other entry is for withholding.

Actions = Bool[np.ndarray, "*queries drugs 2 windows"]
Features = Float[np.ndarray, "queries features"]
Coefficients = Float[np.ndarray, "... features+1"]  # Of one model or many. The intercept is last.


def fit(features: Features, acted: Bool[np.ndarray, " queries"]) -> Coefficients:
    """A logistic regression with a ridge penalty."""
    from sklearn.linear_model import LogisticRegression  # Slow to import, and prediction does without it.

    model = LogisticRegression(solver="newton-cholesky", tol=1e-3).fit(features, acted)
    return np.append(model.coef_, model.intercept_)


def probability(coefficients: Coefficients, features: Features) -> Float[np.ndarray, "queries ..."]:
    return expit(np.einsum("qf,...f->q...", features, coefficients[..., :-1]) + coefficients[..., -1])


def actions(
    used: Float[np.ndarray, "*queries drugs edges"], reach: Float[np.ndarray, "*queries 1 1"], drugs: Drugs
) -> Actions:
    """Whether each drug is given by the end of each window, and whether it is withheld, judging only up to `reach`.

    A bolus is withheld if none has come by the window's end. A rate is, if it is off for some of the window.
    """
    given = used[..., 1:] > used[..., :1]
    off = np.diff(used) < np.diff(np.minimum(EDGES, reach)) - 1e-7
    return np.stack([given, np.where(drugs.holds[:, None], off, ~given & (reach >= EDGES[1:]))], -2)


class Watched(NamedTuple):
    """What a propensity reads of the latest values."""

    numbers: Int[np.ndarray, " variables"]
    levels: Int[np.ndarray, "levels 2"] = np.zeros((0, 2), np.int64)  # A variable, and one of its categories.

    @classmethod
    def of(cls, cohort: Cohort, variables: Sequence[int] | None) -> "Watched":
        if variables is None:
            return cls(_most_measured(cohort))
        numbers = [index for index in variables if not cohort.variables[index].categories]
        levels = [(index, code) for index in variables for code in range(len(cohort.variables[index].categories))]
        return cls(np.array(numbers, np.int64), np.array(levels[:MOST_LEVELS], np.int64).reshape(-1, 2))


class UsualActions(NamedTuple):
    """What was known at some decision times in the records, and what usual care then did."""

    summary: Summary
    features: Features
    actions: Actions
    complete: Bool[np.ndarray, "queries windows"]  # Whether follow-up lasts to the window's end.


def recorded(
    cohort: Cohort,
    drugs: Drugs,
    horizon: float,
    owner: Int[np.ndarray, " queries"],
    time: Float[np.ndarray, " queries"],
    variables: Sequence[int] | None = None,
) -> UsualActions:
    summary = Summary.at(cohort, drugs, horizon, owner, time)
    used = np.stack([drugs.expose(cohort, horizon, owner, time + edge * horizon)[..., USED] for edge in EDGES], -1)
    taken = actions(used, np.ones((len(owner), 1, 1)), drugs)
    complete = (cohort.ends[owner] - time)[:, None] >= EDGES[1:] * horizon
    return UsualActions(summary, _features(summary, Watched.of(cohort, variables)), taken, complete)


def _most_measured(cohort: Cohort) -> Int[np.ndarray, " variables"]:
    numbers = np.array([one.role != "treatment" and not one.categories for one in cohort.variables])
    counts = np.bincount(cohort.variable, minlength=len(numbers)) * numbers
    return np.argsort(-counts, kind="stable")[: min(MOST_VARIABLES, numbers.sum())]


def learn(
    cohort: Cohort, drugs: Drugs, horizon: float, began: np.ndarray, ends: np.ndarray, variables: Sequence[int] | None
) -> Arrays:
    """A model for each action, drug and window, among those not yet on the drug and among those on it."""
    owner, time = _decision_times(cohort, began, ends, DECISIONS * 4 // max(4, len(drugs.names)))
    usual = recorded(cohort, drugs, horizon, owner, time, variables)
    treated = _treated(usual.summary, drugs)
    coefficients = np.zeros((2, *usual.actions.shape[1:], usual.features.shape[1] + 1))
    for state, drug, action, window in np.ndindex(coefficients.shape[:-1]):
        rows = (treated[:, drug] == state) & usual.complete[:, window]
        acted, model = usual.actions[rows, drug, action, window], coefficients[state, drug, action, window]
        did, did_not = (len(np.unique(cohort.persons[owner[rows][side]])) for side in (acted, ~acted))
        if did_not >= HANDFUL > did:
            model[-1] = -CERTAIN
        elif did_not < HANDFUL:  # Either nearly all did, or too few records last this long to tell.
            model[-1] = CERTAIN
        else:
            model[:] = fit(usual.features[rows], acted)
    numbers, levels = Watched.of(cohort, variables)
    return {"habits": coefficients, "watched": numbers, "levels": levels}  # Saved models hold them under these keys.


def _decision_times(
    cohort: Cohort, began: np.ndarray, ends: np.ndarray, count: int
) -> tuple[Int[np.ndarray, " queries"], Float[np.ndarray, " queries"]]:
    """Times to decide at, as many for each subject. Care often follows a measurement, or opens a record."""
    random = np.random.default_rng(0)
    measured = cohort.where(~cohort.is_treatment)
    owner = np.arange(count) * len(cohort) // count
    time = began[owner] + random.random(count) * (ends - began)[owner]
    row = measured.offsets[owner] + (random.random(count) * measured.counts[owner]).astype(int)
    snap = (random.random(count) < 0.5) & (measured.counts[owner] > 0)
    time[snap] = measured.time[row[snap]]
    opening = np.unique(owner)[:: 1 + 4 * len(cohort) // count]
    owner, time = np.append(owner, opening), np.append(time, began[opening])
    order = np.lexsort((time, owner))
    return owner[order], time[order]


def _treated(summary: Summary, drugs: Drugs) -> Bool[np.ndarray, "queries drugs"]:
    """Starting a drug and keeping it up are different decisions, so each has its own models."""
    return np.where(drugs.holds, summary.exposure[..., DOSE], summary.exposure[..., USED]) > 0


def _features(summary: Summary, watched: Watched) -> Features:
    latest, (variable, code) = summary.latest[:, watched.numbers], watched.levels.T
    marks = np.hstack([np.isnan(latest), summary.latest[:, variable] == code])
    values = np.nan_to_num(latest).clip(-CLIP, CLIP)
    totals = np.log1p(summary.exposure[..., TOTALS:].clip(max=8))
    ages = np.minimum(summary.elapsed[:, None] / [1 / 4, 1 / 2, 1, 2, 4, 16], 1)
    gaps = np.minimum(summary.silence[:, None] / [1 / 64, 1 / 4], 1)
    static = summary.static[:, :MOST_STATIC].clip(-CLIP, CLIP)
    return np.hstack([values, np.abs(values), marks, *totals.transpose(2, 0, 1), 2 * ages, gaps, static])


def ratios(limits: Arrays, drugs: Drugs, summary: Summary, planned: Actions) -> Ratios:
    """How unlikely usual care is to take the `planned` actions, which are over subjects, plans and query times."""
    watched = Watched(*(limits[key] for key in ("watched", "levels") if key in limits))  # Older files have no levels.
    by_state = probability(limits["habits"], _features(summary, watched))
    usual = np.where(_treated(summary, drugs)[..., None, None], by_state[:, 1], by_state[:, 0])
    ratio = (planned * (RARE / (usual + TINY))[:, None, None]).max(-1)
    return {
        f"patients like this one almost never {verb} {name}": ratio[..., drug, action]
        for action, verb in enumerate(["get", "go without"])
        for drug, name in enumerate(drugs.names)
    }
