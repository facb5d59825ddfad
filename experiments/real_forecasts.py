"""Forecast held-out patients' mean arterial pressure on real records: GCDE, boosted trees and two simple forecasts.

    python experiments/real_forecasts.py --mimic PATH/TO/mimic-iv-demo --physionet PATH/TO/set-a.tar.gz

Every method gets the same raw records and the same targets, and none is shown a future dose. A reading outside
20 to 200 mmHg is taken for an artefact and is no target, and every forecast is clipped to that range.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import physionet
from sklearn.ensemble import HistGradientBoostingRegressor

import cdeite
from cdeite.reporting.backtest import Backtest, rms
from irregular_data.decision import Decision

HOURS = np.array([1, 2, 4])
WINDOWS = HOURS[:, None] + np.array([-0.25, 0.25])
PLAUSIBLE = (20, 200)
DECISIONS = 30  # For each held-out stay.
SERIES = ["MAP", "SysABP", "DiasABP", "HR", "RespRate", "Temp", "GCS", "Urine", "FiO2", "Lactate"]
TARGET = ["round", "subject", "person", "window", "hours", "after", "value", "side"]

# The trees learn from wider windows, and from about this many decisions.
TREE_WINDOWS = np.array([[0.25, 1.5], [1.5, 2.5], [2.5, 3.5], [3.5, 4.5]])
TREE_DECISIONS = 40_000


def load(name: str, path: str | Path, stays: int | None = None) -> cdeite.Cohort:
    """Both pool arterial and cuff pressures."""
    if name == "physionet":
        return physionet.read(path, stays, SERIES, pool=True)
    cohort = cdeite.read_mimic(path)
    return cohort.subset(cohort.subjects[:stays])


def splits(cohort: cdeite.Cohort, folds: int = 3, seed: int = 0) -> Iterator[tuple[cdeite.Cohort, cdeite.Cohort]]:
    """The training and the held-out stays of each fold. A person's stays are never parted."""
    fold = cohort.folds(folds, seed)
    for index in range(folds):
        # A fit refuses a drug that no training stay was given, so such a drug is hidden from every method.
        taught = (fold != index)[cohort.owner] & (~cohort.is_treatment | (cohort.value > 0))
        kept = np.isin(np.arange(len(cohort.variables)), cohort.variable[taught])
        known = cohort.where(kept[cohort.variable])
        variable = (kept.cumsum() - 1).astype(np.int16)[known.variable]
        known = replace(known, variables=tuple(compress(cohort.variables, kept)), variable=variable)
        yield known.take(np.flatnonzero(fold != index)), known.take(np.flatnonzero(fold == index))


def backtest(test: cdeite.Cohort, model: Any = None) -> Backtest:
    """Its decision times and targets do not depend on the model."""
    return Backtest(model, test, WINDOWS, DECISIONS)


def peers(train: cdeite.Cohort, test: cdeite.Cohort) -> pd.DataFrame:
    """A row per target, artefacts too, with the forecasts of the last value, the smoothed value and the trees."""
    asked, person = backtest(test), test.subjects if test.person is None else test.person
    table = asked.targets.drop(columns="outcome").join(asked.references(train))
    return table.assign(
        person=table["subject"].map(pd.Series(person, test.subjects)),
        hours=HOURS[table["window"]],
        trees=boosted_trees(train, features(asked)),
    )


def forecasts(model: Any, test: cdeite.Cohort) -> pd.Series:
    """A fitted model's column for `peers`. Running rates continue, and no bolus is given."""
    return backtest(test, model).forecast(cdeite.Plan())["mean"]


def history_features(decision: Decision) -> pd.DataFrame:
    """A row per subject. Pressures are counted from `level`, their recent mean, which trees could not subtract."""
    history, size = decision.history, len(decision)
    owner, value, columns = history.owner, history.value, {}
    age = decision.at[owner] - history.time
    usable = (history.variable > 0) | ((value >= PLAUSIBLE[0]) & (value <= PLAUSIBLE[1]))
    for index, variable in enumerate(history.variables):
        rows = np.flatnonzero((history.variable == index) & usable)
        who, values, ages, name = owner[rows], value[rows], age[rows], variable.name
        count = np.bincount(who, minlength=size)

        def back(series: np.ndarray, lag: int = 0, count: np.ndarray = count) -> np.ndarray:
            return np.append(series, np.nan)[np.where(count > lag, count.cumsum() - 1 - lag, -1)]

        def total(series: Any, hours: float, who: np.ndarray = who, ages: np.ndarray = ages) -> np.ndarray:
            return np.bincount(who, series * np.exp((back(ages)[who] - ages) / hours), size)

        def mean(series: np.ndarray, hours: float) -> np.ndarray:
            mass = total(1, hours)
            return total(series, hours) / np.where(mass > 0, mass, np.nan)

        columns[f"{name} age"] = back(ages)
        if variable.kind == "bolus":
            columns |= {f"{name} {h}": np.bincount(who, values * np.exp(-ages / h), size) for h in (1, 6)}
        elif index:
            columns |= {name: back(values), f"{name} change": back(values) - back(values, 1)}
            columns[f"{name} excess"] = back(values) - mean(values, 6)
        else:
            level = columns["level"] = mean(values, 2)
            columns |= {f"lag {lag}": back(values, lag) - level for lag in range(6)}
            columns |= {f"age {lag}": back(ages, lag) for lag in (1, 2, 5)}
            columns |= {f"mean {h}": mean(values, h) - level for h in (0.5, 1, 4, 8, 24, 200)}
            columns |= {f"spread {h}": mean(abs(values - level[who]), h) for h in (2, 12)}
            columns |= {"readings": count, "recent readings": total(1, 2)}
    columns["time in"] = decision.at - history.followed["start"].to_numpy()
    if history.clock.dated:
        columns["time of day"] = decision.at % 24
    static = pd.get_dummies(history.static, dtype=float)
    return pd.DataFrame(columns).join(static).set_index(history.subjects)


