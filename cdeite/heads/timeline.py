"""A fitted treatment model, looked up over any stretch of the training cohort's records."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.grid import Times
from cdeite.likelihoods.point_process import Process, ProcessFit
from cdeite.models.data import TrainingData
from cdeite.models.filter import FusedFilter
from cdeite.models.treatment import TreatmentModel


class Timeline:
    """A fitted process at every instant of the training cohort, on the CPU. Subjects are positions in that cohort."""

    @torch.no_grad()
    def __init__(self, model: TreatmentModel, data: TrainingData) -> None:
        parts = []
        for subjects in data.in_chunks(np.arange(len(data.cohort))):
            instants, likelihood = model(data.select(subjects))
            parts.append([part.cpu().double() for part in (instants.lane + subjects[0], instants.time, *likelihood)])
        subject, self.time, *rest = map(torch.cat, zip(*parts, strict=True))
        self.grid, self.likelihood = model.process.process.grid, ProcessFit(*rest)
        self.keys = _keys(subject, self.time)
        # One subject whose solve failed must not spoil the sums of those after it.
        self.arriving = -self.likelihood.loss.nan_to_num(0, 0, 0).cumsum(0) - self.likelihood.log_density

    def find(self, subject: Int[Tensor, " rows"], time: Times) -> Int[Tensor, " rows"]:
        """The first instant that is not before each time."""
        return torch.from_numpy(self.keys.searchsorted(_keys(subject, time)))

    def log_likelihood(self, subject: Int[Tensor, " rows"], start: Times, stop: Times) -> Float[Tensor, " rows"]:
        """Of the events in [start, stop), and of there being no others. Each stop is one of the instants."""
        first, last = self.find(subject, start), self.find(subject, stop)
        lead_in = self.likelihood.rate[first] * self.grid.exposure(start, self.time[first])
        return self.arriving[last] - self.arriving[first] - lead_in


def _keys(subject: Tensor, time: Times) -> np.ndarray:
    """Complex numbers sort by their real part and then by their imaginary part."""
    return subject.numpy() + 1j * time.numpy()


def fit_timelines(
    process: Process, data: TrainingData, name: str, stabilised: bool = False, most_updates: int | None = None
) -> list[Timeline]:
    """The process given the whole history and then, if `stabilised`, given the treatments alone."""
    names = [name, f"{name}, without readings"][: 1 + stabilised]
    models = {
        one: TreatmentModel(FusedFilter(data.layout, data.solver, data.seed), process, one != name) for one in names
    }
    data.run([model.learn(data, one, most_updates) for one, model in models.items()], f"Modelling {name}")
    return [Timeline(model, data) for model in models.values()]
