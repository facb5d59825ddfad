"""The layers that the neural baselines share."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

Memory = tuple[Tensor, ...]  # A backbone's, with a row per lane. It begins with the latest output.
Sequences = Float[Tensor, "lanes bins features"]


class Backbone(nn.Module):
    """A causal network over bins."""

    def forward(self, inputs: Sequences, memory: Memory | None = None) -> tuple[Sequences, Memory]:
        raise NotImplementedError

    def remember(self, inputs: Sequences, lengths: Int[Tensor, " lanes"]) -> Memory:
        """The memory after so many of each lane's inputs."""
        raise NotImplementedError

    def onward(self, inputs: Sequences, memory: Memory) -> Sequences:
        """The output now, and after each of these inputs."""
        return torch.cat([memory[0][:, None], self(inputs, memory)[0]], 1)


class Recurrent(Backbone):
    def __init__(self, inputs: int, hidden: int, kind: type[nn.LSTM | nn.GRU] = nn.LSTM) -> None:
        super().__init__()
        self.cells, self.parts = kind(inputs, hidden, batch_first=True), 2 if kind is nn.LSTM else 1
        with torch.no_grad():  # Some units start with a long memory, which a short fit would not have time to grow.
            self.cells.get_parameter("bias_hh_l0")[hidden : 2 * hidden] = torch.linspace(0, 4, hidden)
            if kind is nn.LSTM:
                self.cells.get_parameter("bias_hh_l0")[:hidden] = -torch.linspace(0, 2, hidden)

    def forward(self, inputs: Sequences, memory: Memory | None = None) -> tuple[Sequences, Memory]:
        start = memory and tuple(part[None].contiguous() for part in memory)
        outputs, final = self.cells(inputs, start[0] if start and self.parts == 1 else start)
        return outputs, self._rows(final)

    def remember(self, inputs: Sequences, lengths: Int[Tensor, " lanes"]) -> Memory:
        return self._rows(self.cells(pack_padded_sequence(inputs, lengths.cpu(), True, enforce_sorted=False))[1])

    def _rows(self, final: Tensor | Memory) -> Memory:
        return (final[0],) if self.parts == 1 else tuple(part[0] for part in final)


class Totalled(Backbone):
    """A backbone that reads its last few inputs as running totals, which it cannot forget. They end its memory."""

    def __init__(self, inner: Backbone, totals: int) -> None:
        super().__init__()
        self.inner, self.totals = inner, totals

    def forward(self, inputs: Sequences, memory: Memory | None = None) -> tuple[Sequences, Memory]:
        inputs, totals = self._add_up(inputs, memory[-1][:, None] if memory else 0.0)
        outputs, memory = self.inner(inputs, memory and memory[:-1])
        return outputs, (*memory, totals[:, -1])

    def remember(self, inputs: Sequences, lengths: Int[Tensor, " lanes"]) -> Memory:
        inputs, totals = self._add_up(inputs, 0.0)
        return (*self.inner.remember(inputs, lengths), totals[torch.arange(len(totals)), lengths - 1])

    def _add_up(self, inputs: Sequences, before: Tensor | float) -> tuple[Sequences, Sequences]:
        totals = before + inputs[..., -self.totals :].cumsum(1)
        return torch.cat([inputs[..., : -self.totals], totals.asinh()], -1), totals


class Readout(nn.Module):
    """A linear map plus a perceptron, which starts at zero."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.direct = nn.Linear(inputs, outputs, bias=False)
        for parameter in (*self.last.parameters(), self.direct.weight):
            nn.init.zeros_(parameter)

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        return self.direct(inputs) + self.last(nn.functional.silu(self.first(inputs)))


def with_static(inputs: Sequences, static: Float[Tensor, "lanes static"]) -> Sequences:
    return torch.cat([inputs, static[:, None].expand(-1, inputs.shape[1], -1)], -1)
