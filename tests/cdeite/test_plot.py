import json
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.text import Text

import cdeite

ODD = r"$\nosuch{$ <b>"
ROWS = [
    (0, "y", 70),
    (2, "y", 64),
    (5, "y", 72),
    (1, "drip", 0.1),
    (1.5, "shot", 500),
    (4, "shot", 900),
    (0, "arm", ODD),
]


def read(table):
    treatments = {"drip": "rate", "shot": "bolus", "arm": "choice"}
    return cdeite.read_events(table, outcomes=["y"], treatments=treatments, time_unit="hour", units={"y": "mmHg"})


@pytest.fixture
def table():
    return pd.DataFrame(ROWS, columns=["time", "variable", "value"]).assign(subject="a")


@pytest.fixture
def forecast():
    """From hour 3, at hours that are out of order. The second plan is flagged at the last of them."""
    mean = np.array([[60.0, 62, 61], [80, 70, 75]]).reshape(1, 2, 3, 1)
    values = {"mean": mean, "lower": mean - 5, "upper": mean + 5, "flagged": mean == 80}
    values["reason"] = np.where(mean == 80, f"too much {ODD}", "")
    return xr.Dataset(
        {name: (("subject", "plan", "after", "outcome"), array) for name, array in values.items()},
        {"subject": ["a"], "plan": ["stop", ODD], "after": [4.0, 0, 2], "outcome": ["y"], "at": ("subject", [3.0])},
        {
            "time_unit": "hour",
            "level": 0.8,
            "doses": json.dumps({"stop": [], ODD: [[1, "drip", 0.3], [2, "shot", 250], [3, "arm", "new"]]}),
            "bases": json.dumps({"stop": "stop", ODD: "continue"}),
        },
    )


def drawn(figure, label):
    (axes,) = [axes for axes in figure.axes if axes.get_ylabel().startswith(label)]
    return [[tuple(point) for point in line.get_xydata().round(6) if np.isfinite(point).all()] for line in axes.lines]


def text_of(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text))


def test_the_history_is_apart_from_later_measurements(table, forecast):
    figure = cdeite.plot(read(table), forecast)
    assert drawn(figure, "y (mmHg)")[:2] == [[(-3, 70), (-1, 64)], [(2, 72)]]
    assert "80% interval" in text_of(figure)
    assert "Hours from the decision" in text_of(figure)


def test_a_flagged_stretch_is_not_solid_and_gives_its_reason(table, forecast):
    figure = cdeite.plot(read(table), forecast)
    styles = dict(
        zip(map(tuple, drawn(figure, "y")), (line.get_linestyle() for line in figure.axes[0].lines), strict=True)
    )
    assert styles[(0, 70), (2, 75)] == styles[(0, 62), (2, 61), (4, 60)] == "-"
    assert styles[(2, 75), (4, 80)] == ":"
    assert f"from hour 4 under “{ODD}”: too much {ODD}" in text_of(figure)
    assert "lagged" not in text_of(cdeite.plot(read(table), forecast.sel(plan="stop")))


def test_each_plan_shows_its_own_doses(table, forecast):
    figure = cdeite.plot(read(table), forecast)
    assert drawn(figure, "drip")[1:3] == [[(0, 0), (4, 0)], [(0, 0.1), (1, 0.3), (4, 0.3)]]
    assert drawn(figure, "shot")[:-1] == [[(-1.5, 500)], [(2, 250)]]
    forecast.attrs["bases"] = json.dumps({"stop": "observed"})
    assert drawn(cdeite.plot(read(table), forecast), "shot")[:-1] == [[(-1.5, 500)], [(1, 900)]]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_timestamps_draw_the_same_picture(table, forecast, zone):
    origin = pd.Timestamp("2150-03-04 05:06:07", tz=zone)
    dated = read(table.assign(time=origin + pd.to_timedelta(table["time"], "h")))
    moved = forecast.assign_coords(at=("subject", dated.clock.labels(dated.time[:1] + 3)))
    for label in ("y", "drip"):
        assert drawn(cdeite.plot(dated, moved), label) == drawn(cdeite.plot(read(table), forecast), label)


