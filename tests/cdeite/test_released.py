"""Files that released versions wrote, with the forecasts that those versions gave."""

from pathlib import Path

import numpy as np
import pytest

import cdeite

FORECASTS = {
    "format1-gcde": [[72.015, 59.1079], [82.2956, 71.8893], [92.5763, 84.6707]],
    "format1-tecde": [[63.2468, 60.6863], [76.3605, 75.5117], [89.4741, 90.337]],
}


@pytest.mark.parametrize("name", FORECASTS)
def test_a_released_model_forecasts_as_it_did(name):
    model = cdeite.load(Path(__file__).parent / "released" / f"{name}.cdeite")
    cohort, plan = cdeite.datasets.icu(2, seed=1).cohort, cdeite.Plan().bolus("fluid", 500)
    forecast = model.predict(cohort, at=9, after=0.001, plans=plan)  # Before any random draw counts.
    np.testing.assert_allclose(forecast[["lower", "mean", "upper"]].to_array().squeeze(), FORECASTS[name], atol=0.001)
