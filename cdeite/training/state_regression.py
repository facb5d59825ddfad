"""Fit each event's hazard and each outcome's own likelihood on the state just before it.

Sequential ignorability leaves that regression unconfounded.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.likelihoods import Hazard, Likelihood
from cdeite.likelihoods.event_times import event_intervals, expected_share
from cdeite.models.data import Positions, TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.models.state import beginning, states_before
from cdeite.models.state_regression import Features, StateRegression, expansions, modifications
from cdeite.training.laplace import regress
from irregular_data.cohort import spans
from irregular_data.endings import endings
from irregular_data.errors import DataError
from irregular_data.privacy import HANDFUL
from solvers.control import Control

PROBES, MOST_PROBES = 24, 100_000  # Times at which the state is read: for each subject, and in all.
EM_ROUNDS, MOST_EM_ROUNDS = 3, 10  # It takes more where most of those at risk have the event within one interval.
EM_SETTLED = 0.002  # The mean change in the events' expected shares of their intervals.
MOST_MODIFICATIONS = 64  # Products of a static feature and an exposure that one regression takes.
SURE = 3.5  # The z-score of one that is beyond doubt.
ARTEFACT = 10  # Times the 99th percentile of an amount's positive values.


@torch.no_grad()
def fit_state_regression(ensemble: Ensemble, data: TrainingData) -> None:
    random, batches = np.random.default_rng(data.seed), data.in_chunks(np.arange(len(data.cohort)))
    if ensemble.regression.events:
        _fit_hazards(ensemble, data, batches, random)
    for outcome, (likelihood, columns) in ensemble.regression.outcomes.items():
        share, rows, values = MOST_PROBES / (data.cohort.variable == outcome).sum(), [], []
        for batch in batches:
            control, part = data.select(batch), data.cohort.take(batch)
            steps = control.readings.step[control.readings.channel == outcome]
            chosen = torch.from_numpy(random.random(len(steps)) < share)
            rows.append(features_before(ensemble, control, control.lane[steps[chosen]], control.clock[steps[chosen]]))
            values.append(torch.from_numpy(part.value[part.variable == outcome])[chosen])
        table, seen = torch.cat(rows), torch.cat(values)
        seen = without_artefacts(seen) if likelihood.bounds == (0, np.inf) else seen
        _fit(ensemble.regression, columns, likelihood, table, seen, random)
        with np.errstate(all="ignore"):
            fitted = np.nanmedian(likelihood.mean(ensemble.regression(table)[:, 0, columns]))
        if not abs(fitted - seen.mean()) <= 2 * seen.std(correction=0) + 0.5:
            raise DataError(
                f"{data.cohort.variables[outcome].name!r} averages {seen.mean():.3g}, but {type(likelihood).__name__} "
                f"was fitted to a mean of {fitted:.3g}. Check that its `log_prob` and `mean` agree."
            )


def without_artefacts(amounts: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
    """Large values make up much of the mean, so only one far past the others, such as a 9999, is cut back."""
    positive = amounts[amounts > 0].sort(descending=True).values
    rank = max(len(positive) // 100, HANDFUL)
    return amounts.clamp(max=ARTEFACT * positive[rank]) if len(positive) > 2 * rank else amounts


def _fit(
    model: StateRegression,
    columns: slice,
    likelihood: Likelihood,
    table: Features,
    values: Tensor,
    random: np.random.Generator,
) -> None:
    """A straight fit, and then one that may bend along its index, and in which static features may modify effects.

    Neither shrinks the treatments' effects, nor the second a modification that is beyond doubt.
    """
    straight = regress(table, values, likelihood, random, model.treatments)[:, 0]
    static, exposures = table[:, model.static], table[:, model.exposures]
    centred = modifications(static - static.nanmean(0), exposures - exposures.nanmean(0))
    z = _score_tests(centred, table.double() @ straight, values, likelihood)
    (z, kept), index = z.topk(min(len(z), MOST_MODIFICATIONS)), as_index(straight, table, model.treatments)
    table = torch.cat([table, expansions(table @ index, exposures)], 1)
    used, own = torch.cat([torch.arange(table.shape[1]), table.shape[1] + kept]), table.shape[1] + np.arange(len(kept))
    table, is_sure = torch.cat([table, modifications(static, exposures)[:, kept]], 1), z.numpy() > SURE
    weights = regress(table, values, likelihood, random, [*model.treatments, *own[is_sure]], apart=own[~is_sure])
    model.index[:, columns], model.weights[..., columns] = index[:, None], 0
    model.weights[used, :, columns] = weights.float()


def _score_tests(
    columns: Features, scores: Float[Tensor, "rows size"], values: Tensor, likelihood: Likelihood
) -> Float[Tensor, " features"]:
    """The size of each column's z-score, for improving a fit's first parameter."""
    with torch.enable_grad():
        (slopes,) = torch.autograd.grad(likelihood.log_prob(scores.requires_grad_(), values.double()).nansum(), scores)
    terms = (slopes[:, :1].float() * columns).nan_to_num()
    return terms.sum(0).abs() / (terms.norm(dim=0) + 1e-9)


def as_index(
    weights: Float[Tensor, "features size"], table: Features, treatments: Sequence[int] = ()
) -> Float[Tensor, " features"]:
    """The weights of a regression's first parameter, but for those of the treatments. Its scores are centred."""
    index = weights[:, 0].float().clone()
    index[list(treatments)] = 0
    scores = (table @ index)[table.isfinite().all(1)]
    index[0] -= scores.mean()
    return index / scores.std(correction=0).clamp(min=1.0)


