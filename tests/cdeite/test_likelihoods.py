"""Likelihoods against SciPy's, and the regression that fits any of them."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit

import cdeite
from cdeite import Plan
from cdeite.likelihoods import Bernoulli, Hazard, Hurdle, Likelihood, NegativeBinomial, Ordinal
from cdeite.likelihoods.choice import choose
from cdeite.likelihoods.gaussian import Gaussian, LogNormal
from cdeite.likelihoods.mixtures import LEVELS, mixture_quantiles
from cdeite.training.laplace import regress
from irregular_data.scaling import Scale
from irregular_data.variables import Variable

STANDARD = Gaussian(Scale())


class Poisson(Likelihood):
    bounds = (0, np.inf)

    def log_prob(self, parameters, value):
        return torch.distributions.Poisson(parameters[..., 0].exp()).log_prob(value)

    def mean(self, parameters):
        return np.exp(parameters[..., 0])

    def quantile(self, parameters, level):
        return stats.poisson.ppf(level, self.mean(parameters))


@pytest.mark.parametrize(
    ("likelihood", "parameters", "truth"),
    [
        (Gaussian(Scale(70, 10)), [0.5, -1], stats.norm(75, 10 / np.e)),
        (LogNormal(Scale(1, 0.5, 0, 1e-9, 1e9)), [2, 0], stats.lognorm(0.5, scale=np.exp(2))),
        (Bernoulli(), [np.log(1 / 3)], stats.bernoulli(0.25)),
        (NegativeBinomial(), np.log([3, 2]), stats.nbinom(2, 2 / 5)),
        (NegativeBinomial(), np.log([90, 2]), stats.nbinom(2, 2 / 92)),
        (
            Ordinal([1, 2, 5, 6]),
            [0.5, np.log(2), 0],
            stats.rv_discrete(values=([1, 2, 5, 6], np.diff(expit([-np.inf, -2.5, -0.5, 0.5, np.inf]))))(),
        ),
        (Hazard(), [np.log(0.2)], stats.expon(scale=5)),
    ],
)
def test_a_likelihood_is_the_distribution_that_it_names(likelihood, parameters, truth):
    levels, parameters = np.array([0.05, 0.6, 0.9]), np.tile(np.array(parameters, float), (3, 1))
    values = likelihood.sample(parameters, levels)
    np.testing.assert_allclose(values, truth.ppf(levels))
    np.testing.assert_allclose(likelihood.mean(parameters), truth.mean())
    recorded = np.column_stack([values, np.ones(3)]) if isinstance(likelihood, Hazard) else values
    log_prob = likelihood.log_prob(torch.tensor(parameters), torch.tensor(recorded))
    np.testing.assert_allclose(log_prob, getattr(truth, "logpdf" if hasattr(truth, "pdf") else "logpmf")(values))


def test_a_hurdle_is_zero_or_a_gamma():
    parameters, positive = np.tile(np.log([1 / 3, 8, 2]), (3, 1)), stats.gamma(2, scale=4)
    values = Hurdle().quantile(parameters, np.array([0.7, 0.8, 0.95]))
    np.testing.assert_allclose(values, [0, *positive.ppf([0.2, 0.8])])
    density = Hurdle().log_prob(torch.tensor(parameters), torch.tensor(values)).exp()
    np.testing.assert_allclose(density, [0.75, *positive.pdf(values[1:]) / 4])


@pytest.mark.parametrize("likelihood", [NegativeBinomial(), Hurdle(), Ordinal([0, 1, 2])])
def test_a_failed_course_gives_no_value(likelihood):
    assert np.isnan(likelihood.sample(np.full((2, likelihood.size), np.nan), np.array([0.1, 0.9]))).all()


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_hurdles_mean_is_right_in_any_unit_though_its_positive_part_is_no_gamma(unit):
    random, dose = np.random.default_rng(0), np.arange(8000) % 2
    values = unit * (random.random(8000) < 0.1 + 0.1 * dose) * random.lognormal(dose, 1)
    mode = regress(torch.tensor(np.column_stack([np.ones(8000), dose])), torch.tensor(values), Hurdle(), random)[:, 0]
    np.testing.assert_allclose(Hurdle().mean(mode.cumsum(0).numpy()), values.reshape(-1, 2).mean(0), rtol=0.04)


def test_the_regression_recovers_a_scores_slope_and_its_shared_cuts():
    random, truth, score = np.random.default_rng(0), np.array([[0.5, 0.7, -0.5], [1.5, 0, 0]]), Ordinal(range(4))
    table = np.column_stack([np.ones(4000), random.normal(size=4000)])
    values = score.sample(table @ truth, random.random(4000))
    fitted = regress(torch.tensor(table), torch.tensor(values), score, random)
    np.testing.assert_allclose(fitted[:, 0], truth, atol=0.1)
    assert (fitted[1, :, 1:] == 0).all()


@pytest.mark.parametrize(
    ("kind", "draw", "expected"),
    [
        ("auto", lambda random, n: random.random(n) < 0.02, Bernoulli),
        ("auto", lambda random, n: random.integers(-5, 5, n), Ordinal),
        ("auto", lambda random, n: random.normal(13, 4, n).clip(3, 15).round(), Ordinal),  # A coma scale.
        ("auto", lambda random, n: random.binomial(4, 0.5, n), Ordinal),
        ("auto", lambda random, n: random.poisson(1.5, n), NegativeBinomial),
        ("auto", lambda random, n: random.negative_binomial(1, 0.15, n), NegativeBinomial),
        ("auto", lambda random, n: (random.random(n) < 0.12) * random.lognormal(size=n), Hurdle),
        ("auto", lambda random, n: (random.random(n) < 0.5) * random.integers(50, 900, n), Hurdle),
        ("auto", lambda random, n: random.normal(75, 9, n).round(), type(None)),  # A pressure.
        ("auto", lambda random, n: random.normal(17, 3, n).round(), type(None)),  # A rate of breathing.
        ("auto", lambda random, n: random.normal(98, 2.5, n).clip(max=100).round(), type(None)),  # A saturation.
        ("auto", lambda random, n: random.normal(80, 60, n).clip(min=0).round(), type(None)),  # Urine.
        ("auto", lambda random, n: random.integers(2, 11, n) / 10, type(None)),  # A share of oxygen.
        ("auto", lambda random, n: np.zeros(n), type(None)),
        ("continuous", lambda random, n: random.poisson(1.5, n), type(None)),
        ("positive", lambda random, n: random.random(n) < 0.5, type(None)),
        ("count", lambda random, n: random.poisson(70, n), NegativeBinomial),
        ("ordinal", lambda random, n: random.integers(20, 50, n), Ordinal),
    ],
)
def test_the_likelihood_is_found_from_the_kind_or_the_values(kind, draw, expected):
    values = 1.0 * draw(np.random.default_rng(0), 2000)
    assert type(choose(Variable("y", "outcome", kind), values, np.arange(2000) // 10)) is expected


def test_a_score_holds_no_level_that_only_a_few_persons_have():
    outcome, values = Variable("y", "outcome", "ordinal"), np.append(np.full(40, 7.0), np.arange(200) % 3)
    assert choose(outcome, values, np.arange(240) // 10) == Ordinal([0, 1, 2])
    with pytest.raises(cdeite.DataError, match="0 of its values are shared by 5"):
        choose(outcome, values, np.arange(240) // 60)


def test_a_mixtures_quantiles_follow_its_weights():
    centres, weights = np.tile([-2.0, 3.0], 16), np.tile([0.2, 0.8], 16) / 16
    found = mixture_quantiles(STANDARD, np.column_stack([centres, np.zeros(32)])[:, None], weights[:, None])[0]
    np.testing.assert_allclose(0.2 * stats.norm.cdf(found + 2) + 0.8 * stats.norm.cdf(found - 3), LEVELS, atol=0.005)


def test_the_regression_recovers_a_mean_and_a_scale_that_both_vary():
    random, truth = np.random.default_rng(0), np.array([[3, -0.5], [0.7, 0], [0, 0.4]])
    table = np.column_stack([np.ones(4000), random.normal(size=(4000, 2))])
    values = STANDARD.sample(table @ truth, random.random(4000))
    mode, *draws = regress(torch.tensor(table), torch.tensor(values), STANDARD, random).unbind(1)
    np.testing.assert_allclose(mode, truth, atol=0.04)
    # A log scale's standard error is 1 / sqrt(2 n).
    assert torch.stack(draws)[..., 1].std(0).mean() == pytest.approx(8000**-0.5, rel=0.4)


def diary(counts_of):
    """A drug that is given after a bad week cuts the next week's rate to a third."""
    random, rows, count = np.random.default_rng(0), [], np.zeros(300)
    frailty, drug = np.exp(random.normal(0, 0.5, 300)), np.zeros(300)
    for week in range(8):
        count = counts_of(random.poisson(1.5 * frailty / 3**drug))
        drug = 1.0 * (random.random(300) < np.where(count > 1, 0.8, 0.2))
        rows.append(pd.DataFrame({"subject": range(300), "time": week, "fits": count, "drug": drug}))
    return cdeite.read_visits(pd.concat(rows), outcomes=["fits"], treatments={"drug": "rate"}, time_unit="week")


