"""Point processes with encoders of their own, fitted before the outcome model and then looked up."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.encoders import CDE
from cdeite.likelihoods.instants import Instants
from cdeite.likelihoods.point_process import Likelihood, PointProcess, Process, Times
from cdeite.models.data import Positions, TrainingData
from cdeite.models.filter import Network
from cdeite.training.jobs import Job, run_jobs
from cdeite.training.loop import train
from solvers.control import Sparse


class Nuisance(nn.Module):
    """A process given the whole history, or if `blind` given only the treatments in it."""

    def __init__(self, process: Process, data: TrainingData, blind: bool = False) -> None:
        super().__init__()
        self.data, self.blind = data, blind
        self.network = Network(data.layout, CDE(), data.solver, None, data.seed)
        self.process = PointProcess(process, self.network.hidden, charted=not blind)
        self.to(data.device, torch.float32)

    def forward(self, subjects: Positions) -> tuple[Instants, Likelihood]:
        network, control = self.network, self.data.select(subjects).to(self.data.device)
        instants = Instants(control)
        if self.blind:
            control = replace(control, readings=Sparse.empty(control.steps, control.inputs))
        initial = network.start(control.static)
        states = network.run(network.field, initial, control, 0, jump=network.jump, keep_states=True).states
        assert states is not None
        return instants, self.process(instants, torch.cat([initial, states]))

    def losses(self, subjects: Positions) -> Float[Tensor, " subjects"]:
        instants, likelihood = self(subjects)
        loss = likelihood.loss / self.data.mean_events
        return loss.new_zeros(len(subjects)).index_add(0, instants.lane, loss)

    def fit(self) -> Job:
        return train(
            self,
            lambda subjects, _: self.losses(subjects).mean(),
            lambda: self.losses(self.data.validation).cpu().numpy(),
            self.data,
            np.random.default_rng(self.data.seed),
        )


class Timeline:
    """A fitted process at every instant of the training cohort, on the CPU. Subjects are positions in that cohort."""

    @torch.no_grad()
    def __init__(self, model: Nuisance) -> None:
        everyone, size = np.arange(len(model.data.cohort)), len(model.data.sample)
        parts = []
        for subjects in np.split(everyone, everyone[size::size]):
            instants, likelihood = model(subjects)
            parts.append([part.cpu().double() for part in (instants.lane + subjects[0], instants.time, *likelihood)])
        subject, self.time, *rest = map(torch.cat, zip(*parts, strict=True))
        self.grid, self.likelihood = model.process.process.grid, Likelihood(*rest)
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


def fit_timelines(models: Sequence[Nuisance], label: str) -> list[Timeline]:
    run_jobs([model.fit() for model in models], label, models[0].data.device)
    return [Timeline(model) for model in models]
