"""Who gets each drug and who goes without: small logistic models of usual care."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from cdeite.diagnostics.positivity.exposure import DOSE, TOTALS, USED, Drugs
from cdeite.diagnostics.positivity.limits import TINY, Arrays, Strains
from cdeite.diagnostics.positivity.summary import Summary
from irregular_data.cohort import Cohort
from irregular_data.privacy import HANDFUL

RARE = 0.02  # The chance below which something is almost never done.
# The windows' edges, in horizons. They fall just short, so that round-off never moves a dose across one.
EDGES = np.array([0, 1 / 4, 1 / 2, 1]) * (1 - 1e-6)
MOMENTS = 6000  # How many the models learn from. With many drugs there are fewer.
MOST_VARIABLES, MOST_STATIC = 12, 24
CERTAIN = 30.0  # A logit.

Conduct = Bool[np.ndarray, "*queries drugs 2 windows"]


def conduct(
    used: Float[np.ndarray, "*queries drugs edges"], reach: Float[np.ndarray, "*queries 1 1"], drugs: Drugs
) -> Conduct:
    """Whether each drug is given by the end of each window, and whether it is withheld, judging only up to `reach`.

    A bolus is withheld if none has come by the window's end. A rate is, if it is off for some of the window.
    """
    given = used[..., 1:] > used[..., :1]
    off = np.diff(used) < np.diff(np.minimum(EDGES, reach)) - 1e-7
    return np.stack([given, np.where(drugs.holds[:, None], off, ~given & (reach >= EDGES[1:]))], -2)


def recorded_conduct(
    cohort: Cohort,
    drugs: Drugs,
    horizon: float,
    owner: Int[np.ndarray, " queries"],
    time: Float[np.ndarray, " queries"],
) -> Conduct:
    used = np.stack([drugs.expose(cohort, horizon, owner, time + edge * horizon)[..., USED] for edge in EDGES], -1)
    return conduct(used, np.ones((len(owner), 1, 1)), drugs)


def watched(cohort: Cohort) -> Int[np.ndarray, " watched"]:
    """The numeric variables that are measured most."""
    numbers = np.array([one.role != "treatment" and not one.categories for one in cohort.variables])
    counts = np.bincount(cohort.variable, minlength=len(numbers)) * numbers
    return np.argsort(-counts, kind="stable")[: min(MOST_VARIABLES, numbers.sum())]


def learn(cohort: Cohort, drugs: Drugs, horizon: float, began: np.ndarray, ends: np.ndarray) -> Arrays:
    from sklearn.linear_model import LogisticRegression  # Slow to import, and prediction does without it.

    owner, time = _moments(cohort, began, ends, MOMENTS * 4 // max(4, len(drugs.names)))
    summary = Summary.at(cohort, drugs, horizon, owner, time)
    variables = watched(cohort)
    design = features(summary, variables)
    labels = recorded_conduct(cohort, drugs, horizon, owner, time)
    complete = (ends[owner] - time)[:, None] >= EDGES[1:] * horizon
    treated = _treated(summary, drugs)

    weights = np.zeros((2, *labels.shape[1:], design.shape[1] + 1))
    for state, drug, act, window in np.ndindex(weights.shape[:-1]):
        rows = (treated[:, drug] == state) & complete[:, window]
        done, model = labels[rows, drug, act, window], weights[state, drug, act, window]
        did, did_not = (len(np.unique(cohort.persons[owner[rows][side]])) for side in (done, ~done))
        if did_not >= HANDFUL > did:
            model[-1] = -CERTAIN
        elif did_not < HANDFUL:  # Either nearly all did, or too few records last this long to tell.
            model[-1] = CERTAIN
        else:
            fitted = LogisticRegression(solver="newton-cholesky", tol=1e-3).fit(design[rows], done)
            model[:] = np.append(fitted.coef_, fitted.intercept_)
    return {"habits": weights, "watched": variables}


def _moments(
    cohort: Cohort, began: np.ndarray, ends: np.ndarray, count: int
) -> tuple[Int[np.ndarray, " moments"], Float[np.ndarray, " moments"]]:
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


def features(summary: Summary, variables: Int[np.ndarray, " watched"]) -> Float[np.ndarray, "queries features"]:
    # Clipped, so that a chance is never extrapolated far past the data.
    latest = summary.latest[:, variables]
    values = np.nan_to_num(latest).clip(-2.5, 2.5)
    totals = np.log1p(summary.exposure[..., TOTALS:].clip(max=8))
    ages = np.minimum(summary.elapsed[:, None] / [1 / 4, 1 / 2, 1, 2, 4, 16], 1)
    silences = np.minimum(summary.silence[:, None] / [1 / 64, 1 / 4], 1)
    static = summary.static[:, :MOST_STATIC].clip(-2.5, 2.5)
    return np.hstack([values, np.abs(values), np.isnan(latest), *totals.transpose(2, 0, 1), 2 * ages, silences, static])


def chances(limits: Arrays, drugs: Drugs, summary: Summary) -> Float[np.ndarray, "subjects drugs 2 windows"]:
    """How likely usual care is to do each thing that `conduct` tells."""
    weights = limits["habits"]
    logits = np.einsum("sf,tdawf->tsdaw", features(summary, limits["watched"]), weights[..., :-1])
    logits += weights[:, None, ..., -1]
    return expit(np.where(_treated(summary, drugs)[..., None, None], logits[1], logits[0]))


def strains(limits: Arrays, drugs: Drugs, summary: Summary, planned: Conduct) -> Strains:
    """`planned` is over subjects, plans and query times."""
    strain = (planned * (RARE / (chances(limits, drugs, summary) + TINY))[:, None, None]).max(-1)
    return {
        f"patients like this one almost never {verb} {name}": strain[..., drug, act]
        for act, verb in enumerate(["get", "go without"])
        for drug, name in enumerate(drugs.names)
    }
