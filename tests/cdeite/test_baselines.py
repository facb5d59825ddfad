"""The discrete-time baselines: their bins, their weights, and what they adjust for."""

import datetime
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import cdeite
from cdeite import Plan, baselines
from cdeite.models.binned.batches import Binning, ends
from cdeite.models.binned.bins import CARRIED, SEEN, joined, parts, summarise
from cdeite.models.binned.encoder import binning_of
from cdeite.models.binned.layers import Readout, Recurrent, Totalled
from cdeite.models.binned.msm import Marginal
from cdeite.models.binned.transformer import CONTEXT, Streams

CPU, DAYS = torch.device("cpu"), 10


def read(rows, **treatments):
    table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
    return cdeite.read_events(table, outcomes={"y": "continuous"}, treatments=treatments, time_unit="day")


@pytest.fixture
def prepared(training_data):
    return partial(training_data, horizon=3, infused=False)


@cache
def daily(subjects=400):
    """y' = 0.8 y - dose + noise, and a high y brings a dose just after the reading."""
    random, rows = np.random.default_rng(0), []
    y = random.normal(size=subjects)
    for day in range(DAYS + 1):
        dose = (random.random(subjects) < expit(1.5 * y + 1)) & (day < DAYS)
        rows += [(subject, day, "y", value) for subject, value in enumerate(y)]
        rows += [(subject, day, "dose", 1.0) for subject in np.flatnonzero(dose)]
        y = 0.8 * y - dose + random.normal(size=subjects)
    return read(rows, dose="bolus")


@cache
def fitted(name):
    return getattr(baselines, name)(horizon=3, hidden=12, epochs=16).fit(daily())


@pytest.mark.parametrize("name", ["RMSN", "CRN", "CausalTransformer"])
def test_a_rollout_that_feeds_back_the_mean_ignores_the_learned_noise(name):
    model = getattr(baselines, name)(horizon=3, hidden=4, epochs=1).fit(cohort := daily(20))
    before = model.predict(cohort, at=4, after=3)["mean"]
    for readout in model.fitted.ensemble.modules():
        if isinstance(readout, Readout):
            readout.last.bias.data[1] += 2  # The outcome's log scale.
    np.testing.assert_array_equal(model.predict(cohort, at=4, after=3)["mean"], before)


@pytest.mark.parametrize("width", [0.3, 1.0, 7.0])
def test_bins_conserve_doses_however_brief(width, prepared):
    rows = [(0, 0, "y", 1), (0, 0, "pill", 3), (0, 2.1, "pill", 4), (0, 3.3, "drip", 1e8), (0, 3.3 + 1e-7, "drip", 0)]
    rows += [(0, 4, "drip", 2), (0, 5, "y", 2), (0, 6.5, "drip", 0), (0, 7, "y", 0), (1, 0, "y", 1)]
    data = prepared(read(rows, pill="bolus", drip="rate"))
    scaling, control = data.layout.scaling, data.select(np.arange(1))
    grid = Binning(width / scaling.time_scale, False, 1, 256)
    amounts = parts(grid.bins(control, ends(control), grid.edges_until(ends(control)), CPU).doses)[0].sum((0, 1))
    spreads = [scaling.scales[scaling.positions[name]].spread for name in ("pill", "drip")]
    np.testing.assert_allclose(amounts.numpy() * spreads * [1, width], [7, 15], rtol=1e-5)


def test_parts_of_a_bin_add_up_to_it(prepared):
    control = prepared(cdeite.datasets.icu(4).cohort).select(np.arange(4))
    first, second, whole = (
        summarise(control, np.arange(4), np.array(start), np.array(stop), 20.0, CPU).doses
        for start, stop in ((1.0, 8.3), (8.3, 21.0), (1.0, 21.0))
    )
    assert parts(whole)[0].sum() > 0
    torch.testing.assert_close(joined(first, second), whole)


def test_a_daily_dose_follows_its_reading_and_precedes_the_next(prepared):
    cohort = daily(20)
    data = prepared(cohort)
    shape = binning_of(data, 1.0)
    assert shape["regular"]
    batch = Binning(**shape, context=256).cut(data, np.arange(20), np.random.default_rng(0))
    y = data.layout.scaling.scales[0].apply(cohort.value[cohort.variable == 0]).reshape(20, -1)
    doses, given = np.zeros((20, DAYS)), cohort.variable == 1
    doses[cohort.owner[given], cohort.time[given].astype(int)] = 1
    np.testing.assert_allclose(batch.bins.observed[:, :, CARRIED, 0], y, atol=1e-6)
    np.testing.assert_allclose(batch.values.view(20, -1), y[:, 1:], atol=1e-6)
    np.testing.assert_allclose(batch.before.observed[:, CARRIED].view(20, -1), y[:, :-1], atol=1e-6)
    np.testing.assert_array_equal(batch.before.doses[:, 0].view(20, -1), doses)
    np.testing.assert_array_equal(batch.bins.doses[:, 1:, 0], doses)


