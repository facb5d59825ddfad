"""Training data, batches, and the one loop that every network is trained by."""
