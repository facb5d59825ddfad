"""The one training loop."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.models.data import Positions, TrainingData
from cdeite.training.checkpoints import Checkpoint
from cdeite.training.jobs import Job
from cdeite.training.soap import Soap

EPOCHS, LEAST_UPDATES, MOST_EVENTS = 25, 400, 8_000_000
AMPLE_UPDATES = 1500  # Past this many, a team's batch grows with its size.
RATE, WEIGHT_DECAY = 0.02, 0.1
SPARSITY = 0.04  # The lasso penalty, times the root of the number of events.
CHECKS, PATIENCE = 10, 3
SPIKE, STRIKES, LEAST_PACE = 100.0, 3, 1 / 16

Objective = Callable[[Positions, float], Tensor]  # From a batch and the share of training done, to a mean loss.
Validation = Callable[[], Float[np.ndarray, " subjects"]]  # Each held-out subject's loss.


@dataclass
class EarlyStopping:
    weights: dict[str, Tensor] | None = None
    losses: Float[Tensor, " subjects"] | None = None  # The lowest so far.
    misses: int = 0

    def consider(self, module: nn.Module, losses: Float[Tensor, " subjects"]) -> None:
        """A later model has had the gentler steps, so an earlier one has to beat it clearly."""
        gaps = losses - (losses if self.losses is None else self.losses)
        if not gaps.mean() <= 1.5 * gaps.std(correction=0) / math.sqrt(len(gaps)):
            self.misses += self.weights is not None
            return
        self.weights, self.misses = copy.deepcopy(module.state_dict()), 0
        self.losses = losses if gaps.sum() <= 0 else self.losses


@dataclass
class Brake:
    """Notices when gradients explode. They then mean nothing, so training would not recover by itself."""

    usual: float | None = None  # The log of the gradient's recent norm.
    strikes: float = 0.0
    pace: float = 1.0  # The share of the learning rate that is left.

    def trips(self, norm: float) -> bool:
        """One spike is an odd batch. Several close together halve the pace."""
        if norm == 0:
            return False
        if math.isfinite(norm) and (self.usual is None or math.log(norm / SPIKE) < self.usual):
            self.usual = math.log(norm) if self.usual is None else 0.95 * self.usual + 0.05 * math.log(norm)
            self.strikes = max(self.strikes - 0.1, 0)
            return False
        self.strikes += 1
        if self.strikes < STRIKES or self.pace <= LEAST_PACE:
            return False
        self.usual, self.strikes, self.pace = None, 0.0, self.pace / 2
        return True


def train(
    module: nn.Module,
    objective: Objective,
    validate: Validation,
    data: TrainingData,
    random: np.random.Generator,
    *,
    rate: float = RATE,
    usual_epochs: float = EPOCHS,
    most_updates: int | None = None,
) -> Job:
    """SOAP with a lasso penalty and a rate that rises and falls once. Ends with the best weights in `module`.

    `random` is the generator that the objective draws from, which a checkpoint has to keep. `usual_epochs`
    serves a cohort of middling size if the user gave no number, and `most_updates` holds whatever they gave.
    """
    team, (per_epoch, updates) = data.team, _schedule(data, usual_epochs)
    updates = min(updates, most_updates or updates)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    weights, others = ([part for part in parameters if (part.ndim > 1) == matrix] for matrix in (True, False))
    groups = [{"params": weights, "weight_decay": WEIGHT_DECAY}, {"params": others, "weight_decay": 0.0}]
    optimiser = Soap(groups)
    shuffle, lasso = int(random.integers(1 << 62)), SPARSITY / math.sqrt(data.mean_events * len(data.train))
    checkpoint, best, done = data.checkpoints and Checkpoint(data.checkpoints, module), EarlyStopping(), 0
    brake, first_weights = Brake(), copy.deepcopy(module.state_dict())
    if checkpoint and (saved := checkpoint.read()):
        module.load_state_dict(saved["module"])
        optimiser.load_state_dict(saved["optimiser"])
        best, done, random.bit_generator.state = EarlyStopping(**saved["best"]), saved["done"], saved["random"]
        brake = Brake(**saved["brake"])

    batches: list[Positions] = []
    while done < updates:
        epoch, turn = divmod(done, per_epoch)
        if not turn or not batches:
            batches = np.array_split(np.random.default_rng([shuffle, epoch]).permutation(data.train), per_epoch)
        done += 1
        progress = done / updates
        for group in optimiser.param_groups:
            group["lr"] = rate * brake.pace * min(progress / 0.05, 0.01 + (1 - progress) / 0.95)
        optimiser.zero_grad()
        if len(mine := batches[turn][team.rank :: team.size]) and (loss := objective(mine, progress)).requires_grad:
            (loss * (len(mine) * team.size / len(batches[turn]))).backward()
        team.share_gradients(parameters)
        if brake.trips(_step(optimiser, weights, parameters, lasso)):
            module.load_state_dict(best.weights or first_weights)
            optimiser.state.clear()
        if done * CHECKS // updates > (done - 1) * CHECKS // updates:
            with torch.no_grad():  # The team's mean, so that round-off cannot make one process stop alone.
                best.consider(module, team.mean(torch.from_numpy(validate())))
            done = updates if best.misses >= PATIENCE and progress > 0.5 else done
        if checkpoint and not team.rank and (checkpoint.is_due or done == updates):
            state: dict[str, Any] = {"module": module.state_dict(), "optimiser": optimiser.state_dict()}
            state |= {"best": vars(best), "brake": vars(brake)}
            checkpoint.write(state | {"done": done, "random": random.bit_generator.state})
        yield progress
    if best.weights is None:
        raise ArithmeticError("Training never gave a finite held-out loss. Look for extreme values in the cohort.")
    module.load_state_dict(best.weights)


def _schedule(data: TrainingData, usual_epochs: float = EPOCHS) -> tuple[int, int]:
    """The number of updates in an epoch, and in all."""
    size = int(np.clip(min(len(data.train) // 8, 20_000 / data.mean_events), 4, 32))
    per_epoch, events = math.ceil(len(data.train) / size), data.mean_events * len(data.train)
    epochs = data.epochs or max(min(max(usual_epochs, LEAST_UPDATES / per_epoch), MOST_EVENTS / events), 1)
    per_epoch = math.ceil(per_epoch / np.clip(epochs * per_epoch / AMPLE_UPDATES, 1, data.team.size))
    return per_epoch, math.ceil(epochs * per_epoch)


@torch.no_grad()
def _step(
    optimiser: torch.optim.Optimizer, weights: list[nn.Parameter], parameters: list[nn.Parameter], lasso: float
) -> float:
    """Returns the gradient's norm before clipping."""
    for weight in weights:
        if weight.grad is not None:
            weight.grad.add_(weight.sign(), alpha=lasso)
    if math.isfinite(norm := nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).item()):
        optimiser.step()
    return norm