def test_it_saves_odd_text_without_pyplot(table, forecast, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    figure = cdeite.plot(read(table), forecast, path=tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert figure.canvas.manager is None


def test_bad_input_names_the_way_out(table, forecast):
    with pytest.raises(cdeite.DataError, match=r"'b'.*\['a'\]"):
        cdeite.plot(read(table), forecast, subject="b")
    with pytest.raises(cdeite.DataError, match=r"'z'.*\['y'\]"):
        cdeite.plot(read(table), forecast, outcome="z")
    with pytest.raises(cdeite.DataError, match="result of `predict`"):
        cdeite.plot(read(table), forecast.isel(plan=0, drop=True))


@pytest.fixture(scope="module")
def fitted():
    cohort = cdeite.datasets.icu(40, seed=1, events=True).cohort
    return cdeite.GCDE(horizon=4, epochs=1, networks=2).fit(cohort), cohort.subset([0, 1])


def test_risks_are_drawn_for_each_event_and_plan(fitted):
    model, cohort = fitted
    risks = model.survival(cohort, at=1, after=[1, 4], plans={"_on": cdeite.Plan(), ODD: cdeite.Plan.stop()})
    figure = cdeite.plot(cohort, risks.assign(flagged=risks["flagged"] & False), subject=1)
    for label, values in (
        ("Risk of death", risks["incidence"].sel(event="death")),
        ("Probability", risks["event_free"]),
    ):
        for curve in values.sel(subject=1):
            assert list(zip([1, 4], curve.values.round(6), strict=True)) in drawn(figure, label)
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()][:2] == ["_on", ODD]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("effect", ["Subject 0", "Effect on map"]),
        ("average_effect", ["Average", "Effect on map"]),
        ("survival_effect", ["Effect on the risk of death"]),
    ],
)
def test_effects_are_drawn_as_effects(fitted, call, words):
    model, cohort = fitted
    result = getattr(model, call)(cohort, cdeite.Plan().bolus("fluid", 500), versus=cdeite.Plan(), at=1, after=[1, 4])
    for part in (result, result.isel(after=0)):
        assert all(word in text_of(cdeite.plot(cohort, part)) for word in words)


def test_a_plain_effect_is_drawn_over_a_graph(fitted):
    model, cohort = fitted
    effect = model.effect(cohort, cdeite.Plan().bolus("fluid", 500), versus=cdeite.Plan(), at=1, after=[1, 4])
    linked = cohort.with_graph(pd.DataFrame({"source": [0], "target": [1]}))
    mean = float(effect["mean"].sel(after=4).mean())
    for result, name in ((effect, "effect"), (effect.assign_coords(effect="direct"), "direct")):
        assert cdeite.plot_graph(linked, result).axes[0].get_title() == f"{name}: mean {mean:+.3g}"


def test_a_ranking_is_drawn_with_its_names_as_text(fitted, tmp_path):
    model, cohort = fitted
    plans = {ODD: cdeite.Plan(), "flood": cdeite.Plan().bolus("fluid", 500)}
    options = {"aim": cdeite.Aim.lowest("death"), "limits": {"fluid": 1}, "allow_flagged": True}
    figure = cdeite.plot(cohort, cdeite.rank(model, cohort, plans, at=1, after=4, **options), path=tmp_path / "a.svg")
    first, second = (label.get_text() for label in figure.axes[0].get_yticklabels())
    assert first.partition(" (flagged")[0] == ODD
    assert second.startswith("flood (not allowed: ")


def test_a_bad_path_or_a_full_disk_names_the_way_out(table, forecast, tmp_path, full_disk):
    with pytest.raises(cdeite.DataError, match=r"'docx'.*'png'"):
        cdeite.plot(read(table), forecast, path=tmp_path / "plot.docx")
    with pytest.raises(cdeite.DataError, match="Free some space"), full_disk():
        cdeite.plot(read(table), forecast, path=tmp_path / "plot.png")
    assert not list(tmp_path.iterdir())
