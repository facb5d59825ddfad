"""Files that released versions wrote, with the forecasts that those versions gave."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cdeite
from cdeite import Plan

RELEASED = Path(__file__).parent / "released"
FORECASTS = json.loads((RELEASED / "forecasts.json").read_text())  # What `ask` gave at 6e89aa8.
FIXED = {"same": Plan(), "treat": Plan().rate("norepinephrine", 0.1, start=0.25).bolus("fluid", 500, at=1)}
USUAL, RULE = {"usual": Plan.usual()}, {"rule": Plan().rule("norepinephrine", when="map < 75", value=0.1)}
ADAPTIVE = {
    "format1-gcde": RULE,
    "format2-gcde-sde": RULE,
    "format2-gcde": USUAL | RULE,
    "format2-events": USUAL | RULE,
}
# In mmHg, where the outcome's spread is 10. These answers rest on simulated courses or on Brownian paths.
MONTE_CARLO_ERROR = dict.fromkeys(["format1-gcde", "format2-gcde", "format2-events"], 0.25)
MONTE_CARLO_ERROR |= dict.fromkeys(["format2-gcde-sde", "format2-cfode", "format2-estimator", "format2-lipscde"], 1.0)


def ask(model, name):
    if "gode" in name:
        world = cdeite.datasets.vaccination(40, spillover=3)
        return model.predict(world.cohort, at=world.at, after=[1, 4], plans=world.plans).isel(subject=[0, 1])
    cohort = cdeite.datasets.icu(2, seed=1, events=name == "format2-gcde", binary=name == "format2-gcde").cohort
    return model.predict(cohort, at=3, after=[1, 4], plans=FIXED | ADAPTIVE.get(name, {}))


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("*.cdeite")))
def test_a_released_model_forecasts_as_it_did_and_can_be_saved_again(name, tmp_path):
    model = cdeite.load(RELEASED / f"{name}.cdeite")
    forecast = ask(model, name)
    for variable, expected in FORECASTS[name].items():
        tolerance = np.full(len(expected), MONTE_CARLO_ERROR.get(name, 0.001))
        if name in ADAPTIVE:  # Between seeds, a binary outcome's probability varies by 0.015.
            tolerance[np.abs(expected) <= 1] = 0.006 if variable == "event_free" else 0.02
        np.testing.assert_array_less(abs(forecast[variable].values.ravel() - expected), tolerance, variable)
    model.save(tmp_path / "again.cdeite")
    assert ask(cdeite.load(tmp_path / "again.cdeite"), name).identical(forecast)


def test_a_released_preset_keeps_its_settings():
    tecde, cagode = (cdeite.load(RELEASED / f"format2-{name}.cdeite") for name in ("tecde", "cagode"))
    assert (type(tecde), tecde.strength, tecde.encoder) == (cdeite.TECDE, 2, cdeite.encoders.CDE(8, 8))
    assert (type(cagode), cagode.training, cagode.sweeps) == (cdeite.CAGODE, "balancing", 3)


def test_a_released_baseline_has_no_visits_for_a_rule_to_answer():
    with pytest.raises(cdeite.DataError, match="Fit the estimator again"):
        cdeite.load(RELEASED / "format2-gnet.cdeite").predict(cdeite.datasets.icu(2).cohort, at=3, after=1, plans=RULE)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_released_cohort_opens_whole(mapped):
    cohort, origin = cdeite.load_cohort(RELEASED / "format1.cohort", mapped=mapped), pd.Timestamp("2030-01-01")
    events = cohort.to_frame()
    assert events["value"].tolist() == ["f", 1.5, "sinus", "new", 2.5, 61, "m", 3, 10, 5]
    assert ((events["reported"].dropna() - origin) / pd.Timedelta("1h")).tolist() == [0, 1, 1, 3, 0, 1, 6]
    assert (cohort.subjects.tolist(), cohort.person.tolist()) == (["a", "b", "c"], ["p", "p", "q"])
    assert cohort.follow_up["reason"].fillna("").tolist() == ["death", "", "discharge"]
    assert (cohort.follow_up["stop"] - origin).tolist() == [pd.Timedelta(hours=hours) for hours in (5, 6, 7)]
    assert np.column_stack(cohort.graph[:3]).tolist() == [[0, 1, 1], [1, 2, 0.5]]