def _fit_hazards(ensemble: Ensemble, data: TrainingData, batches: list[Positions], random: np.random.Generator) -> None:
    """The time at risk is sampled at even steps from a random start, and each subject has one row for its end.

    That row lies anywhere in the interval that holds the event. Its exposure is the expected time to the event,
    so that the rounds are EM steps on the interval's likelihood.
    """
    cohort, layout, events = data.cohort, data.layout, ensemble.regression.events
    assert cohort.followed is not None
    entry, stop = (layout.age(cohort, cohort.ends, cohort.followed[end].to_numpy()) for end in ("start", "stop"))
    entry = np.nan_to_num(entry)
    # An event at the very start of follow-up was never at risk of happening.
    happened = (endings(cohort, events)[:, None] == np.arange(len(events))) & (stop > entry)[:, None]
    left, right = (stop - lead / layout.scaling.time_scale for lead in event_intervals(cohort, happened))
    spacing = (left - entry).sum() / min(PROBES * len(stop), MOST_PROBES) or 1.0
    first, last = entry + spacing * random.random(len(stop)), right - (right - left) * random.random(len(stop))
    counts = np.ceil((left - first) / spacing).clip(min=0).astype(int)
    rows, model = [], ensemble.regression
    for batch in batches:
        lane = np.arange(len(batch)).repeat(counts[batch] + 1)
        rank, subject = spans(np.zeros_like(batch), counts[batch] + 1), batch[lane]
        time = np.where(rank < counts[subject], first[subject] + spacing * rank, last[subject])
        rows.append(features_before(ensemble, data.select(batch), torch.from_numpy(lane), torch.from_numpy(time)))
    table, ends = torch.cat(rows), np.cumsum(counts + 1) - 1
    seen, exposure = np.zeros((len(table), len(events)), bool), np.full(len(table), spacing)
    seen[ends], share = happened, np.full(len(ends), 0.5)
    for done in range(MOST_EM_ROUNDS if (right > left).any() else 1):
        # With no exposure at all, an event in a state that no probe saw would have an unbounded hazard.
        exposure[ends] = np.maximum(share * (right - left), spacing / 100)
        for place, own in enumerate(seen.T):
            _fit(
                model, slice(place, place + 1), Hazard(), table, torch.tensor(np.column_stack([exposure, own])), random
            )
        hazard, before = np.nan_to_num(model.hazards(model(table[ends]))[:, 0].sum(1)), share
        share = expected_share(hazard * (right - left))
        if done + 1 >= EM_ROUNDS and abs(share - before)[right > left].mean() < EM_SETTLED:
            break


def measured_until(data: TrainingData) -> float | None:
    """The age at which measurements all but cease, if follow-up goes on well past it."""
    cohort = data.cohort.take(data.sample)
    ages = data.layout.age(cohort, cohort.ends, cohort.time, cohort.owner)[~cohort.is_treatment]
    if not len(ages):
        return None
    last, lengths = float(np.quantile(ages, 0.995)), data.layout.age(cohort, cohort.ends, cohort.ends)
    return last if (lengths - last - 1).clip(min=0).sum() > lengths.sum() / 10 else None


def features_before(
    ensemble: Ensemble, control: Control, lane: Int[Tensor, " rows"], time: Float[Tensor, " rows"]
) -> Features:
    """The features just before these times, which rise within each lane."""
    states, table = ensemble.advance(None, beginning(control)), torch.empty(len(lane), len(ensemble.regression.index))
    for rows, there in states_before(ensemble.advance, ensemble.without_draws(states), control, lane, time):
        static = control.static[lane[rows]]
        table[rows] = ensemble.regression.features(there["chart"], ensemble.emit(there, static).centre, static)
    return table
