"""Fit the model of when visits happen and what they measure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cdeite.likelihoods import Bernoulli, Ordinal
from cdeite.likelihoods.instants import Instants
from cdeite.likelihoods.visits import correlation_root, evenly, has_bursts
from cdeite.models.chart import Chart
from cdeite.models.data import TrainingData
from cdeite.models.monitoring import (
    QUANTILES,
    Attendance,
    Monitoring,
    after_visit,
    at_visit,
    attendance_at_knots,
    on_the_day,
    own_columns,
)
from cdeite.models.state import take
from cdeite.models.state_regression import Features, bends
from cdeite.training.laplace import regress
from cdeite.training.state_regression import as_index
from solvers.control import Control

BINS, MOST_ROWS, MOST_CELLS = 6, 4000, 5_000_000
MERGED = 0.25  # Where readings come in bursts, those in one stretch of this length are one visit.
SHARP = 1e-3  # The least precision of a prior. A protocol's threshold is a step, which takes steep slopes.
CERTAIN = 50.0  # Log odds.


class Bookings(NamedTuple):
    """Each visit that had a next one: what was known after its own orders, and what that next visit was."""

    rows: Features
    attendance: Attendance
    gap: Float[Tensor, " visits"]
    seen: Bool[Tensor, "visits readings"]
    found: Float[Tensor, "visits outcomes"]  # The outcomes' last values after it.

    @classmethod
    def of(cls, chart: Chart, control: Control) -> "Bookings":
        instants, charts = Instants(control), chart.at_knots(None, control)
        first, last, seen = _visits(instants)
        has_next = instants.lane[first].diff() == 0
        onwards = last[:-1][has_next] + 1
        known, attendance = take(
            (charts, attendance_at_knots(chart.layout, None, control)), instants.departure[onwards]
        )
        known, static = known._replace(running=instants.inputs[onwards]), control.static[instants.lane[onwards]]
        found = charts.latest[instants.decision[last[1:][has_next]], : chart.layout.outcomes]
        gap = instants.time[first].diff()[has_next]
        return cls(after_visit(known, attendance, static), attendance, gap, seen[1:][has_next], found)


@torch.no_grad()
def fit_monitoring(data: TrainingData, chart: Chart, columns: Sequence[int]) -> Monitoring | None:
    """The regressions read the chart of these readings, and each variable's own. None if nobody has two visits."""
    layout, random = data.layout, np.random.default_rng(data.seed)
    bookings = Bookings.of(chart, data.select(data.thinned(data.sample, MOST_CELLS // max(layout.readings, 1))))
    if not len(bookings.gap):
        return None
    rounded = bookings.gap.round(decimals=6)
    edges = torch.tensor(evenly(rounded.sort().values.numpy(), 2 * BINS)[2::2])
    bins, level = torch.bucketize(rounded, edges).unique(return_inverse=True)
    model = Monitoring(layout, len(bins))
    for one, gaps in enumerate(model.gaps):
        gaps[:] = torch.from_numpy(evenly(np.sort(bookings.gap[level == one]), QUANTILES))
    shared = [0, *(column for reading in columns for column in own_columns(reading))]
    shared += range(own_columns(layout.readings)[0], len(model.index))
    if len(bins) > 1:
        _fit_timing(model, bookings.rows, shared, level, random)
    _fit_choices(model, bookings, shared, random)
    return model


def _fit_timing(
    model: Monitoring, rows: Features, used: list[int], level: Int[Tensor, " visits"], random: np.random.Generator
) -> None:
    some, likelihood = random.permutation(len(rows))[:MOST_ROWS], Ordinal(range(len(model.gaps)))
    rows, level = rows[some], level[some]
    model.index[used] = as_index(regress(rows[:, used], level, likelihood, random, least=SHARP)[:, 0], rows[:, used])
    table, used = torch.cat([rows, bends(rows @ model.index)], 1), [*used, *range(rows.shape[1], len(model.timing))]
    model.timing[used] = regress(table[:, used], level, likelihood, random, least=SHARP)[:, 0].float()


def _fit_choices(model: Monitoring, bookings: Bookings, shared: list[int], random: np.random.Generator) -> None:
    (rows, attendance, gap, seen, found), width, outcomes = bookings, len(model.index), model.layout.outcomes
    rows = torch.cat([at_visit(rows, attendance, gap, gap), on_the_day(found, seen[:, :outcomes])], 1)
    panels, weights = seen.T.unique(dim=0, return_inverse=True)[1], torch.zeros(rows.shape[1], seen.shape[1])
    for panel in panels.unique():  # Variables that are always measured together share one regression.
        reading = int((own := (panels == panel).nonzero()[:, 0])[0])
        used = sorted({*shared, *own_columns(reading)[:2], width, width + 1 + reading})  # And the waits.
        used += range(len(model.choosing), len(weights)) if reading >= outcomes else ()
        weights[torch.tensor(used)[:, None], own] = _log_odds(rows[:, used], seen[:, reading], random)[:, None]
    model.choosing[:], model.reflex[:] = weights.tensor_split([len(model.choosing)])
    scores = torch.nn.functional.normalize(seen.double() - seen.double().mean(0), dim=0)
    model.mixing[:] = correlation_root(scores.T @ scores)


def _visits(
    instants: Instants,
) -> tuple[Int[Tensor, " visits"], Int[Tensor, " visits"], Bool[Tensor, "visits readings"]]:
    """Each visit's first and last instant, and what it measured."""
    seen = instants.total((~instants.readings.isnan()).float())
    own = seen.any(1).nonzero()[:, 0]
    lane, time = instants.lane[own], instants.time[own]
    stretch = (time / MERGED).round() if has_bursts(time.diff()[lane.diff() == 0]) else time
    _, visit, counts = torch.stack([lane, stretch], 1).unique_consecutive(True, True, 0)
    ends = counts.cumsum(0)
    return (
        own[ends - counts],
        own[ends - 1],
        seen.new_zeros(len(counts), seen.shape[1]).index_add(0, visit, seen[own]) > 0,
    )


def _log_odds(
    rows: Float[Tensor, "visits columns"], seen: Bool[Tensor, " visits"], random: np.random.Generator
) -> Float[Tensor, " columns"]:
    """From a case-control sample, which keeps all of a rare test's readings. That moves only the intercept."""
    weights, groups = torch.zeros(rows.shape[1]), [np.flatnonzero(seen == case) for case in (True, False)]
    if not all(map(len, groups)):
        weights[0] = CERTAIN if seen.any() else -CERTAIN
        return weights
    cases, controls = (random.permutation(group)[: MOST_ROWS // 4] for group in groups)
    some = np.append(cases, controls)
    weights[:] = regress(rows[some], seen[some], Bernoulli(), random, least=SHARP)[:, 0, 0]
    weights[0] += np.log(len(groups[0]) / len(cases) * len(controls) / len(groups[1]))
    return weights
