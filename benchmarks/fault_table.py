"""How many of the tests' faulty and correct kernels each gate flags.

The usual gates get what a usual test gives them: one contiguous call on Gaussian inputs, with the result
compared to the float64 reference rounded to the same type. Every kernel gets the whole sweep, so this takes a while.
"""

import os
import sys
import warnings
from collections import Counter
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["NUMBA_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import conformance as cf
from conformance.arguments.tensors import from_values
from conformance.core.formats import E8M0
from conformance.core.scaling import ANY_MX_MODE, MULTIPLIER, POWER_OF_TWO_MULTIPLIER
from conformance.engine.call import Caller
from conformance.engine.check import Check
from conformance.engine.comparison import Terms
from conformance.engine.samples import Operand, Sample
from conformance.ops.cast.check import CastCheck
from conformance.ops.gemm.check import GemmCheck
from conformance.ops.quantize.check import QuantizeCheck
from conformance.ops.quantize.dequantize import DequantizeCheck
from conformance.ops.quantize.rules.float_scale import FloatScaleContract
from conformance.ops.quantize.rules.float_scale_bounds import Rule
from conformance.reference.rounding import rounded
from conformance.reference.scales import quantize
from tests.helpers import check_of
from tests.kernels import Kernel, all_kernels
from tests.ops.gemm.llm_faults import ROWS, Row, problem

GATES = {
    "assert_close defaults": lambda got, want: torch.testing.assert_close(got, want),
    "atol = rtol = 0.01": lambda got, want: torch.testing.assert_close(
        got.double(), want.double(), atol=0.01, rtol=0.01
    ),
    "signal to noise over 22 dB": lambda got, want: require(
        want.double().norm() / (got.double() - want.double()).norm() > 10**1.1
    ),
    "cosine over 0.99": lambda got, want: require(
        torch.cosine_similarity(got.double().flatten(), want.double().flatten(), 0) > 0.99
    ),
}


def require(condition: object) -> None:
    if not condition:
        raise AssertionError


def gaussian_sample(check: Check) -> Sample:
    if isinstance(check, GemmCheck):
        return check.inputs.builder.sample("normal", (128, 128, 1024), (1.0, 1.0))
    if isinstance(check, DequantizeCheck):
        return next(iter(check.parts.sweep.at_shape((256, 256), 0)))
    x = np.random.default_rng(0).standard_normal(check.accepts.fit(256, 256))
    positive = isinstance(check, CastCheck) and check.target == E8M0
    return Sample("gaussian", {"x": Operand.of(np.abs(x) if positive else x, check.source)})


def usual_test(kernel: Kernel, policies: dict[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel's result and the reference's. Quantised data is compared after decoding."""
    check = check_of(kernel.check, **kernel.options)
    sample = gaussian_sample(check)
    with check.parts.settings(), np.errstate(all="ignore"):
        first, *_ = check.compare(sample, Caller(check, kernel.fn, "cpu")(sample), Terms(policies))
        if not isinstance(check, QuantizeCheck):
            return from_values(first.got.values, first.got.fmt), from_values(first.expected.values, first.got.fmt)
        call = first.facts
        if isinstance(check.contract, FloatScaleContract):
            rule = Rule(call)
            right = Rule(replace(call, scales=check.contract.right_scales(call)))
            codes = call.codes.values, rounded(right.scaled, check.element, "saturate")
            return tuple(
                torch.from_numpy(values * call.per_element(each.divisor)).float()
                for values, each in zip(codes, (rule, right), strict=True)
            )
        scales = call.scales.values
        factors = 1 / scales if check.scaling.rule in (MULTIPLIER, POWER_OF_TWO_MULTIPLIER) else scales
        scaling = replace(check.scaling, rule=call.mode) if check.scaling.rule == ANY_MX_MODE else check.scaling
        pairs = (call.codes.values, factors), quantize(call.x, check.element, scaling)
        got, want = (torch.from_numpy(values * call.per_element(factors)).float() for values, factors in pairs)
    return got, want


def flagged_by(index: int) -> list[str]:
    warnings.simplefilter("ignore")
    kernel = all_kernels()[index]
    verdict = kernel.verdict()
    flagged = [] if verdict else ["fp8-conformance"]
    if not verdict and verdict.diagnosis.startswith("Your kernel"):
        flagged.append("named")
        if (kernel.cause or "") not in verdict.diagnosis:
            flagged.append("misnamed")
    results = usual_test(kernel, verdict.policies)
    for name, gate in GATES.items():
        try:
            gate(*results)
        except AssertionError:
            flagged.append(name)
    return flagged


def group_of(kernel: Kernel) -> str:
    if not kernel.cause:
        return "correct"
    return "faulty GEMMs" if kernel.check in (cf.check_addmm, cf.check_scaled_mm) else "faulty casts"


def small_table() -> None:
    totals, counts = Counter[str](), Counter[tuple[str, str]]()
    kernels = all_kernels()
    with get_context("spawn").Pool() as pool:
        for kernel, flagged in zip(kernels, pool.imap(flagged_by, range(len(kernels))), strict=True):
            print(f"{totals.total() + 1} of {len(kernels)}, {kernel.name}: {', '.join(flagged)}", file=sys.stderr)
            totals[group_of(kernel)] += 1
            counts.update((gate, group_of(kernel)) for gate in flagged)
    groups = ("faulty casts", "faulty GEMMs", "correct")
    print(f"| flagged by | {' | '.join(f'{totals[group]} {group}' for group in groups)} |\n|---|---|---|---|")
    for gate in ("fp8-conformance", *GATES):
        print(f"| {gate} | {' | '.join(str(counts[gate, group]) for group in groups)} |")
    print("\n" + ", ".join(f"{name}: {sum(counts[name, group] for group in groups)}" for name in ("named", "misnamed")))


def pair_catches(row: Row, wrong: torch.Tensor) -> bool:
    """The pair that `cf.tolerance` gives for these very operands and flags: the least that no allowed plan misses."""
    a, b, _ = problem(row.dtype, *row.shape)
    with TemporaryDirectory() as folder:
        torch.save({"a": a, "b": b}, path := Path(folder) / "operands.pt")
        pair = cf.tolerance(tensors=path, out_dtype=wrong.dtype, sku="h100", **row.flags)
    return not torch.allclose(wrong.double(), a.double() @ b.double(), pair.rtol, pair.atol)


def llm_table() -> None:
    print("| fault; M x N x K, dtype | fp8-conformance | best fixed pair |\n|---|---|---|")
    for row in ROWS:
        wrong = row.results()[1]
        cells = ["caught" if caught else "missed" for caught in (not row.verdict(wrong), pair_catches(row, wrong))]
        print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    llm_table()
    print()
    small_table()
