"""How many processes share a run of the built-in suites. Most of its time is our own work on the host."""

import os

import psutil

from conformance.skus.nvml import gpus_can_be_shared

# Each worker takes about 1 GiB of GPU memory for its context and tensors, and up to this much host memory.
_MOST_WORKERS, _HOST_BYTES_EACH = 4, 3 << 30
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def worker_count(depth: str) -> int:
    """The deeper runs have cases that take most of a device's memory, so they get one worker."""
    if depth != "quick" or not gpus_can_be_shared():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fitting: int = psutil.virtual_memory().available // _HOST_BYTES_EACH
    return max(min(_MOST_WORKERS, cores, fitting), 1)


def thread_limits(workers: int) -> dict[str, str]:
    """Environment variables that keep several workers from each starting a thread per core."""
    return {name: os.environ.get(name, "1") for name in _THREAD_VARIABLES} if workers > 1 else {}
