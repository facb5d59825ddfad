"""Whether similar patients were treated differently, and how much the model's state tells about who was."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from cdeite.diagnostics.positivity import propensity
from cdeite.diagnostics.positivity.exposure import DOSE, Drugs
from cdeite.plotting.style import FAINT, colour
from cdeite.reporting.backtest import Backtest
from cdeite.reporting.page import Block, legend, number, panels
from irregular_data.errors import DataError
from irregular_data.privacy import HANDFUL, pool_rare
from irregular_data.scaling import Scaling

FLOOR = 0.01  # The least propensity that a weight may rest on.
WINDOW = 1  # The position, among the propensity model's windows, of the one that ends at half the horizon.
MOST_DRUGS = 6
GROUPS = (("did not get it", FAINT), ("got it", colour(0)))


class StartDecisions(NamedTuple):
    """The decisions at which a drug was not running."""

    drug: str
    given: Bool[np.ndarray, " decisions"]
    persons: np.ndarray
    histories: propensity.Features
    states: Float[np.ndarray, "decisions units"]

    @property
    def fewest(self) -> int:
        """The number of persons in the smaller group."""
        return min(len(np.unique(self.persons[side])) for side in (self.given, ~self.given))

    def cross_fit(self, features: propensity.Features) -> Float[np.ndarray, " decisions"]:
        """The propensity to get the drug, from models that never saw that person."""
        result = np.empty(len(features))
        for train, test in StratifiedGroupKFold(HANDFUL).split(features, self.given, self.persons):
            result[test] = propensity.probability(propensity.fit(features[train], self.given[train]), features[test])
        return result


def overlap_and_balance(backtest: Backtest) -> tuple[list[Block], list[Block]]:
    ranked = sorted(_start_decisions(backtest), key=lambda one: -one.fewest)
    enough = [one for one in ranked if one.fewest >= HANDFUL]
    overlap, balance = [], []
    for decisions in enough[:MOST_DRUGS]:
        scores = decisions.cross_fit(decisions.histories)
        overlap.append(_overlap(decisions, scores))
        balance.append(_balance(decisions, scores))
    for text, rest in (
        (f"Fewer than {HANDFUL} people here started, or went without", ranked[len(enough) :]),
        ("Started less often, and not shown", enough[MOST_DRUGS:]),
    ):
        if rest:
            note = Block(f"{text}: {', '.join(one.drug for one in rest)}.", title="Not assessed")
            overlap.append(note)
            balance.append(note)
    return overlap, balance


def _start_decisions(backtest: Backtest) -> Iterator[StartDecisions]:
    cohort, horizon = pool_rare(backtest.cohort), float(backtest.windows.max())
    drugs, subjects = Drugs(Scaling.of(cohort)), pd.Index(cohort.subjects)
    owner = np.concatenate([subjects.get_indexer(decision.cohort.subjects) for decision in backtest.decisions])
    time = np.concatenate([decision.at for decision in backtest.decisions])
    usual = propensity.recorded(cohort, drugs, horizon, owner, time)
    states = np.concatenate([backtest.model.states(backtest.cohort, at=at).values for at in backtest.times])
    usable = usual.complete[:, WINDOW] & np.isfinite(states).all(1)
    for drug, name in enumerate(drugs.names):
        rows = usable & ~(drugs.holds[drug] & (usual.summary.exposure[:, drug, DOSE] > 0))
        given = usual.actions[rows, drug, propensity.GIVEN, WINDOW]
        yield StartDecisions(name, given, cohort.persons[owner[rows]], usual.features[rows], states[rows])


def _overlap(decisions: StartDecisions, scores: Float[np.ndarray, " decisions"]) -> Block:
    given = decisions.given
    share, taken = np.where(given, given.mean(), 1 - given.mean()), np.where(given, scores, 1 - scores)
    raw, clipped = share / np.maximum(taken, 1e-12), share / np.maximum(taken, FLOOR)
    figure, (left, right) = panels(("Propensity to get it", "Decisions"), ("Weight", "Decisions"))
    for side, (label, tint) in zip((~given, given), GROUPS, strict=True):
        left.hist(scores[side], 20, range=(0, 1), color=tint, alpha=0.6, label=label)
    legend(left)
    right.hist(clipped, 30, color=FAINT, log=True)
    right.yaxis.set_major_formatter("{x:g}")
    right.minorticks_off()
    effective = clipped.sum() ** 2 / np.square(clipped).sum()
    text = (
        f"It was given after {given.sum():,} of {len(given):,} decisions. Its propensity was under 5% or over 95% at "
        f"{np.mean(abs(scores - 0.5) > 0.45):.0%} of them. The effective sample size is {effective:,.0f}. The largest "
        f"weight is {number(raw.max())} raw and {number(clipped.max())} clipped; "
        f"{np.mean(taken < FLOOR):.1%} are clipped."
    )
    return Block(text, figure, title=decisions.drug)


def _balance(decisions: StartDecisions, scores: Float[np.ndarray, " decisions"]) -> Block:
    figure, (axes,) = panels(("First principal component of the state", "Second"))
    # Two blank units let a state of a single unit be drawn too.
    view = PCA(2, svd_solver="full").fit_transform(np.pad(decisions.states, ((0, 0), (0, 2))))
    for side, (label, tint) in zip((~decisions.given, decisions.given), GROUPS, strict=True):
        axes.scatter(view[side, 0], view[side, 1], s=10, color=tint, alpha=0.6, linewidths=0, label=label)
    legend(axes)
    standard = StandardScaler().fit_transform(decisions.states).clip(-propensity.CLIP, propensity.CLIP)
    state, history = (roc_auc_score(decisions.given, one) for one in (decisions.cross_fit(standard), scores))
    text = f"The probe's AUC is {state:.2f} from the model's state, and {history:.2f} from the history itself."
    return Block(text, figure, title=decisions.drug)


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
