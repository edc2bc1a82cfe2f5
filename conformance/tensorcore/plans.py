"""Accumulation plans: how a whole GEMM composes the block step."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from conformance.formats import FP32, TF32, Format
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import f32, fma32, rounded, spacing, truncated
from conformance.scaling import ROW
from conformance.sizes import ceil_div
from conformance.skus.schema import Arithmetic
from conformance.tensorcore.step import Factor, chain, ieee_loop

SPLITS = ("contiguous", "interleaved")
PARTIALS = ("float32", "pairwise", "output", "in-place")


@dataclass(frozen=True)
class Plan:
    """One way to compute a GEMM.

    K is cut into tiles, which are dealt to `splits` parts, "contiguous" or "interleaved". Within a part a
    fresh chain starts every `promotion` terms, and the chains are added in float32. The parts are merged in
    "float32" in order, in float32 "pairwise", after each is rounded to the "output" type, or "in-place" in
    the output buffer.
    """

    arithmetic: Arithmetic | None  # None: IEEE float32, no tensor core
    accumulator: Format = FP32
    scalars: Format = FP32  # the type to which alpha and beta are rounded
    promotion: int | None = None
    splits: int = 1
    split: str = "contiguous"
    tile: int = 128
    partials: str = "float32"
    tf32: str | None = None  # how float32 operands lose their low bits: "truncate" or "nearest"
    native_mx: bool = False
    scale_first: bool = False
    rounds_product: bool = False  # to the output type, before the addend joins

    def parts(self, k: int) -> list[Array]:
        tiles = np.arange(k) // self.tile
        if self.split == "interleaved":
            owner = tiles % self.splits
        else:
            owner = tiles // max(ceil_div(k, self.tile * self.splits), 1)
        return [np.flatnonzero(owner == part) for part in range(self.splits)]


def compute(gemm: Gemm, plan: Plan) -> Array:
    """The result as values of the output type. fp8 output saturates, as in cuBLASLt."""
    return round_output(unrounded(gemm, plan), gemm.out)


def round_output(values: Array, out: Format) -> Array:
    return rounded(values, out, "saturate" if out.narrow else "nonfinite")


def unrounded(gemm: Gemm, plan: Plan) -> Array:
    """The float32 value that the epilogue hands to the final cast."""
    with np.errstate(all="ignore"):
        if plan.scale_first:
            gemm = _dequantized(gemm)
        parts = _partial_sums(gemm, plan)
        alpha = rounded(gemm.alpha, plan.scalars)
        if gemm.scale_a is not None and gemm.scale_b is not None and not gemm.scale_block:
            alpha = f32(alpha * f32(gemm.scale_a * gemm.scale_b))
        result = f32(replace(gemm, beta=float(rounded(gemm.beta, plan.scalars))).scaled_addend) + 0.0
        if plan.partials == "in-place":
            for part in parts:
                result = rounded(fma32(part, alpha, result), gemm.out)
        elif plan.rounds_product:
            result = f32(round_output(f32(_merge(parts, plan.partials, gemm.out) * alpha), gemm.out) + result)
        else:
            result = fma32(_merge(parts, plan.partials, gemm.out), alpha, result)
        return f32(result * gemm.scale_result)


def to_tf32(x: Array, rule: str) -> Array:
    """The "nearest" conversion sends ties away from zero, as `cvt.rna` does."""
    return truncated(x + np.copysign(spacing(x, TF32) / 2, x) if rule == "nearest" else x, TF32)


def _dequantized(gemm: Gemm) -> Gemm:
    if gemm.scale_a is None:
        return gemm
    a, b = map(f32, gemm.with_scales(gemm.a, gemm.b))
    return replace(gemm, a=a, b=b, a_format=FP32, b_format=FP32, scale_a=None, scale_b=None, scaling=ROW)


def _partial_sums(gemm: Gemm, plan: Plan) -> list[Array]:
    a, b = (to_tf32(x, plan.tf32) if plan.tf32 else x for x in (gemm.a, gemm.b))
    zero, block, scale_a, scale_b = np.zeros(gemm.shape), gemm.scale_block, gemm.scale_a, gemm.scale_b
    in_adder: tuple[Array | None, Array | None] = (None, None)
    if plan.native_mx and gemm.scaling.is_mx:
        in_adder, block = gemm.with_scales(np.ones(a.shape), np.ones(b.shape)), 0
    if plan.arithmetic:
        left, right = Factor.of(a, gemm.a_format, in_adder[0]), Factor.of(b, gemm.b_format, in_adder[1])

    def one_chain(k: Array) -> Array:
        span = slice(k[0], k[-1] + 1) if k[-1] - k[0] + 1 == len(k) else k
        if plan.arithmetic is None:
            return ieee_loop(a[:, span], b[span])
        return chain(left.take(span, 1), right.take(span, 0), zero, plan.arithmetic, plan.accumulator)

    def one_part(k: Array) -> Array:
        total = zero
        if block and scale_a is not None and scale_b is not None:
            for index in np.unique(k // block):
                scale = f32(np.outer(scale_a[:, index], scale_b[index]))
                total = fma32(one_chain(k[k // block == index]), scale, total)
            return total
        length = plan.promotion or max(len(k), 1)
        for start in range(0, len(k), length):
            total = f32(total + one_chain(k[start : start + length]))
        return total

    return [one_part(k) for k in plan.parts(gemm.k)]


def _merge(parts: list[Array], partials: str, out: Format) -> Array:
    if partials == "all-output":  # no library's plan, but a common mistake
        return reduce(lambda total, part: rounded(total + rounded(part, out), out), parts, np.zeros_like(parts[0]))
    if partials == "output":
        parts = [rounded(part, out) for part in parts]
    if partials == "pairwise" and len(parts) > 1:
        half, last = ceil_div(len(parts), 2), len(parts) - 1
        pairs = [f32(parts[i] + parts[i + half]) if i + half < last else parts[i] for i in range(half)]
        parts = [parts[last], *pairs]
    return reduce(lambda total, part: f32(total + part), parts)
