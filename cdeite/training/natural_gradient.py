"""Fit the linear state space model by natural gradients, and approximate its posterior by Laplace's method."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.likelihoods.gaussian import reading_loss
from cdeite.models.state_space import NUDGE, POSTERIOR_DRAWS, LinearStateSpace
from irregular_data.layout import Layout
from solvers.control import Control
from solvers.truncated import FURTHEST, hazard

MOST_VARIABLES, MOST_PARAMETERS = 12, 2000  # A step costs the cube of the number of parameters.
LONGEST = 2000  # Steps of a record that the fit reads.
MOST_BATCH, MOST_PROBES = 64, 30
# The most that a step may move any parameter. A short fit takes longer strides, so that it can still go the distance.
STRIDES, DISTANCE = (0.3, 1.0), 33.0
TAILS = 4  # Degrees of freedom of the Student priors, which let a large effect stay large.


def linear_model_for(layout: Layout, ranked: Sequence[int]) -> LinearStateSpace | None:
    """A model of as many of these readings as it can take, the outcomes first, or None if even those are too many."""
    for count in range(min(len(ranked), max(MOST_VARIABLES, layout.outcomes)), layout.outcomes - 1, -1):
        model = LinearStateSpace(layout, sorted(ranked[:count]))
        if model.points.shape[1] <= MOST_PARAMETERS:
            return model
    return None


class LinearFit:
    """Works in prior standard deviations from the prior's centre. The curvature is the subjects' scores' covariance."""

    def __init__(
        self, model: LinearStateSpace, select: Callable[[np.ndarray], Control], mean_steps: float, seed: int
    ) -> None:
        self.model, self.select, self.random = model, select, np.random.default_rng(seed)
        self.centre = torch.cat([prior.centre.flatten() for prior in model.priors.values()])
        self.scale = torch.cat(
            [(torch.zeros_like(centre) + scale).flatten() for centre, scale in model.priors.values()]
        )
        self.batch = int(np.clip(10_000 / min(mean_steps + 1, LONGEST), 12, MOST_BATCH))
        # Loadings of zero are a saddle, so they start at random.
        spread = torch.cat(
            [torch.full((shape.numel(),), 0.7 * (name == "loading")) for name, shape in model.shapes.items()]
        )
        self.position = spread * torch.from_numpy(self.random.normal(size=len(spread)))
        self.curvature = torch.zeros(len(spread), len(spread), dtype=torch.float64)  # Per subject.
        self.seen = 0

    def descend(self, subjects: Int[np.ndarray, " subjects"], steps: int, begin: float = 0.0) -> Iterator[float]:
        """Take this many steps, from `begin` of the way through the schedule to its end. Yields the share done."""
        momentum = torch.zeros_like(self.position)
        stride = float(np.clip(DISTANCE * (1 - begin) / steps, *STRIDES))
        batches: list[np.ndarray] = []
        for step in range(steps):
            progress = begin + (1 - begin) * step / steps
            if not batches:
                size = self.batch * (1 if progress < 0.7 else 4)
                batches = np.array_split(self.random.permutation(subjects), max(1, len(subjects) // size))[:20]
            scores = self._scores(batches.pop())[0]
            centred, self.seen = scores - scores.mean(0), self.seen + len(scores)
            self.curvature.lerp_(
                (centred.T @ centred).double() / len(scores),
                len(scores) / min(self.seen, 16 * self.batch + len(scores)),
            )
            stiffness = self._prior_stiffness()
            momentum.lerp_(scores.mean(0).double() * len(subjects) + stiffness * self.position, 0.3)
            if step % 2 == 0:
                # With few subjects the curvature has holes, which its diagonal fills.
                damping = 0.01 ** (1 + progress) + self.curvature.diag() * 3 / len(subjects)
                root = torch.linalg.cholesky(len(subjects) * (self.curvature + damping.diag()) + stiffness.diag())
            move = torch.cholesky_solve(momentum[:, None], root)[:, 0] * 0.4 * min(1, 2 * (1 - progress) + 0.01)
            self.position -= move / max(1, move.abs().max().item() / stride)
            yield (step + 1) / steps
        self.model.points = self._point()[None]  # Until `draw_posterior`, a forecast pays for no draws.

    def draw_posterior(self, subjects: Int[np.ndarray, " subjects"], persons: Int[np.ndarray, " subjects"]) -> None:
        """Draw from the Laplace posterior, widened by as much as persons' scores vary more than the model expects."""
        chosen = np.isin(persons, self.random.permutation(np.unique(persons))[: 64 * self.batch])
        # One score a subject would leave most directions of a small cohort's information empty.
        probes = int(np.clip(round(3 * len(self.position) / chosen.sum()), 1, MOST_PROBES))
        groups = np.array_split(subjects[chosen], -(-chosen.sum() // (4 * self.batch)))
        # One probe is kept apart as a yardstick, since those that build the information look small against it.
        scores, fresh, *simulated = torch.cat([self._scores(group, 1 + probes) for group in groups], 1).double()
        person = torch.from_numpy(np.unique(persons[chosen], return_inverse=True)[1])
        scores, expected = torch.zeros_like(scores).index_add(0, person, scores), torch.cat(simulated) / probes**0.5
        information = expected.T @ expected / chosen.mean()

        def root_at(dispersion: float) -> Tensor:
            return torch.linalg.cholesky(
                information / dispersion + (self._prior_stiffness() + 1e-9 * information.diag()).diag()
            )

        seen, usual = (
            torch.linalg.solve_triangular(root_at(1), rows.T, upper=False).square().sum() for rows in (scores, fresh)
        )
        root = root_at(max(1.0, (seen / usual).nan_to_num(1, 1).item()))
        noise = torch.from_numpy(self.random.normal(size=(len(root), POSTERIOR_DRAWS)))
        draws = torch.linalg.solve_triangular(root.T, noise, upper=True).T
        self.model.points = torch.cat([self._point()[None], self._point() + NUDGE * self.scale * draws.float()])

    def _point(self) -> Float[Tensor, " size"]:
        return self.centre + self.scale * self.position.float()

    def _prior_stiffness(self) -> Float[Tensor, " size"]:
        return (TAILS + 1) / (TAILS + self.position.square())

    @torch.enable_grad()
    def _scores(self, subjects: Int[np.ndarray, " batch"], probes: int = 0) -> Float[Tensor, "1+probes batch size"]:
        """Each subject's score, then scores for random innovations, whose covariance is the Fisher information."""
        control = self.select(subjects)
        if control.longest > LONGEST:
            lanes = torch.arange(len(control))
            control, _ = control.cut(lanes, torch.zeros_like(lanes), control.lengths.clamp(max=LONGEST))
        points = self._point().repeat(len(control), 1).requires_grad_()
        used, expected, _ = self.model.filter(control, points)
        noise = torch.tensor(self.random.normal(size=(probes, *expected.shape)), dtype=torch.float32)
        stiffness = torch.stack([torch.exp(-expected[:, 1]), torch.full_like(expected[:, 1], 2**0.5)], 1).detach()
        value, censored = control.readings.value[used], None
        if control.readings.censored is not None:  # A bound tells only of its own z-score, and less than a value does.
            censored = control.readings.censored[used]
            z = (value - expected[:, 0].detach()) * stiffness[:, 0]
            pull = hazard(a := (censored * z).clamp(max=FURTHEST))
            slopes = (pull * (pull - a)).sqrt()[:, None] * torch.stack([stiffness[:, 0], censored * a], 1)
            stiffness = torch.where(censored[:, None] == 0, stiffness, slopes)
            noise[:, censored != 0, 1] = noise[:, censored != 0, 0]
        losses = [reading_loss(expected, value, censored=censored), *(row * stiffness * expected for row in noise)]
        scores = torch.stack([torch.autograd.grad(loss.sum(), points, retain_graph=True)[0] for loss in losses])
        return (scores * self.scale).nan_to_num(0, 0, 0)
