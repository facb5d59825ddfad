"""Turn any table into checked rows, whatever its format. The readers, graphs and streams all build on this."""
