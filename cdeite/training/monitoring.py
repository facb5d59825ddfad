"""Fit the model of when visits happen and what they measure."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cdeite.likelihoods import Bernoulli, Ordinal
from cdeite.likelihoods.instants import Instants
from cdeite.likelihoods.visits import correlation_root, evenly, has_bursts
from cdeite.models.chart import Chart
from cdeite.models.data import TrainingData
from cdeite.models.monitoring import QUANTILES, Monitoring, after_visit, at_visit, attendance_at_knots, on_the_day
from cdeite.models.state import take
from cdeite.models.state_regression import bends
from cdeite.training.laplace import regress
from cdeite.training.state_regression import straight_index

BINS, MOST_ROWS, MOST_CELLS = 6, 4000, 5_000_000
MERGED = 0.25  # Where readings come in bursts, those in one stretch of this length are one visit.
SHARP = 1e-3  # The least precision of a prior. A protocol's threshold is a step, which takes steep slopes.
CERTAIN = 50.0  # Log odds.


@torch.no_grad()
def fit_monitoring(data: TrainingData, chart: Chart, columns: Sequence[int]) -> Monitoring | None:
    """The regressions read the chart of these readings, and each variable's own. None if nobody has two visits."""
    layout, random = data.layout, np.random.default_rng(data.seed)
    control = data.select(data.thinned(data.sample, MOST_CELLS // max(layout.readings, 1)))
    instants = Instants(control)
    first, last, seen = _visits(instants)
    has_next = instants.lane[first].diff() == 0
    if not has_next.any():
        return None
    gap, seen, onwards = instants.time[first].diff()[has_next], seen[1:][has_next], last[:-1][has_next] + 1
    known = chart.at_knots(None, control), attendance_at_knots(layout, None, control)
    charted, attendance = take(known, instants.departure[onwards])  # After the visit's own orders.
    rows = after_visit(
        charted._replace(running=instants.inputs[onwards]), attendance, control.static[instants.lane[onwards]]
    )

    rounded = gap.round(decimals=6)
    level = torch.bucketize(rounded, torch.from_numpy(evenly(rounded.sort().values.numpy(), 2 * BINS)[2::2].copy()))
    levels, level = level.unique(return_inverse=True)
    model, width = Monitoring(layout, len(levels)), rows.shape[1]
    model.gaps[:] = torch.tensor(
        np.array([evenly(np.sort(gap[level == one]), QUANTILES) for one in range(len(levels))])
    )
    shared = [0, *(1 + 3 * column + part for column in columns for part in range(3))]
    shared += range(1 + 3 * layout.readings, width)
    if len(levels) > 1:
        some, likelihood = random.permutation(len(rows))[:MOST_ROWS], Ordinal(range(len(levels)))
        model.index[shared] = straight_index(
            table := rows[some][:, shared], level[some], likelihood, random, least=SHARP
        )
        weights = regress(
            torch.cat([table, bends(rows[some] @ model.index)], 1), level[some], likelihood, random, least=SHARP
        )
        model.timing[[*shared, *range(width, len(model.timing))]] = weights[:, 0].float()

    found = known[0].latest[instants.decision[last[1:][has_next]], : layout.outcomes]
    rows = torch.cat([at_visit(rows, attendance, gap, gap), on_the_day(found, seen[:, : layout.outcomes])], 1)
    panels, weights = seen.T.unique(dim=0, return_inverse=True)[1], torch.zeros(rows.shape[1], layout.readings)
    for panel in panels.unique():  # Variables that are always measured together share one regression.
        column = int((own := (panels == panel).nonzero()[:, 0])[0])
        used = sorted({*shared, width, width + 1 + column, 1 + 3 * column, 2 + 3 * column})
        used += range(len(model.choosing), len(weights)) if column >= layout.outcomes else ()
        weights[torch.tensor(used)[:, None], own] = _log_odds(rows[:, used], seen[:, column], random)[:, None]
    model.choosing[:], model.reflex[:] = weights.tensor_split([len(model.choosing)])
    scores = torch.nn.functional.normalize(seen.double() - seen.double().mean(0), dim=0)
    model.mixing[:] = correlation_root(scores.T @ scores)
    return model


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
    return own[ends - counts], own[ends - 1], seen[: len(counts)].mul(0).index_add(0, visit, seen[own]) > 0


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
