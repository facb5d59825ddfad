"""How a fitted model answers a plan."""