def test_a_reading_is_predicted_from_nothing_at_or_after_it(prepared):
    rows = [(0, 0, "y", 1), (0, 1.2, "y", 3), (0, 1.4, "y", 2), (0, 1.4, "pill", 1), (0, 1.7, "y", 0), (1, 0, "y", 1)]
    data = prepared(read(rows, pill="bolus"))
    batch = Binning(1 / data.layout.scaling.time_scale, False, 1, 256).cut(data, np.arange(1))
    assert batch.edge.tolist() == [1, 1, 1]
    assert batch.before.doses[:, 0].tolist() == [0, 0, 1]
    assert batch.before.observed[:, SEEN, 0].tolist() == [0, 1, 1]
    torch.testing.assert_close(batch.before.observed[1:, CARRIED], batch.values[:-1])


def test_weights_follow_the_formula():
    """The chance of what happened on each day from the decision on, which on an untreated day is that of no dose."""
    cohort, model = daily(), baselines.MSM(horizon=3).fit(daily())
    y, dosed, given = (
        cohort.value[cohort.variable == 0].reshape(400, -1),
        np.zeros((400, DAYS + 1)),
        cohort.variable == 1,
    )
    dosed[cohort.owner[given], cohort.time[given].astype(int)] = 1
    totals = np.pad(np.log(abs(1 - dosed - expit(1.5 * y + 1))).cumsum(1), ((0, 0), (1, 0)))
    table = model.weights_
    subject, start, stop = (
        part.to_numpy(copy=True) for part in (table["subject"], table["at"], table["at"] + table["after"])
    )
    by_hand = totals[subject, stop.round().astype(int)] - totals[subject, start.round().astype(int)]
    denominator, numerator = (
        timeline.log_likelihood(*map(torch.tensor, (subject, start, stop - 1e-9))).numpy()
        for timeline in model.fitted.heads[0].timelines
    )
    assert (abs(np.exp(denominator) - np.exp(by_hand))).mean() < 0.04
    np.testing.assert_allclose(table["raw"], np.exp(numerator - denominator), rtol=1e-3)
    assert abs(table["clipped"].mean() - 1) < 0.15
    assert table["clipped"].max() < table["raw"].max()


def test_g_computation_removes_the_bias_that_regression_keeps():
    plan, truth = Plan().bolus("dose", 1, every=1, count=3), -(1 + 0.8 + 0.64)
    bias = {
        name: abs(fitted(name).effect(daily(), plan, versus=Plan(), at=4, after=3)["mean"].mean().item() - truth)
        for name in ("GRU", "GNet", "IteratedGComputation")
    }
    assert bias["GRU"] > 1
    assert max(bias["GNet"], bias["IteratedGComputation"]) < bias["GRU"] / 2


def test_a_dose_that_ends_the_record_counts_as_one_planned_then():
    model, rows = fitted("GNet"), [(0, 0, "y", 0.5), (0, 1, "y", 1.0)]
    ended, bare = read([*rows, (0, 1, "dose", 1)], dose="bolus"), read(rows, dose="bolus")
    planned = model.predict(bare, after=[1, 2], plans=Plan().bolus("dose", 1))["mean"].values
    np.testing.assert_allclose(model.predict(ended, after=[1, 2])["mean"], planned, atol=1e-4)
    # Deciding between two days changes nothing either, and between edges lies a straight line.
    later = model.predict(ended, at=1.25, after=[0.75, 1.75, 1.25])["mean"].values.ravel()
    np.testing.assert_allclose(later, [*planned.ravel(), planned.mean()], atol=1e-4)


