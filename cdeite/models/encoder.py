"""The interface of an encoder."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from cdeite.models.base import SequenceModel
from cdeite.models.data import TrainingData
from cdeite.models.decoder import EncoderDecoder
from cdeite.models.filter import Filter
from cdeite.parts import Part
from irregular_data.errors import DataError
from irregular_data.layout import Layout
from solvers.choice import Solver


class Encoder(Part):
    """The settings of a sequence model, from which each member of an ensemble is built.

    A subclass is a frozen dataclass of those settings, and gives `build`.

    Example:
        >>> estimator = cdeite.GCDE(horizon=6, encoder=cdeite.encoders.ODE(hidden=16))
    """

    infused: ClassVar[bool] = True  # Whether a rate also moves a channel of the control, as well as being an input.
    takes_logs: ClassVar[bool] = True  # Whether it may model a skewed variable in logs.
    takes_censored: ClassVar[bool] = True  # Whether it tells a limit of detection from a value.

    def build(self, layout: Layout, solver: Solver, seed: int) -> SequenceModel:
        """One untrained member."""
        raise NotImplementedError(f"{type(self).__name__} needs a method build(layout, solver, seed).")

    def members(self, data: TrainingData, seeds: Sequence[int]) -> Sequence[SequenceModel]:
        """A member for each seed. An encoder whose form depends on the cohort overrides this and `restore`."""
        return [self.build(data.layout, data.solver, seed) for seed in seeds]

    def regression(self, member: SequenceModel) -> SequenceModel:
        """The member as a model whose `forecast` is a regression on the plan."""
        if not isinstance(member, Filter):
            raise DataError(f"{type(member).__name__} is no Filter, so it cannot be given a decoder. Use it in GCDE.")
        return EncoderDecoder(member)

    def restore(self, layout: Layout, solver: Solver, seed: int, shape: Mapping[str, Any]) -> SequenceModel:
        """A member with this `shape`, ready for the weights in a file."""
        return self.build(layout, solver, seed)
