"""Outcomes that are counts, scores, mostly zero or bounded, from the table to the answers."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cdeite
from cdeite import Aim, Plan
from cdeite.likelihoods import NegativeBinomial, Ordinal
from cdeite.likelihoods.choice import choose
from cdeite.likelihoods.readings import draw_readings
from irregular_data.bounds import evident_bounds
from irregular_data.variables import Variable

OUTCOMES = ["bleed", "fits", "pain", "spo2"]
READ = {"outcomes": OUTCOMES, "treatments": {"drug": "rate"}, "time_unit": "day", "bounds": {"fits": (0, 60)}}
PLANS = {"on": Plan().rate("drug", 1), "off": Plan.stop()}
QUICK = {"epochs": 1, "networks": 2, "linear": False}


def diary(size=300, days=10):
    """A random drug triples the next day's chance of a bleed, halves the fits and eases the pain."""
    random, shape = np.random.default_rng(0), (size, days)
    drug = random.integers(2, size=shape)
    acting = np.pad(drug[:, :-1], [(0, 0), (1, 0)])
    columns = {
        "bleed": (random.random(shape) < 0.06 * 3**acting) * random.gamma(4, 25, shape),
        "fits": random.poisson(3 / 2**acting),
        "pain": random.binomial(3, 0.6 - 0.3 * acting),
        "spo2": random.normal(98.5 + acting, 2).clip(max=100).round(),
    }
    columns["bleed"][-1, -1] = 999_999  # An error of charting.
    subject, time = np.indices(shape)
    columns |= {"subject": subject, "time": time, "drug": drug}
    return pd.DataFrame({name: column.ravel() for name, column in columns.items()})


@pytest.fixture(scope="module")
def cohort():
    return cdeite.read_visits(diary(), **READ)


@pytest.fixture(scope="module")
def model(cohort):
    return cdeite.GCDE(2, **QUICK).fit(cohort)


@pytest.fixture(scope="module")
def forecast(model, cohort):
    return model.predict(cohort.subset(range(20)), at=5, after=1, plans=PLANS).squeeze("after")


def test_each_outcome_gets_its_likelihood_and_its_known_effect(model, forecast):
    names = {name: type(one).__name__ for name, one in model.likelihoods_.items()}
    assert names == {"bleed": "Hurdle", "fits": "NegativeBinomial", "pain": "Ordinal"}
    on, off = forecast["mean"].mean("subject").values[:, :3]
    np.testing.assert_allclose(on - off, [12, -1.5, -0.9], rtol=0.2)


def test_no_answer_holds_an_impossible_value(forecast):
    values = forecast[["lower", "upper", "mean", "mean_lower", "mean_upper"]].to_array()
    assert (values >= 0).all()
    assert values.sel(outcome="spo2").max() == 100
    assert (values.sel(outcome="pain") <= 3).all()
    assert (values[:2].sel(outcome=["fits", "pain"]) % 1 == 0).all()


def test_a_rule_never_sees_a_reading_past_a_bound(model, cohort):
    rule = Plan.stop().rule("drug", "spo2 > 100", 1)
    assert model.predict(cohort.subset([0]), at=5, after=2, plans=rule)["dose"].item() == 0


def test_simulated_readings_pile_up_at_a_bound_and_keep_their_mean(model):
    layout, noise = model.fitted.ensemble.layout, stats.norm.ppf((np.arange(2000) + 0.5) / 2000)[:, None]
    scale, ones = layout.scaling.scales[3], np.ones((2000, 4))
    drawn = draw_readings(layout, ones * scale.apply(np.array(99.0)), ones, ones * noise)[:, 3]
    assert scale.invert(drawn).max() == pytest.approx(100)
    assert scale.invert(drawn).mean() == pytest.approx(99, abs=0.03)


