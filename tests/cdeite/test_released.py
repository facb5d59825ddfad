"""Files that released versions wrote, with the forecasts that those versions gave."""

from pathlib import Path

import numpy as np
import pytest

import cdeite

FORECASTS = {
    "format1-gcde": [[69.5006, 59.9379], [81.4215, 73.2689], [93.3425, 86.6]],
    "format1-tecde": [[61.0402, 58.6213], [76.1303, 75.5474], [91.2204, 92.4735]],
}


@pytest.mark.parametrize("name", FORECASTS)
def test_a_released_model_forecasts_as_it_did(name):
    model = cdeite.load(Path(__file__).parent / "released" / f"{name}.cdeite")
    cohort, plan = cdeite.datasets.icu(2, seed=1).cohort, cdeite.Plan().bolus("fluid", 500)
    forecast = model.predict(cohort, at=9, after=2, plans=plan)
    np.testing.assert_allclose(forecast[["lower", "mean", "upper"]].to_array().squeeze(), FORECASTS[name], atol=0.01)
