"""Follow patients as their events arrive."""
