"""Time and memory of a CFGODE fit as the graph grows, at ten edges a subject.

OMP_NUM_THREADS=1 python benchmarks/graph.py [--subjects 1000 10000] [--epochs 5] [--networks 2]
"""

import argparse
import time
from functools import partial

from measure import peak_megabytes, resident_megabytes

import cdeite

DEGREE = 12  # Links that are drawn twice count once, which leaves a little over ten edges a subject.

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--epochs", type=int, help="by default, as a user's fit chooses")
    parser.add_argument("--networks", type=int, default=4)
    options = parser.parse_args()
    cdeite.CFGODE(horizon=5, epochs=1, networks=2).fit(cdeite.datasets.vaccination(50).cohort)  # Loads the kernels.
    for subjects in options.subjects:
        cohort = cdeite.datasets.vaccination(subjects, degree=DEGREE).cohort
        model = cdeite.CFGODE(horizon=5, epochs=options.epochs, networks=options.networks)
        began = time.process_time()
        added = peak_megabytes(partial(model.fit, cohort))
        print(
            f"{subjects:,} subjects, {len(cohort.graph.source):,} edges: {time.process_time() - began:.1f} s of CPU, "
            f"{added:.0f} MB added, {resident_megabytes('VmHWM'):.0f} MB at the process's peak",
            flush=True,
        )
