"""How often emulated split-K plans miss PyTorch's fixed tolerance on its bf16 inputs of size 10000."""

from dataclasses import replace

import numpy as np

from conformance.core.formats import BF16
from conformance.engine.samples import Data
from conformance.ops.gemm.flags import Flags
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.result import Result
from conformance.ops.gemm.pytorch_tests import FIXED_ATOL, FIXED_RTOL, fixed_tolerance_errors, upstream_sample
from conformance.ops.gemm.spec import GemmSpec
from conformance.reference.rounding import encode
from conformance.skus.loading import shipped_registry
from conformance.tensorcore.plans import compute

SLAB = 1000


def main() -> None:
    allowance = Flags(reduced_reduction=True).allowance(shipped_registry().sku("b200"), BF16, BF16)
    spec = GemmSpec(signature="addmm", a=BF16, b=BF16, out=BF16, allowance=allowance, addend_ranks=(2,))
    gemm = spec.gemm(upstream_sample(BF16, 10_000, SLAB))
    print("| emulated plan | misses per million | largest miss | derived tolerance |\n|---|---|---|---|")
    for splits, partials in [
        (1, "float32"),
        (8, "float32"),
        *((n, p) for p in ("output", "in-place") for n in (2, 4, 8)),
    ]:
        with np.errstate(all="ignore"):
            got = compute(gemm, replace(allowance.native_plan, splits=splits, partials=partials))
            passes = not any(each.wrong.any() for each in judge(Result(gemm, allowance, encode(got, BF16), Data.GIVEN)))
        error = fixed_tolerance_errors(gemm, got)[1]
        missed = error > FIXED_ATOL[BF16] + FIXED_RTOL * np.abs(got)
        name = f"{splits} parts, {partials}" if splits > 1 else "one chain"
        largest = f"{error[missed].max():.0f}" if missed.any() else ""
        print(f"| {name} | {missed.mean() * 1e6:.0f} | {largest} | {'passes' if passes else 'fails'} |")


if __name__ == "__main__":
    main()
