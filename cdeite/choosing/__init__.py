"""Rank plans for each patient by a stated aim, under limits on doses and risks."""
