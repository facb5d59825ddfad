"""Run several pieces of training at once, under one progress bar."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from rich.console import Console
from rich.progress import Progress

from cdeite.models.data import Job
from cdeite.training.process_group import under_torchrun
from solvers.threads import one_thread_each, workers

MOST_AT_ONCE = 3  # Much of an update holds the GIL, so more threads only queue for it.


def run_jobs(jobs: Sequence[Job], label: str, device: torch.device) -> None:
    """Run each job on a core of its own, so that results do not depend on how many cores there are."""
    console, stop = Console(stderr=True), threading.Event()
    bar = Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter))
    task, done = bar.add_task(label, total=len(jobs)), [0.0] * len(jobs)

    def work(index: int) -> None:
        try:
            with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
                for share in jobs[index]:
                    done[index] = share
                    if stop.is_set():
                        return
                    bar.update(task, completed=sum(done))
        except BaseException:
            stop.set()
            raise
        done[index] = 1.0

    alone = not under_torchrun()  # A group's processes must meet their jobs in one order.
    _synchronise(device)
    with bar, one_thread_each() as cores, workers(min(cores, MOST_AT_ONCE) if alone else 1) as pool:
        try:
            list(pool.map(work, range(len(jobs))))
        finally:
            stop.set()  # So that an interrupt does not wait for the other jobs.
    _synchronise(device)


def _synchronise(device: torch.device) -> None:
    """Each job has its own stream, which does not wait for the others."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
