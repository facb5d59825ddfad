"""The processes that `torchrun` started, as one group. A process started any other way is a group of one."""

import atexit
import os
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from irregular_data.errors import DataError


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _leave() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        # Gloo's threads need the GIL to free the last tensors, and abort the process if Python has begun to exit.
        time.sleep(0.5)


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # This process's.
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "ProcessGroup":
        if not under_torchrun():
            return cls(device)
        from accelerate import PartialState  # Slow to import.

        state = PartialState(cpu=device.type == "cpu")
        atexit.unregister(_leave)
        atexit.register(_leave)
        return cls(state.device, state.process_index, state.num_processes)

    def require_same(self, fingerprint: str) -> None:
        from accelerate.utils import gather_object

        if len(set(gather_object([fingerprint]))) > 1:
            raise DataError("The processes under torchrun have different cohorts or settings. Give each the same.")

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        from accelerate.utils import reduce

        return reduce(tensor.to(self.device), "sum").to(tensor.device) / self.size

    def share_gradients(self, parameters: list[nn.Parameter]) -> None:
        if self.size == 1:
            return
        # A process whose subjects never reach a parameter still has to send its zeros.
        own = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
        shared = self.mean(torch.cat([gradient.flatten() for gradient in own]))
        for parameter, gradient in zip(parameters, shared.split([part.numel() for part in own]), strict=True):
            parameter.grad = gradient.view_as(parameter)
