"""Which further features the follow-up shows a need for, by score tests pooled over all its steps."""

from dataclasses import replace

import numpy as np
import torch

from cdeite.models.associations import residuals, z_scores
from cdeite.strategies.doubly_robust.basis import MOST_CURVED, FeatureMap, Features
from cdeite.strategies.doubly_robust.follow_up import Rows

CUTS, MOST_KEPT, MOST_ROWS = 39, 8, 20_000
SURE_CUT, SURE_PAST = 4.0, 3.0  # The z-scores that a cut-off, and a summary of the past, must pass.


def with_baseline(basis: FeatureMap) -> FeatureMap:
    """With each record's first readings in its summary. Treatment often rests on them long after."""
    real = basis.real
    first = np.flatnonzero(real.start == 0)
    baseline = basis.readings(real.measured(first, np.fmin(real.cohort.starts, 0)))
    baseline = np.broadcast_to(baseline[:, None], (*basis.summary.shape[:2], baseline.shape[1]))
    return replace(basis, summary=np.concatenate([basis.summary, baseline], 2, dtype=np.float32))


def with_cut_offs(basis: FeatureMap) -> FeatureMap:
    """Guidelines treat past a cut-off, which a spline would blur. These are the ones that the treatments show."""
    real = basis.real
    rows = _thinned(np.flatnonzero(real.is_visit | (real.given != real.running).any(1) | (real.start == 0)))
    state = basis.state(rows)[:, :MOST_CURVED]
    graded = np.flatnonzero(basis.is_graded)
    column, cut = graded.repeat(CUTS), np.quantile(state, np.arange(1, CUTS + 1) / (CUTS + 1), 0).T[graded].ravel()
    given = np.column_stack([np.ones(len(rows)), basis.doses(real.running[rows]), state])
    kept = _forward(basis, rows, state[:, column] > cut, basis.doses(real.given[rows]), given, SURE_CUT)
    return replace(basis, cut_offs=(column[kept], cut[kept]))


def with_prognostic_past(basis: FeatureMap, events: int) -> FeatureMap:
    """Without those summaries of the past that foretell no event or outcome, soon or in the end, given the present.

    They confound nothing. Matching on them would leave only the few who had the plan's whole course of treatment.
    """
    real, present = basis.real, replace(basis, summary=basis.summary[..., :0])
    first, last = real.spans
    final = np.flatnonzero(real.is_final)[real.lane[first]]
    some, results = _thinned(np.arange(len(first))), []
    for rows in (last[some], final[some]):
        outcomes = basis.readings(real.measured(rows, real.stop[rows]))[
            :, np.less(basis.columns, basis.layout.outcomes)
        ]
        results += [outcomes, real.ending[rows, None] == np.arange(events)]
    rows = first[some]
    given = np.column_stack([present(rows, real.given[rows]), real.step[rows, None] == np.unique(real.step)[1:]])
    past = basis.summary[real.lane[rows], real.step[rows]]
    kept = _forward(basis, rows, past, np.column_stack(results), given, SURE_PAST)
    return replace(basis, summary=basis.summary[..., kept])


def _thinned(rows: Rows) -> Rows:
    return rows[:: 1 + len(rows) // MOST_ROWS]


def _forward(
    basis: FeatureMap, rows: Rows, candidates: Features, targets: Features, given: Features, sure: float
) -> list[int]:
    """The candidates that foretell any target, each given those before it."""
    count, kept = candidates.shape[1], list[int]()
    table, known = (torch.tensor(part, dtype=torch.float64) for part in (np.column_stack([candidates, targets]), given))
    person = torch.from_numpy(basis.real.cohort.persons[basis.real.lane[rows]])
    while len(kept) < min(MOST_KEPT, count) and targets.size:
        table = residuals(table, known)
        z = z_scores(person, table[:, :count], table[:, count:]).abs().amax(1)
        z[kept] = 0
        if not z.max() > sure:
            break
        kept.append(int(z.argmax()))
        known = table[:, kept[-1:]]
    return kept
