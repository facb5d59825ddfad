"""Usual care: the point process of a cohort's treatments, as something to draw doses from."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from cdeite.encoders import CDE
from cdeite.likelihoods.instants import Instants, treatments
from cdeite.likelihoods.point_process import MOST_LOG_RATE, TOLERANCE, Grid, PointProcess, Process
from cdeite.models.chart import Belief
from cdeite.models.data import TrainingData
from cdeite.models.filter import Network
from cdeite.models.forecast import State
from cdeite.models.treatment import Nuisance
from cdeite.training.jobs import run_jobs
from irregular_data.layout import Layout
from irregular_data.privacy import HANDFUL, persons_with
from solvers.choice import Solver
from solvers.control import Control

LEAST_WAIT = 1e-3  # In the model's time, so that a runaway intensity cannot stall a course.
Kinds = Float[np.ndarray, "lanes treatments"]
Marks = Bool[np.ndarray, "lanes treatments"]


class UsualCare(nn.Module):
    doses: Float[Tensor, "treatments bins"]  # Each bin's mean in the user's units, or its category. NaN if it is empty.

    def __init__(self, layout: Layout, solver: Solver, spacing: float, bins: int) -> None:
        super().__init__()
        kinds = sum(variable.role == "treatment" for variable in layout.scaling.variables)
        self.spacing, self.settings = spacing, {"spacing": spacing, "bins": bins}
        self.network = Network(layout, CDE(), solver, None, 0)
        blank = Process(treatments, layout, Grid(spacing), torch.zeros(kinds, bins), torch.zeros(kinds, 2 + bins))
        self.process = PointProcess(blank, self.network.hidden, charted=True)
        self.float()
        self.register_buffer("doses", torch.full((kinds, bins), torch.nan, dtype=torch.float64))

    @classmethod
    def fit(cls, data: TrainingData) -> UsualCare:
        """It ends on the CPU, where the rollouts read it."""
        process, scaling = Process.of(treatments, data), data.layout.scaling
        model, care = (
            Nuisance(process, data),
            cls(data.layout, data.solver, process.grid.spacing, process.edges.shape[1]),
        )
        run_jobs([model.fit()], "Modelling usual care", data.device)
        # The bins' edges are doses that single patients got, and drawing a dose needs only their number.
        edges = process.edges.where(process.edges.isinf(), 0)
        care.load_state_dict(model.state_dict() | {"doses": care.doses, "process.edges": edges})
        instants = Instants(data.select(data.sample))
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

    def advance(self, state: State | None, control: Control) -> State:
        return self.network.advance(state, control)

    def decide(
        self,
        belief: Belief,
        inputs: Tensor,
        is_visit: Bool[np.ndarray, " lanes"],
        rang: Marks,
        luck: tuple[Kinds, Kinds],
    ) -> Kinds:
        """The doses of one instant, NaN for none. `rang` marks the treatments whose own clocks chose it."""
        outputs, triggered = self._outputs(belief, inputs), self.process.triggered.triu().double()
        triggers = np.column_stack([is_visit, rang])
        for kind in range(rang.shape[1]):
            log_odds = outputs[:, kind, 1] + torch.from_numpy(triggers[:, :-1]).double() @ triggered[:, kind]
            at_atom = triggers[:, : kind + 1].any(1)
            triggers[at_atom, kind + 1] = (luck[0][:, kind] < log_odds.sigmoid().numpy())[at_atom]
        below = outputs[..., 2:].masked_fill(self.doses.isnan(), -torch.inf).softmax(2).cumsum(2).numpy()
        chosen = self.doses.numpy()[np.arange(rang.shape[1]), (below[..., :-1] < luck[1][..., None]).sum(2)]
        return np.where(triggers[:, 1:], chosen, np.nan)

    def wait(self, belief: Belief, inputs: Tensor, luck: Kinds) -> Kinds:
        """The model's time until each treatment, if nothing else happens first."""
        log_rate = self._outputs(belief, inputs)[..., 0].nan_to_num(-torch.inf).clamp(-2 * MOST_LOG_RATE, MOST_LOG_RATE)
        wait = -np.log(luck) / log_rate.exp().numpy()
        if not self.spacing:
            return wait.clip(min=LEAST_WAIT)
        age = belief.states["chart"][3].double().numpy() / self.spacing
        return (np.floor(age + 10 * TOLERANCE) + np.ceil(wait / self.spacing) - age).round(3) * self.spacing

    def _outputs(self, belief: Belief, inputs: Tensor) -> Float[Tensor, "lanes treatments 2+bins"]:
        (state,), (latest, _, _, age) = belief.states["care"], belief.states["chart"]
        features = torch.cat([state[:, 0], inputs, belief.static, latest, age.log1p()], 1)
        return self.process.outputs(features, slice(None)).double()
