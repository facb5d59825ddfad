"""Run a study over several seeds, and print each figure's mean and standard deviation."""

import argparse
from collections.abc import Callable, Iterator

import pandas as pd

TEST = 1000  # Added to a seed to draw its test cohort.
Figures = Iterator[tuple[str, str, float]]  # A setting, a figure's name and its value.


def over_seeds(study: Callable[[int, int], Figures], description: str | None) -> None:
    """`study` takes a seed, which draws the cohort and starts the fit, and the number of networks."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--networks", type=int, default=2)
    args = parser.parse_args()
    rows = [row for seed in range(args.seeds) for row in study(seed, args.networks)]
    values = pd.DataFrame(rows, columns=["setting", "figure", "value"]).groupby(["setting", "figure"], sort=False)
    print(values["value"].agg(["mean", "std", "min", "max"]).to_string(float_format="{:.3f}".format))
