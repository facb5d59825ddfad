"""Progress on disk, so that a fit that was killed can carry on."""

import hashlib
import time
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from irregular_data.cohort import Cohort
from irregular_data.files import atomic

INTERVAL = 30.0  # Seconds.
VERSION = 2  # Of what a checkpoint holds. A fit passes over files of another.


def fingerprint(cohort: Cohort, ends: np.ndarray, settings: str) -> str:
    """The same for two fits only if they would train alike."""
    digest = hashlib.sha256(f"{VERSION}{settings}{cohort.variables}{cohort.clock}".encode())
    labels = pd.util.hash_pandas_object(cohort.static.assign(**{" ": cohort.person}), index=False).to_numpy()
    for array in (cohort.offsets, cohort.time, cohort.variable, cohort.value, ends, labels, *(cohort.graph or ())):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def checkpoint_stem(folder: str | PathLike[str], identity: str) -> Path:
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    return path / identity[:16]


class Checkpoint:
    """One network's file. Its name comes from the fit and the starting weights, so no other network can pick it up."""

    def __init__(self, stem: Path, module: nn.Module) -> None:
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in module.state_dict().values())
        self.path = stem.with_name(f"{stem.name}-{hashlib.sha256(weights).hexdigest()[:16]}.checkpoint")
        self.written = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.written >= INTERVAL

    def read(self) -> dict[str, Any] | None:
        return torch.load(self.path, "cpu", weights_only=True) if self.path.exists() else None

    def write(self, state: dict[str, Any]) -> None:
        with atomic(self.path) as temporary:
            torch.save(state, temporary)
        self.written = time.monotonic()
