"""Files that released versions wrote, with the forecasts that those versions gave."""

from pathlib import Path

import numpy as np
import pytest

import cdeite

FORECASTS = {
    "format1-gcde": [[72.7485, 60.4247], [82.6645, 72.4831], [92.5804, 84.5414]],
    "format1-tecde": [[63.2406, 60.6954], [76.3547, 75.5204], [89.4688, 90.3453]],
}


@pytest.mark.parametrize("name", FORECASTS)
def test_a_released_model_forecasts_as_it_did(name):
    model = cdeite.load(Path(__file__).parent / "released" / f"{name}.cdeite")
    cohort, plan = cdeite.datasets.icu(2, seed=1).cohort, cdeite.Plan().bolus("fluid", 500)
    forecast = model.predict(cohort, at=9, after=0.05, plans=plan)  # Before any random draw counts.
    np.testing.assert_allclose(forecast[["lower", "mean", "upper"]].to_array().squeeze(), FORECASTS[name], atol=0.001)