def test_a_range_is_scored_by_the_outcomes_own_distribution(model, cohort):
    def ranked(*aim):
        return cdeite.rank(model, cohort.subset(range(4)), PLANS, aim=Aim.within(*aim), at=5, after=1)

    ranking = ranked("fits", 0, 1)
    np.testing.assert_allclose(ranking["score"].mean("subject"), stats.poisson.cdf(1, [1.5, 3]), atol=0.05)
    assert ((ranking["lower"] < ranking["score"]) & (ranking["score"] < ranking["upper"])).all()
    np.testing.assert_allclose(ranked("spo2", 50, 100)["score"], 1)


def test_a_saved_model_streams_values_that_training_lacked_but_none_past_declared_bounds(model, cohort, tmp_path):
    model.save(tmp_path / "model")
    live = cdeite.load(tmp_path / "model").stream(cohort.subset([]))
    rows = [(1, 0, "bleed", -1), (1, 0, "fits", 2.5), (1, 0, "pain", 4), (1, 0, "spo2", 101)]
    live.update(rows)
    record = cdeite.read_events(pd.DataFrame(rows, columns=["subject", "time", "variable", "value"]), **READ)
    streamed, direct = live.predict(after=1), model.predict(record, after=1)
    for name in ("mean", "upper"):
        np.testing.assert_allclose(streamed[name], direct[name], rtol=1e-4, equal_nan=False)
    with pytest.raises(cdeite.DataError, match="'fits' is 61, outside its bounds of 0 to 60"):
        live.update((1, 1, "fits", 61))


def test_a_users_likelihood_is_not_held_to_inferred_bounds():
    cohort = cdeite.read_visits(
        diary(30, 5)[["subject", "time", "drug", "pain"]], **READ | {"outcomes": "pain", "bounds": {}}
    )
    model = cdeite.GCDE(2, likelihoods={"pain": cdeite.likelihoods.NegativeBinomial()}, **QUICK).fit(cohort)
    assert model.predict(cohort.subset([0]), at=2, after=1, level=0.99)["upper"].item() > 3


