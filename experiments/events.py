"""Cumulative incidence under each plan against the truth, Kaplan-Meier and Aalen-Johansen. It needs lifelines."""

import numpy as np
import pandas as pd
from lifelines import AalenJohansenFitter, KaplanMeierFitter
from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite import Plan, metrics
from cdeite.datasets import monte_carlo

monte_carlo.DRAWS, monte_carlo.SUBJECTS = 2000, 20  # So that the truth's own sampling error is small.
EVENTS, AFTER = ["death", "discharge"], [2, 4, 6]
LANDMARK = 18  # Stays end from hour 20, so some of what follows is censored.


def remaining(world: cdeite.datasets.Simulation, at: dict[int, float]) -> pd.DataFrame:
    """The time left to each subject, and its ending: 0 for censored, or an event's number from 1."""
    rows = world.cohort.follow_up.loc[list(at)]
    return pd.DataFrame(
        {"time": rows["stop"] - pd.Series(at), "ending": pd.Index(EVENTS).get_indexer(rows["reason"]) + 1}
    )


def confounded(seed: int, networks: int) -> Figures:
    world, test = (cdeite.datasets.icu(size, seed=own, events=True) for size, own in ((2000, seed), (150, TEST + seed)))
    model = cdeite.GCDE(horizon=6, seed=seed, networks=networks).fit(world.cohort)
    question = {"at": test.at, "after": AFTER, "plans": {name: test.plans[name] for name in ("none", "low", "high")}}
    ours, truth = model.survival(test.cohort, **question), test.predict(**question)
    gap = ours["incidence"] - truth["incidence"]
    for event in EVENTS:
        yield "confounded", f"{event}: mean absolute error by patient", float(abs(gap.sel(event=event)).mean())
        yield "confounded", f"{event}: the same at 6 hours", float(abs(gap.sel(event=event, after=6)).mean())
    yield "confounded", "largest error of a cohort's mean", float(abs(gap.mean("subject")).max())
    inside = (ours["incidence_lower"] <= truth["incidence"]) & (truth["incidence"] <= ours["incidence_upper"])
    yield "confounded", "coverage of the incidence", float(inside.mean())
    yield "confounded", "restricted mean: error, hours", float(abs(ours - truth)["event_free_time"].sel(after=6).mean())
    yield "confounded", "map among the event-free: error", metrics.rmse(model.predict(test.cohort, **question), truth)
    for name, result in (("truth", truth), ("GCDE", ours)):
        risk = result["incidence"].sel(event="death", after=6).mean("subject")
        yield "death by 6 hours, low minus none", name, float(risk.sel(plan="low") - risk.sel(plan="none"))

    rows = world.events.query("variable == 'norepinephrine'")
    rates = rows[rows["time"] < rows["subject"].map(world.at)].groupby("subject")["value"].last()
    arms = remaining(world, world.at).groupby(lambda subject: rates.get(subject, 0) > 0)
    untreated, treated = (KaplanMeierFitter().fit(arm["time"], arm["ending"] == 1).predict(6) for _, arm in arms)
    yield "death by 6 hours, low minus none", "Kaplan-Meier, on the drug minus off", untreated - treated


def randomised(seed: int, networks: int) -> Figures:
    world = cdeite.datasets.icu(1500, seed=seed, events=True, confounding=0)
    model = cdeite.GCDE(horizon=6, seed=seed, networks=networks, usual_care=True).fit(world.cohort)
    at = dict.fromkeys(np.flatnonzero(world.cohort.follow_up["stop"] > LANDMARK).tolist(), LANDMARK)
    ours = model.survival(world.cohort, at=at, after=AFTER, plans=Plan.usual())["incidence"].mean(["subject", "plan"])
    rows = remaining(world, at)
    for number, event in enumerate(EVENTS, 1):
        theirs = AalenJohansenFitter(seed=seed).fit(rows["time"], rows["ending"], number)
        gap = abs(ours.sel(event=event).values - theirs.predict(AFTER).to_numpy())
        yield "randomised", f"{event}: largest gap from Aalen-Johansen", gap.max()
        yield "randomised", f"{event}: its standard error at 6 hours", theirs.variance_.loc[:6].iloc[-1] ** 0.5


def study(seed: int, networks: int) -> Figures:
    yield from confounded(seed, networks)
    yield from randomised(seed, networks)


if __name__ == "__main__":
    over_seeds(study, __doc__)
