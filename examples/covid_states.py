"""Forecast COVID-19 cases in the US states from their policies and the weekly flows of people between them.

python examples/covid_states.py FOLDER [--plot effects.png]

The folder holds oxcgrt_us_states_long.csv.gz (Oxford COVID-19 Government Response Tracker, CC BY 4.0),
state_flows_weekly.csv.gz (Kang and others, 2020, MIT) and states.csv. These data hold no counterfactual truth:
they can check a forecast, but not an effect.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import cdeite
from cdeite import Plan

POLICIES = {
    "c1_school_closing": "schools",
    "c2_workplace_closing": "workplaces",
    "c6_stay_at_home_requirements": "stay_home",
    "h6_facial_coverings": "masks",
}
FIRST, LAST_LEARNED, LAST = pd.to_datetime(["2020-04-06", "2020-12-28", "2021-04-05"])  # Mondays.
AFTER = [7, 14, 21]


def visits(folder):
    """Each Monday's mean daily cases over the past week, and each policy's level on the days that it changed."""
    table = pd.read_csv(folder / "oxcgrt_us_states_long.csv.gz", parse_dates=["date"]).rename(columns=POLICIES)
    table["cases"] = table.groupby("region_code")["confirmed_cases"].diff(7) / 7
    table["cases"] = table["cases"].where((table["date"].dt.day_of_week == 0) & (table["cases"] > 0))
    table = table[table["date"].between(FIRST, LAST)].copy()
    for policy in POLICIES.values():
        level = table.groupby("region_code")[policy].ffill()
        table[policy] = level.where(level.groupby(table["region_code"]).diff() != 0)
    return table[["region_code", "date", "cases", *POLICIES.values()]]


def edges(folder):
    """Flows between states. A week's are known when it ends, and a pair that it omits had none."""
    codes = pd.read_csv(folder / "states.csv").set_index("fips")["region_code"]
    flows = pd.read_csv(folder / "state_flows_weekly.csv.gz", parse_dates=["week_start"])
    flows = flows.assign(source=flows["geoid_o"].map(codes), target=flows["geoid_d"].map(codes))
    flows = flows[flows["source"] != flows["target"]].assign(time=flows["week_start"] + pd.Timedelta(days=7))
    weekly = flows.pivot_table("pop_flows", ["source", "target"], "time", fill_value=0)
    return weekly.stack().rename("weight").reset_index()


def read(table):
    kinds = {"outcomes": {"cases": "positive"}, "treatments": dict.fromkeys(POLICIES.values(), "rate")}
    return cdeite.read_visits(table, subject="region_code", time="date", time_unit="day", **kinds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", help="where to draw the effects of a stay-at-home order")
    options = parser.parse_args()
    table, flows = visits(options.folder), edges(options.folder)
    past, everything = read(table[table["date"] <= LAST_LEARNED]), read(table)
    linked = everything.with_graph(flows)
    coupled = cdeite.CAGODE(horizon=max(AFTER), seed=options.seed).fit(past.with_graph(flows))
    alone = cdeite.GCDE(horizon=max(AFTER), seed=options.seed).fit(past)

    # Policies stay as they are at each decision, so that no model is shown anything later.
    cases, errors = table.pivot(index="region_code", columns="date", values="cases"), {}
    for at in pd.date_range(LAST_LEARNED, LAST - pd.Timedelta(days=max(AFTER)), freq="7D"):
        guesses = {
            "CAGODE": coupled.predict(linked, at=at, after=AFTER)["mean"].squeeze().values,
            "GCDE (no graph)": alone.predict(everything, at=at, after=AFTER)["mean"].squeeze().values,
            "persistence": cases.loc[:, :at].ffill(axis=1)[[at]].to_numpy(),
        }
        later = cases[at + pd.to_timedelta(AFTER, "D")].to_numpy()
        for name, guess in guesses.items():
            errors.setdefault(name, []).append([guess - later, np.log(guess / later)])
    for index, title in enumerate(["daily cases", "log daily cases"]):
        rmse = {name: np.sqrt(np.nanmean(np.square(one)[:, index], (0, 1))) for name, one in errors.items()}
        print(f"RMSE of {title}, by days ahead", pd.DataFrame(rmse, AFTER).T.round(3), sep="\n")

    if options.plot:
        order = Plan().rate("stay_home", 2)
        effects = cdeite.graph_effects(coupled, linked, order, versus=Plan(), at=LAST_LEARNED, after=max(AFTER))
        cdeite.plot_graph(linked, effects, path=options.plot)
