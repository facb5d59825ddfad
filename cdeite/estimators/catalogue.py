"""The estimators that a settings file or a saved model may name."""

from cdeite.estimators import baselines, presets
from cdeite.estimators.estimator import Estimator

CATALOGUE: dict[str, type[Estimator]] = {"Estimator": Estimator} | {
    name: getattr(home, name) for home in (presets, baselines) for name in home.__all__
}
