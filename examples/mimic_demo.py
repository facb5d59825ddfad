"""Forecast mean arterial pressure under vasopressors and fluids, on the open MIMIC-IV demo.

    python examples/mimic_demo.py PATH/TO/mimic-iv-demo

The demo has 100 patients. That is enough to run on real records, and too few to learn what a drug does.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import cdeite
from cdeite import Plan
from cdeite.reporting.backtest import Backtest, rms

HOURS = np.array([1, 2, 4])
SLACK = 0.25  # A measurement counts for an hour if it is this near it.
PLAUSIBLE = (20, 200)  # mmHg. Used only in scoring; the model gets the records as they are.
DECISIONS_PER_STAY = 20


def print_errors(backtest: Backtest, train: cdeite.Cohort) -> None:
    """No method sees future doses: they answer later readings, and would flatter a confounded model."""
    table = backtest.forecast(Plan()).join(backtest.references(train)).rename(columns={"mean": "GCDE"})
    plausible = table[table["value"].between(*PLAUSIBLE)]
    for title, rows in (("all readings", table), ("readings of {} to {} mmHg".format(*PLAUSIBLE), plausible)):
        misses = rows[["GCDE", "last value", "smoothed value"]].sub(rows["value"], axis=0)
        by_hour = misses.groupby(pd.Series(HOURS[rows["window"]], rows.index, name="hours"))
        print(f"\nHeld-out RMSE in mmHg, on {title}:\n{by_hour.agg(rms).assign(readings=by_hour.size()).round(2)}")


def print_claims(backtest: Backtest, train: cdeite.Cohort) -> None:
    """Vasopressors raise pressure, so an unflagged interval wholly below 0 is a confident wrong answer."""
    events, rows = train.to_frame(), {}
    for drug in (variable.name for variable in train.variables if variable.kind == "rate"):
        given = events[events["variable"] == drug].astype({"value": float}).query("value > 0")
        plan, versus = Plan().rate(drug, given["value"].median()), Plan().rate(drug, 0)
        answers = pd.concat(
            backtest.model.effect(backtest.cohort, plan, versus=versus, at=at, after=HOURS).to_dataframe()
            for at in backtest.times
        )
        trusted = answers[~answers["flagged"]]
        rows[drug] = {
            "training stays": given["subject"].nunique(),
            "answers": len(answers),
            "unflagged": len(trusted),
            "raises": (trusted["lower"] > 0).sum(),
            "lowers": (trusted["upper"] < 0).sum(),
        }
    table = pd.DataFrame(rows).T
    print(f"\nThe median dose against none, by 90% interval:\n{table}")
    print(f"\nUnflagged claims that a vasopressor lowers pressure: {table['lowers'].sum()} of {table['answers'].sum()}")


def plot_a_stay(model: cdeite.GCDE, test: cdeite.Cohort, path: Path) -> None:
    """The held-out stay with the most changes of norepinephrine, halfway through them."""
    events = test.to_frame().query("variable == 'norepinephrine'").astype({"value": float}).query("value > 0")
    stay = events["subject"].mode()[0]
    times = events["time"][events["subject"] == stay]
    plans = {"continue": Plan(), "stop norepinephrine": Plan().rate("norepinephrine", 0)}
    at = {stay: times.iloc[len(times) // 2] + pd.Timedelta(minutes=1)}
    cdeite.plot(test, model.predict(test, at=at, after=np.linspace(0, HOURS.max(), 33), plans=plans), path=path)
    print(f"\nPlotted stay {stay} in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="the folder that holds icu/ and hosp/")
    parser.add_argument("--plot", type=Path, default=Path("mimic_demo.png"))
    parser.add_argument("--report", type=Path, help="also write the diagnostic report here")
    parser.add_argument("--seed", type=int, default=0, help="of the split and the fit")
    args = parser.parse_args()

    cohort = cdeite.read_mimic(args.root)
    train, test = cohort.split(0.7, seed=args.seed)
    print(f"{cohort}\n\nTraining on {len(train)} stays. The {len(test)} stays of other patients are held out.")
    model = cdeite.GCDE(horizon=HOURS.max() + SLACK, seed=args.seed).fit(train)

    backtest = Backtest(model, test, np.column_stack([HOURS - SLACK, HOURS + SLACK]), DECISIONS_PER_STAY)
    print_errors(backtest, train)
    print_claims(backtest, train)
    plot_a_stay(model, test, args.plot)
    if args.report:
        print(f"Wrote {cdeite.report(model, test, args.report)}")


if __name__ == "__main__":
    main()
