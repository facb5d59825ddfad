"""Share compiled work between threads. `torch.set_num_threads` sets how many."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")


@contextmanager
def one_thread_each() -> Iterator[int]:
    """Yield the number of cores, for a caller that shares them out itself.

    On small tensors torch's own threads gain nothing, and on a busy machine they lose a hundredfold.
    """
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield cores
    finally:
        if cores > 1:
            torch.set_num_threads(cores)


def thread_count(work: int, least: int) -> int:
    """How many threads are worth waking, if each should get at least so much of the work."""
    return max(1, min(torch.get_num_threads(), work // least))


def in_parallel(function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """Run the first job here and the rest on the pool. The function should release the GIL."""
    futures = [_pool(os.getpid()).submit(function, job) for job in jobs[1:]]
    try:
        return [function(jobs[0]), *(future.result() for future in futures)]
    finally:
        wait(futures)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own pool."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="solvers")
