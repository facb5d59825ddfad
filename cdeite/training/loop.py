"""The one training loop, and a way to run several at once."""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch
from jaxtyping import Float
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from cdeite.training.data import Positions, TrainingData
from solvers.threads import one_thread_each

EPOCHS, LEAST_UPDATES, MOST_EVENTS = 25, 400, 8_000_000
RATE, WEIGHT_DECAY = 0.015, 0.1
SPARSITY = 0.02  # The lasso penalty, times the root of the number of events.
CHECKS, PATIENCE = 10, 3

Objective = Callable[[Positions, float], Tensor]  # From a batch and the share of training done, to a mean loss.
Validation = Callable[[], Float[np.ndarray, " subjects"]]  # Each held-out subject's loss.
Job = Iterator[float]  # Work that yields the share of it that is done.


def train(
    module: nn.Module, objective: Objective, validate: Validation, data: TrainingData, random: np.random.Generator
) -> Job:
    """AdamW with a lasso penalty and a rate that rises and falls once. Ends with the best weights in `module`."""
    size = int(np.clip(min(len(data.train) // 8, 20_000 / data.mean_events), 4, 32))
    per_epoch, events = math.ceil(len(data.train) / size), data.mean_events * len(data.train)
    epochs = data.epochs or max(min(max(EPOCHS, LEAST_UPDATES / per_epoch), MOST_EVENTS / events), 1)
    updates = math.ceil(epochs * per_epoch)
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    weights = [parameter for parameter in trained.values() if parameter.ndim > 1]
    others = [parameter for parameter in trained.values() if parameter.ndim <= 1]
    groups = [{"params": weights, "weight_decay": WEIGHT_DECAY}, {"params": others, "weight_decay": 0.0}]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    best, best_losses, misses = None, None, 0
    batches: list[Positions] = []
    for update in range(1, updates + 1):
        progress = update / updates
        batches = batches or np.array_split(random.permutation(data.train), per_epoch)
        for group in optimiser.param_groups:
            group["lr"] = RATE * min(progress / 0.05, 0.01 + (1 - progress) / 0.95)
        optimiser.zero_grad()
        if (loss := objective(batches.pop(), progress)).requires_grad:
            loss.backward()
        _step(optimiser, weights, list(trained.values()), SPARSITY / math.sqrt(events))
        if update * CHECKS // updates > (update - 1) * CHECKS // updates:
            with torch.no_grad():
                losses = validate()
            # A later model has had the gentler steps, so an earlier one has to beat it clearly.
            if best_losses is not None and _clearly_worse(losses, best_losses):
                misses += 1
            elif np.isfinite(losses).all():
                best, misses = copy.deepcopy(module.state_dict()), 0
                best_losses = losses if best_losses is None or losses.sum() < best_losses.sum() else best_losses
            if misses >= PATIENCE and progress > 0.5:
                break
        yield progress
    if best is None:
        raise ArithmeticError("Training never gave a finite held-out loss. Look for extreme values in the cohort.")
    module.load_state_dict(best)


@torch.no_grad()
def _step(
    optimiser: torch.optim.Optimizer, weights: list[nn.Parameter], parameters: list[nn.Parameter], lasso: float
) -> None:
    for weight in weights:
        if weight.grad is not None:
            weight.grad.add_(weight.sign(), alpha=lasso)
    if nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).isfinite():
        optimiser.step()


def _clearly_worse(losses: np.ndarray, reference: np.ndarray) -> bool:
    gaps = losses - reference
    return not gaps.mean() <= 1.5 * gaps.std() / math.sqrt(len(gaps))


def run_jobs(jobs: Sequence[Job], label: str, device: torch.device) -> None:
    """Run each job on a core of its own, so that results do not depend on how many cores there are."""
    console, stop = Console(stderr=True), threading.Event()
    bar = Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter))
    task, done = bar.add_task(label, total=len(jobs)), [0.0] * len(jobs)

    def work(index: int) -> None:
        try:
            with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
                for share in jobs[index]:
                    done[index] = share
                    if stop.is_set():
                        return
                    bar.update(task, completed=sum(done))
        except BaseException:
            stop.set()
            raise
        done[index] = 1.0

    _settle(device)
    with bar, one_thread_each() as cores, ThreadPoolExecutor(cores) as pool:
        try:
            list(pool.map(work, range(len(jobs))))
        finally:
            stop.set()  # So that an interrupt does not wait for the other jobs.
    _settle(device)


def _settle(device: torch.device) -> None:
    """Each job has its own stream, which does not wait for the others."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