def test_a_users_likelihood_gives_whole_numbers_and_the_known_effect():
    model = cdeite.GCDE(2, likelihoods={"fits": Poisson()}, epochs=5, networks=2).fit(cohort := diary(np.asarray))
    plans = {"on": Plan().rate("drug", 1), "off": Plan.stop()}
    forecast = model.predict(cohort.subset(range(40)), at=4, after=1, plans=plans)
    on, off = forecast["mean"].mean("subject").values.ravel()
    assert on / off == pytest.approx(1 / 3, abs=0.07)
    assert (forecast[["lower", "upper"]].to_array() % 1 == 0).all()
    assert ((forecast["mean_lower"] > 0) & (forecast["lower"] >= 0) & (forecast["upper"] > forecast["mean"])).all()


@pytest.mark.parametrize("likelihood", [Poisson(), Bernoulli()])
def test_a_value_that_a_likelihood_cannot_take_is_named(likelihood):
    with pytest.raises(cdeite.DataError, match=r"'fits' is -1\.5 for subject 0"):
        cdeite.GCDE(2, likelihoods={"fits": likelihood}).fit(diary(lambda counts: np.r_[-1.5, counts[1:] > 0]))


def test_a_value_that_a_likelihood_cannot_take_is_refused_in_a_history_but_not_after_it():
    model = cdeite.GCDE(2, likelihoods={"fits": Poisson()}, epochs=1, networks=2, linear=False).fit(diary(np.asarray))
    rows = pd.DataFrame({"subject": 7, "time": [0, 1], "fits": [2, -1], "drug": 0})
    record = cdeite.read_visits(rows, outcomes=["fits"], treatments={"drug": "rate"}, time_unit="week")
    assert model.predict(record, at=0.5, after=1)["mean"].notnull().all()
    with pytest.raises(cdeite.DataError, match="'fits' is -1 for subject 7"):
        model.predict(record, at=1, after=1)