def features(asked: Backtest) -> pd.DataFrame:
    """A row per target, with its exact lead time."""
    known = pd.concat(dict(enumerate(map(history_features, asked.decisions))), names=["round", "subject"])
    table = asked.targets[["round", "subject", "after"]].join(known, on=["round", "subject"])
    return table.drop(columns=["round", "subject"])


def boosted_trees(train: cdeite.Cohort, asked: pd.DataFrame) -> np.ndarray:
    """Trees for the change from `level`. Their settings are picked on a quarter of the training persons."""
    lessons = Backtest(None, train, TREE_WINDOWS, int(np.clip(TREE_DECISIONS // len(train), 20, 150)))
    x = features(lessons).loc[lessons.targets["value"].between(*PLAUSIBLE)].dropna(subset="level")
    targets = lessons.targets.loc[x.index]
    change = targets["value"] - x["level"]
    tame = change.clip(*change.quantile([0.002, 0.998]))
    held = targets["subject"].isin(train.split(0.25)[0].subjects)
    x = x.loc[:, (x.nunique() > 1) & x[~held].notna().any()]  # scikit-learn cannot bin an empty column.

    def fit(rows: Any, depth: int, leaf: int, count: int, seed: int = 0) -> HistGradientBoostingRegressor:
        options = {"learning_rate": 0.04, "max_features": 0.3, "early_stopping": False, "random_state": seed}
        trees = HistGradientBoostingRegressor(max_iter=count, max_depth=depth, min_samples_leaf=leaf, **options)
        return trees.fit(x[rows], tame[rows])

    errors = {
        (depth, leaf, count): rms(guess - change[held].to_numpy())
        for depth, leaf in product((2, 4, 7), (50, 400))
        for count, guess in enumerate(fit(~held, depth, leaf, 400).staged_predict(x[held]), 1)
    }
    best = min(errors, key=errors.__getitem__)
    guess = np.mean([fit(slice(None), *best, seed).predict(asked[x.columns]) for seed in range(3)], axis=0)
    return guess + asked["level"].fillna(x["level"].mean()).to_numpy()


def scores(table: pd.DataFrame, reference: str = "GCDE", resamples: int = 2000) -> pd.DataFrame:
    """Each method's RMSE by horizon, and its excess over `reference` with a 95% interval from resampling persons."""
    table = table[table["value"].between(*PLAUSIBLE)].reset_index(drop=True)
    methods, result = [name for name in table if name not in TARGET], {}
    for hours, rows in table.groupby("hours"):
        squares = rows[methods].clip(*PLAUSIBLE).sub(rows["value"], axis=0) ** 2
        persons = squares.groupby(rows["person"])
        sums, counts = persons.sum().where(squares.notna().all(), axis=1), persons.size().to_numpy()
        times = np.random.default_rng(0).multinomial(len(counts), np.full(len(counts), 1 / len(counts)), resamples)
        again = np.sqrt(times @ sums.to_numpy() / (times @ counts)[:, None])
        lower, upper = np.quantile(again - again[:, [methods.index(reference)]], [0.025, 0.975], axis=0)
        error = np.sqrt(sums.sum(skipna=False) / len(rows))
        columns = {"rmse": error, f"minus {reference}": error - error[reference], "lower": lower, "upper": upper}
        result[hours] = pd.DataFrame(columns | {"targets": len(rows), "persons": len(counts)})
    return pd.concat(result, names=["hours", "method"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mimic", type=Path, help="the folder that holds icu/ and hosp/")
    parser.add_argument("--physionet", type=Path, help="set-a.tar.gz")
    parser.add_argument("--cohorts", nargs="+", choices=["mimic", "physionet"], help="by default, those with a path")
    parser.add_argument("--stays", type=int, default=1500, help="the most to read of each cohort")
    parser.add_argument("--folds", type=int, default=3, help="MIMIC holds out each in turn, and PhysioNet the first")
    parser.add_argument("--epochs", type=int, help="of GCDE; 0 leaves it out")
    parser.add_argument("--seed", type=int, default=0, help="of the folds and of GCDE")
    args = parser.parse_args()
    names = args.cohorts or [name for name in ("mimic", "physionet") if getattr(args, name)]
    if not names or not all(getattr(args, name) for name in names):
        parser.error("give the path of each cohort, with --mimic and --physionet")
    for name in names:
        parts = list(splits(load(name, getattr(args, name), args.stays), args.folds, args.seed))
        tables = []
        for train, test in parts if name == "mimic" else parts[:1]:
            tables.append(peers(train, test))
            if args.epochs != 0:
                model = cdeite.GCDE(horizon=WINDOWS.max(), seed=args.seed, epochs=args.epochs).fit(train)
                tables[-1]["GCDE"] = forecasts(model, test)
        table = pd.concat(tables)
        artefacts = (~table["value"].between(*PLAUSIBLE)).sum()
        print(f"\n{name}: RMSE in mmHg. {artefacts} of {len(table):,} targets are left out as artefacts.")
        print(scores(table, "GCDE" if "GCDE" in table else "trees").to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
