"""Accumulation plans: how a whole GEMM composes the block step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from conformance.core.formats import FP32, TF32, Format
from conformance.core.scaling import ROW
from conformance.core.sizes import ceil_div
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import f32, fma32, rounded, spacing, truncated
from conformance.skus.schema import Arithmetic
from conformance.tensorcore.step import Factor, chain, ieee_loop
from conformance.tensorcore.wide import GROUP, Groups, wide_chain

SPLITS = ("contiguous", "interleaved")
PARTIALS = ("float32", "pairwise", "output", "in-place")
LEFTOVERS = ("last", "first")


@dataclass(frozen=True)
class Plan:
    """One way to compute a GEMM.

    K is cut into tiles, which are dealt to `splits` parts, "contiguous" or "interleaved". Within a part a
    fresh chain starts every `promotion` terms, and the chains are added in float32. The parts are merged in
    "float32" in order, in float32 "pairwise", after each is rounded to the "output" type, or "in-place" in
    the output buffer. A chain whose length is no multiple of the instruction's has its short step "last" or "first".
    """

    arithmetic: Arithmetic | None  # None: IEEE float32, no tensor core
    accumulator: Format = FP32
    scalars: Format = FP32  # the type to which alpha and beta are rounded
    promotion: int | None = None
    splits: int = 1
    split: str = "contiguous"
    tile: int = 128
    partials: str = "float32"
    leftover: str = "last"
    tf32: str | None = None  # how float32 operands lose their low bits: "truncate" or "nearest"
    native_mx: bool = False
    scale_first: bool = False
    widens: bool = False  # the scaled weights are rounded to the activations' 16-bit type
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
        if plan.widens:
            weights = rounded(gemm.with_scales(gemm.a, gemm.b)[1], gemm.a_format)
            gemm = replace(gemm, b=weights, b_format=gemm.a_format, scale_a=None, scale_b=None, scaling=ROW)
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


def _chainer(gemm: Gemm, plan: Plan) -> Callable[[Array], Array]:
    """Gives the sum of some terms as one chain. Narrow scales may join inside it."""
    a, b = (to_tf32(x, plan.tf32) if plan.tf32 else x for x in (gemm.a, gemm.b))
    zero, adder = np.zeros(gemm.shape), plan.arithmetic
    if adder is None:
        return lambda k: ieee_loop(a[:, _span(k)], b[_span(k)])
    if adder.group_length and _scales_in_adder(gemm, plan):
        return lambda k: wide_chain(*in_groups(gemm, k), zero, adder)
    scales = gemm.with_scales(np.ones(a.shape), np.ones(b.shape)) if _scales_in_adder(gemm, plan) else (None, None)
    left, right = Factor.of(a, gemm.a_format, scales[0]), Factor.of(b, gemm.b_format, scales[1])

    def on_tensor_cores(k: Array) -> Array:
        total, short = zero, len(k) % adder.block_length if plan.leftover == "first" else 0
        for terms in filter(len, (k[:short], k[short:])):
            total = chain(left.take(_span(terms), 1), right.take(_span(terms), 0), total, adder, plan.accumulator)
        return total

    return on_tensor_cores


def _scales_in_adder(gemm: Gemm, plan: Plan) -> bool:
    return plan.native_mx and gemm.scaling.scale_format.narrow


def _span(k: Array) -> Array | slice:
    return slice(k[0], k[-1] + 1) if k[-1] - k[0] + 1 == len(k) else k


def _partial_sums(gemm: Gemm, plan: Plan) -> list[Array]:
    one_chain, scale_a, scale_b = _chainer(gemm, plan), gemm.scale_a, gemm.scale_b
    block = 0 if _scales_in_adder(gemm, plan) else gemm.scale_block

    def one_part(k: Array) -> Array:
        total = np.zeros(gemm.shape)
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


def in_groups(gemm: Gemm, k: Array) -> tuple[Groups, Groups]:
    """The groups of both operands that hold these terms, with their other terms as zeros."""
    assert gemm.scale_a is not None and gemm.scale_b is not None
    groups, place = np.unique(k // GROUP, return_inverse=True)

    def grouped(vectors: Array, scales: Array) -> Groups:
        values = np.zeros((len(vectors), len(groups) * GROUP), np.float32)
        values[:, place * GROUP + k % GROUP if len(k) < values.shape[1] else slice(None)] = vectors.take(k, 1)
        chosen = scales[:, groups * GROUP // gemm.scale_block]
        return Groups(values.reshape(len(vectors), -1, GROUP), chosen, gemm.scaling.scale_format)

    return grouped(gemm.a, gemm.scale_a), grouped(gemm.b.T, gemm.scale_b.T)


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
