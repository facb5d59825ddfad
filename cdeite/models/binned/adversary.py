"""A head that predicts the next bin's orders from a state, and two ways for the state to thwart it."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.func import functional_call

from cdeite.heads.balancing import reverse_gradient
from cdeite.models.binned.batches import Batch, Windows
from cdeite.models.binned.layers import Sequences, perceptron
from cdeite.models.binned.neural import pick
from cdeite.models.binned.propensities import Orders
from irregular_data.layout import Layout

WIDTH, MOST_STATES = 24, 600


class Adversary(nn.Module):
    def __init__(self, layout: Layout, hidden: int) -> None:
        super().__init__()
        self.orders = Orders(layout)
        self.head = perceptron(hidden, WIDTH, self.orders.occurs.numel())

    def reversal(self, batch: Batch, states: Sequences, strength: float, windows: Windows | None = None) -> Tensor:
        """The head's cross-entropy, whose gradient reaches the states reversed."""
        chosen, labels = self._examples(batch, states, windows)
        return -self.orders.log_chance(self.head(reverse_gradient(chosen, strength)), labels).sum() / max(
            len(labels), 1
        )

    def confusion(self, batch: Batch, states: Sequences, strength: float) -> Tensor:
        """The head learns the orders from fixed states, and the states learn to leave a fixed head guessing."""
        chosen, labels = self._examples(batch, states, None)
        learning = self.orders.log_chance(self.head(chosen.detach()), labels).sum()
        fixed = {name: parameter.detach() for name, parameter in self.head.named_parameters()}
        uniform = self.orders.occurs / self.orders.occurs.sum(1, keepdim=True)
        guessing = (self.orders.chances(functional_call(self.head, fixed, chosen)) * uniform).sum()
        return -(learning + strength * guessing) / max(len(labels), 1)

    def _examples(
        self, batch: Batch, states: Sequences, windows: Windows | None
    ) -> tuple[Float[Tensor, "rows hidden"], Tensor]:
        """Some of the states that a whole bin follows, with its orders. They are the records' or the windows'."""
        record = torch.arange(len(states), device=states.device) if windows is None else windows.record
        origin = torch.zeros_like(record) if windows is None else windows.origin
        edge = origin[:, None] + torch.arange(states.shape[1], device=states.device)
        places = (edge + 1 < batch.edges[record, None]).nonzero()
        lane, position = places[:: 1 + len(places) // MOST_STATES].T
        return pick(states, lane, position), self.orders(batch)[record[lane], edge[lane, position]]