def test_the_transformer_is_causal_and_its_memory_is_exact(prepared):
    layout = prepared(cdeite.datasets.icu(4).cohort).layout
    torch.manual_seed(0)
    streams = Streams(layout, 8)
    inputs = torch.randn(2, CONTEXT + 9, max(map(max, streams.columns)) + 1, requires_grad=True)
    outputs = streams(inputs)[0]
    (gradient,) = torch.autograd.grad(outputs[0, 5].sum(), inputs)
    assert (gradient[0, :6] != 0).all()
    assert not gradient[0, 6:].any()
    assert not gradient[1].any()
    memory = streams.remember(inputs[:, :CONTEXT], torch.tensor([3, CONTEXT]))
    stepped = streams(torch.stack([inputs[0, 3:8], inputs[1, CONTEXT : CONTEXT + 5]]), memory)[0]
    torch.testing.assert_close(stepped, torch.stack([outputs[0, 3:8], outputs[1, CONTEXT : CONTEXT + 5]]))


def test_the_first_row_of_a_long_record_holds_every_earlier_dose(prepared):
    rows = [(0, 0, "y", 1), (0, 0, "pill", 2), (0, 3.5, "pill", 2), (0, 29.5, "pill", 2), (0, 30, "y", 2)]
    data = prepared(read([*rows, (1, 0, "y", 1)], pill="bolus"))
    shape, control = binning_of(data, 1 / data.layout.scaling.time_scale), data.select(np.arange(1))
    # A model that was saved without `whole_past` goes on reading records as it was trained to.
    for past, amounts in (({"whole_past": True}, [4, 0, 2]), ({}, [0, 0, 2])):
        model, spread = Marginal(data.layout, 0, **shape, **past), data.layout.scaling.scales[1].spread
        bins = model.binning.bins(control, ends(control), np.array([3]), CPU)
        np.testing.assert_allclose(bins.doses[0, :, 0] * spread, amounts)
        assert model.histories(bins, control.static)[0, -1, -1].expm1() * spread == pytest.approx(sum(amounts))


@cache
def lasting():
    """An early bolus lowers y by 2 for good, which a few noisy readings only hint at."""
    random, rows = np.random.default_rng(0), []
    for subject in range(60):
        rows += [(subject, day, "y", random.normal() - 2 * (subject % 2) * (day > 0)) for day in range(20)]
        rows += [(subject, 0, "dose", 1)] * (subject % 2)
    return read(rows, dose="bolus")


@pytest.mark.parametrize("estimator", [baselines.GRU, baselines.CausalTransformer])
def test_a_dose_before_the_window_still_acts(estimator, monkeypatch, tmp_path):
    monkeypatch.setattr(estimator.kind, "context", 4)
    estimator(horizon=2, epochs=6).fit(lasting()).save(tmp_path / "model")
    rows = [(subject, day, "y", -1) for subject in range(2) for day in range(15)] + [(1, 0, "dose", 1)]
    without, dosed = cdeite.load(tmp_path / "model").predict(read(rows, dose="bolus"), after=[1, 2])["mean"].values
    assert (dosed - without < -0.2).all()


def test_running_totals_survive_a_pause():
    torch.manual_seed(0)
    backbone, inputs = Totalled(Recurrent(3, 4), 2), torch.rand(2, 9, 3)
    outputs, memory = backbone(inputs)[0], backbone.remember(inputs, torch.tensor([2, 6]))
    stepped = backbone(torch.stack([inputs[0, 2:5], inputs[1, 6:]]), memory)[0]
    torch.testing.assert_close(stepped, torch.stack([outputs[0, 2:5], outputs[1, 6:]]))


def test_the_width_is_the_grid_or_what_was_given(tmp_path):
    assert fitted("GNet").bin_width_ == 1
    model = baselines.MSM(horizon=3, bin_width=datetime.timedelta(hours=36), epochs=1).fit(daily(20))
    model.save(tmp_path / "model.cdeite")
    assert model.bin_width_ == cdeite.load(tmp_path / "model.cdeite").bin_width_ == 1.5


@pytest.mark.parametrize("name", baselines.__all__)
def test_subjects_with_one_row(name):
    rows = [(subject, 0, "y", subject) for subject in range(6)] + [(0, 0, "dose", 1), (1, 0.7, "y", 2), (2, 1, "y", 1)]
    cohort = read(rows, dose="bolus")
    forecast = getattr(baselines, name)(horizon=2, epochs=1).fit(cohort).predict(cohort, after=[0, 0.4, 2])
    assert np.isfinite(forecast[["mean", "lower", "upper"]].to_array()).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bin_width": 0}, "bin_width=0"),
        ({"bin_width": 1e-4}, "more than 128 bins"),
        ({"alpha": -1}, "alpha=-1"),
        ({"hidden": 0}, "hidden=0"),
        ({"alfa": 0}, "Did you mean 'alpha'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(cdeite.DataError, match=message):
        baselines.CausalTransformer(horizon=3, **options).fit(daily(20))
