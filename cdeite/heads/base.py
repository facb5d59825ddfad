"""What a head can do."""

from typing import ClassVar

from jaxtyping import Float
from torch import Tensor, nn

from cdeite.models.network import Network
from cdeite.training.batch import Batch
from cdeite.training.data import TrainingData


class Head:
    """Override any of these. Heads act during training, so a saved model forecasts without them."""

    diffusion: ClassVar[bool] = False  # Whether the decoder is to be an SDE.

    @property
    def needs_decoder(self) -> bool:
        return self.diffusion or type(self).log_weight is not Head.log_weight

    def prepare(self, data: TrainingData) -> None:
        """Runs once per fit, before any network is trained: the place to fit a nuisance model."""

    def build(self, network: Network) -> nn.Module:
        """The head's own parameters for one network, which are trained along with it."""
        return nn.Identity()

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""] | float:
        """A term to add to the loss, whose other terms are means over measurements."""
        return 0.0

    def log_weight(self, module: nn.Module, batch: Batch) -> Float[Tensor, " targets"] | float:
        """The log of a weight for each target of `batch.windows`. The heads' weights multiply."""
        return 0.0