def test_a_cohort_keeps_its_kinds_and_bounds(tmp_path):
    outcomes, bounds = {"fits": "count", "pain": "ordinal"}, {"pain": (0, 3), "SpO2": (None, 100)}
    cohort = cdeite.read_visits(diary(3), **READ | {"outcomes": outcomes, "bounds": bounds})
    assert [one.bounds for one in cohort.variables] == [None, (0, 3), None, (-np.inf, 100), None]
    cohort.save(tmp_path / "cohort")
    assert cdeite.load_cohort(tmp_path / "cohort").variables == cohort.variables
    assert cdeite.read_xarray(cohort.to_xarray()).variables == cohort.variables


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"spo2": (0, 99)}}, r"subject 0.*'spo2' is 100, outside its bounds of 0 to 99"),
        ({"bounds": {"spo2": (100, 0)}}, "Give a low and a higher one"),
        ({"bounds": {"spo2": 100}}, "Give a low and a higher one"),
        ({"bounds": (0, 100)}, "must be a mapping"),
        ({"bounds": {"bleeds": (0, None)}}, "Did you mean 'bleed'"),
        ({"bounds": {"drug": (0, 1)}}, "only for measured numbers"),
        ({"outcomes": {"bleed": "count"}}, "is declared 'count'"),
    ],
)
def test_bad_bounds_and_values_are_named(options, message):
    with pytest.raises(cdeite.DataError, match=message):
        cdeite.read_visits(diary(3), **READ | options)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda noise: (97 + 2 * noise).round().clip(max=100), (-np.inf, 100)),
        (lambda noise: np.append((97 + 2 * noise[1:]).round().clip(max=100), 998), (-np.inf, 100)),
        (lambda noise: noise.clip(-1, 1.5), (-1, 1.5)),
        (lambda noise: np.exp(noise), (0, np.inf)),
        (lambda noise: (37 + noise).round(), (-np.inf, np.inf)),
        (lambda noise: noise - noise.min(), (-np.inf, np.inf)),  # It only happens never to be negative.
        (lambda noise: (9 + noise) * (np.arange(2000) % 10 > 0), (-np.inf, np.inf)),  # A change from baseline.
        (lambda noise: np.where(np.arange(2000) < 40, 9, noise), (-np.inf, np.inf)),  # Four persons' value.
    ],
)
def test_only_an_evident_bound_is_inferred(change, expected):
    values = change(np.random.default_rng(0).normal(size=2000))
    assert evident_bounds(values, np.arange(2000) // 10, np.arange(200)) == expected


def trial(static, size=1500):
    """The sick die three times as fast, and more of them get a drug that halves the hazard."""
    random = np.random.default_rng(0)
    sick = random.integers(2, size=size)
    drug = 1.0 * (random.random(size) < 0.25 + 0.5 * sick)
    death = random.exponential(2**drug / (0.05 * 3**sick))
    ends = pd.DataFrame({"subject": range(size), "stop": death.clip(max=8), "reason": np.where(death < 8, "death", "")})
    visits = pd.DataFrame({"subject": range(size), "time": 0, "sick": sick, "drug": drug})
    return cdeite.read_visits(visits, **READ | {"outcomes": [], "bounds": None}, static=static, follow_up=ends)


@pytest.mark.parametrize("static", [[], ["sick"]])
def test_events_need_no_measured_outcome(static, tmp_path):
    cdeite.GCDE(5, epochs=1, networks=2).fit(cohort := trial(static)).save(tmp_path / "model")
    model, few = cdeite.load(tmp_path / "model"), cohort.subset(range(10))
    effect = model.survival_effect(few, PLANS["on"], versus=PLANS["off"], at=0, after=5)
    risk = 5 * 0.05 * 3 ** few.to_xarray()["sick"].values.ravel()
    assert effect["incidence"].mean() == pytest.approx((np.exp(-risk) - np.exp(-risk / 2)).mean(), abs=0.04)
    assert not effect["flagged"].any()
    with pytest.raises(cdeite.DataError, match="no measured outcome to forecast, only the events"):
        model.predict(few, at=0, after=5)


def test_a_risk_may_be_high_at_both_ends_of_a_static_feature_and_its_contrasts_are_possible():
    random, subject = np.random.default_rng(0), np.arange(800)
    size = random.normal(size=800)
    death = random.exponential(1 / (0.05 * np.exp(abs(size))))
    rows = pd.DataFrame({"subject": subject, "time": 0, "size": size, "drug": subject % 2})
    ends = pd.DataFrame({"subject": subject, "stop": death.clip(max=6), "reason": np.where(death < 6, "death", None)})
    read = {"treatments": {"drug": "rate"}, "static": ["size"], "time_unit": "year"}
    model = cdeite.GCDE(5, **QUICK).fit(cdeite.read_visits(rows, outcomes=[], follow_up=ends, **read))
    assert model.checks_[["check", "passed"]].values.tolist() == [["natural course", True]]
    new = cdeite.read_visits(rows[:4].assign(size=[-1.5, 0, 1.5, 2]), outcomes=[], **read)
    risk = model.survival(new, at=0, after=5, plans=Plan.stop())["incidence"].values.ravel()
    np.testing.assert_allclose(risk, 1 - np.exp(-0.25 * np.exp([1.5, 0, 1.5, 2])), atol=0.1)
    far = model.survival_effect(new, Plan().rate("drug", 50), versus=Plan.stop(), at=0, after=5, level=1 - 1e-9)
    assert (far["incidence_lower"].min(), far["event_free_time_upper"].max()) == (-1, 5)


@pytest.mark.parametrize(("spread", "family"), [(1, Ordinal), (None, NegativeBinomial)])
def test_a_score_whose_top_is_rare_is_told_from_a_count_by_its_steadiness(spread, family):
    random, person = np.random.default_rng(0), np.arange(5000) // 10
    usual = random.normal(3.5, 1.5, 500)[person].clip(0.5)
    values = random.normal(usual, spread).round().clip(0, 10) if spread else random.poisson(usual)
    assert type(choose(Variable("pain", "outcome", "auto"), values.astype(float), person)) is family


def test_a_fit_needs_an_outcome_or_an_event():
    with pytest.raises(cdeite.DataError, match="no outcome, and this fit no event"):
        cdeite.GCDE(5, events=[]).fit(trial([], size=30))
