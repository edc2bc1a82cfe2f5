"""What a quick `check_kernel` costs, beside running the reference once in float64 on each of the same inputs.

Usage: python -m benchmarks.check_kernel_cost [--full] [NAME ...]

For the costly references it also times a check that fails, with its diagnosis. With `repeated`, it shows how the
memory grows over 200 checks. Times are CPU seconds, so run it with OMP_NUM_THREADS=1.
"""

import gc
import resource
import sys
import time
from multiprocessing import get_context

import psutil
import torch

from benchmarks.any_kernel_cost import in_float64
from tests.kernels.swept import COSTLY, SWEPT

CASES = SWEPT | {name: case for name, (case, _) in COSTLY.items()}


def timed(name: str, depth: str, kernel) -> tuple[float, int]:
    """The seconds, and the peak memory of the process in MiB, with Python and torch in it."""
    case = CASES[name]
    case.verdict(sizes={size: values[:1] for size, values in case.sizes.items()})  # imports and compiles
    start = time.process_time()
    verdict = case.verdict(kernel, depth=depth)
    print(verdict.diagnosis, verdict.coverage, file=sys.stderr)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def right(name: str, depth: str) -> tuple[float, int]:
    return timed(name, depth, CASES[name].kernel)


def faulty(name: str, depth: str) -> tuple[float, int]:
    return timed(name, depth, COSTLY[name][1])


def peer(name: str, depth: str) -> tuple[int, float]:
    """The calls of the same check, and the seconds of the float64 runs. Their memory would spoil the other figure."""
    case, calls, seconds = CASES[name], 0, 0.0

    def kernel(*inputs):
        nonlocal calls, seconds
        copies = [value.detach().clone() if isinstance(value, torch.Tensor) else value for value in inputs]
        start = time.process_time()
        in_float64(case.reference, copies)
        calls, seconds = calls + 1, seconds + time.process_time() - start
        return case.kernel(*inputs)

    case.verdict(kernel, depth=depth)
    return calls, seconds


def repeated(checks: int = 200) -> None:
    print("| Checks | Memory of the process, in MiB |\n|---|---|")
    for done in range(1, checks + 1):
        SWEPT["RMSNorm"].verdict(sizes={"tokens": [1, 16], "hidden": [4096]})
        if done in (1, 10, 50, 100, checks):
            gc.collect()
            print(f"| {done} | {psutil.Process().memory_info().rss >> 20} |", flush=True)


def table(names: list[str], depth: str) -> None:
    print("| Kernel | Calls | Time, in float64 runs | Peak memory, in MiB | A failing check |\n|---|---|---|---|---|")
    # Each figure comes from a fresh process, so that the peak memory is that of one check.
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in names:
            (seconds, memory), (calls, of_the_peer) = (pool.apply(run, (name, depth)) for run in (right, peer))
            failing = "{:.0f} s, {} MiB".format(*pool.apply(faulty, (name, depth))) if name in COSTLY else ""
            print(
                f"| {name} | {calls} | {seconds / of_the_peer:.0f} ({seconds:.0f} s) | {memory} | {failing} |",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:] == ["repeated"]:
        repeated()
    else:
        chosen = [word for word in sys.argv[1:] if word != "--full"]
        table(chosen or list(CASES), "full" if "--full" in sys.argv else "quick")
