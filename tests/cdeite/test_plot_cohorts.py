"""The figure of a cohort's curves, from results that are written out by hand."""

import numpy as np
import pytest
import xarray as xr

import cdeite

COHORT = cdeite.datasets.icu(2).cohort
LABELS = {
    "plan": ["none", "low"],
    "after": [4.0, 0, 2, 6],
    "event": ["death", "discharge"],
    "outcome": ["map", "pulse"],
}


def average():
    plan, after, event, outcome, sex = (
        xr.DataArray(values, dims=name)
        for name, values in zip([*LABELS, "sex"], [[1, 0.6], LABELS["after"], [1, 2], [70, 90], [1, 1.5]], strict=True)
    )
    risk, mean = plan * after * event * sex / 60, 0 * plan + after / plan + outcome + sex
    flagged = (plan < 1) & (after > 4) & (outcome > 80) & (sex > 1)
    values = {"mean": mean, "lower": mean - 2, "upper": mean + 2, "flagged": flagged}
    values |= {"incidence": risk, "incidence_lower": 0.8 * risk, "incidence_upper": 1.2 * risk}
    values |= {"observed_incidence": risk.mean("plan"), "reason": xr.where(flagged, "too few like it", "")}
    return xr.Dataset(values, LABELS | {"sex": ["f", "m"]}, {"by": "sex", "level": 0.95})


def effect():
    names = {f"incidence{end}": f"risk_difference{end}" for end in ("", "_lower", "_upper")}
    return average().isel(plan=1, drop=True).drop_vars("observed_incidence").rename(names)


def curve(axes, label):
    return next(line for line in axes.lines if line.get_label().startswith(label)).get_ydata()


def test_each_subgroup_has_its_curves_beside_the_observed(tmp_path):
    figure = cdeite.plot(COHORT, average(), path=tmp_path / "average.svg")
    assert [axes.get_ylabel()[:10] for axes in figure.axes[::2]] == [
        "Risk of de",
        "Risk of di",
        "Mean map, ",
        "Mean pulse",
    ]
    discharge = figure.axes[3]
    assert discharge.texts[0].get_text() == "sex = m"
    np.testing.assert_allclose(curve(discharge, "observed"), [0, 0.08, 0.16, 0.24])
    np.testing.assert_allclose(
        curve(discharge, "low"), [0, 0.06, 0.12, np.nan]
    )  # An outcome's flag is the events' too.
    assert "hour 6 under “low”: too few like it" in figure.get_supxlabel()


@pytest.mark.parametrize(
    ("result", "options", "labels"),
    [
        (
            effect().sel(sex="f"),
            {"outcome": "map"},
            ["Risk difference for death", "Risk difference for", "Effect on map"],
        ),
        (
            average().sel(sex="f", event="death", outcome="map").drop_vars(["mean", "lower", "upper"]),
            {},
            ["Risk of death"],
        ),
        (average().drop_dims("event").isel(outcome=[0], after=[0]), {}, ["Mean map", ""]),
    ],
)
def test_panels_follow_what_a_result_holds(result, options, labels):
    panels = cdeite.plot(COHORT, result, **options).axes
    assert all(axes.get_ylabel().startswith(label) for axes, label in zip(panels, labels, strict=True))
