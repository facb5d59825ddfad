import os
import resource
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import settings

from cdeite.estimators.fitting import learnable
from cdeite.models.data import TrainingData
from cdeite.training.loop import Loop
from irregular_data.layout import Layout
from solvers.choice import Solver
from solvers.fields import MLPField, SurpriseJump
from solvers.schedule import Events, step_through

os.environ.setdefault("MPLBACKEND", "Agg")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def full_disk():
    """A context in which the system refuses to write past a file's first few bytes."""

    @contextmanager
    def limited():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


@pytest.fixture
def random_problem():
    """Ragged events of every kind, with ties and an empty record, and a field and a jump to match."""

    def build(batch=37, hidden=5, width=9, events=12, dtype=torch.float64, device="cpu", **options):
        random = np.random.default_rng(0)
        torch.manual_seed(0)
        lane = random.integers(1, max(batch, 2), batch * events) % batch
        rows = (random.integers(0, 8, len(lane)) * 0.3, random.integers(0, 4, len(lane)))
        timed = Events.sorted(batch, lane, *rows, random.integers(1, 3, len(lane)), 2 * random.normal(size=len(lane)))
        end = np.where(np.diff(timed.offsets) > 0, random.uniform(2.2, 3, batch), 0)
        control = step_through(timed, np.zeros(batch), end, step=0.4, channels=3, inputs=3, variables=3)
        control = replace(control, static=torch.randn(batch, 2)).to(device, dtype)
        field = MLPField(hidden, width, 3, inputs=3, static=2, **options).to(device, dtype)
        jump = SurpriseJump(hidden, width // 2 + 1, 3, static=2, activation=field.activation).to(device, dtype)
        z0 = torch.randn(batch, hidden)
        z0[2::3, 0] = 12  # Past the jump's limit.
        return field, jump, z0.to(device, dtype).requires_grad_(), control

    return build


@pytest.fixture(scope="session")
def training_data():
    """A cohort as a fit holds it, on its default scales."""

    def build(cohort, horizon=4.0, epochs=1, infused=True):
        cohort, scaling = learnable(cohort, horizon, ())
        parts = (Layout(scaling, infused), horizon / scaling.time_scale, Solver(), torch.device("cpu"))
        return TrainingData(cohort, *parts, 0, Loop(epochs=epochs))

    return build
