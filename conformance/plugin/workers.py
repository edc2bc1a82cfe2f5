"""How many processes share a run of the built-in suites. Most of its time is our own work on the host."""

import math
import os
from pathlib import Path

import psutil

from conformance.skus.detection import uuid_of
from conformance.skus.nvml import free_gpu_bytes, gpus_can_be_shared

# More processes than this would mostly wait for their turn on the GPU.
_MOST_WORKERS, _IF_MEMORY_IS_UNKNOWN = 8, 2
# What one worker takes for its CUDA context and tensors, and on the host.
_GPU_BYTES_EACH, _HOST_BYTES_EACH = 3 << 29, 3 << 30
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_CGROUP = Path("/sys/fs/cgroup")


def worker_count(depth: str, device: object) -> int:
    """The deeper runs have cases that take most of the memory. One runs at a time, and half is kept for it."""
    if not gpus_can_be_shared():
        return 1
    share = 1 if depth == "quick" else 0.5
    limits = [_MOST_WORKERS, _cores(), share * _free_host_bytes() / _HOST_BYTES_EACH]
    if uuid := uuid_of(device):
        free = free_gpu_bytes(uuid)
        limits.append(_IF_MEMORY_IS_UNKNOWN if free is None else share * free / _GPU_BYTES_EACH)
    return max(int(min(limits)), 1)


def _numbers(*files: str) -> list[float]:
    """Those in these files of the container's control group. It is empty if a file is missing, or says "no limit"."""
    try:
        numbers = [float(word) for name in files for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if min(numbers, default=-1) >= 0 else []


def _cores() -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def _free_host_bytes() -> float:
    """A container's own usage counts the page cache, which gives way, so only its limit is read."""
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    available: float = psutil.virtual_memory().available
    return min([available, *limit])


def thread_limits(workers: int) -> dict[str, str]:
    """Environment variables that keep several workers from each starting a thread per core."""
    return {name: os.environ.get(name, "1") for name in _THREAD_VARIABLES} if workers > 1 else {}
