"""The one training loop."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.models.data import Job, Objective, Positions, TrainingData
from cdeite.training.checkpoints import Checkpoint
from cdeite.training.jobs import run_jobs
from cdeite.training.process_group import ProcessGroup
from cdeite.training.settings import TrainingSettings
from cdeite.training.soap import Soap

LEAST_UPDATES, MOST_EVENTS = 400, 8_000_000
AMPLE_UPDATES = 1500  # Past this many, a process group's batch grows with its size.
SPIKE, STRIKES, LEAST_PACE = 100.0, 3, 1 / 16
KNEE = 1e-3  # The lasso is quadratic below this size. A sharp sign would turn round-off into a different fit.
HISTORY = ["model", "network", "update", "training_loss", "held_out_loss"]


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
class ExplosionGuard:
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


@dataclass(frozen=True, eq=False)
class Loop:
    """The `Trainer`: SOAP with a lasso penalty, and a rate that rises and falls once."""

    settings: TrainingSettings = field(default_factory=TrainingSettings)
    epochs: int | None = None
    group: ProcessGroup = field(default_factory=ProcessGroup)
    checkpoints: Path | None = None  # What the names of checkpoint files begin with.
    logs: dict[str, list[list[list[float]]]] = field(default_factory=dict)  # By name, each network's checks.

    def run(self, jobs: Sequence[Job], label: str, device: torch.device) -> None:
        run_jobs(jobs, label, device)

    def mean(self, tensor: Tensor) -> Tensor:
        return self.group.mean(tensor)

    def minimise(self, objective: Objective, data: TrainingData) -> Job:
        """The job ends with the best weights in the objective's module."""
        log: list[list[float]] = []
        self.logs.setdefault(objective.name, []).append(log)  # Now, since jobs start in any order.
        return self._descend(objective, data, log)

    @property
    def history(self) -> pd.DataFrame:
        logs = self.logs.items()
        return pd.DataFrame(
            [(name, n, *row) for name, each in logs for n, log in enumerate(each) for row in log], None, HISTORY
        )

    def _descend(self, objective: Objective, data: TrainingData, log: list[list[float]]) -> Job:
        module, random, group, settings = objective.module, objective.random, self.group, self.settings
        per_epoch, updates = self._schedule(objective, data)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        weights, others = ([part for part in parameters if (part.ndim > 1) == matrix] for matrix in (True, False))
        optimiser = Soap(
            [{"params": weights, "weight_decay": settings.weight_decay * objective.decay}, {"params": others}]
        )
        shuffle, lasso = (
            int(random.integers(1 << 62)),
            settings.sparsity / math.sqrt(data.mean_events * len(data.train)),
        )
        checkpoint = self.checkpoints and Checkpoint(self.checkpoints, objective.name, module)
        best, guard, done, recent, first_weights = (
            EarlyStopping(),
            ExplosionGuard(),
            0,
            [],
            copy.deepcopy(module.state_dict()),
        )
        if checkpoint and (saved := checkpoint.read()):
            module.load_state_dict(saved["module"])
            optimiser.load_state_dict(saved["optimiser"])
            best, guard, done = EarlyStopping(**saved["best"]), ExplosionGuard(**saved["guard"]), saved["done"]
            random.bit_generator.state, log[:], recent = saved["random"], saved["log"], saved["recent"]

        batches: list[Positions] = []
        while done < updates:
            epoch, turn = divmod(done, per_epoch)
            if not turn or not batches:
                batches = np.array_split(np.random.default_rng([shuffle, epoch]).permutation(data.train), per_epoch)
            done += 1
            progress, rate = done / updates, settings.learning_rate * objective.pace * guard.pace
            for own in optimiser.param_groups:
                own["lr"] = rate * min(progress / 0.05, 0.01 + (1 - progress) / 0.95)
            optimiser.zero_grad()
            mine = batches[turn][group.rank :: group.size]
            if len(mine) and (loss := objective.loss(mine, progress)).requires_grad:
                (loss * (len(mine) * group.size / len(batches[turn]))).backward()
                recent.append(loss.item())
            group.share_gradients(parameters)
            if guard.trips(_step(optimiser, weights, parameters, lasso)):
                module.load_state_dict(best.weights or first_weights)
                optimiser.state.clear()
            if done * settings.checks // updates > (done - 1) * settings.checks // updates:
                with torch.no_grad():
                    best.consider(module, held_out := group.mean(objective.validate().cpu()))
                log.append([done, float(np.mean(recent or np.nan)), held_out.mean().item()])
                done, recent = updates if best.misses >= settings.patience and progress > 0.5 else done, []
            if checkpoint and not group.rank and (checkpoint.is_due or done == updates):
                state: dict[str, Any] = {"module": module.state_dict(), "optimiser": optimiser.state_dict()}
                state |= {"best": vars(best), "guard": vars(guard), "log": log, "recent": recent}
                checkpoint.write(state | {"done": done, "random": random.bit_generator.state})
            yield progress
        if best.weights is None:
            raise ArithmeticError("Training never gave a finite held-out loss. Look for extreme values in the cohort.")
        module.load_state_dict(best.weights)

    def _schedule(self, objective: Objective, data: TrainingData) -> tuple[int, int]:
        """The number of updates in an epoch, and in all."""
        size = self.settings.batch_size or int(np.clip(min(len(data.train) // 8, 20_000 / data.mean_events), 4, 32))
        per_epoch, events = math.ceil(len(data.train) / size), data.mean_events * len(data.train)
        epochs = self.epochs or max(min(max(objective.epochs, LEAST_UPDATES / per_epoch), MOST_EVENTS / events), 1)
        per_epoch = math.ceil(per_epoch / np.clip(epochs * per_epoch / AMPLE_UPDATES, 1, self.group.size))
        return per_epoch, min(updates := math.ceil(epochs * per_epoch), objective.most_updates or updates)


@torch.no_grad()
def _step(
    optimiser: torch.optim.Optimizer, weights: list[nn.Parameter], parameters: list[nn.Parameter], lasso: float
) -> float:
    """Returns the gradient's norm before clipping."""
    for weight in weights:
        if weight.grad is not None:
            weight.grad.add_(weight.clamp(-KNEE, KNEE), alpha=lasso / KNEE)
    if math.isfinite(norm := nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).item()):
        optimiser.step()
    return norm
