"""Live streams: each patient's rows as they arrive, and the model's state at snapshots among them."""

from cdeite.streaming.stream import Stream

__all__ = ["Stream"]
