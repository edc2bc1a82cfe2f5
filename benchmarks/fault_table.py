"""How many of the tests' faulty and correct kernels each gate flags.

The usual gates get what a usual test gives them: one contiguous call on Gaussian inputs, with the result
compared to the float64 reference rounded to the same type.
"""

import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from conformance.cases.samples import Operand, Sample
from conformance.checks import driver
from conformance.checks.base import Check
from conformance.checks.calling import Caller
from conformance.checks.gemm import GemmCheck
from conformance.checks.mx import MxCastCheck
from conformance.formats import E8M0
from conformance.reference import decode, mx_cast
from conformance.tensors import from_values
from tests.kernels import UNKNOWN, Kernel, all_kernels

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
        return check._cases.sample(
            "normal", (128, 128, 1024), **({"scalars": (1.0, 1.0)} if check.kind == "addmm" else {})
        )
    if check.kind == "mx-dequantize":
        codes, scales = mx_cast(np.random.default_rng(0).standard_normal((256, 256)), check.element)
        return Sample("gaussian", {"x": Operand(codes, check.element), "scales": Operand(scales, E8M0)})
    x = np.random.default_rng(0).standard_normal(check.accepts.fit(256, 256))
    return Sample(
        "gaussian", {"x": Operand.of(np.abs(x) if getattr(check, "target", None) == E8M0 else x, check.source)}
    )


def usual_test(kernel: Kernel, policies: dict[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel's result and the reference's. Quantised data is compared after decoding."""
    with mock.patch.object(driver, "run", lambda check, fn, **options: check):
        check = kernel.check(kernel.fn, **kernel.options)
    check.policies = policies
    sample = gaussian_sample(check)
    with check.settings(), np.errstate(all="ignore"):
        outputs = Caller(check, kernel.fn, "cpu")(sample)
        first, *others = check.compare(sample, outputs)
        if isinstance(check, MxCastCheck):
            right = mx_cast(sample["x"].values, check.element, check.scale_mode, check.axis)
            pairs = (outputs[0], first.got.bits), right
            decoded = [
                decode(codes, check.element) * np.repeat(decode(scales, E8M0), 32, check.axis)
                for codes, scales in pairs
            ]
            return torch.from_numpy(decoded[0]).float(), torch.from_numpy(decoded[1]).float()
        if first.layer == "scales":
            got, scale = others[0].got.values, first.got.values
            want = list(check.compare(sample, [outputs[0], first.expected.bits]))[1].expected.values
            power = -1 if check.kind == "float8-cast" else 1
            return torch.from_numpy(got * scale**power).float(), torch.from_numpy(
                want * first.expected.values**power
            ).float()
    return from_values(first.got.values, first.got.fmt), from_values(first.expected.values, first.got.fmt)


def flagged_by(kernel: Kernel) -> list[str]:
    verdict = kernel.verdict()
    flagged = [] if verdict else ["fp8-conformance"]
    flagged += ["named"] * (not verdict and UNKNOWN not in verdict.diagnosis)
    flagged += ["misnamed"] * (
        not verdict and UNKNOWN not in verdict.diagnosis and (kernel.cause or "") not in verdict.diagnosis
    )
    results = usual_test(kernel, verdict.policies)
    for name, gate in GATES.items():
        try:
            gate(*results)
        except AssertionError:
            flagged.append(name)
    return flagged


def main() -> None:
    totals, counts = Counter[str](), Counter[tuple[str, str]]()
    for kernel in all_kernels():
        group = "correct" if not kernel.cause else "faulty GEMMs" if "mm" in kernel.check.__name__ else "faulty casts"
        totals[group] += 1
        counts.update((gate, group) for gate in flagged_by(kernel))
    groups = ("faulty casts", "faulty GEMMs", "correct")
    print(f"| flagged by | {' | '.join(f'{totals[group]} {group}' for group in groups)} |\n|---|---|---|---|")
    for gate in ("fp8-conformance", *GATES):
        print(f"| {gate} | {' | '.join(str(counts[gate, group]) for group in groups)} |")
    print("\n" + ", ".join(f"{name}: {sum(counts[name, group] for group in groups)}" for name in ("named", "misnamed")))


if __name__ == "__main__":
    main()
