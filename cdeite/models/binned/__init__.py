"""Sequence models that cut a record into bins."""
