"""The treatment model: when each treatment is given and at what dose, as a point process read off a filter."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from cdeite.grid import TOLERANCE, Grid
from cdeite.likelihoods.instants import Instants, treatments
from cdeite.likelihoods.point_process import MOST_LOG_RATE, PointProcess, Process, ProcessFit
from cdeite.models.batch import totals
from cdeite.models.chart import ChartState
from cdeite.models.data import Job, Objective, Positions, TrainingData
from cdeite.models.filter import Filter, FusedFilter
from cdeite.models.state import State
from irregular_data.layout import Layout
from irregular_data.privacy import HANDFUL, persons_with
from solvers.choice import Solver
from solvers.control import Control, Sparse

LEAST_WAIT = 1e-3  # In the model's time, so that a runaway intensity cannot stall a course.
Kinds = Float[np.ndarray, "lanes treatments"]
Marks = Bool[np.ndarray, "lanes treatments"]


class TreatmentModel(nn.Module):
    """The propensity given the whole history, or if `blind` given only the treatments in it.

    Any `Process` will do, so it also models when outcomes are measured.
    """

    def __init__(self, network: Filter, process: Process, blind: bool = False) -> None:
        super().__init__()
        self.network, self.blind = network, blind
        self.process = PointProcess(process, network.hidden, reads_chart=not blind)
        self.float()

    def advance(self, state: State | None, control: Control) -> State:
        return self.network.advance(state, control)

    def forward(self, records: Control) -> tuple[Instants, ProcessFit]:
        """The instants of these records, and the likelihood of what happened at and before each."""
        control = records.to(self.network.initial.device)
        instants, initial = Instants(control), self.network.start(control.static)
        if self.blind:
            control = replace(control, readings=Sparse.empty(control.steps, control.inputs))
        states = self.network.integrate(initial, control, 0, keep_states=True).states
        assert states is not None
        return instants, self.process(instants, torch.cat([initial, states]))

    def learn(self, data: TrainingData, name: str, most_updates: int | None = None) -> Job:
        def losses(subjects: Positions) -> Float[Tensor, " subjects"]:
            instants, fit = self(data.select(subjects))
            return totals(fit.loss / data.mean_events, instants.lane, len(subjects))

        objective = Objective(
            name,
            self.to(data.device),
            lambda subjects, _: losses(subjects).mean(),
            lambda: losses(data.validation),
            np.random.default_rng(data.seed),
            most_updates=most_updates,
        )
        return data.trainer.minimise(objective, data)


class UsualCare(TreatmentModel):
    """A treatment model to draw doses from. It is on the CPU, where the rollouts run."""

    doses: Float[Tensor, "treatments bins"]  # Each bin's mean in the user's units, or its category. NaN if it is empty.

    def __init__(self, layout: Layout, solver: Solver, spacing: float, bins: int) -> None:
        kinds = sum(variable.role == "treatment" for variable in layout.scaling.variables)
        blank = Process(treatments, layout, Grid(spacing), torch.zeros(kinds, bins), torch.zeros(kinds, 2 + bins))
        super().__init__(FusedFilter(layout, solver, 0), blank)
        self.spacing, self.shape = spacing, {"spacing": spacing, "bins": bins}
        self.register_buffer("doses", torch.full((kinds, bins), torch.nan, dtype=torch.float64))

    @classmethod
    def fit(cls, data: TrainingData, most_updates: int | None = None) -> UsualCare:
        records, scaling = data.select(data.sample), data.layout.scaling
        process = Process.of(treatments, data.layout, records)
        care = cls(data.layout, data.solver, process.grid.spacing, process.edges.shape[1])
        care.process.edges, care.process.average = process.edges, process.average
        data.run([care.learn(data, "usual care", most_updates)], "Modelling usual care")
        # The bins' edges are doses that single patients got, and drawing a dose needs only their number.
        care.cpu().process.edges = process.edges.where(process.edges.isinf(), 0)
        instants = Instants(records)
        (happened, mark, _, _), person = treatments(data.layout, instants), data.persons[data.sample][instants.lane]
        for kind, edges in enumerate(process.edges):
            position, marks = kind - len(process.edges), mark[happened[:, kind], kind]
            bins = torch.searchsorted(edges, marks)
            means = bins.bincount(marks.double(), len(edges)) / bins.bincount(minlength=len(edges))
            doses = means * scaling.scales[position].spread
            # A dose that only a few persons got could identify one, so it keeps one digit.
            for rare in np.flatnonzero(persons_with(bins.numpy(), person[happened[:, kind]], len(edges)) < HANDFUL):
                doses[rare] = float(f"{doses[rare]:.0e}")
            care.doses[kind] = means.round() - 1 if scaling.variables[position].categories else doses
        return care

    def decide(
        self, features: Tensor, is_visit: Bool[np.ndarray, " lanes"], is_due: Marks, uniforms: tuple[Kinds, Kinds]
    ) -> Kinds:
        """The doses of one instant, NaN for none. `is_due` marks the treatments whose `wait` has just ended."""
        outputs, triggered = (
            self.process.outputs(features, slice(None)).double(),
            self.process.triggered.triu().double(),
        )
        triggers, (whether, which) = np.column_stack([is_visit, is_due]), uniforms
        for kind in range(is_due.shape[1]):
            log_odds = outputs[:, kind, 1] + torch.from_numpy(triggers[:, :-1]).double() @ triggered[:, kind]
            at_atom = triggers[:, : kind + 1].any(1)
            triggers[at_atom, kind + 1] = (whether[:, kind] < log_odds.sigmoid().numpy())[at_atom]
        below = outputs[..., 2:].masked_fill(self.doses.isnan(), -torch.inf).softmax(2).cumsum(2).numpy()
        chosen = self.doses.numpy()[np.arange(is_due.shape[1]), (below[..., :-1] < which[..., None]).sum(2)]
        return np.where(triggers[:, 1:], chosen, np.nan)

    def wait(self, features: Tensor, age: Float[np.ndarray, "lanes 1"], uniforms: Kinds) -> Kinds:
        """The model's time until each treatment, if nothing else happens first."""
        log_rate = self.process.outputs(features, slice(1))[..., 0].double().nan_to_num(-torch.inf)
        wait = -np.log(uniforms) / log_rate.clamp(-2 * MOST_LOG_RATE, MOST_LOG_RATE).exp().numpy()
        if not self.spacing:
            return wait.clip(min=LEAST_WAIT)
        ticks = age / self.spacing
        return (np.floor(ticks + 10 * TOLERANCE) + np.ceil(wait / self.spacing) - ticks).round(3) * self.spacing

    def is_open(self, age: Float[np.ndarray, "lanes 1"]) -> Bool[np.ndarray, " lanes"]:
        """Whether a dose can be given at this age. If doses keep to a grid, a visit that is off it brings none."""
        return np.asarray(Grid(self.spacing).distance(age[:, 0]) < 10 * TOLERANCE)

    def is_due(self, features: Tensor, age: Float[np.ndarray, "lanes 1"], uniforms: Kinds) -> Marks:
        """Whether each treatment falls due at this very instant, as it can only at a point of the grid."""
        return (self.wait(features, 0 * age, uniforms) <= self.spacing) & self.is_open(age)[:, None]

    def features(self, state: State, chart: ChartState, static: Tensor) -> Float[Tensor, "lanes _"]:
        """What `decide` and `wait` read, in the order of `PointProcess`."""
        return torch.cat([self.network.latent(state), chart.running, static, chart.latest, chart.age.log1p()], 1)
