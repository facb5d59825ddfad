"""Each head's mechanism, against a hand-written formula or a known answer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from safetensors import safe_open
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cdeite
from cdeite import Solver, heads
from cdeite.grid import Grid
from cdeite.heads.balancing import information, standardise
from cdeite.heads.timeline import Timeline
from cdeite.likelihoods.instants import Instants, measurements, treatments
from cdeite.likelihoods.point_process import Process
from cdeite.models.filter import FusedFilter
from cdeite.models.treatment import TreatmentModel

TINY = {"horizon": 4, "epochs": 2, "networks": 2}
FEEDBACK = cdeite.datasets.feedback(24)


def one_batch(data, *chosen):
    """An untrained network's batch, and each head's module."""
    torch.manual_seed(0)
    method = cdeite.Estimator(heads=chosen, horizon=1).method
    network = method.member(method.encoder.build(data.layout, data.solver, 0), data.device)
    network.constrain()
    for head in chosen:
        head.prepare(data)
    batch = network.batch(data, data.train, np.random.default_rng(0), 1.0, True)
    return network, batch, *(head.build(network) for head in chosen)


def ward(rows, **treatments):
    table = pd.DataFrame([(subject, *row) for subject in range(5) for row in rows])
    table.columns = ["subject", "time", "variable", "value"]
    return cdeite.read_events(table, outcomes=["y"], treatments=treatments, time_unit="day")


def untrained(read, data):
    """The process before training, which is the cohort's average."""
    process = Process.of(read, data.layout, data.select(data.sample))
    return process, Timeline(TreatmentModel(FusedFilter(data.layout, data.solver, 0), process), data)


def log_likelihood(timeline, start, stop):
    return timeline.log_likelihood(torch.tensor([1]), *torch.tensor([[start], [stop]], dtype=torch.float64)).item()


def readings(*times):
    return [(time, "y", time) for time in times]


def test_treatments_are_boluses_and_changes(training_data):
    doses = [(0, "drip", 2), (1, "drip", 2), (1.5, "pill", 3), (1.5, "diet", "b"), (2, "diet", "a"), (2.5, "drip", 0)]
    data = training_data(ward(readings(0, 1, 2, 3) + doses, pill="bolus", drip="rate", diet="choice"))
    instants = Instants(data.select(np.array([2])))
    happened, mark, triggers, _ = treatments(data.layout, instants)
    names = data.cohort.names("treatment")
    found = {(instants.time[row].item(), names[kind]): mark[row, kind].item() for row, kind in happened.nonzero()}
    assert found == {(0, "drip"): 1, (1.5, "pill"): 1, (1.5, "diet"): 2, (2, "diet"): 1, (2.5, "drip"): 0}
    assert instants.time[triggers[:, 0]].tolist() == [0, 1, 2, 3]


def test_a_decision_sees_its_visit_and_not_its_dose(training_data):
    data = training_data(ward([*readings(0, 1, 2), (1, "pill", 1)], pill="bolus"))
    instants = Instants(data.select(np.array([0])))
    assert instants.time.tolist() == [0, 1, 2]
    assert instants.decision.tolist() == [1, 2, 4]  # Knot 3 follows the dose.
    assert instants.departure.tolist() == [0, 1, 3]
    seen = torch.tensor(data.layout.scaling.scales[0].apply(np.arange(3.0))).float()
    torch.testing.assert_close(instants.latest[instants.decision, 0], seen)
    torch.testing.assert_close(instants.latest[instants.departure[1:], 0], seen[:2])


def test_the_likelihood_off_a_grid_has_an_intensity_atoms_and_marks(training_data):
    doses = [(0.31, "pill", 1), (1, "pill", 2), (2.77, "pill", 1)]
    process, timeline = untrained(treatments, training_data(ward(readings(0, 1, 2, 3, 4) + doses, pill="bolus")))
    rate, odds, small, large = process.average[0, :4].exp().tolist()
    chance = odds / (1 + odds)
    assert process.grid == Grid(0)
    expected = np.log(rate * small * chance * large * (1 - chance)) - rate * 2.67
    assert log_likelihood(timeline, 0.1, 2.77) == pytest.approx(expected, abs=1e-5)
    # A window has the decision at its start, and not the one at its end.
    assert log_likelihood(timeline, 1, 2) == pytest.approx(np.log(chance * large) - rate, abs=1e-5)


def test_the_likelihood_on_a_grid_is_the_discrete_one_on_unmeasured_days_too(training_data):
    doses = [(1, "pill", 1), (2, "pill", 1), (4, "pill", 1)]
    data = training_data(ward(readings(0, 4, 8) + doses, pill="bolus"))
    process, timeline = untrained(treatments, data)
    assert process.grid == Grid(0.25)  # The model's unit is the four days between readings.
    rate, odds = process.average[0, :2].exp().tolist()
    daily, at_visit = 1 - np.exp(-rate / 4), odds / (1 + odds)
    expected = np.log(daily * at_visit * (1 - daily) ** 4)  # Days 2 and 4, and not 3, 5, 6 or 7.
    assert log_likelihood(timeline, 1.5 / 4, 2) == pytest.approx(expected, abs=1e-5)


