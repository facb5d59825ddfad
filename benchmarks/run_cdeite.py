"""One table's answer from cdeite with its defaults, for gformula.py.

python benchmarks/run_cdeite.py TABLE.csv ANSWER.json
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from period_tables import PERIODS, STATIC, THRESHOLD

from cdeite import GCDE, Plan, read_periods


def answer(table: pd.DataFrame) -> dict[str, float]:
    plans = {
        "always": Plan().rate("A", 1),
        "never": Plan().rate("A", 0),
        "rule": Plan().rule("A", when=f"L1 > {THRESHOLD}", value=1),
    }
    cohort = read_periods(
        table, subject="id", time="t0", treatments={"A": "rate"}, events={"Y": "Y"}, censoring="C", static=STATIC
    )
    model, question = GCDE(horizon=PERIODS).fit(cohort), {"at": 0, "after": PERIODS, "level": 0.95}
    risks = model.average(cohort, plans=plans, **question)["incidence"]
    effect = model.average_effect(cohort, plans["always"], versus=plans["never"], **question)
    return {plan: risks.sel(plan=plan).item() for plan in plans} | {
        "difference": effect["risk_difference"].item(),
        "lower": effect["risk_difference_lower"].item(),
        "upper": effect["risk_difference_upper"].item(),
    }


if __name__ == "__main__":
    source, target = sys.argv[1:]
    wall, cpu = time.perf_counter(), time.process_time()
    result = answer(pd.read_csv(source))
    Path(target).write_text(json.dumps(result | {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}))
