"""How something recorded is distributed, given a state."""
