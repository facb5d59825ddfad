"""Open a saved model. Loading runs no code from the file."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from cdeite.diagnostics.calibration import Calibration
from cdeite.diagnostics.checks import Check
from cdeite.diagnostics.positivity import Positivity
from cdeite.diagnostics.relevance import Relevance
from cdeite.estimators.estimator import Estimator
from cdeite.estimators.fitted import Fitted
from cdeite.estimators.migrations import migrate
from cdeite.estimators.saving import FORMAT, digest
from cdeite.models.chart import Chart
from cdeite.models.ensemble import Ensemble
from cdeite.models.monitoring import Monitoring
from cdeite.models.nonlinear import NonlinearStateSpace
from cdeite.models.state_regression import StateRegression
from cdeite.models.state_space import LinearStateSpace
from cdeite.models.treatment import UsualCare
from cdeite.parts import rebuild
from irregular_data.archive import read_archive
from irregular_data.errors import DataError, lists_options
from irregular_data.layout import Layout
from irregular_data.scaling import Scaling
from solvers.seeding import Seeded


@lists_options
def load(path: str | PathLike[str], device: str | torch.device = "cpu") -> Estimator:
    """Open a saved model. Any encoder or likelihood of your own that it uses has to be defined first.

    Args:
        path: A file that `Estimator.save` wrote.
        device: Where to put the model, whichever device it was fitted on.

    Returns:
        The fitted estimator.

    Example:
        >>> model.save("model.cdeite")
        >>> cdeite.load("model.cdeite").horizon
        4
    """
    saved, arrays = _read(Path(path).expanduser())

    def section(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    model: Estimator = rebuild(saved["estimator"]).set_params(device=device)
    method, scaling, horizon = model.method, Scaling.from_dict(saved["scaling"]), saved["horizon"]
    layout = Layout(scaling, method.encoder.infused)
    with Seeded(0):
        members = [method.encoder.restore(layout, method.solver, one["seed"], one["shape"]) for one in saved["members"]]
        members = [method.member(member, torch.device(device)) for member in members]
        nonlinear = [NonlinearStateSpace(layout, **shape) for shape in saved["nonlinear"]]
        ensemble = Ensemble(members, nonlinear, saved["linear"] and LinearStateSpace(layout, saved["linear"]))
        ensemble.regression = StateRegression(layout, saved["events"], rebuild(saved["likelihoods"]))
        ensemble.chart = saved["chart"] and Chart(layout, **saved["chart"])
        ensemble.monitoring = saved["monitoring"] and Monitoring(layout, **saved["monitoring"])
        ensemble.care = saved["care"] and UsualCare(layout, method.solver, **saved["care"])
    try:
        ensemble.load_state_dict({name: torch.tensor(array) for name, array in section("ensemble.").items()})
    except RuntimeError as error:
        raise DataError(
            f"The weights in {str(path)!r} do not fit {method.encoder!r}. Define your own parts as they were when it "
            f"was saved, or fit again. {error}"
        ) from None
    calibration = Calibration(arrays["calibration"], arrays["shared_error"])
    diagnostics = calibration, Positivity.from_arrays(section("support."), scaling, horizon)
    history = pd.DataFrame(saved["history"])
    relevance = Relevance(layout, arrays["relevance"]) if "relevance" in arrays else None
    notes = {"unstated": saved["unstated"], "relevance": relevance, "checks": [Check(*one) for one in saved["checks"]]}
    model._fitted = Fitted(method.strategy, ensemble.eval(), *diagnostics, horizon, history, **notes)
    return model


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file at {str(path)!r}.")
    arrays, header = read_archive(path, "model", ["cdeite", "sha256"])
    if header["sha256"] != digest(header["cdeite"], arrays):
        raise DataError(f"{str(path)!r} is damaged: its checksum does not match. Copy it or save it again.")
    saved = json.loads(header["cdeite"])
    if saved["format"] > FORMAT:
        raise DataError(f"{str(path)!r} has format {saved['format']}, and this cdeite reads {FORMAT}. Upgrade cdeite.")
    return migrate(saved, arrays)
