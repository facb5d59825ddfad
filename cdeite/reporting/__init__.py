"""A diagnostic report on a fitted model, as one self-contained HTML page."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cdeite.estimators.fitted import require_cohort
from cdeite.plotting.style import labelled
from cdeite.reporting import accuracy, effects, overlap
from cdeite.reporting.audit import audit
from cdeite.reporting.backtest import Backtest
from cdeite.reporting.page import Block, render
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options
from irregular_data.files import atomic
from irregular_data.layout import until
from irregular_data.plan import Plan
from irregular_data.privacy import HANDFUL

__all__ = ["report"]

DECISIONS, MOST_ROUNDS = 1000, 8
LEVELS = (0.5, 0.9)
FEW = 50  # Subjects, below which the page warns that its figures are rough.
WITHHELD = Block(f"Not shown, since it would rest on fewer than {HANDFUL} persons. To see it, give show_ids=True.")


@lists_options
def report(
    model: Any,
    cohort: Cohort,
    path: str | os.PathLike[str],
    *,
    contrasts: effects.Contrasts | None = None,
    show_ids: bool = False,
) -> Path:
    """Check a fitted estimator on a cohort that it was not trained on, and write the findings as one HTML page.

    Args:
        model: Any fitted estimator.
        cohort: Whole records, not histories cut at a decision.
        path: The file to write.
        contrasts: Names for pairs of (plan, versus), whose average effects are shown. By default, each
            treatment's median dose against none.
        show_ids: Show example patients, name those with implausible rows, and keep figures that rest on only a
            few persons.

    Returns:
        The path of the page.

    Example:
        >>> held_out = cdeite.datasets.icu(3, seed=1).cohort
        >>> cdeite.report(model, held_out, "report.html").name
        'report.html'
    """
    require_cohort(cohort)
    if not hasattr(model, "fitted"):
        raise DataError(
            f"Expected a fitted estimator, but got a {type(model).__name__}. Call report(model, cohort, path)."
        )
    for name, pair in (contrasts or {}).items():
        if not isinstance(pair, tuple | list) or [type(plan) for plan in pair] != [Plan, Plan]:
            raise DataError(f"The contrast {name!r} is {pair!r}. Give a pair of plans, as in (plan, Plan.stop()).")
    horizon = model.fitted.horizon_in(cohort.time_unit)
    with atomic(path) as temporary:  # First, so that a bad path fails before the work.
        sample = cohort.take(np.sort(np.random.default_rng(0).permutation(len(cohort))[:DECISIONS]))
        sample = until(sample, sample.ends)
        edges = np.linspace(0, horizon, 5)
        rounds = min(DECISIONS // max(len(sample), 1), MOST_ROUNDS)
        backtest = Backtest(model, sample, np.column_stack([edges[:-1], edges[1:]]), rounds)
        if backtest.targets.empty:
            raise DataError(
                f"No outcome is measured again within the horizon of {horizon:g} {cohort.time_unit}s, so no forecast "
                "can be checked. Give whole records, not histories cut at a decision."
            )
        contrasts = effects.usual_contrasts(sample) if contrasts is None else contrasts
        checks = _checks(backtest, contrasts, show_ids)
        page = render(
            model=type(model).__name__,
            subjects=len(cohort),
            events=len(cohort.time),
            sampled=len(sample),
            few=len(sample) < FEW,
            decisions=sum(map(len, backtest.times)),
            horizon=horizon,
            unit=f"{cohort.time_unit}s",
            show_ids=show_ids,
            sections=defaultdict(lambda: [WITHHELD], audit=audit(cohort, show_ids), **checks),
        )
        temporary.write_text(page, encoding="utf-8")
    return Path(path).expanduser()


def _checks(backtest: Backtest, contrasts: effects.Contrasts, show_ids: bool) -> dict[str, list[Block]]:
    """The page's sections, by name. `blind` forecasts see no future doses, and `replays` see those really given."""
    cohort = backtest.cohort
    targets = backtest.targets.assign(person=cohort.persons[cohort.subjects.searchsorted(backtest.targets["subject"])])
    shown = targets.index[show_ids | (targets.groupby(["outcome", "window"])["person"].transform("nunique") >= HANDFUL)]
    if shown.empty:
        return {}
    blind = backtest.forecast(Plan()).join(backtest.references(cohort)).loc[shown]
    replays = {level: backtest.forecast(Plan.observed(), level).loc[shown] for level in LEVELS}
    replay, time = replays[LEVELS[-1]], f"{cohort.time_unit.capitalize()}s from the decision"
    outcomes: list[tuple[str, pd.Index]] = [
        (labelled(variable), rows)
        for variable in cohort.variables
        if len(rows := blind.index[blind["outcome"] == variable.name])
    ]
    treated, balance = overlap.overlap_and_balance(backtest)
    return {
        "error": [accuracy.errors(blind.loc[rows], name, time) for name, rows in outcomes],
        "calibration": [
            accuracy.calibration({level: table.loc[rows] for level, table in replays.items()}, name, time)
            for name, rows in outcomes
        ],
        "course": [accuracy.course(replay.loc[rows], name, time) for name, rows in outcomes],
        "overlap": [*treated, overlap.training_weights(backtest.model), overlap.flags(replay)],
        "balance": balance,
        "selection": [accuracy.selection(blind.loc[rows], name) for name, rows in outcomes],
        "sensitivity": effects.sensitivity(backtest, contrasts),
        "examples": effects.examples(backtest, blind.loc[outcomes[0][1]], contrasts) if show_ids else [WITHHELD],
    }
