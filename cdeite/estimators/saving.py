"""A fitted model as one safetensors file, with its settings as JSON in the header."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike

import numpy as np

from cdeite.estimators.fitted import Fitted
from cdeite.parts import Part, describe
from irregular_data.archive import write_archive

FORMAT = 6


def save(estimator: Part, fitted: Fitted, path: str | PathLike[str]) -> None:
    ensemble = fitted.ensemble
    description = {
        "format": FORMAT,
        "estimator": describe(estimator),
        "scaling": asdict(fitted.scaling),
        "horizon": fitted.horizon,
        "unstated": fitted.unstated,
        "history": fitted.history.to_dict("list"),
        "checks": fitted.checks,
        "members": [{"seed": member.seed, "shape": member.shape} for member in ensemble.members],
        "nonlinear": [{"seed": model.seed, "columns": model.columns} for model in ensemble.nonlinear],
        "linear": ensemble.linear and ensemble.linear.columns,
        "events": fitted.events,
        "likelihoods": describe(ensemble.regression.likelihoods),
        "chart": ensemble.chart and ensemble.chart.shape,
        "monitoring": ensemble.monitoring and ensemble.monitoring.shape,
        "care": ensemble.care and ensemble.care.shape,
    }
    arrays = {"calibration": fitted.calibration.ratios, "shared_error": fitted.calibration.shared}
    arrays |= {"relevance": fitted.relevance.scores} if fitted.relevance else {}
    arrays |= {f"support.{name}": array for name, array in fitted.positivity.arrays().items()}
    arrays |= {f"ensemble.{name}": tensor.cpu().numpy() for name, tensor in ensemble.state_dict().items()}
    text = json.dumps(description, default=lambda number: number.item())
    write_archive(path, arrays, {"cdeite": text, "sha256": digest(text, arrays)})


def digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    """All the checksum that older files have. An older cdeite needs it to get as far as the format's number."""
    return hashlib.sha256(b"".join([text.encode(), *(arrays[name].tobytes() for name in sorted(arrays))])).hexdigest()
