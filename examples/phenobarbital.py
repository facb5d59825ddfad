"""Forecast phenobarbital levels in newborns from NONMEM dosing records (Grasela and Donn, 1985).

    python examples/phenobarbital.py PATH/TO/pheno_sd.csv

The data set has 59 infants, with two or three levels each. Doses are in mg/kg and times in hours.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import cdeite
from cdeite import Plan

HORIZON = 168


def next_levels(model: cdeite.GCDE, test: cdeite.Cohort) -> pd.DataFrame:
    """Each level, forecast from the one before it under the doses really given."""
    levels, rows = test.to_frame().query("variable == 'dv'"), []
    for infant, own in levels.groupby("subject"):
        for previous, level in zip(own.itertuples(), own[1:].itertuples(), strict=False):
            if (gap := level.time - previous.time) <= HORIZON:
                forecast = model.predict(test, at={infant: previous.time}, after=gap, plans=Plan.observed())
                found = {name: forecast[name].item() for name in ("mean", "lower", "upper")}
                rows.append({"measured": level.value, "last": previous.value, **found})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path, help="the path of pheno_sd.csv")
    parser.add_argument("--plot", type=Path, default=Path("phenobarbital.png"))
    parser.add_argument("--seed", type=int, default=0, help="of the split and the fit")
    args = parser.parse_args()

    cohort = cdeite.read_nonmem(args.records, units={"dv": "µg/mL", "dose": "mg/kg"})
    train, test = cohort.split(0.7, seed=args.seed)
    print(f"{cohort}\n\nTraining on {len(train)} infants, with {len(test)} held out.")
    model = cdeite.GCDE(horizon=HORIZON, seed=args.seed).fit(train)

    table = next_levels(model, test)
    errors = table[["mean", "last"]].sub(table["measured"], axis=0).pow(2).mean() ** 0.5
    covered = table["measured"].between(table["lower"], table["upper"]).mean()
    print(f"RMSE of {len(table)} held-out levels: GCDE {errors['mean']:.1f}, last value {errors['last']:.1f} µg/mL.")
    print(f"The 90% intervals hold {covered:.0%} of them.")

    first = test.to_frame().query("variable == 'dv'").iloc[0]
    plans = {f"{dose} mg/kg every 12 h": Plan().bolus("dose", dose, at=10, every=12) for dose in (2.5, 4)}
    forecast = model.predict(test, at={first["subject"]: first["time"]}, after=np.arange(121), plans=plans)
    cdeite.plot(test, forecast, path=args.plot)
    print(f"Plotted infant {first['subject']} in {args.plot}")


if __name__ == "__main__":
    main()