def test_continuous_doses_get_bins_of_equal_chance(training_data):
    data = training_data(cdeite.datasets.feedback(200).cohort)
    shares = Process.of(treatments, data.layout, data.select(data.sample)).average[0, 2:].exp()
    np.testing.assert_allclose(shares[shares > 0], np.full(12, 1 / 12), atol=0.002)


def test_measurements_are_timed_without_their_own_values(training_data):
    data = training_data(FEEDBACK.cohort)
    process, timeline = untrained(measurements, data)
    assert process.average[0, 0].exp() / data.layout.scaling.time_scale == pytest.approx(2, rel=0.1)
    torch.testing.assert_close(timeline.likelihood.log_intensity.unique().float(), process.average[0, :1])


def test_learned_weights_track_the_true_ones(training_data):
    simulation, head = cdeite.datasets.feedback(300), heads.TreatmentWeights()
    data = training_data(simulation.cohort, epochs=8)
    _, batch, module = one_batch(data, head)
    subject, start, stop = (part.numpy() for part in batch.spans)
    unit, learned = data.layout.scaling.time_scale, head.log_weight(module, batch)
    true = simulation.log_weight(subject, start * unit - 1e-7, stop * unit - 1e-7)
    assert np.corrcoef(learned, true)[0, 1] > 0.8
    assert learned.exp().mean() == pytest.approx(1, abs=0.1)


def test_windows_hold_the_doses_and_outcomes_after_their_decision(training_data):
    data = training_data(FEEDBACK.cohort)
    _, batch = one_batch(data)
    windows, cohort, scaling = batch.windows, data.cohort, data.layout.scaling
    doses = torch.zeros(len(windows.control)).index_add(0, windows.control.lane, windows.control.moves.dense(2)[:, 1])
    for index, (lane, origin) in enumerate(zip(windows.record, windows.control.start.tolist(), strict=True)):
        since = np.where(cohort.owner == batch.subjects[lane], cohort.time / scaling.time_scale - origin, np.inf)
        outcomes = cohort.value[(cohort.variable == 0) & (since > 0) & (since <= data.horizon)]
        given = cohort.value[(cohort.variable == 2) & (since >= 0) & (since <= data.horizon)]
        np.testing.assert_allclose(windows.value[windows.window == index], scaling.scales[0].apply(outcomes), 1e-5)
        assert doses[index] == pytest.approx(scaling.scales[2].apply(given).sum(), rel=1e-5)


def test_the_balancing_penalty_trains_the_encoder_to_hide_and_leaves_the_propensities_alone(training_data):
    head = heads.Balancing(strength=2)
    network, batch, process = one_batch(training_data(FEEDBACK.cohort), head)
    torch.nn.init.normal_(process.last, std=0.1)
    instants, states = Instants(batch.control), standardise(batch.knots.detach())
    logits, shares = process.propensities(instants, states)
    told = shares @ information(batch.knots[instants.decision], logits.detach())
    loss, encoder = head.loss(process, batch), network.encoder.jump.first
    hiding, telling = (torch.autograd.grad(one, encoder, retain_graph=True)[0].flatten() for one in (loss, told))
    assert torch.cosine_similarity(hiding, telling, 0) > 0.9
    fit = process(instants, states).loss.mean()
    torch.testing.assert_close(*(torch.autograd.grad(one, process.last)[0] for one in (loss, fit)))


def test_a_state_cannot_hide_a_target_by_making_it_small():
    noise, target, other = torch.randn(3, 2000, 1, generator=torch.Generator().manual_seed(0))
    told = information(1e-2 * torch.cat([noise, noise + 0.1 * target], 1), torch.cat([target, other], 1))
    assert told[0] > 3
    assert told[1] < 0.01


def test_default_balancing_closes_a_third_of_a_fresh_probes_gap_to_chance():
    train, test = (cdeite.datasets.feedback(subjects, seed=subjects) for subjects in (150, 3000))
    doses = test.events[test.events["variable"].isin(test.cohort.names("treatment"))].query("8 <= time < 9")
    treated, gaps = np.isin(test.cohort.subjects, doses["subject"]), []
    for model in (
        cdeite.Estimator(encoder=cdeite.encoders.PathCDE(), horizon=2, networks=2, epochs=2),
        cdeite.TECDE(horizon=2, networks=2, epochs=14),
    ):
        states = model.fit(train.cohort).states(test.cohort, at=8).values
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        gaps.append(cross_val_score(probe, states, treated, cv=3, scoring="roc_auc").mean() - 0.5)
    assert gaps[0] > 0.1
    assert gaps[1] < 2 / 3 * gaps[0], gaps


def test_the_multitask_loss_trains_the_intensity_alone(training_data):
    head = heads.IntensityWeights(multitask=True)
    network, batch, module = one_batch(training_data(FEEDBACK.cohort), head)
    head.loss(module, batch).backward()
    assert module.last.grad.abs().max() > 0
    assert all(parameter.grad is None for parameter in network.parameters())


