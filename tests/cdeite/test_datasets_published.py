"""The published simulators, against their equations."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import expit

from cdeite import datasets
from irregular_data.plan import Plan


def table(simulation, variable):
    return simulation.events.query("variable == @variable").pivot(index="subject", columns="time", values="value")


@pytest.mark.parametrize(
    ("simulator", "options", "at"),
    [
        (datasets.tumour, {}, 3.5),
        (datasets.tumour, {"trial": True}, 30),
        (datasets.pendulum, {}, 10),
        (datasets.cardiovascular, {}, 15),
        (datasets.dexamethasone, {}, 0.25),
    ],
)
def test_the_factual_plan_reproduces_the_factual_course(simulator, options, at):
    simulation = simulator(20, **options)
    course = table(simulation, simulation.cohort.variables[0].name).loc[:, at:].astype(float)
    draw = simulation.predict(at=at, after=course.columns - at, plans={"given": Plan.observed()})["draw"].squeeze()
    np.testing.assert_allclose(course.where(course.isna(), draw.values), course, rtol=1e-5, atol=1e-6)


def test_a_day_of_tumour_growth_follows_the_formula():
    simulation = datasets.tumour(50)
    _, volume, growth, chemo_kill, radio_kill = simulation.oracle.tumours
    change = growth * np.log(14137.167 / volume) - 5 * chemo_kill - 2 * radio_kill - 0.4 * radio_kill
    for plan in (simulation.plans["both"], Plan().bolus("chemo", 5, at=0.5).bolus("radio", 2, at=0.9)):
        mean = simulation.predict(at=0, after=[0.95, 1, 1.5], plans={"both": plan})["mean"].squeeze()
        tomorrow = np.maximum(volume * (1 + change), 0)
        np.testing.assert_allclose(mean, np.c_[volume, tomorrow, tomorrow], rtol=1e-6)


@pytest.mark.parametrize(("sampling", "recorded_only"), [("regular", False), ("random", True)])
def test_the_tumour_policy_reads_the_mean_of_recent_diameters(sampling, recorded_only):
    simulation = datasets.tumour(40, confounding=6, sampling=sampling, recorded_only=recorded_only)
    rows = simulation.propensity.query("variable == 'radio' and stop == 20")
    diameters = np.cbrt(6 / np.pi * table(simulation, "volume").loc[rows["subject"], 5:20].astype(float))
    np.testing.assert_allclose(rows["probability"], expit(6 * (diameters.mean(axis=1) - 6.5) / 13))


def test_the_trial_gives_one_of_two_schedules_by_a_fair_coin():
    simulation = datasets.tumour(30, trial=True)
    doses = simulation.events.query("variable in ['chemo', 'radio']").sort_values(["variable", "time"])
    assert set(doses.groupby("subject")["time"].agg(tuple)) == {
        (27, 34, 41, 48, 55, 62, 69, 76, 83, 90),
        (27, 41, 55, 69, 83) * 2,
    }
    np.testing.assert_allclose(simulation.log_likelihood(np.arange(30), 0, 120), np.log(0.5))


def test_informative_sampling_follows_the_diameter():
    simulation = datasets.tumour(30, trial=True, sampling="informative", slope=16, scarcity=2)
    volumes = simulation.predict(at=0, after=np.arange(5, 21), plans={"none": Plan()})["draw"].squeeze().values
    expected = expit(16 * (np.cbrt(6 / np.pi * volumes).mean(axis=1) - 6.5) / 13) / 2
    np.testing.assert_allclose(simulation.intensity_at(np.arange(30), 20), expected)


def test_the_untreated_pendulum_is_a_cosine():
    simulation = datasets.pendulum(20, irregular=True)
    (angle, _), (length,) = simulation.oracle.start, simulation.oracle.parameters
    history = simulation.events.query("time < 10")
    subject = history["subject"]
    expected = angle[subject] * np.cos(np.sqrt(9.81 / length[subject]) * history["time"])
    np.testing.assert_allclose(history["value"], expected, atol=1e-6)


def test_the_circulation_holds_all_the_fluid_that_is_given():
    simulation = datasets.cardiovascular(20)
    venous, arterial = table(simulation, "venous"), table(simulation, "arterial")
    gained = simulation.oracle.parameters[0] * (venous[25] - venous[0]) + 4 * (arterial[25] - arterial[0])
    w = (arterial[0] - 75) / 10 + 0.5
    infused = 5 * 0.02 * (5 - w) ** 4 * np.cos(5 * w - 0.2) ** 2 * 7.468241  # The integral of the pulse.
    np.testing.assert_allclose(gained, infused * venous.index.isin(table(simulation, "fluid").index), atol=1e-4)


def test_dexamethasone_matches_a_stiff_solver_on_the_plain_equations():
    simulation = datasets.dexamethasone(4)
    mean = simulation.predict(at=0.5, after=0.3)["mean"].sel(plan="treat").squeeze()

    def slope(time, z, k, dose):
        z1, z5, z2, z3, z4 = z
        dz1 = 0.2 * z4 + 0.2 * z4 * z1 - z1 + z1**2 / (1 + z1**2) - k * z1 * z2
        return [dz1, z1, z3 - z2, -z3 + 10 * dose, z4 * (4 - 0.1 * z1 - 0.1 * z5**8)]

    for start, k, answer in zip(simulation.oracle.start.T, simulation.oracle.parameters[0], mean.values, strict=True):
        state = np.r_[start[:4], np.exp(start[4])]
        for dose, span in enumerate([(0, 0.5), (0.5, 0.8)]):
            state = solve_ivp(slope, span, state, "BDF", args=(k, dose), rtol=1e-7, atol=1e-9).y[:, -1]
        assert answer == pytest.approx(state[0], rel=1e-4)


def daily(simulation, variable):
    rows = simulation.events.query("variable == @variable").astype({"value": float})
    return rows.pivot(index="subject", columns="time", values="value")


@pytest.mark.parametrize("simulator", [datasets.hidden_confounder, datasets.tumour])
def test_a_noisy_record_is_the_draw_under_the_factual_plan(simulator):
    noisy, clean = simulator(40, noise=0.01), simulator(40)
    outcome = noisy.cohort.names("outcome")[0]
    record = daily(noisy, outcome)[[4, 5, 9]].dropna()
    draw = noisy.predict(at=4, after=[0, 1, 5], plans={"factual": Plan.observed()})["draw"]
    np.testing.assert_allclose(draw.sel(subject=record.index.to_numpy()).squeeze(), record, atol=1e-9)
    assert np.nanstd(daily(noisy, outcome) - daily(clean, outcome)) == pytest.approx(0.01, rel=0.1)


def test_a_world_keeps_its_coefficients_whatever_the_seed():
    def response(**options):
        simulation = datasets.hidden_confounder(5, slope=0, **options)
        return simulation.effect(Plan().bolus("a2", 1), versus=Plan(), at=10, after=1)["mean"].values

    system = datasets.hidden_confounder(5).oracle
    np.testing.assert_allclose(
        response(seed=1), (0.6 * system.response[0, 1, 1] / 3 + 0.4 * system.response[0, 1, 3]) / 5
    )
    np.testing.assert_allclose(response(seed=1), response(seed=2))
    assert not np.allclose(response(seed=1), response(seed=1, world=1))


def test_the_hidden_factor_drives_treatment_by_its_share():
    simulation = datasets.hidden_confounder(50, slope=2)
    y, *x = (daily(simulation, name).loc[:, 6:10].sum(axis=1) for name in ("y", "x1", "x2", "x3"))
    chance = simulation.propensity.query("variable == 'a1' and stop == 10")["probability"]
    np.testing.assert_allclose(chance, 1 / (1 + np.exp(-2 * (y - 0.6 * sum(x) / 3 + 0.6 * x[0]))))


def test_one_compartment_decays_at_the_rate_of_the_treatment_in_force():
    simulation = datasets.one_compartment(30)
    (off, on), now = simulation.cohort.static.to_numpy().T, daily(simulation, "concentration")[2]
    plans = {"pulse": Plan.stop().rate("drug", 1, start=0.25, stop=0.35), "factual": Plan.observed()}
    mean = simulation.predict(at=2, after=1, plans=plans)["mean"].squeeze()
    np.testing.assert_allclose(mean.sel(plan="pulse"), now * np.exp(-0.9 * off - 0.1 * on))
    np.testing.assert_allclose(mean.sel(plan="factual"), daily(simulation, "concentration")[3])


@pytest.mark.parametrize(("level", "shift", "spread"), [("A", 0, 0), ("B", 0, 0), ("C", 0.15, 0), ("D", 0.15, 0.25)])
def test_one_compartment_levels_move_the_rates_from_the_static_features(level, shift, spread):
    simulation = datasets.one_compartment(1000, level=level)
    mean = simulation.predict(at=0, after=[0, 1])["mean"].sel(plan="treat").squeeze().values
    rate = np.log(mean[:, 0] / mean[:, 1])
    gap = rate - simulation.cohort.static["c1"]
    assert rate.min() > 0
    assert (gap.mean(), gap.std()) == pytest.approx((shift, spread), abs=0.03)
    assert (daily(simulation, "concentration")[0] - mean[:, 0]).std() == pytest.approx(0.01 * (level != "A"), abs=1e-3)
