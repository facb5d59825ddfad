"""What the graph estimators promise, on every device."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cdeite
from cdeite import DataError, Plan, heads

DOSE = Plan().bolus("chemo", 5, at=0.5)
PLANS = {"none": Plan(), "dose": DOSE}
QUESTION = {"at": 4, "after": [1, 2.5, 4]}
NUMBERS = ["mean", "lower", "upper", "mean_lower", "mean_upper"]
TINY = {"horizon": 4, "epochs": 1, "networks": 2}
# A chain from 0 to 3, a pair, and 6 on its own.
EDGES = pd.DataFrame({"source": [0, 1, 2, 4, 5], "target": [1, 2, 3, 5, 4], "weight": [1, 2, 3, 1, 1], "time": 0.0})


@cache
def fit(training, device="cpu"):
    cohort = cdeite.datasets.tumour_regions(45, drift=1, observed=0.8, days=12).cohort
    return cdeite.CAGODE(training=training, device=device, **TINY).fit(cohort)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["gcomputation", "balancing"])
def model(request, device):
    return fit(request.param, device)


@pytest.fixture(scope="module")
def cohort():
    regions = cdeite.datasets.tumour_regions(7, seed=1, observed=0.7, days=8).cohort
    return replace(regions, person=None).with_graph(EDGES)


def ask(model, cohort, **changes):
    return model.predict(cohort, **QUESTION | {"plans": PLANS} | changes)[NUMBERS]


def assert_same(one, other, tolerance=1e-4):
    xr.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def moved(effect):
    """The subjects whose outcome an effect changes at all."""
    return effect["subject"][(effect["mean"] != 0).any(["after", "outcome"])].values.tolist()


def test_a_forecast_is_finite_and_ordered_even_when_isolated(model, cohort):
    forecast = model.predict(cohort, plans=PLANS, **QUESTION)
    assert forecast["flagged"].shape == (7, 2, 3, 1)
    assert np.isfinite(forecast[NUMBERS].to_array()).all()
    assert ((forecast["lower"] < forecast["upper"]) & (forecast["mean_lower"] <= forecast["mean"])).all()
    assert model.states(cohort, at={2: 4})["subject"].values.tolist() == [2]


def test_relabelling_changes_nothing(model, cohort):
    order = np.array([3, 6, 0, 5, 1, 4, 2])
    place = order.argsort()
    shuffled = replace(cohort.with_graph(None).take(order), subjects=np.array(list("abcdefg"), object))
    names = shuffled.subjects[place]
    shuffled = shuffled.with_graph(EDGES.assign(source=names[EDGES["source"]], target=names[EDGES["target"]])[::-1])
    again = ask(model, shuffled, plans={"one": {names[0]: DOSE}}).sel(subject=names)
    assert_same(again.assign_coords(subject=cohort.subjects), ask(model, cohort, plans={"one": {0: DOSE}}))


def test_a_treatment_travels_along_edges_and_nowhere_else(model, cohort):
    # Subjects 2 and 3 receive no dose from subject 0, so it reaches them only through outcomes.
    assert moved(model.effect(cohort, {0: DOSE}, versus=Plan(), **QUESTION)) == [0, 1, 2, 3]
    assert moved(model.effect(cohort, {3: DOSE, 4: DOSE}, versus=Plan(), **QUESTION)) == [3, 4, 5]
    assert moved(model.effect(cohort, DOSE, versus=DOSE, **QUESTION)) == []


def test_other_components_and_questions_change_nothing(model, cohort):
    usual = ask(model, cohort)
    assert_same(ask(model, cohort.subset([4, 5])), usual.sel(subject=[4, 5]))
    assert_same(ask(model, cohort, at={3: 4, 5: 2}).sel(subject=[3]), usual.sel(subject=[3]))
    assert_same(ask(model, cohort, after=[2.5]), usual.sel(after=[2.5]))


def test_later_rows_and_edges_change_nothing(model, cohort):
    later = pd.DataFrame({"source": [6, 0], "target": [1, 1], "weight": [5, 0], "time": 4.5})
    assert_same(ask(model, cohort.where(cohort.time <= 4)), ask(model, cohort.with_graph(pd.concat([EDGES, later]))))


def test_connected_subjects_share_a_decision_time(cohort):
    with pytest.raises(DataError, match=r"Subjects 0 and 3 are connected, but `at` is 2\.0 for one and 4\.0"):
        ask(fit("gcomputation"), cohort, at={0: 2, 3: 4})
    staggered = replace(cohort.where(cohort.time <= cohort.owner), last=np.arange(7.0))
    assert ask(fit("gcomputation"), staggered, at=None)["at"].values.tolist() == [3, 3, 3, 3, 5, 5, 6]


def test_effects_are_contrasts_of_plans(model, cohort):
    effects = cdeite.graph_effects(model, cohort, DOSE, versus=Plan(), **QUESTION)[["mean", "lower", "upper"]]
    # No edge leads back to subject 2, so its own treatment has no echo.
    for name, plan, versus in (("direct", {2: DOSE}, Plan()), ("spillover", DOSE, {2: DOSE}), ("total", DOSE, Plan())):
        expected = model.effect(cohort, plan, versus=versus, **QUESTION)[list(effects)].sel(subject=2)
        assert_same(effects.sel(effect=name, subject=2, drop=True), expected.drop_vars(["subject", "at"]), 1e-3)
    assert moved(effects.sel(effect="spillover")) == [1, 2, 3, 4, 5]
    average = cdeite.graph_effects(model, cohort, DOSE, versus=Plan(), average=True, **QUESTION)
    assert_same(average["mean"], effects["mean"].mean("subject"))


def test_a_saved_model_loads_on_the_cpu(model, device, cohort, tmp_path):
    model.save(tmp_path / "model.cdeite")
    loaded = cdeite.load(tmp_path / "model.cdeite")
    assert (type(loaded), loaded.heads) == (cdeite.CAGODE, model.heads)
    assert_same(ask(loaded, cohort), ask(model, cohort), 0 if device == "cpu" else 1e-2)


def test_rates_and_choices_spill_over_at_irregular_times():
    simulation = cdeite.datasets.outpatients(6)
    linked = simulation.cohort.where(simulation.cohort.time < 200).with_graph(EDGES.drop(columns="time"))
    model = cdeite.Estimator(heads=[heads.GraphCoupling(sweeps=1), heads.GComputation(False)], **TINY).fit(linked)
    therapies = next(one.categories for one in linked.variables if one.name == "therapy")
    plan, versus = ({0: Plan().choice("therapy", name)} for name in therapies[:2])
    assert moved(model.effect(linked, plan, versus=versus, at=100, after=4)) == [0, 1]


def test_a_graph_is_never_ignored_or_assumed(cohort):
    model, alone = fit("gcomputation"), cdeite.Estimator(heads=[heads.InterferenceBalancing()], **TINY)
    for call, message in [
        (lambda: cdeite.GCDE(**TINY).fit(cohort), "has a graph, which would be ignored"),
        (lambda: cdeite.CFGODE(**TINY).fit(cohort), "for a fixed graph"),
        (lambda: cdeite.CAGODE(**TINY).fit(cohort.with_graph(None)), "has no graph"),
        (lambda: ask(model, cohort.with_graph(None)), "has no graph"),
        (lambda: ask(model, cohort, plans=Plan().bolus("neighbours' chemo", 1)), "Unknown treatment"),
        (lambda: model.stream(cohort), "couples them"),
        (lambda: cdeite.CFGODE(4, training="balanced"), "Did you mean 'balancing'"),
        (lambda: alone.fit(cohort.with_graph(None)), "Add heads.GraphCoupling"),
        (lambda: cdeite.CFGODE(4, sweeps=0), "sweeps=0"),
    ]:
        with pytest.raises(DataError, match=message):
            call()


def test_the_plot_colours_each_subject_by_its_effect(cohort, tmp_path):
    effects = cdeite.graph_effects(fit("gcomputation"), cohort, DOSE, versus=Plan(), **QUESTION)
    figure = cdeite.plot_graph(cohort, effects, after=2.5, path=tmp_path / "effects.svg")
    lines, dots, _ = figure.axes[1].collections
    assert len(lines.get_segments()) == len(EDGES)
    np.testing.assert_array_equal(dots.get_array(), effects["mean"].sel(effect="spillover", after=2.5).squeeze())
    assert (tmp_path / "effects.svg").exists()
    with pytest.raises(DataError, match=r"no \(x, y\) for subject 1"):
        cdeite.plot_graph(cohort, effects, positions={0: (0, 0)})
