"""What a quick `check_kernel` costs, beside running the reference once in float64 on each of the same inputs.

Usage: python -m benchmarks.check_kernel_cost [NAME ...]
"""

import sys
import time

from benchmarks.any_kernel_cost import in_float64
from conformance.engine.large_shapes import peak_bytes
from tests.kernels.swept import SWEPT


def row(name: str) -> str:
    case, verdicts, calls, peer = SWEPT[name], [], [], 0.0

    def kernel(*inputs):
        nonlocal peer
        start = time.perf_counter()
        in_float64(case.reference, [tensor.clone() for tensor in inputs])
        peer += time.perf_counter() - start
        calls.append(1)
        return case.kernel(*inputs)

    case.verdict(kernel)
    start = time.perf_counter()
    memory = peak_bytes("cpu", lambda: verdicts.append(case.verdict()))
    seconds = time.perf_counter() - start
    print(verdicts[0], file=sys.stderr)
    return f"| {name} | {len(calls)} | {seconds / peer:.0f} ({seconds:.0f} s) | {memory >> 20} |"


if __name__ == "__main__":
    print("| Kernel | Calls | Time, in float64 runs | Peak memory, in MiB |\n|---|---|---|---|")
    for name in sys.argv[1:] or SWEPT:
        print(row(name), flush=True)
