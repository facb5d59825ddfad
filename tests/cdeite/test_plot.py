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
