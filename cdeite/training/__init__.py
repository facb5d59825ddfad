"""The one training loop, and the fit of each part of an ensemble."""
