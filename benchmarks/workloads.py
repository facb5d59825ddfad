"""The solver workloads. Each is one forward and backward pass of the mean squared final state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import cdeite
from solvers import brownian

DRAWS = 64
BATCHES = {"dense": 256, "sparse": 64, "ode": 256, "sde": 1024}  # The SDE's batch counts paths, 64 a subject.


@dataclass
class Workload:
    field: cdeite.MLPField
    z0: Tensor
    control: cdeite.Control
    method: str = "midpoint"
    noise: cdeite.Brownian | None = None

    def run(self) -> tuple[Tensor, Tensor]:
        """The loss, and the first layer's gradient."""
        # Like the peers, it does not stop to look for failures.
        solution = cdeite.solve(self.field, self.z0, self.control, method=self.method, noise=self.noise, throw=False)
        loss = solution.final.square().mean()
        return loss, torch.autograd.grad(loss, list(self.field.parameters()))[0]

    def captured(self) -> Callable[[], tuple[Tensor, Tensor]]:
        """`run` as a CUDA graph: like a jitted peer, it is tied to this batch's shapes and skips Python."""
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            self.run()
        with torch.cuda.graph(graph, stream=side):
            loss, gradient = (part.detach() for part in self.run())

        def replay() -> tuple[Tensor, Tensor]:
            graph.replay()
            return loss, gradient

        replay.memory_of = self.run
        return replay

    @cached_property
    def padded(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The same job for the peers: z0, then increments and noise as (steps, batch, size), padded with zeros."""
        draws = self.noise.draws if self.noise else 1
        control = self.control.repeat(draws)
        position = torch.arange(control.steps, device=self.z0.device) - control.offsets[control.lane]

        def pad(rows: Tensor) -> Tensor:
            blank = rows.new_zeros(control.longest, len(control), rows.shape[1])
            return blank.index_put_((position, control.lane), rows)

        noise = None
        if self.noise:
            keys = self.noise.keys(self.control.subjects).to(self.z0.device)
            noise = pad(brownian.increments(keys, control, self.field.hidden))
        return self.z0.repeat(draws, 1), pad(control.moves.dense(control.channels)), noise


def build(name: str, batch: int, hidden: int, channels: int | None, device: str, events: float = 1) -> Workload:
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    batch = max(1, batch // DRAWS) if name == "sde" else batch
    # Record lengths are log-normal, with a median of 1, and capped.
    size = np.minimum(random.lognormal(0, 0.6, batch), 10 / 3) * events
    if name == "dense":
        control = cdeite.Control.from_increments(torch.randn(batch, int(60 * events), channels or 6) / 10)
    elif name == "sparse":
        channels, lengths = channels or 31, 2 * np.maximum(60 * size, 1).astype(int)
        dx = torch.zeros(batch, lengths.max(), channels)
        dx[:, ::2, 0] = torch.rand(batch, lengths.max() // 2) / 5
        values = dx[:, 1::2, 1:]
        values += torch.randn(values.shape) / 10 * (torch.rand(values.shape) < min(3 / (channels - 1), 0.5))
        control = cdeite.Control.from_increments(dx, lengths)
    else:
        lane = np.repeat(np.arange(batch), random.poisson(10 * size))
        doses = np.column_stack([lane, random.uniform(0, 4 * size[lane]), np.ones(len(lane)), random.random(len(lane))])
        control = cdeite.schedule(4 * size, step=0.1, doses=doses, channels=2)
    field = cdeite.MLPField(hidden, 2 * hidden if hidden < 128 else hidden, control.channels, diffusion=name == "sde")
    workload = Workload(field.to(device), torch.randn(batch, hidden).to(device), control.to(device, torch.float32))
    if name == "sde":
        workload.method, workload.noise = "euler", cdeite.Brownian(0, DRAWS)
    return workload
