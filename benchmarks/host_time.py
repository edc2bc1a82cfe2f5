"""The time that a GPU's quick run spends on the host in our own code, beside that of an earlier commit.

The H100's addmm and scaled GEMM cases, which take most of it, run here on a CPU with a GPU's whole sweep. A plain
product stands in for the kernel, and its time is taken out. Both commits run at once, each in a process of its own.
Usage: python -m benchmarks.host_time [N [COMMIT]], to take only every Nth case.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import conformance as cf
from conformance import emulate
from conformance.catalogue import Case, cases
from conformance.skus.context import Context
from conformance.subjects import torch_ops
from conformance.tensorcore import plans
from tests.helpers import faked, run_case
from tests.suites.test_cuda_calls import planned

ROOT, EARLIER = Path(__file__).resolve().parents[1], "3469251"
# Inputs at the ends of a type's range are no larger. They need a float64 product, which is slow.
_LARGEST_DIRECTED = 1 << 19
OPERATIONS = ("addmm", "scaled-mm", "functional-scaled-mm")
CASES = [
    case
    for case in cases().values()
    if case.operation in OPERATIONS and case.runs_at("quick") and planned(case, "hopper", "13.0")
]


class Clock:
    """Counts CPU time, apart from that inside the kernel."""

    def __init__(self):
        self.start, self.in_kernel = time.process_time(), 0.0

    def outside(self, function):
        def kernel(*args, **kwargs):
            start = time.process_time()
            result = function(*args, **kwargs)
            self.in_kernel += time.process_time() - start
            return result

        return kernel

    @property
    def seconds(self):
        return time.process_time() - self.start - self.in_kernel


def in_float32(*args, alpha=1, beta=1, bias=None, scale_result=1, out_dtype=None, use_fast_accum=False):
    """An addmm or a scaled GEMM of ordinary values."""
    if len(args) == 3:
        c, a, b = args
        return torch.addmm(c.float(), a.float(), b.float(), beta=beta, alpha=alpha).to(c.dtype)
    a, b, *scales = (each.float() for each in args)
    for operand, scale in zip((a, b), map(torch.atleast_2d, scales), strict=True):
        for axis, size in enumerate(operand.shape):
            if 1 < scale.shape[axis] < size:
                scale = scale.repeat_interleave(128, axis).narrow(axis, 0, size)
        operand *= scale
    product = a @ b if bias is None else a @ b + bias
    return (product * scale_result).clamp(torch.finfo(out_dtype).min, torch.finfo(out_dtype).max).to(out_dtype)


def host_seconds(case: Case) -> tuple[float, int]:
    options = {name: value for name, value in case.params.items() if name != "backend"}
    check, model = cf.check_addmm, emulate.addmm
    if case.operation != "addmm":
        check, model = cf.check_scaled_mm, emulate.scaled_mm
        options |= torch_ops.scaled_mm_accepts(options["scaling"])

    def kernel(*args, **kwargs):
        if sum(each.numel() for each in args) > _LARGEST_DIRECTED:
            return in_float32(*args, **kwargs)
        with mock.patch.object(plans, "compute", lambda gemm, plan: plans.round_output(gemm.exact, gemm.out)):
            return model(*args, **kwargs, sku="b200")

    clock = Clock()
    verdict = check(clock.outside(kernel), sku="hopper", device="cpu", ragged=False, **options)
    return clock.seconds, verdict.checked


def with_a_bias_rounded_from(least_k: float) -> float:
    """One built-in case as an Ada GPU, whose registry entry excuses that rounding."""

    def kernel(c, a, b, *, beta, alpha):
        if c.ndim == 1 and beta == 1 and len(b) >= least_k:
            return (alpha * (a.float() @ b.float())).to(c.dtype) + c
        return torch.addmm(c.float(), a.float(), b.float(), beta=beta, alpha=alpha).to(c.dtype)

    clock = Clock()
    with (
        mock.patch.object(torch_ops, "addmm", lambda *args, **kwargs: clock.outside(kernel)),
        mock.patch.object(Context, "sweep_depth", lambda self, depth: depth),
    ):
        assert run_case("addmm/bfloat16/blas/full", environment=faked("ada")).outcome in ("passed", "xfailed")
    return clock.seconds


def measure(step: int) -> None:
    for warm_up in (CASES[0], CASES[-1]):  # numba compiles on the first use of a fresh checkout
        host_seconds(warm_up)
    seconds, values = map(sum, zip(*map(host_seconds, CASES[1:-1:step]), strict=True))
    clean, excused = [with_a_bias_rounded_from(k) for k in (torch.inf, torch.inf, 128)][1:]
    print(seconds, values, clean, excused)


def side_by_side(step: int, commit: str) -> None:
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "x"], cwd=earlier, input=archive, check=True)
        single = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
        command = [sys.executable, __file__, "measure", str(step)]
        runs = [
            subprocess.Popen(command, env=os.environ | single | {"PYTHONPATH": str(tree)}, stdout=subprocess.PIPE)
            for tree in (earlier, ROOT)
        ]
        figures = [list(map(float, run.communicate()[0].split())) for run in runs]
    print(f"{len(CASES[1:-1:step])} of {len(CASES)} cases")
    for name, (seconds, values, clean, excused) in zip((commit, "now"), figures, strict=True):
        print(f"{name}: {seconds:.1f} s for {values:,.0f} values; excused fault to clean case {excused / clean:.2f}")
    print(f"ratio {figures[1][0] / figures[0][0]:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(int(sys.argv[2]))
    else:
        side_by_side(int(sys.argv[1]) if sys.argv[1:] else 1, sys.argv[2] if sys.argv[2:] else EARLIER)
