"""A drug's effect on a viral load that it pushes under the limit of detection, by how such readings are read.

Each of 600 subjects has 16 weekly visits. The log of the load drifts about the subject's own level, and the drug's
action builds up and fades over some weeks. Doses follow the last result and a noisy marker. The effect is the log of
the ratio of the mean loads with and without the drug, 1 to 4 weeks on.
"""

import numpy as np
import pandas as pd
from scipy.special import expit
from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite import Plan

WEEKS, AT, AFTER = 16, 8, np.arange(1, 5)
LIMIT, POTENCY, FADING = 50, 1.2, 0.6
READERS = {"no limit": None, "censored": None, "limit": "limit", "half": "half", "omit": "omit"}


def simulate(size: int, seed: int) -> pd.DataFrame:
    random, rows = np.random.default_rng(seed), []
    level, drift, action, dose = random.normal(5.2, 0.7, size), random.normal(0, 0.6, size), 0.0, np.zeros(size)
    for week in range(WEEKS):
        drift = 0.8 * drift + random.normal(0, 0.36, size)
        load, marker = np.exp(random.normal(level + drift - action, 0.3)), random.normal(drift, 0.6)
        dose = 1.0 * (random.random(size) < expit(0.7 * np.log(load.clip(LIMIT) / LIMIT) + marker + 3 * dose - 2))
        rows.append(pd.DataFrame({"subject": range(size), "time": week, "load": load, "marker": marker, "drug": dose}))
        action = FADING * action + POTENCY * dose
    return pd.concat(rows)


def read(visits: pd.DataFrame, reader: str) -> cdeite.Cohort:
    if reader != "no limit":
        visits = visits.assign(load=visits["load"].astype(object).mask(visits["load"] < LIMIT, f"<{LIMIT}"))
    return cdeite.read_visits(
        visits, outcomes="load", treatments={"drug": "rate"}, time_unit="week", censored=READERS[reader]
    )


def share_found(model: cdeite.Estimator, test: cdeite.Cohort) -> float:
    means = model.predict(test, at=AT, after=AFTER, plans={"on": Plan().rate("drug", 1), "off": Plan.stop()})["mean"]
    truth = POTENCY * (1 - FADING**AFTER) / (1 - FADING)
    return np.log(means.sel(plan="off") / means.sel(plan="on")).mean().item() / truth.mean()


def study(seed: int, networks: int) -> Figures:
    train, test = simulate(600, seed), simulate(200, TEST + seed)
    yield "data", "share under the limit", (train["load"] < LIMIT).mean()
    for reader in READERS:
        for name, linear in ("GCDE", True), ("linear=False", False):
            model = cdeite.GCDE(horizon=AFTER.max(), seed=seed, networks=networks, linear=linear)
            yield reader, f"{name}: estimate / truth", share_found(model.fit(read(train, reader)), read(test, reader))


if __name__ == "__main__":
    over_seeds(study, __doc__)
