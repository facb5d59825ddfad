"""Individual treatment effects in continuous time, from irregular patient records.

Names load on first use, so that reading records does not wait for torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "cdeite.choosing.aims": ["Aim"],
    "cdeite.choosing.ranking": ["rank", "search"],
    "cdeite.models.insite.encoder": ["INSITE"],
    "cdeite.estimators.estimator": ["Estimator"],
    "cdeite.estimators.presets": ["CAGODE", "CFGODE", "CFODE", "GCDE", "SCIPNet", "TECDE", "TESARCDE"],
    "cdeite.estimators.spillover": ["graph_effects"],
    "cdeite.estimators.storage": ["load"],
    "cdeite.heads.epistemic": ["trim"],
    "cdeite.models.lipcde.encoder": ["LipCDE", "LipSCDE"],
    "cdeite.plotting": ["plot"],
    "cdeite.plotting.graph": ["plot_graph"],
    "cdeite.plotting.responses": ["plot_dose_response", "plot_timing"],
    "cdeite.reporting": ["report"],
    "irregular_data.cohort": ["Cohort"],
    "irregular_data.errors": ["DataError"],
    "irregular_data.plan": ["Plan"],
    "irregular_data.readers": [
        "load_cohort",
        "read_events",
        "read_meds",
        "read_mimic",
        "read_nonmem",
        "read_omop",
        "read_visits",
        "read_xarray",
    ],
    "solvers.brownian": ["Brownian"],
    "solvers.choice": ["Solver"],
    "solvers.control": ["Control"],
    "solvers.dosing": ["schedule"],
    "solvers.fields": ["MLPField", "SurpriseJump", "Terms"],
    "solvers.solve": ["Solution", "SolverError", "solve"],
}
_MODULES = ["baselines", "datasets", "encoders", "heads", "metrics", "simple_forecasts"]
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = [*_HOME_OF, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"cdeite.{name}")
    if name in _HOME_OF:
        return getattr(import_module(_HOME_OF[name]), name)
    raise AttributeError(f"module 'cdeite' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