class Broadcast(Poisson):
    def log_prob(self, parameters, value):
        return super().log_prob(parameters[..., None], value)


class Misread(Poisson):
    def mean(self, parameters):
        return np.exp(parameters[..., 0] + 5)


@pytest.mark.parametrize(("likelihood", "message"), [(Broadcast(), "gave the shape"), (Misread(), "`mean` agree")])
def test_a_mistake_in_a_likelihood_is_not_blamed_on_the_data(likelihood, message):
    with pytest.raises(cdeite.DataError, match=message):
        cdeite.GCDE(2, likelihoods={"fits": likelihood}, epochs=1, networks=2, linear=False).fit(diary(np.asarray))


@pytest.mark.parametrize("unit", [1, 30, 1000])
def test_a_location_in_the_users_units_is_not_shrunk_to_its_mean(unit):
    random = np.random.default_rng(0)
    table = np.column_stack([np.ones(500), random.normal(size=(500, 5))])
    values = unit * (5 + table[:, 1] + 0.5 * random.normal(size=500))
    mode = regress(torch.tensor(table), torch.tensor(values), STANDARD, random)[:, 0, 0]
    np.testing.assert_allclose(mode / unit, [5, 1, 0, 0, 0, 0], atol=0.07)


def test_an_interval_near_a_bound_does_not_span_the_range():
    lower, upper = Bernoulli().around(np.array([0.997]), np.array([0.03]))
    assert 0.9 < lower < 0.97
    assert 0.997 < upper <= 1
