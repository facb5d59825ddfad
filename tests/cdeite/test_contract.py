"""What every estimator promises, on every device."""

import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import xarray as xr
from sklearn.base import clone

import cdeite
from cdeite import Plan, encoders, heads
from cdeite.estimators.catalogue import CATALOGUE
from cdeite.recurrences import latest_readings, recur


def manual_classes():
    """The classes of docs/extending.md, as a user's module would hold them."""
    names, page = {"__name__": __name__}, (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    for block in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if "\nclass " in block:
            assert block.count("\n") < 40
            exec(block, names)
    return names


class Traces(NamedTuple):
    values: torch.Tensor


class FadingModel(cdeite.models.SequenceModel):
    """A linear readout of the last readings and of fading totals of the doses."""

    def __init__(self, layout, seed):
        super().__init__(layout, layout.readings + layout.channels, seed)
        self.readout = torch.nn.Linear(self.hidden, 2 * layout.readings)

    def advance(self, state, control):
        start = state.values if state else torch.zeros(len(control), self.hidden)
        latest, totals = start.split([self.layout.readings, self.layout.channels], 1)
        keep, moves = (-control.durations[:, None].float() / 10).exp(), control.moves.dense(control.channels) / 10
        knots = torch.cat([latest_readings(control, latest), recur(control, totals, keep, moves)], 1)
        return Traces(knots[control.last_knot])

    def emit(self, state, static):
        return self.readout(state.values.to(self.readout.weight)).unflatten(1, (-1, 2))


class Fading(encoders.Encoder):
    def build(self, layout, solver, seed):
        return FadingModel(layout, seed)


MANUAL, TRAINING = manual_classes(), cdeite.datasets.icu(24).cohort
AT, AFTER, HORIZON = 9.0, [0.5, 2.0, 4.0], 4
PLANS = {"none": Plan.stop(), "treat": Plan().rate("norepinephrine", 0.1, start=0.25).bolus("fluid", 500, at=1)}
NUMBERS = ["mean", "lower", "upper", "mean_lower", "mean_upper"]
ALL_HEADS = [heads.Balancing(), heads.TreatmentWeights(), heads.IntensityWeights(multitask=True), heads.Epistemic()]
ESTIMATORS = {name: kind for name, kind in CATALOGUE.items() if not issubclass(kind, cdeite.CFGODE)} | {
    "all heads": partial(cdeite.Estimator, encoders.SDE(), ALL_HEADS),
    "all heads on g-computation": partial(cdeite.GCDE, encoder=encoders.PathCDE(), heads=ALL_HEADS),
    "the manual's sequence model": partial(cdeite.GCDE, encoder=MANUAL["Recurrent"](hidden=8)),
    "the manual's likelihood": partial(cdeite.GCDE, likelihoods={"map": MANUAL["Student"]()}),
    "advance and emit alone": partial(cdeite.GCDE, encoder=Fading(), linear=False),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TINY = {"epochs": 2, "networks": 2, "settings": cdeite.TrainingSettings(checks=1)}


@cache
def fit(name, device):
    return ESTIMATORS[name](horizon=HORIZON, device=device, **TINY).fit(TRAINING)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=ESTIMATORS)
def name(request):
    return request.param


@pytest.fixture
def model(name, device):
    return fit(name, device)


@pytest.fixture(scope="module")
def cohort():
    return cdeite.datasets.icu(5, seed=1).cohort


def ask(model, cohort, after=AFTER, plans=PLANS):
    return model.predict(cohort, at=AT, after=after, plans=plans)


def assert_same(one, other, tolerance=1e-5):
    xr.testing.assert_allclose(one[NUMBERS], other[NUMBERS], rtol=tolerance, atol=tolerance)


def assert_ordered(result, *intervals):
    for lower, upper in intervals:
        assert np.isfinite(result[[lower, "mean", upper]].to_array()).all()
        assert ((result[lower] <= result["mean"]) & (result["mean"] <= result[upper])).all()


def test_a_forecast_is_labelled_finite_and_ordered(model, cohort):
    forecast = ask(model, cohort)
    for variable in [*NUMBERS, "support", "flagged"]:
        assert forecast[variable].dims == ("subject", "plan", "after", "outcome")
    labels = [forecast[dimension].values.tolist() for dimension in forecast["mean"].dims]
    assert labels == [cohort.subjects.tolist(), list(PLANS), AFTER, ["map"]]
    assert_ordered(forecast, ("lower", "upper"), ("mean_lower", "mean_upper"))
    assert ((forecast["support"] >= 0) & (forecast["support"] <= 1)).all()


def test_an_effect_is_the_difference_of_two_forecasts(model, cohort):
    effect = model.effect(cohort, PLANS["treat"], versus=PLANS["none"], at=AT, after=AFTER)
    for variable in ("mean", "lower", "upper", "flagged"):
        assert effect[variable].dims == ("subject", "after", "outcome")
    assert_ordered(effect, ("lower", "upper"))
    mean = ask(model, cohort)["mean"]
    np.testing.assert_allclose(effect["mean"], mean.sel(plan="treat") - mean.sel(plan="none"), atol=1e-4)


def test_a_plan_against_itself_is_exactly_zero(model, cohort):
    effect = model.effect(cohort, PLANS["treat"], versus=PLANS["treat"], at=AT, after=AFTER)
    assert (effect[["mean", "lower", "upper"]].to_array() == 0).all()


def test_a_state_has_a_row_for_each_subject_and_ignores_later_rows(model, cohort):
    states = model.states(cohort, at=AT)
    assert states.dims == ("subject", "unit")
    xr.testing.assert_allclose(model.states(cohort.where(cohort.time <= AT), at=AT), states)
    assert (states.std("subject") > 0).any()


def test_later_rows_change_nothing(model, cohort):
    assert_same(ask(model, cohort.where(cohort.time <= AT)), ask(model, cohort))


def test_batch_mates_change_nothing(model, cohort):
    assert_same(ask(model, cohort.subset([3])), ask(model, cohort).sel(subject=[3]))


def test_a_subjects_id_changes_nothing(model, cohort):
    renamed = ask(model, replace(cohort, subjects=np.array(list("abcde"), object)))
    assert_same(renamed.assign_coords(subject=cohort.subjects), ask(model, cohort), 0)


def test_other_query_times_change_nothing(model, cohort):
    assert_same(ask(model, cohort, [2.0]), ask(model, cohort).sel(after=[2.0]))


def test_a_dose_changes_the_forecast_after_it_and_not_before(model, cohort):
    more = {name: plan.bolus("fluid", 500, at=2.5) for name, plan in PLANS.items()}
    usual, dosed = ask(model, cohort), ask(model, cohort, plans=more)
    assert_same(dosed.sel(after=[0.5, 2.0]), usual.sel(after=[0.5, 2.0]))
    assert (dosed["mean"] != usual["mean"]).sel(after=4.0).all()


@pytest.mark.parametrize("destination", DEVICES)
def test_a_saved_model_loads_on_any_device(model, device, destination, cohort, tmp_path):
    model.save(tmp_path / "model.cdeite")
    loaded = cdeite.load(tmp_path / "model.cdeite", device=destination)
    assert (type(loaded), repr(loaded)) == (type(model), repr(model))
    assert_same(ask(loaded, cohort), ask(model, cohort), 0 if destination == device else 1e-3)


def test_a_stream_answers_as_predict_does(model, cohort):
    assert_same(model.stream(cohort).predict(at=AT, after=AFTER, plans=PLANS), ask(model, cohort), 1e-4)


def test_a_rule_that_always_acts_is_its_schedule_or_is_refused(model, cohort):
    rule = Plan().rule("fluid", when="map > -1000", value=250, every=1)
    if not model.method.strategy.simulates:
        with pytest.raises(cdeite.DataError, match="GCDE"):
            ask(model, cohort, plans=rule)
        return
    plans = {"rule": rule, "fixed": Plan().bolus("fluid", 250, every=1)}
    mean = ask(model, cohort.subset([0]), plans=plans)["mean"]
    np.testing.assert_allclose(mean.sel(plan="rule"), mean.sel(plan="fixed"), rtol=0.005 if model.likelihoods else 1e-4)


def test_the_seed_alone_decides_a_fit_on_the_cpu(name, cohort, monkeypatch):
    torch.manual_seed(123)
    shared, training = torch.get_rng_state(), TRAINING
    # Another thread could draw from the global generator at any moment, so a fit must not even borrow it.
    monkeypatch.setattr(torch.random, "fork_rng", None)
    again = clone(fit(name, "cpu")).fit(replace(training, subjects=training.subjects + 1000))
    assert torch.equal(torch.get_rng_state(), shared)
    assert_same(ask(again, cohort), ask(fit(name, "cpu"), cohort), 0)


def test_choices_several_outcomes_and_orders_at_visits(name, device):
    simulation = cdeite.datasets.outpatients(12)
    model = ESTIMATORS[name](horizon=simulation.horizon, device=device, **TINY)
    model.set_params(likelihoods=model.likelihoods and {"crp": model.likelihoods["map"]})
    model.fit(simulation.cohort)
    forecast = model.predict(simulation.cohort, at=simulation.at, after=[30, 90], plans=simulation.plans)
    assert forecast["outcome"].values.tolist() == ["crp", "haemoglobin"]
    assert_ordered(forecast, ("lower", "upper"), ("mean_lower", "mean_upper"))


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("GCDE", "linear"),
        ("TECDE", "strength"),
        ("SCIPNet", "truncate"),
        ("TESARCDE", "floor"),
        ("CFODE", "divergence"),
    ],
)
def test_a_misspelt_option_lists_the_valid_ones(name, own):
    with pytest.raises(cdeite.DataError, match=rf"Did you mean '{own}'.*'seed'.*'{own}'"):
        ESTIMATORS[name](horizon=HORIZON, **{own[:-1]: 1})
