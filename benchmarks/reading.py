"""Time and memory from a Parquet file to control paths, beside a pandas pivot and forward fill.

    python benchmarks/reading.py                       # 1 and 10 million events
    python benchmarks/reading.py 50 --only read        # 100,000 stays

Each run is a fresh process, so that its peak memory is its own. Imports and compiling are not timed.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from irregular_data.cohort import Cohort
from irregular_data.readers import read_events

EVENTS_PER_STAY = 500
NAMES = ["map", "pressor", "fluid", *(f"lab_{letter}" for letter in "abcdefghijklmnopqrstuvwxyz1")]


def write(path: Path, events: int, shuffled: bool) -> None:
    """Stays with 30 variables, charted to the minute in visits of about three rows."""
    random = np.random.default_rng(0)
    stays, share = events // EVENTS_PER_STAY, 1 / np.arange(1, len(NAMES) + 1)
    groups = np.array_split(random.permutation(stays) if shuffled else np.arange(stays), -(-stays // 2000))
    schema = pa.schema({"subject": pa.int64(), "time": pa.float64(), "variable": pa.string(), "value": pa.float64()})
    with pq.ParquetWriter(path, schema) as writer:
        for ids in groups:
            shape = (len(ids), EVENTS_PER_STAY)
            minutes = (random.integers(1, 60, shape) * (random.random(shape) < 1 / 3)).cumsum(1).ravel()
            variable = random.choice(len(NAMES), minutes.size, p=share / share.sum())
            # A rate cannot have two levels at one time.
            value = np.where(variable == 1, minutes % 7 / 10, random.gamma(9, 8, minutes.size).round(1))
            columns = [ids.repeat(EVENTS_PER_STAY), minutes / 60, pa.array(NAMES).take(variable), value]
            table = pa.table(columns, schema=schema)
            writer.write_table(table.take(random.permutation(len(table))) if shuffled else table)


def read(path: Path) -> Cohort:
    return read_events(path, outcomes=["map"], treatments={"pressor": "rate", "fluid": "bolus"}, time_unit="hour")


def paths(path: Path) -> Any:
    return read(path).control()


def pivot(path: Path) -> pd.DataFrame:
    events = pd.read_parquet(path, read_dictionary=["variable"])
    wide = events.groupby(["subject", "time", "variable"], observed=True)["value"].mean().unstack()
    return wide.groupby("subject").ffill()


JOBS: dict[str, Callable[[Path], Any]] = {"read": read, "paths": paths, "pandas": pivot}


def measure(job: str, warm_up: Path, path: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in GB."""
    JOBS[job](warm_up)
    start = time.perf_counter()
    JOBS[job](path)
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("millions", nargs="*", type=float, default=[1, 10], help="sizes, in millions of events")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run is shown")
    parser.add_argument("--shuffled", action="store_true", help="rows and stays out of order")
    arguments = parser.parse_args()

    print("| events | job | seconds | peak GB |\n|---:|---|---:|---:|")
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        warm_up, path = Path(folder, "small.parquet"), Path(folder, "events.parquet")
        write(warm_up, 10 * EVENTS_PER_STAY, arguments.shuffled)
        for events in (round(millions * 1e6) for millions in arguments.millions):
            pool.submit(write, path, events, arguments.shuffled).result()
            for job in arguments.only:
                seconds, peak = min(pool.submit(measure, job, warm_up, path).result() for _ in range(arguments.repeats))
                print(f"| {events:,} | {job} | {seconds:.2f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
