"""A large cohort from Parquet to forecasts in one process, with its peak memory, and the time to import cdeite.

    python benchmarks/scale.py          # 100,000 stays with 50 million events
    python benchmarks/scale.py 5        # A tenth of that

The peak is the whole process's resident memory during each stage, torch included. It needs Linux.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from measure import median_seconds, resident_megabytes
from reading import read, write

import cdeite

STARTS = {
    "import torch": ["-c", "import torch"],
    "import cdeite": ["-c", "import cdeite"],
    "from cdeite import GCDE": ["-c", "from cdeite import GCDE"],
    "cdeite --help": ["-m", "cdeite", "--help"],
}


@contextmanager
def stage(name: str) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = time.perf_counter()
    yield
    print(f"| {name} | {time.perf_counter() - start:.1f} | {resident_megabytes('VmHWM') / 1000:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("millions", nargs="?", type=float, default=50, help="the size, in millions of events")
    parser.add_argument("--at", type=float, default=24, help="the decision hour; stays last about 83")
    options = parser.parse_args()
    events = round(options.millions * 1e6)

    print("| a fresh process | seconds |\n|---|---:|")
    for name, arguments in STARTS.items():
        start = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        print(f"| `{name}` | {median_seconds(start):.2f} |")

    print(f"\n| {events:,} events | seconds | peak GB |\n|---|---:|---:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.parquet")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # Its memory is not the model's.
            pool.submit(write, path, events, shuffled=False).result()
        with stage("read"):
            cohort = read(path)
    with stage("fit for one epoch"):
        model = cdeite.GCDE(horizon=6, epochs=1).fit(cohort)
    plans = {"none": cdeite.Plan.stop(), "start": cdeite.Plan().rate("pressor", 0.3)}
    with stage(f"forecast {len(cohort):,} stays at hour {options.at:g}, under two plans"):
        forecast = model.predict(cohort, at=options.at, after=[1, 3, 6], plans=plans)
    print(f"\n{np.isfinite(forecast['mean']).mean():.2%} of the forecasts are finite.")


if __name__ == "__main__":
    main()
