"""Time cdeite's solver beside its peers, after checking that all give the same loss and gradient.

python benchmarks/solver.py [--device cuda] [--workloads dense sparse] [--batch 256 4096] [--scaling]
"""

import argparse
import itertools
import os
from importlib.util import find_spec

import numpy as np
import torch
from measure import median_seconds, peak_megabytes, seconds
from peers import PEERS
from workloads import BATCHES, Workload, build

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def numbers(result: tuple) -> list[np.ndarray]:
    return [np.asarray(part.detach().cpu() if isinstance(part, torch.Tensor) else part) for part in result]


def compare(work: Workload, peers: list[str], device: str) -> None:
    print("| Solver | ms | × cdeite | First call, s | Peak MB | Largest difference |\n|---|---|---|---|---|---|")
    reference, ours = None, None
    own = {"cdeite": lambda work: [work.run]}
    if device != "cpu":
        own["cdeite in a CUDA graph"] = lambda work: [work.captured()]
    for name, settings in (own | {name: PEERS[name] for name in peers}).items():
        if name in peers and not find_spec(name.removesuffix("_scan")):
            print(f"| {name} | not installed | | | | |")
            continue
        trials = []
        for run in settings(work):
            first, result = seconds(run), numbers(run())
            reference = reference or result
            gap = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(result, reference, strict=True))
            # On a GPU, JAX keeps its faster default of TF32 products.
            assert gap < (1e-3 if device == "cpu" else 2e-2), f"{name} differs from cdeite by {gap:.2g}"
            trials.append((median_seconds(run, 1 if device == "cpu" else 0.3), first, gap, run))
        if trials:
            best, first, gap, run = min(trials, key=lambda trial: trial[0])
            ours = ours or best
            memory = peak_megabytes(getattr(run, "memory_of", run), device)
            print(
                f"| {name} | {best * 1e3:.2f} | {best / ours:.1f} | {first:.2f} | {memory:.0f} | {gap:.0e} |",
                flush=True,
            )


def scaling(name: str, batch: int, hidden: int, channels: int | None, device: str) -> None:
    figures = []
    for subjects, events in ((1, 1), (10, 1), (1, 10)):
        run = build(name, batch * subjects, hidden, channels, device, events).run
        run()
        figures.append((median_seconds(run), peak_megabytes(run, device)))
    (time, memory), *larger = figures
    for what, (longer, more) in zip(("subjects", "events"), larger, strict=True):
        print(f"10× the {what}: {longer / time:.1f}× the time, {more / memory:.1f}× the memory ({more:.0f} MB)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", default=list(BATCHES), choices=list(BATCHES))
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--batch", nargs="+", type=int, default=[None])
    parser.add_argument("--hidden", nargs="+", type=int, default=[32])
    parser.add_argument("--channels", nargs="+", type=int, default=[None])
    parser.add_argument("--scaling", action="store_true", help="time cdeite alone at ten times the size")
    options = parser.parse_args()
    sizes = itertools.product(options.workloads, options.batch, options.hidden, options.channels)
    for name, batch, hidden, channels in sizes:
        job = (name, batch or BATCHES[name], hidden, channels, options.device)
        print(f"\n{name}: batch {job[1]}, hidden {hidden}, {channels or 'default'} channels, {options.device}")
        if options.scaling:
            scaling(*job)
        else:
            compare(build(*job), options.peers, options.device)
