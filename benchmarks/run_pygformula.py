"""One table's answer from pygformula 1.1.6, for gformula.py. It runs in pygformula's own environment.

python benchmarks/run_pygformula.py TABLE.csv ANSWER.json {main,splines,interactions} BOOTSTRAPS

Every model has main effects of the static features, the period, the last period's values and the earlier values of this
period. `splines` adds natural cubic splines of the continuous ones, and `interactions` also every pairwise product.
"""

import json
import sys
import time
from collections.abc import Callable
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from period_tables import PERIODS, PLANS, STATIC

with patch("matplotlib.use"):  # It asks for Qt on import, which fails without a display.
    from pygformula import ParametricGformula

VARYING = ["L1", "L2", "L3", "A"]
LAGS = [f"lag1_{name}" for name in VARYING]
CONTINUOUS = {"age": "age", "L1": "L1", "L2": "L2", "lag1_L1": "L1", "lag1_L2": "L2"}
KNOTS = [0.05, 0.275, 0.5, 0.725, 0.95]  # Harrell's quantiles for five knots.

Terms = dict[str, Callable[[pd.DataFrame], pd.Series]]


def splines(names: list[str], table: pd.DataFrame) -> Terms:
    def basis(name: str, index: int) -> Callable[[pd.DataFrame], np.ndarray]:
        knots = table[CONTINUOUS[name]].quantile(KNOTS).to_numpy()

        def column(rows: pd.DataFrame) -> np.ndarray:
            cubes = np.maximum(rows[name].to_numpy()[:, None] - knots, 0) ** 3
            slopes = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
            return slopes[:, index] - slopes[:, -1]

        return column

    return {f"{name}_s{i}": basis(name, i) for name in names if name in CONTINUOUS for i in range(len(KNOTS) - 2)}


def interactions(names: list[str], table: pd.DataFrame) -> Terms:
    products = {f"{a}_x_{b}": lambda rows, a=a, b=b: rows[a] * rows[b] for a, b in combinations(names, 2)}
    return splines(names, table) | products


SETTINGS = {"main": lambda names, table: {}, "splines": splines, "interactions": interactions}


def answer(table: pd.DataFrame, setting: str, bootstraps: int) -> dict[str, float]:
    terms: Terms = {}

    def formula(target: str, flexible: list[str], plain: list[str]) -> str:
        own = SETTINGS[setting](flexible, table)
        # pygformula would make a lag anew for each term that spells one.
        own = {name.replace("lag1_", "last_"): term for name, term in own.items()}
        terms.update(own)
        return f"{target} ~ " + " + ".join([*flexible, *plain, "t0", *own])

    def add_terms(pool: pd.DataFrame, histvar: str, time_name: str, t: int, id: str) -> None:
        """Covariate models take only names of columns, so the terms are a custom history, made anew after L1 and L2."""
        if histvar == "L1":  # Each update calls this for both.
            now = (pool[time_name] == t).to_numpy()
            rows = pool[now]
            pool.loc[now, list(terms)] = np.column_stack([term(rows) for term in terms.values()])

    def intervention(plan: str) -> list:
        def treat(new_df: pd.DataFrame, pool: pd.DataFrame, int_var: str, time_name: str, t: int) -> None:
            new_df.loc[:, int_var] = PLANS[plan](new_df).astype(int)

        return [treat]

    models = [formula(name, STATIC + LAGS + VARYING[:i], []) for i, name in enumerate(VARYING[:-1])]
    ymodel = formula("Y", STATIC + VARYING, LAGS)
    fit = ParametricGformula(
        obs_data=table,
        id="id",
        time_name="t0",
        time_points=PERIODS,
        basecovs=STATIC,
        covnames=VARYING,
        covtypes=["normal", "normal", "binary", "binary"],
        # The models of treatment and censoring bear only on the natural course, which is not scored.
        covmodels=[*models, formula("A", [], STATIC + LAGS + VARYING[:-1])],
        censor_name="C",
        censor_model=formula("C", [], STATIC + VARYING),
        outcome_name="Y",
        outcome_type="survival",
        ymodel=ymodel,
        int_descript=list(PLANS),
        ref_int=1 + list(PLANS).index("never"),  # The natural course comes first.
        nsamples=bootstraps,
        **({"custom_histvars": ["L1", "L2"], "custom_histories": [add_terms] * 2} if terms else {}),
        **{f"Intervention{i}_A": intervention(plan) for i, plan in enumerate(PLANS, 1)},
    )
    fit.fit()
    risks = dict(zip(PLANS, np.array(fit.g_results)[1:, -1], strict=True))
    result = risks | {"difference": risks["always"] - risks["never"]}
    if bootstraps:
        draws = dict(zip(PLANS, np.array(fit.boot_results)[:, 1:, -1].T, strict=True))
        result["lower"], result["upper"] = np.percentile(draws["always"] - draws["never"], [2.5, 97.5])
    return result


if __name__ == "__main__":
    source, target, setting, bootstraps = sys.argv[1:]
    wall, cpu = time.perf_counter(), time.process_time()
    result = answer(pd.read_csv(source), setting, int(bootstraps))
    Path(target).write_text(json.dumps(result | {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}))
