"""Whether similar patients were treated differently, and how much the model's state tells about who was."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from cdeite.diagnostics.positivity import Summary, propensity
from cdeite.diagnostics.positivity.exposure import DOSE, Drugs
from cdeite.plotting.style import FAINT, colour
from cdeite.reporting.backtest import Backtest
from cdeite.reporting.page import Block, legend, number, panels
from irregular_data.errors import DataError
from irregular_data.privacy import HANDFUL, pool_rare
from irregular_data.scaling import Scaling

FLOOR = 0.01  # The least chance that a weight may rest on.
WINDOW = 1  # Of `propensity`: up to half the horizon.
MOST_DRUGS = 6
GROUPS = (("did not get it", FAINT), ("got it", colour(0)))


class Start(NamedTuple):
    """The decisions at which a drug was not running."""

    drug: str
    given: Bool[np.ndarray, " decisions"]
    persons: np.ndarray
    histories: Float[np.ndarray, "decisions features"]
    states: Float[np.ndarray, "decisions units"]

    @property
    def fewest(self) -> int:
        return min(len(np.unique(self.persons[side])) for side in (self.given, ~self.given))

    def chance(self, features: Float[np.ndarray, "decisions features"]) -> Float[np.ndarray, " decisions"]:
        """Of getting the drug, from models that never saw that person."""
        # A feature that hardly varies in one fold would otherwise be enormous in the next.
        bounded = FunctionTransformer(lambda scaled: scaled.clip(-3, 3))
        probe = make_pipeline(StandardScaler(), bounded, LogisticRegression(C=0.1, solver="newton-cholesky"))
        folds = StratifiedGroupKFold(HANDFUL)
        return cross_val_predict(probe, features, self.given, groups=self.persons, cv=folds, method="predict_proba")[
            :, 1
        ]


def overlap_and_balance(backtest: Backtest, ends: Float[np.ndarray, " subjects"]) -> tuple[list[Block], list[Block]]:
    starts = sorted(_starts(backtest, ends), key=lambda start: -start.fewest)
    enough = [start for start in starts if start.fewest >= HANDFUL]
    overlap, balance = [], []
    for start in enough[:MOST_DRUGS]:
        chance = start.chance(start.histories)
        overlap.append(_overlap(start, chance))
        balance.append(_balance(start, chance))
    for text, rest in (
        (f"Fewer than {HANDFUL} people here started, or went without", starts[len(enough) :]),
        ("Started less often, and not shown", enough[MOST_DRUGS:]),
    ):
        if rest:
            note = Block(f"{text}: {', '.join(start.drug for start in rest)}.", title="Not assessed")
            overlap.append(note)
            balance.append(note)
    return overlap, balance


def _starts(backtest: Backtest, ends: Float[np.ndarray, " subjects"]) -> Iterator[Start]:
    cohort, horizon = pool_rare(backtest.cohort), float(backtest.windows.max())
    drugs, subjects = Drugs(Scaling.of(cohort)), pd.Index(cohort.subjects)
    owner = np.concatenate([subjects.get_indexer(decision.cohort.subjects) for decision in backtest.decisions])
    time = np.concatenate([decision.at for decision in backtest.decisions])
    summary = Summary.at(cohort, drugs, horizon, owner, time)
    histories = propensity.features(summary, propensity.watched(cohort))
    states = np.concatenate([backtest.model.states(backtest.cohort, at=at).values for at in backtest.times])
    given = propensity.recorded_conduct(cohort, drugs, horizon, owner, time)[:, :, 0, WINDOW]
    usable = (ends[owner] - time >= propensity.EDGES[WINDOW + 1] * horizon) & np.isfinite(states).all(1)
    persons = cohort.persons[owner]
    for drug, name in enumerate(drugs.names):
        rows = usable & ~(drugs.holds[drug] & (summary.exposure[:, drug, DOSE] > 0))
        yield Start(name, given[rows, drug], persons[rows], histories[rows], states[rows])


def _overlap(start: Start, chance: Float[np.ndarray, " decisions"]) -> Block:
    given = start.given
    share, own = np.where(given, given.mean(), 1 - given.mean()), np.where(given, chance, 1 - chance)
    raw, clipped = share / np.maximum(own, 1e-12), share / np.maximum(own, FLOOR)
    figure, (left, right) = panels(("Chance of getting it, given the history", "Decisions"), ("Weight", "Decisions"))
    for side, (label, tint) in zip((~given, given), GROUPS, strict=True):
        left.hist(chance[side], 20, range=(0, 1), color=tint, alpha=0.6, label=label)
    legend(left)
    right.hist(clipped, 30, color=FAINT, log=True)
    right.yaxis.set_major_formatter("{x:g}")
    right.minorticks_off()
    effective = clipped.sum() ** 2 / np.square(clipped).sum()
    text = (
        f"It was given after {given.sum():,} of {len(given):,} decisions. Its chance was under 5% or over 95% at "
        f"{np.mean(abs(chance - 0.5) > 0.45):.0%} of them. The effective sample size is {effective:,.0f}. The largest "
        f"weight is {number(raw.max())} raw and {number(clipped.max())} clipped; "
        f"{np.mean(own < FLOOR):.1%} are clipped."
    )
    return Block(text, figure, title=start.drug)


def _balance(start: Start, chance: Float[np.ndarray, " decisions"]) -> Block:
    figure, (axes,) = panels(("First principal component of the state", "Second"))
    # Two blank units let a state of a single unit be drawn too.
    view = PCA(2, svd_solver="full").fit_transform(np.pad(start.states, ((0, 0), (0, 2))))
    for side, (label, tint) in zip((~start.given, start.given), GROUPS, strict=True):
        axes.scatter(view[side, 0], view[side, 1], s=10, color=tint, alpha=0.6, linewidths=0, label=label)
    legend(axes)
    state, history = (roc_auc_score(start.given, guess) for guess in (start.chance(start.states), chance))
    text = f"The probe's AUC is {state:.2f} from the model's state, and {history:.2f} from the history itself."
    return Block(text, figure, title=start.drug)


def training_weights(model: Any) -> Block:
    """Summarised, since the table's rows name training subjects and dates."""
    title = "The model's own weights"
    try:
        table = model.weights_
    except (AttributeError, DataError):
        return Block("This model uses no weights, or keeps none: baselines and saved models do not.", title=title)
    weights = table.drop(columns=["subject", "at", "after"], errors="ignore").select_dtypes("number")
    summary = weights.describe(percentiles=[0.5, 0.99]).T.reset_index(names="weight")
    notes = "".join(f" {name.replace('_', ' ').capitalize()}: {number(value)}." for name, value in table.attrs.items())
    return Block(f"The weights that it was trained with.{notes}", table=summary, title=title)


def flags(replay: pd.DataFrame) -> Block:
    counts = replay["reason"][replay["flagged"]].value_counts()
    table = pd.DataFrame({"Reason": counts.index, "Forecasts": counts.to_numpy()})
    text = f"Under the treatment really given, {replay['flagged'].mean():.1%} of {len(replay):,} forecasts are flagged."
    return Block(text, table=table.head(10), title="Flags")
