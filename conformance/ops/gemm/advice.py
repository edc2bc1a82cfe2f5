"""What a user's own test should use: an atol/rtol pair, calibrated by emulating every allowed plan."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from conformance.core.errors import InputError
from conformance.core.formats import FP32, Format
from conformance.core.records import STATED_SIDE
from conformance.core.scaling import GEMM_SCALINGS
from conformance.engine.samples import seeded
from conformance.ops.gemm.spec import GemmSpec
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import rounded, spacing
from conformance.reference.scales import quantize
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.bounds import error_bound
from conformance.tensorcore.plans import compute, round_output, unrounded

SAMPLE_SIDE = 128
DISTRIBUTIONS = {"normal": "N(0, 1)", "uniform": "uniform on [0, 1)", "symmetric": "uniform on [-1, 1)"}
# atol is this many times the largest error seen, since fresh inputs and other plans give others.
_MARGIN = 3
# A test that has to allow a relative error above this gets a warning.
_LARGE_ERROR = 0.01


@dataclass(frozen=True)
class Advice:
    """`typical_error` is the root mean square for one chain. `relative_error` is the worst plan's, in norm."""

    rule: str
    typical_error: float
    relative_error: float
    worst_case_bound: float
    atol: float
    rtol: float
    warning: str
    sku: str = ""
    origin: str = "emulated"
    # The settings of torch under which the pair holds, as Python.
    assumes: str = ""


def advise(gemm: Gemm, allowance: Allowance, outputs: int) -> Advice:
    """`gemm` is a sample of the real problem, which has `outputs` outputs.

    rtol covers the final cast twice over. atol covers the error made before that cast, so it is taken from
    unrounded values, where every output is evidence and not only the few that are near zero.
    """
    with np.errstate(all="ignore"):
        exact, out = gemm.exact, gemm.out
        usable = np.abs(exact) <= out.max
        if not usable.any():
            raise InputError(f"every result is beyond the range of {out.name}; scale the inputs down")
        # The sums of a sample can all be exact where some of the real problem's are not.
        largest = float(np.abs(exact[usable]).max()) * FP32.unit_roundoff
        worst_norm, overflows = 0.0, not usable.all()
        for plan in allowance.plans(gemm.k):
            values = unrounded(gemm, plan)
            finite = usable & np.isfinite(values)
            overflows |= not finite.all()
            largest = max(largest, np.abs(values - exact).max(where=finite, initial=0))
            error = np.nan_to_num((round_output(values, out) - exact)[finite], posinf=0, neginf=0)
            worst_norm = max(worst_norm, float(np.linalg.norm(error)))
        typical = np.nan_to_num((compute(gemm, allowance.native_plan) - exact)[usable], posinf=0, neginf=0)
        bound = error_bound(gemm, allowance)
        bound += spacing(np.abs(exact) + bound, out) / 2
    # The largest of n normal errors grows like the square root of log n.
    growth = math.sqrt(math.log(max(outputs, exact.size) + 1) / math.log(exact.size + 1))
    relative = worst_norm / (float(np.linalg.norm(exact[usable])) or 1)
    warnings = []
    if overflows:
        warnings.append(f"some results or partial sums overflow {out.name}, which no tolerance covers")
    if relative > max(_LARGE_ERROR, 2 * out.unit_roundoff):
        warnings.append(f"a legitimate result can be off by {relative:.0%}; a test this loose shows little")
    return Advice(
        allowance.describe(),
        float(np.sqrt(np.mean(typical**2))),
        relative,
        float(bound[usable].max()),
        _rounded_up(_MARGIN * growth * largest + out.min_positive),
        2 * out.unit_roundoff,
        "; ".join(warnings),
    )


def _rounded_up(value: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit) * unit:.2g}")


def drawn_gemm(
    a: Format,
    b: Format,
    out: Format,
    k: int,
    distribution: str,
    scale: float = 1,
    scaling: str = "tensor",
    seed: int = 0,
) -> Gemm:
    """Narrow operands are quantised by their maximum, per tensor, row or block."""
    rng, shape = seeded("advice", seed), (2, SAMPLE_SIDE, k)
    values = rng.standard_normal(shape) if distribution == "normal" else rng.random(shape)
    left, right = (2 * values - 1 if distribution == "symmetric" else values) * scale
    if not a.narrow:
        return Gemm(rounded(left, a), rounded(right.T, b), a, b, out)
    blocks, outer = GEMM_SCALINGS[scaling][0], 1.0
    if blocks.outer:
        # The global scale brings the largest block scale to the top of its format.
        outer = float(np.abs([left, right]).max()) / (a.max * blocks.scale_format.max)
        left, right, blocks = left / outer, right / outer, replace(blocks, outer=None)
    if k % (blocks.length or 1):
        raise InputError(f"{scaling} scaling needs K to be a multiple of {blocks.length}")
    (left, scale_a), (right, scale_b) = quantize(left, a, blocks), quantize(right, b, blocks)
    scale_a, scale_b = (np.broadcast_to(each, (SAMPLE_SIDE, each.shape[1])) for each in (scale_a, scale_b))
    return Gemm(left, right.T, a, b, out, outer**2, scale_a=scale_a, scale_b=scale_b.T, scaling=blocks)


def usual_pair(spec: GemmSpec) -> tuple[float, float] | None:
    """The (atol, rtol) that `conformance tolerance` gives for this kind of product. None if it has no such kind."""
    if not spec.b.narrow:
        return _usual_pair(spec.a, spec.b, spec.out, "tensor", spec.allowance)
    for name, (scaling, _) in GEMM_SCALINGS.items():
        own = spec.scaling_a
        if own and (own.block, own.scale_format) == (scaling.block, scaling.scale_format) and not spec.out.narrow:
            return _usual_pair(spec.a, spec.b, spec.out, name, spec.allowance)
    return None


@cache
def _usual_pair(a: Format, b: Format, out: Format, scaling: str, allowance: Allowance) -> tuple[float, float]:
    advice = advise(drawn_gemm(a, b, out, STATED_SIDE, "normal", scaling=scaling), allowance, STATED_SIDE**2)
    return advice.atol, advice.rtol
