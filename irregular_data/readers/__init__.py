"""Readers. Each one turns its format into tables of events, and `assemble` validates those into a cohort."""

from irregular_data.readers.events import read_events
from irregular_data.readers.visits import read_visits

__all__ = ["read_events", "read_visits"]
