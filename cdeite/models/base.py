"""The interface of a sequence model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.likelihoods.gaussian import LOG_SCALES
from cdeite.models.batch import Adjustment, Batch
from cdeite.models.data import EPOCHS, Job, Objective, Positions, TrainingData
from cdeite.models.forecast import DRAWS, Draws, Forecast, Future, keyed_by_draw
from cdeite.models.state import State, beginning, states_before, take
from irregular_data.errors import DataError
from irregular_data.layout import Layout
from solvers.control import Control

Emission = Float[Tensor, "lanes readings 2"]  # The mean and log scale of a reading of each variable, in standard units.


class SequenceModel(nn.Module, ABC):
    """Turns a record into a state, and a state into the distribution of the next readings.

    A subclass gives `advance` and `emit`. Training, forecasts, rules, events and streams follow from those.
    `Filter` gives both, and quicker ways to the rest, for any differential equation that jumps at readings.

    Args:
        layout: How the cohort's variables appear in a control.
        hidden: The size of the state that heads read.
        seed: It sets the model's bootstrap of the persons, and its simulated visits.

    Example:
        >>> network = model.fitted.ensemble.members[0]
        >>> state = network.advance(None, network.layout.record(cohort, cohort.last))
    """

    resumable = True  # Whether advancing in two parts gives the state that advancing at once does.
    label = "outcome"  # Its name in `history_`.
    pace: ClassVar[float] = 1.0  # The share of the learning rate that suits it.
    decay: ClassVar[float] = 1.0  # And of the weight decay.
    epochs: float = EPOCHS  # What suits it on a cohort of middling size.
    resampling: ClassVar[float] = 1.0  # How far its persons' weights go from equal towards a bootstrap's.

    def __init__(self, layout: Layout, hidden: int, seed: int) -> None:
        super().__init__()
        self.layout, self.hidden, self.seed = layout, hidden, seed
        self.shape: dict[str, Any] = {}  # What a fit chose about its form, as JSON can hold it; see `Encoder.restore`.
        self.modelled = [variable.name for variable in layout.scaling.variables]  # Those that a rule may read.
        self.columns = list(range(layout.readings))  # The readings that `emit` means anything for.

    @abstractmethod
    def advance(self, state: State | None, control: Control) -> State:
        """The state at the end of the control, from this state or from the start of a record."""

    def emit(self, state: State, static: Float[Tensor, "lanes static"]) -> Emission:
        """What to expect of a reading now. Only a model that regresses on the plan can do without it."""
        raise NotImplementedError(f"{type(self).__name__} needs a method emit(state, static).")

    def batch(
        self, data: TrainingData, subjects: Positions, random: np.random.Generator, progress: float, whole: bool
    ) -> Batch:
        """The losses of these training subjects. Unless `whole`, no head reads the states or the targets."""
        control = data.select(subjects)
        return Batch.of_readings(data, subjects, control, self.predictions(control), random, progress, whole)

    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        """The part of the state that sums up a history. By default, its first field."""
        return state[0]

    def forecast(self, state: State, future: Future) -> Forecast:
        """The outcomes under fixed plans. By default it is the g-formula, over simulated visits."""
        return Forecast.of_draws(self.layout, *self._courses(state, future, 1))

    def simulate(self, state: State, control: Control, after: Float[np.ndarray, "lanes after"]) -> Emission:
        """What is expected just before these times, if each reading is the model's own mean plus that much noise."""
        readings = replace(control.readings, value=control.readings.value.clone())
        control = replace(control, readings=readings)
        for own, expected in self._visit(state, control):
            readings.value[own] = expected[:, 0] + expected[:, 1].clamp(*LOG_SCALES).exp() * readings.value[own]
        time, order = torch.from_numpy(after).sort(1)
        lane = torch.arange(len(after)).repeat_interleave(after.shape[1])
        answers = torch.empty(after.size, self.layout.readings, 2)
        for rows, there in states_before(self.advance, state, control, lane, time.flatten()):
            place = lane[rows] * after.shape[1] + order.flatten()[rows]
            answers[place] = self.emit(there, control.static[lane[rows]]).cpu()
        return answers

    def predictions(self, control: Control) -> Float[Tensor, "readings 2"]:
        """On the CPU, the mean and log scale expected of each of these records' readings, just before it."""
        expected = torch.empty(len(control.readings), 2)
        for own, parameters in self._visit(self.advance(None, beginning(control)), control):
            expected[own] = parameters
        return expected

    def add_noise(self) -> None:
        """Make its forecasts paths of an SDE, whose spread counts as uncertainty about the mean."""
        raise DataError(f"heads.Epistemic needs a neural differential equation, and {type(self).__name__} is not one.")

    def constrain(self) -> None:
        """Bring the weights back within any bounds. It runs before each batch and each validation."""

    def learn(self, data: TrainingData, adjustment: Adjustment, most_updates: int | None = None) -> Job:
        """Train on a Bayesian bootstrap of the persons."""
        random = np.random.default_rng(self.seed)
        resampled = self.resampling * data.bootstrap(random) + (1 - self.resampling)

        def run(subjects: Positions, random: np.random.Generator, progress: float) -> Batch:
            self.constrain()
            return self.batch(data, subjects, random, progress, adjustment.reads_batch)

        def loss(subjects: Positions, progress: float) -> Tensor:
            batch = run(subjects, random, progress)
            losses = (adjustment.weighted(batch) + batch.penalties) * resampled[subjects]
            return losses.mean() + adjustment.loss(batch)

        def validate() -> Float[Tensor, " subjects"]:
            """With the heads' terms, or an early network that had yet to heed them could be the one kept."""
            batch = run(data.validation, np.random.default_rng(data.seed), 1.0)
            return adjustment.weighted(batch) + adjustment.loss(batch)

        both, pace = nn.ModuleList([self, adjustment]), min(self.pace, adjustment.pace)
        objective = Objective(self.label, both, loss, validate, random, pace, self.epochs, most_updates, self.decay)
        return data.trainer.minimise(objective, data)

    def _visit(self, state: State, control: Control) -> Iterator[tuple[Int[Tensor, " some"], Float[Tensor, "some 2"]]]:
        """Each lane's next visit in turn: where its readings are, and what is expected of them."""
        readings, steps = control.readings, control.readings.step.unique_consecutive()
        for rows, there in states_before(self.advance, state, control, control.lane[steps], control.clock[steps]):
            offsets, own = readings.entries(steps[rows])
            expected = self.emit(there, control.static[control.lane[steps[rows]]]).cpu()
            yield own, expected[torch.repeat_interleave(offsets.diff()), readings.channel[own]]

    def _courses(self, state: State, future: Future, stream: int) -> tuple[Draws, Draws]:
        control = keyed_by_draw(future.with_visits(self.seed), DRAWS, stream)
        start = take(state, np.tile(future.owner, DRAWS))
        return future.moments(self.simulate(start, control, np.tile(future.after, (DRAWS, 1))))
