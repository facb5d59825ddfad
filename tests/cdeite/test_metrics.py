import numpy as np
import pytest
import xarray as xr

from cdeite import metrics
from irregular_data.errors import DataError

PLANS = ["chemo now", "chemo later", "radio now", "radio later"]
OPTIONS = {"chemo": PLANS[:2], "radio": PLANS[2:]}


def result(**variables):
    coords = {"subject": ["a", "b", "c"], "plan": PLANS}
    return xr.Dataset({name: (list(coords), np.array(rows, float)) for name, rows in variables.items()}, coords)


TRUTH = result(mean=[[1, 2, 3, 4]] * 3, draw=[[0, 2, 3, 9]] * 3)
# The best plan; the best treatment at the wrong time; the wrong treatment at its best time.
PREDICTED = result(mean=[[1, 2, 3, 4], [3, 2, 3, 4], [1, 2, -1, 4]])


def test_rmse_matches_by_label_and_keeps_dimensions():
    shuffled = TRUTH.isel(subject=[2, 0, 1], plan=[3, 1, 0, 2]).transpose()
    assert metrics.rmse(PREDICTED, shuffled) == pytest.approx(np.sqrt(20 / 12))
    np.testing.assert_allclose(
        metrics.rmse(PREDICTED, shuffled, keep="subject").sel(subject=["a", "b", "c"]), [0, 1, 2]
    )
    assert metrics.normalised_rmse(PREDICTED, TRUTH, scale=50) == pytest.approx(2 * np.sqrt(20 / 12))


def test_root_pehe_is_the_error_of_a_contrast():
    effects = [r.sel(plan="radio now", drop=True) - r.sel(plan="chemo now", drop=True) for r in (PREDICTED, TRUTH)]
    assert metrics.root_pehe(*effects) == pytest.approx(np.sqrt(20 / 3))


@pytest.mark.parametrize(("sign", "best"), [(1, "lowest"), (-1, "highest")])
def test_choices_are_scored_on_the_truth(sign, best):
    def score(metric, **options):
        return metric(sign * PREDICTED, sign * TRUTH, best=best, keep="subject", **options).values.tolist()

    assert score(metrics.regret) == [0, 1, 2]
    assert score(metrics.treatment_accuracy) == score(metrics.timing_accuracy) == [1, 0, 0]
    assert score(metrics.treatment_accuracy, tolerance=1) == [1, 1, 0]
    assert score(metrics.treatment_accuracy, options=OPTIONS) == [1, 1, 0]
    assert score(metrics.timing_accuracy, options=OPTIONS) == [1, 0, 1]


def test_each_interval_is_checked_against_its_own_target():
    mean = TRUTH["mean"]
    forecast = TRUTH.assign(lower=mean - 1, upper=mean + 1, mean_lower=mean * 0 + 2.5, mean_upper=mean + 1)
    assert metrics.coverage(forecast, TRUTH) == 0.75
    assert metrics.coverage(forecast, TRUTH, of="mean") == 0.5
    assert metrics.coverage(forecast.sel(plan="radio later"), TRUTH.sel(plan="radio later")) == 0
    assert metrics.coverage(*(r.sel(plan="radio later", drop=True) for r in (forecast, TRUTH))) == 1


@pytest.mark.parametrize(
    ("metric", "options", "perfect"),
    [
        (metrics.rmse, {}, 0),
        (metrics.regret, {"best": "lowest"}, 0),
        (metrics.treatment_accuracy, {"best": "lowest"}, 1),
        (metrics.coverage, {"of": "mean"}, 1),
    ],
)
def test_a_missing_truth_is_left_out_but_a_failed_prediction_is_not(metric, options, perfect):
    whole = TRUTH.assign(mean_lower=TRUTH["mean"], mean_upper=TRUTH["mean"])
    gapped = whole.where(whole["subject"] != "b")
    assert metric(whole, gapped, **options) == perfect
    assert np.isnan(metric(gapped, whole, **options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.rmse(PREDICTED, TRUTH.drop_sel(subject="b")), r"subject \['b'\]"),
        (lambda: metrics.rmse(PREDICTED, TRUTH.isel(plan=0)), "dimensions"),
        (lambda: metrics.rmse(PREDICTED.isel(plan=0), TRUTH.isel(plan=1)), "chemo later"),
        (lambda: metrics.rmse(PREDICTED, TRUTH, keep="plans"), "Did you mean 'plan'"),
        (lambda: metrics.root_pehe(PREDICTED, TRUTH), "scores effects"),
        (lambda: metrics.regret(PREDICTED, TRUTH, best="low"), "lowest"),
        (lambda: metrics.timing_accuracy(PREDICTED, TRUTH, best="lowest", options={"a": ["b"]}), "Unknown plan 'b'"),
        (lambda: metrics.coverage(PREDICTED, TRUTH), "lower"),
    ],
)
def test_mismatches_are_refused(call, message):
    with pytest.raises(DataError, match=message):
        call()
