"""How a record becomes a state, and what that state predicts."""

from cdeite.models.base import SequenceModel
from cdeite.models.filter import Filter
from irregular_data.layout import Layout

__all__ = ["Filter", "Layout", "SequenceModel"]
