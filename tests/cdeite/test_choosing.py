"""Ranking and search: the aim decides, limits and flags exclude, and each history is encoded once."""

import numpy as np
import pytest

import cdeite
from cdeite import Aim, DataError, Plan
from cdeite.models.ensemble import Ensemble

DRUG, TEST = "norepinephrine", cdeite.datasets.icu(30, seed=1)
PLANS = {f"{rate}": Plan().rate(DRUG, rate) for rate in (0, 0.08, 0.2)}
QUESTION = {"at": 8, "after": [1, 3]}


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=4, epochs=3, networks=2).fit(cdeite.datasets.icu(120).cohort)


def rank(model, aim, plans=PLANS, **options):
    return cdeite.rank(model, TEST.cohort, plans, aim=aim, **QUESTION, **{"allow_flagged": True} | options)


def test_scores_are_those_of_the_forecast(model):
    mean = model.predict(TEST.cohort, plans=PLANS, **QUESTION)["mean"].sel(outcome="map")
    for aim, score, sign in (
        (Aim.lowest("map"), mean, 1),
        (Aim.highest("map"), mean, -1),
        (Aim.nearest("map", 80), abs(mean - 80), 1),
    ):
        ranking = rank(model, aim)
        np.testing.assert_allclose(ranking["score"], score.mean("after"))
        assert (ranking["best"] == (sign * score).mean("after").idxmin("plan")).all()
        assert (ranking["rank"].sel(plan=ranking["best"]) == 1).all()
        np.testing.assert_allclose(ranking["probability_best"].sum("plan"), 1)


def test_time_in_range_matches_the_intervals(model):
    forecast = model.predict(TEST.cohort, at={0: 8}, after=2, level=0.8)
    aim = Aim.within("map", forecast["lower"].item(), forecast["upper"].item())
    ranking = cdeite.rank(model, TEST.cohort, {"same": Plan()}, aim=aim, at={0: 8}, after=2)
    assert ranking["score"].item() == pytest.approx(0.8)


def test_choosing_for_each_beats_one_plan_for_all(model):
    cost = abs(TEST.predict(plans=PLANS, **QUESTION)["mean"] - 80).mean(["after", "outcome"])
    regret = cost - cost.min("plan")
    assert regret.sel(plan=rank(model, Aim.nearest("map", 80))["best"]).mean() < regret.mean("subject").min() / 2


def test_twin_plans_share_their_probability(model):
    ranking = rank(model, Aim.highest("map"), {"one": PLANS["0.2"], "twin": PLANS["0.2"], "off": PLANS["0"]})
    np.testing.assert_allclose(ranking["probability_best"].mean("subject"), [0.5, 0.5, 0], atol=0.05)


def test_flagged_plans_and_those_over_a_limit_never_win(model):
    plans = PLANS | {"huge": Plan().rate(DRUG, 30), "rule": Plan().rule(DRUG, "map > 0", 0.19)}
    ranking = rank(model, Aim.highest("map"), plans, allow_flagged=False, limits={DRUG: 0.24})
    assert set(ranking["best"].values) - {"", "0"} == {"0.08"}
    assert ranking["flagged"].sel(plan="huge").all()
    assert ranking["probability_best"].sel(plan=["huge", "0.2", "rule"]).max() == 0
    assert f"{DRUG} is over its limit of 0.24" in ranking["reason"].sel(plan="rule").values

    nothing = rank(model, Aim.highest("map"), {"huge": plans["huge"]}, allow_flagged=False)
    assert (nothing["best"] == "").all()
    assert nothing.attrs["without_a_plan"] == len(TEST.cohort)


def test_a_search_encodes_each_history_once_and_can_be_plotted(model, monkeypatch, tmp_path):
    encoded, advance = [], Ensemble.advance
    monkeypatch.setattr(Ensemble, "advance", lambda *given: encoded.append(len(given[2])) or advance(*given))
    monkeypatch.setattr("cdeite.choosing.ranking.CHUNK_DRAWS", 50_000)
    doses = {DRUG: [0.05, 0.1], "fluid": [250, 500]}
    ranking = cdeite.search(model, TEST.cohort, doses, starts=[0, 2], aim=Aim.highest("map"), **QUESTION)
    assert len(encoded) > 1
    assert sum(encoded) == len(TEST.cohort)
    assert ranking["dose"].sel(plan=f"{DRUG} 0.1 at 0", treatment=DRUG).values == pytest.approx(0.3)
    timing = cdeite.plot_timing(ranking, subject=4).axes[1].lines[1]
    np.testing.assert_allclose(timing.get_ydata(), ranking["score"].sel(subject=4)[-2:])
    response = cdeite.plot_dose_response(ranking, path=tmp_path / "plot.svg").axes[1].lines[0]
    assert response.get_xdata().tolist() == doses["fluid"]
    assert (tmp_path / "plot.svg").exists()


@pytest.mark.parametrize(
    ("aim", "options", "message"),
    [
        (Aim.lowest("mapp"), {}, "Did you mean 'map'"),
        ("lowest", {}, "Aim.lowest"),
        (Aim.lowest("map"), {"limits": {"fluids": 1}}, "Did you mean 'fluid'"),
        (Aim.lowest("map"), {"limits": {"fluid": -1}}, "at least 0"),
        (Aim.lowest("map"), {"limit": {}}, "Did you mean 'limits'"),
    ],
)
def test_a_muddled_question_is_refused(model, aim, options, message):
    with pytest.raises(DataError, match=message):
        rank(model, aim, **options)


def test_a_search_repeats_combines_and_tunes(model):
    rules = {DRUG: {"when": "map < {}", "threshold": [0, 500], "value": 0.1}}
    options = {"aim": Aim.highest("map"), "at": {0: 8}, "after": 3, "allow_flagged": True}
    found = cdeite.search(
        model, TEST.cohort, {"fluid": [250]}, every=1, count=[1, 2], rules=rules, combine=2, **options
    )
    both = f"fluid 250 at 0 every 1 x2 + {DRUG} 0.1 if map < 500 every 1"
    assert (found.sizes["plan"], found["best"].item()) == (9, both)
    np.testing.assert_allclose(found["dose"].sel(plan=both)[0], [0.3, 500])
    np.testing.assert_array_equal(found["threshold"][:5], [np.nan, np.nan, np.nan, 0, 500])
    assert len(cdeite.plot_dose_response(found).axes[0].lines) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"doses": {DRUG: range(10**5), "fluid": range(10**5)}, "combine": 2}, "10,000,200,001 plans"),
        ({"doses": {DRUG: [0.1]}, "every": 2}, "repeat boluses"),
        ({"doses": {"fluid": [1]}, "count": 2}, "time between doses"),
        ({"rules": {DRUG: {"when": "map < 65", "threshold": 60, "value": 1}}}, "put {} in"),
        ({"rules": {DRUG: {"when": "map < {0.real}", "value": 1}}}, "cannot be read"),
        ({"rules": {DRUG: {"when": "map < {}", "thresholds": 60, "value": 1}}}, "Did you mean 'threshold'"),
        ({}, "Give doses"),
    ],
)
def test_a_muddled_search_is_refused(model, options, message):
    with pytest.raises(DataError, match=message):
        cdeite.search(model, TEST.cohort, aim=Aim.highest("map"), **QUESTION, **options)