def test_the_divergence_is_that_of_the_decoders_drift_from_its_prior(training_data):
    network, batch, _ = one_batch(training_data(FEEDBACK.cohort), heads.Epistemic())
    control = batch.windows.control
    z = torch.cat([batch.windows.initial, batch.windows.states])[control.previous]
    matrix, rate, noise = network.field(z)
    torch.testing.assert_close(noise, torch.full_like(noise, 0.03))
    cost = ((matrix[..., 0] - rate * z + 0.1 * z) / noise).square().sum(1) / 2 * control.durations.float()
    torch.testing.assert_close(batch.divergence, cost.sum() / len(batch.targets.value), rtol=1e-3, atol=0)


def test_trimming_keeps_the_narrowest_intervals_in_order():
    width = xr.DataArray([[3.0], [2.0], [np.nan], [1.0]], {"subject": list("abcd"), "outcome": ["y"]})
    effect = xr.Dataset({"mean": 0 * width, "lower": -width, "upper": width})
    assert cdeite.trim(effect)["subject"].values.tolist() == ["b", "d"]
    assert cdeite.trim(effect, keep=0.75)["subject"].values.tolist() == ["a", "b", "d"]
    with pytest.raises(cdeite.DataError, match="keep=50"):
        cdeite.trim(effect, keep=50)


@dataclass
class KnownPropensity(heads.TreatmentWeights):
    def prepare(self, data):
        self.propensity = torch.where(torch.arange(len(data.cohort)) % 3 == 0, 0.001, 0.5)

    def log_weight(self, module, batch):
        return -self.propensity[batch.spans[0]].log()


def test_raw_and_clipped_weights_are_reported_and_never_saved(tmp_path):
    model = cdeite.Estimator(heads=[KnownPropensity(truncate=0, floor=0.01)], **TINY).fit(FEEDBACK.cohort)
    table = model.weights_
    rare = (table["subject"] % 3 == 0).to_numpy()
    clipped = np.where(rare, 100, 2)
    np.testing.assert_allclose(table["raw"], np.where(rare, 1000, 2), rtol=1e-5)
    np.testing.assert_allclose(table["clipped"], clipped, rtol=1e-5)
    assert 0 < table.attrs["share_clipped"] == rare.mean()
    assert table.attrs["effective_sample_size"] == pytest.approx(clipped.sum() ** 2 / (clipped**2).sum(), rel=1e-5)
    model.save(tmp_path / "model.cdeite")
    with safe_open(tmp_path / "model.cdeite", "pt") as file:
        names = file.keys()
        assert not any(len(table) in file.get_tensor(name).shape for name in names)
    with pytest.raises(cdeite.DataError, match="no weights"):
        _ = cdeite.load(tmp_path / "model.cdeite").weights_


@pytest.mark.parametrize("solver", [Solver("euler", backend="torch"), Solver("euler", backend="torchcde")])
def test_weights_multiply_on_any_solver(solver):
    cohort = cdeite.datasets.tumour(10, days=5, sampling="random").cohort
    chosen = [heads.TreatmentWeights(), heads.IntensityWeights(), heads.Balancing()]
    table = cdeite.Estimator(heads=chosen, solver=solver, **TINY).fit(cohort).weights_
    assert table[["TreatmentWeights", "IntensityWeights"]].std().min() > 0
    np.testing.assert_allclose(table["raw"], table["TreatmentWeights"] * table["IntensityWeights"], rtol=1e-5)


def test_a_head_of_ones_own_shapes_the_fit_and_is_not_needed_to_reload_it(tmp_path):
    class SmallStates(heads.Head):
        def __init__(self, weight=10):  # A file cannot rebuild it, since it is no dataclass.
            self.weight = weight

        def loss(self, module, batch):
            return self.weight * batch.states.square().mean()

    cohort = FEEDBACK.cohort
    plain, model = (cdeite.Estimator(heads=own, **TINY).fit(cohort) for own in ([], [SmallStates()]))
    assert (model.states(cohort) ** 2).mean() < (plain.states(cohort) ** 2).mean() / 2
    model.save(tmp_path / "model.cdeite")
    loaded = cdeite.load(tmp_path / "model.cdeite")
    xr.testing.assert_identical(loaded.predict(cohort, after=1), model.predict(cohort, after=1))
    with pytest.raises(cdeite.DataError, match="SmallStates"):
        loaded.fit(cohort)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: heads.TreatmentWeights(stabilized=False), "Did you mean 'stabilised'"),
        (lambda: heads.TreatmentWeights(truncate=99), "truncate=99 must be .* from 0 to 0.5"),
        (lambda: heads.Balancing(strength=-1), "strength=-1 must be .* at least 0"),
        (lambda: cdeite.baselines.GRU(1, heads=heads.Epistemic()), "Give instances"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(cdeite.DataError, match=message):
        build()
