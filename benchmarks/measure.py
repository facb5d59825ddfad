"""Time and peak memory of a call."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object], budget: float = 1.0) -> float:
    """The median of at least three calls, and as many more as fit in the budget."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(seconds(call))
    return statistics.median(times)


def peak_megabytes(call: Callable[[], object], device: str = "cpu") -> float:
    """The most that the call adds to what the process holds. The CPU's figure needs Linux."""
    gc.collect()
    if hasattr(call, "device_bytes"):  # JAX holds on to its memory, so ask its compiler.
        return call.device_bytes() / 1e6
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_megabytes("VmRSS")
    call()
    return resident_megabytes("VmHWM") - before


def resident_megabytes(line: str) -> float:
    return int(re.search(rf"{line}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
