"""Progress on disk, so that a fit that was killed can carry on."""

import hashlib
import io
import time
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from cdeite.training.process_group import ProcessGroup
from irregular_data.archive import read_archive, write_archive
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.files import writing

INTERVAL = 30.0  # Seconds.
VERSION = 4  # Of what a checkpoint holds. A fit passes over files of another.


def fingerprint(cohort: Cohort, settings: str) -> str:
    """The same for two fits only if they would train alike."""
    digest = hashlib.sha256(f"{VERSION}{settings}{cohort.variables}{cohort.clock}".encode())
    labels = pd.util.hash_pandas_object(cohort.static.assign(**{" ": cohort.person}), index=False).to_numpy()
    for array in (
        cohort.offsets,
        cohort.time,
        cohort.variable,
        cohort.value,
        cohort.sides[: 0 if cohort.censored is None else None],
        cohort.ends,
        labels,
        *(cohort.graph or ()),
    ):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def shared_checkpoints(
    cohort: Cohort, settings: str, group: ProcessGroup, folder: str | PathLike[str] | None
) -> Path | None:
    """What the names of this fit's files begin with. It also checks that torchrun's processes have the same fit."""
    identity = fingerprint(cohort, settings) if group.size > 1 or folder is not None else ""
    if group.size > 1:
        group.require_same(identity)
    if folder is None:
        return None
    stem = Path(folder).expanduser() / identity[:16]
    with writing(folder):
        stem.parent.mkdir(parents=True, exist_ok=True)
    return stem


class Checkpoint:
    """One network's file. Its name comes from the fit and the starting weights, so no other network can pick it up."""

    def __init__(self, stem: Path, name: str, module: nn.Module) -> None:
        weights = name.encode() + b"".join(tensor.cpu().numpy().tobytes() for tensor in module.state_dict().values())
        self.path = stem.with_name(f"{stem.name}-{hashlib.sha256(weights).hexdigest()[:16]}.checkpoint")
        self.written = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.written >= INTERVAL

    def read(self) -> dict[str, Any] | None:
        """None if there is nothing sound to carry on from. Starting again leads to the same model."""
        if not self.path.exists():
            return None
        try:
            arrays, _ = read_archive(self.path, "checkpoint", [])
        except DataError:
            warnings.warn(f"{str(self.path)!r} is cut off or damaged, so its network starts again.", stacklevel=1)
            return None
        return torch.load(io.BytesIO(arrays["state"].tobytes()), "cpu", weights_only=True)

    def write(self, state: dict[str, Any]) -> None:
        """A full disk does not stop the fit, which the checkpoint is there to protect."""
        torch.save(state, buffer := io.BytesIO())
        try:
            write_archive(self.path, {"state": np.frombuffer(buffer.getbuffer(), np.uint8)}, {})
        except DataError as error:
            warnings.warn(f"{error} The fit goes on without this checkpoint.", stacklevel=1)
        self.written = time.monotonic()
