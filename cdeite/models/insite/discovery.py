"""Find one state's equation for a cohort, by regressing each next reading on the terms' integrals since the last."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.optimize import nnls
from torch import Tensor

from cdeite.likelihoods.gaussian import TAIL
from cdeite.models.insite.basis import Basis, Design, Term
from cdeite.models.insite.sparsity import eliminate, least_squares, simplest, steadied
from cdeite.models.insite.trajectory import Recursion

GAINS = (1.0, 0.7, 0.45, 0.25, 0.1)
PRIOR_READINGS = (0.01, 0.1, 1.0, 5.0, 25.0, 100.0)  # What the population's equation may be worth to a subject.
SELECTIONS, STEPS, HALVINGS = 2, 3, 6
NEGLIGIBLE = 1e-7  # A term has to explain this share of the squared changes, however exact the readings are.
LEAST_NOISE = 1e-5  # In standard units: above the round-off of a reading.


class Discovery:
    """Starts from an equation that says nothing changes. Recursions are not linear in it, so each fit is iterated."""

    def __init__(
        self, basis: Basis, state: int, train: Sequence[Design], held: Design, persons: Int[np.ndarray, " held"]
    ) -> None:
        self.basis, self.state, self.train, self.held = basis, state, train, held
        self.persons, self.gain = np.unique(persons, return_inverse=True)[1], 1.0
        self._adopt([Term(0, 0, 0), Term(1, 0, 0)], torch.zeros(2, dtype=torch.float64))
        self.noise = self._size(self._errors(self.coefficients, self.gain))
        self.change = self.noise**2

    def search(self) -> None:
        self._polish()
        for _ in range(SELECTIONS):
            self._select()
            self._polish()

    def replicates(self, weights: Iterable[Sequence[Tensor]]) -> Float[Tensor, "replicates terms"]:
        """A step from the fit for each weighting of each record's subjects, centred so that their mean is the fit."""
        steps = np.stack([least_squares(*self._normal(self.recursions, self.coefficients, each)) for each in weights])
        return self.coefficients + torch.from_numpy(steps - steps.mean(0))

    def scatter(self) -> Float[Tensor, " 2"]:
        """A reading's standard deviation about its forecast, as a constant plus a multiple of the forecast's size."""
        errors = self._errors(self.coefficients, self.gain)
        size = (torch.cat([one.values[one.targets] for one in self.recursions]) - errors).abs()
        if not len(errors):
            return errors.new_tensor([1, 0])
        line, _ = nnls(np.column_stack([np.ones(len(size)), size]), errors.abs().numpy() * np.sqrt(np.pi / 2))
        return torch.from_numpy(np.maximum(line, [max(LEAST_NOISE, self.noise / 100), 0]))

    def penalty(self, gain: float) -> Float[Tensor, "terms terms"] | None:
        """What holds a subject's coefficients to the cohort's: the information in so many average readings.

        That number is the one whose fits to the first half of held-out records best forecast the second half.
        There is no penalty, and no refinement, if the cohort's own coefficients do as well.
        """
        slopes = torch.cat([one.run(self.coefficients, gain, slopes=True).slopes for one in self.recursions])
        information = torch.from_numpy(steadied((slopes.T @ slopes).numpy() / max(len(slopes), 1)))
        recursion = Recursion(self.held, self.state, self.terms)
        counts = recursion.lane.bincount(minlength=len(recursion.control))
        is_early = torch.arange(len(recursion.lane)) < (counts.cumsum(0) - (counts + 1) // 2)[recursion.lane]
        fits = [recursion.refine(self.coefficients, worth * information, gain, is_early) for worth in PRIOR_READINGS]
        errors = torch.stack([recursion.run(fit, gain).errors for fit in (*fits, self.coefficients)], 1)
        choice = simplest(self._by_person(recursion, self._loss(errors) * ~is_early[:, None]))
        return PRIOR_READINGS[choice] * information if choice < len(fits) else None

    def _adopt(self, terms: list[Term], coefficients: Tensor) -> None:
        self.terms, self.coefficients = terms, coefficients
        self.recursions = [Recursion(record, self.state, terms) for record in self.train]

    def _select(self) -> None:
        every, known = self.basis.terms(self.state), dict(zip(self.terms, self.coefficients.tolist(), strict=True))
        current = torch.tensor([known.get(term, 0.0) for term in every], dtype=torch.float64)
        gram, moment = self._normal((Recursion(record, self.state, every) for record in self.train), current)
        # An outcome keeps a term for each treatment that reaches everyone, or an effect would be 0 with no interval.
        group = np.array([self.basis.drives[term.drive].source for term in every])
        group[
            [self.state >= self.basis.layout.outcomes or self.basis.factors[term.factor].is_mark for term in every]
        ] = -1
        fits = torch.from_numpy(eliminate(gram, moment + gram @ current.numpy(), group))
        recursion = Recursion(self.held, self.state, every)
        errors, *_, slopes = recursion.run(current, self.gain, slopes=True)
        losses = self._by_person(recursion, self._loss(errors[:, None] - slopes @ (fits - current).T))
        best = fits[simplest(losses, NEGLIGIBLE * self.change * len(errors))]
        if kept := best.nonzero()[:, 0].tolist():
            self._adopt([every[index] for index in kept], best[kept])
            # The fit is that of a linear model. Where the recursion departs far from it, start again from nothing.
            self.coefficients = min(best[kept], 0 * best[kept], key=lambda start: self._total(start, self.gain))

    def _polish(self) -> None:
        self.gain = min(GAINS, key=lambda gain: self._total(self.coefficients, gain))
        loss = self._total(self.coefficients, self.gain)
        for _ in range(STEPS):
            step = torch.from_numpy(least_squares(*self._normal(self.recursions, self.coefficients)))
            for halvings in range(HALVINGS):
                if (trial := self._total(moved := self.coefficients + step / 2**halvings, self.gain)) <= loss:
                    break
            if not trial <= loss:
                break
            self.coefficients, loss, gained = moved, trial, loss - trial
            if gained < 1e-4 * loss:
                break
        self.noise = self._size(self._errors(self.coefficients, self.gain))

    def _normal(
        self, recursions: Iterable[Recursion], coefficients: Tensor, weights: Sequence[Tensor] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The normal equations of a step from these coefficients."""
        gram, moment = np.zeros((len(coefficients),) * 2), np.zeros(len(coefficients))
        for index, recursion in enumerate(recursions):
            errors, *_, slopes = recursion.run(coefficients, self.gain, slopes=True)
            weight = (TAIL * self.noise / errors.abs()).clamp(max=1) * (
                weights[index][recursion.lane] if weights else 1
            )
            weighted = slopes.T * weight
            gram, moment = gram + (weighted @ slopes).numpy(), moment + (weighted @ errors).numpy()
        return gram, moment

    def _errors(self, coefficients: Tensor, gain: float) -> Float[Tensor, " targets"]:
        return torch.cat([recursion.run(coefficients, gain).errors for recursion in self.recursions])

    def _total(self, coefficients: Tensor, gain: float) -> float:
        return float(self._loss(self._errors(coefficients, gain)).sum().nan_to_num(torch.inf))

    def _loss(self, errors: Tensor) -> Tensor:
        """Huber's: squared up to TAIL deviations, and linear beyond."""
        core = errors.abs().clamp(max=TAIL * self.noise)
        return core * (2 * errors.abs() - core)

    def _by_person(self, recursion: Recursion, losses: Float[Tensor, "targets choices"]) -> np.ndarray:
        return np.stack([np.bincount(self.persons, column) for column in recursion.total(losses).T.numpy()])

    @staticmethod
    def _size(errors: Float[Tensor, " targets"]) -> float:
        return max(float(errors.square().mean().sqrt()), LEAST_NOISE) if len(errors) else 1.0
