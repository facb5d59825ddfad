"""Estimate the risk of an event under three treatment strategies, from a table with a row per person and period.

    python examples/person_periods.py PATH/TO/basicdata_nocomp.csv

The table is pygformula's simulated `basicdata_nocomp`. In each row the covariates come first, then the treatment `A`,
and then the event `Y`, which happens by the next period.
"""

import argparse
from pathlib import Path

import cdeite
from cdeite import Plan

PERIODS, ENDS = 7, ("", "_lower", "_upper")
PLANS = {
    "never treat": Plan().rate("A", 0),
    "always treat": Plan().rate("A", 1),
    "treat while L2 > 0.75": Plan().rule("A", when="L2 > 0.75", value=1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="the path of basicdata_nocomp.csv, which may be gzipped")
    parser.add_argument("--seed", type=int, default=0, help="of the fit")
    args = parser.parse_args()

    roles = {"treatments": {"A": "rate"}, "events": ["Y"], "static": ["L3"]}
    cohort = cdeite.read_periods(args.table, subject="id", time="t0", **roles)
    print(cohort)
    model = cdeite.GCDE(horizon=PERIODS, seed=args.seed).fit(cohort)
    question = {"at": 0, "after": PERIODS, "level": 0.95}
    risks = model.average(cohort, plans=PLANS, **question).squeeze(drop=True)
    print(f"\nRisk of Y within {PERIODS} periods. As treated it was {risks['observed_incidence'].item():.3f}.")
    print(risks[["incidence", "incidence_lower", "incidence_upper", "method"]].to_pandas().round(3).to_string())
    effect = model.average_effect(cohort, PLANS["always treat"], versus=PLANS["never treat"], **question)
    print("\nAlways against never:")
    for name in ("risk_difference", "risk_ratio", "event_free_time"):
        print("  {}: {:.3f} ({:.3f} to {:.3f})".format(name, *(effect[name + end].item() for end in ENDS)))


if __name__ == "__main__":
    main()
