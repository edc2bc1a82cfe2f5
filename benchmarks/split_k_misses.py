"""Counts the outputs of PyTorch's addmm test that miss its fixed tolerance, under the plans that fit two real logs.

The model is too slow for 100 million outputs. So the plan is first imitated in float32, and only the outputs that
come near a miss there are run on the model. The test's own reference is a float32 addmm, whose last bits differ
between CPUs and move the count by a few. Here it is float64. Usage: python -m benchmarks.split_k_misses
"""

import torch

from conformance.arguments.tensors import from_bits
from conformance.ops.gemm.pytorch_tests import FIXED_ATOL, FIXED_RTOL
from conformance.tensorcore.plans import compute
from tests.tensorcore.test_upstream_logs import A10G, B200, SIZE, Log, inputs

ROWS_AT_ONCE = 1024
# The imitation's partial sums can round the other way, so outputs that come this near to a miss are modelled too.
MARGIN = {"bfloat16": 8.0, "float16": 1.5}


def misses(log: Log) -> int:
    sample, atol, count = inputs(log.dtype), FIXED_ATOL[log.dtype], 0
    c, a, b = (from_bits(sample[name].bits, log.dtype.name) for name in "cab")
    wide_b, exact_b, beta = b.float(), b.double(), sample.scalars["beta"]
    for top in range(0, len(a), ROWS_AT_ONCE):
        rows = slice(top, top + ROWS_AT_ONCE)
        imitated = beta * c[rows].float()
        for terms in torch.arange(SIZE).chunk(log.parts):
            imitated = (imitated + a[rows, terms].float() @ wide_b[terms]).to(a.dtype).float()
        reference = torch.addmm(c[rows].double(), a[rows].double(), exact_b, beta=beta).to(a.dtype).float()
        near = (reference - imitated).abs() > atol + FIXED_RTOL * imitated.abs() - MARGIN[log.dtype.name]
        for row in near.any(1).nonzero().ravel().tolist():
            cols = near[row].nonzero().ravel()
            got = torch.from_numpy(compute(log.gemm([top + row], cols.numpy()), log.plan)[0]).to(a.dtype)
            # As in the test, torch compares in the 16-bit type itself.
            count += int((~torch.isclose(reference[row, cols].to(a.dtype), got, FIXED_RTOL, atol)).sum())
    return count


if __name__ == "__main__":
    print("| GPU | Misses in the log (reported) | Misses of the model (emulated) |\n|---|---|---|")
    for log in (B200, A10G):
        print(f"| {log.sku} | {log.misses:,} | {misses(log):,} |", flush=True)
