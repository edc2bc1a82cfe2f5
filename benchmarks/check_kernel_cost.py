"""What a quick `check_kernel` costs, beside running the reference once in float64 on each of the same inputs.

Usage: python -m benchmarks.check_kernel_cost [--full] [NAME ...]
"""

import resource
import sys
import time
from multiprocessing import get_context

from benchmarks.any_kernel_cost import in_float64
from tests.kernels.swept import SWEPT


def row(name: str, depth: str) -> str:
    """It runs in a fresh process, so that the peak memory is that of one check, with Python and torch."""
    case, calls, peer = SWEPT[name], 0, 0.0

    def kernel(*inputs):
        nonlocal calls, peer
        start = time.perf_counter()
        in_float64(case.reference, [tensor.clone() for tensor in inputs])
        calls, peer = calls + 1, peer + time.perf_counter() - start
        return case.kernel(*inputs)

    case.verdict(sizes={size: values[:1] for size, values in case.sizes.items()})  # imports and compiles
    start = time.perf_counter()
    verdict = case.verdict(kernel, depth=depth)
    seconds = time.perf_counter() - start - peer
    print(verdict, file=sys.stderr)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return f"| {name} | {calls} | {seconds / peer:.0f} ({seconds:.0f} s) | {memory} |"


if __name__ == "__main__":
    print("| Kernel | Calls | Time, in float64 runs | Peak memory of the process, in MiB |\n|---|---|---|---|")
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in [word for word in sys.argv[1:] if word != "--full"] or SWEPT:
            print(pool.apply(row, (name, "full" if "--full" in sys.argv else "quick")), flush=True)
