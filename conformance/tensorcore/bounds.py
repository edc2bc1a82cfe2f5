"""The worst-case error of any allowed plan, in any k order. docs/method.md has the derivation."""

import numpy as np

from conformance.core.formats import FP16, FP32, TF32, Format
from conformance.core.sizes import ceil_div
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import rounded
from conformance.skus.schema import Arithmetic
from conformance.tensorcore.allowance import Allowance

_U32 = FP32.unit_roundoff
# Forming alpha from two scales, applying it, scaling and adding the addend, and scale_result.
_EPILOGUE_ROUNDINGS = 6
# Multiplying the two scales, applying them, and adding the block to the sum.
_ROUNDINGS_PER_SCALED_BLOCK = 3
# In the output type, beside one for each partial: the addend, and the product before it joins that.
_OUTPUT_ROUNDINGS = 2


def error_bound(gemm: Gemm, allowance: Allowance) -> Array:
    """A bound on |value before the final cast - exact value|, for each output.

    It assumes that nothing overflows, and is 0 where the exact value is not finite.
    """
    with np.errstate(all="ignore"):
        bound = relative_bound(gemm, allowance) * gemm.magnitude + other_errors(gemm, allowance)
    return np.where(np.isfinite(gemm.exact), bound, 0.0)


def relative_bound(gemm: Gemm, allowance: Allowance) -> float:
    """What the sum's own roundings can lose, as a share of the sum of magnitudes."""
    return _summation(gemm, allowance)[0] + gemm.k * 2.0**-52  # the reference rounds too


def _summation(gemm: Gemm, allowance: Allowance) -> tuple[float, float]:
    """The relative error of the sum, and its absolute error from underflow."""
    k, splits = gemm.k, min(allowance.max_splits, gemm.k)
    relative = _compound(_U32, k + _EPILOGUE_ROUNDINGS)
    underflow = (k + _EPILOGUE_ROUNDINGS) * FP32.min_positive
    for adder in allowance.adders:
        chains = ceil_div(k, allowance.promotion) if allowance.promotion else 1
        blocks = ceil_div(min(allowance.promotion or k, k), adder.block_length)
        in_float32 = _compound(
            _U32, chains * (_ROUNDINGS_PER_SCALED_BLOCK if gemm.scale_block else 1) + splits + _EPILOGUE_ROUNDINGS
        )
        relative = max(relative, _combine(_chain_error(adder, blocks), in_float32))
        underflow = max(underflow, (chains * blocks + splits) * _block_underflow(adder, FP32))
    if allowance.tf32:
        relative = _combine(relative, _compound(2 * TF32.unit_roundoff, 2))

    if allowance.widens:
        # The scale is rounded to 16 bits, and then its product with the weight.
        relative = _combine(relative, _compound(gemm.a_format.unit_roundoff, 2))

    if not allowance.sums_in_float32:
        # Each partial, or with an fp16 accumulator each term, is one more rounding in the output type.
        roundings = splits + _OUTPUT_ROUNDINGS + (k if allowance.fp16_accumulation else 0)
        relative = _combine(relative, _compound(gemm.out.unit_roundoff, roundings))
        underflow += roundings * gemm.out.min_positive
    if allowance.flushes:
        underflow += (2 * k + _EPILOGUE_ROUNDINGS) * FP32.min_normal
    return relative, underflow


def other_errors(gemm: Gemm, allowance: Allowance) -> Array:
    """Those that do not come from rounding the running sum: underflow, narrow scalars and early casts."""
    relative, underflow = _summation(gemm, allowance)
    with np.errstate(all="ignore"):
        largest_scale, unscaled = _unscaled(gemm)
        reach = abs(gemm.scale_result) * (1 + relative)
        errors = np.zeros(gemm.shape) + reach * underflow * np.maximum(1, abs(gemm.alpha) * largest_scale)
        # A factor that is subnormal in the type it is formed in has an absolute error.
        errors += reach * FP32.min_positive * unscaled
        if allowance.widens:
            smallest = gemm.a_format.min_positive * gemm.b_format.max
            errors += reach * abs(gemm.alpha) * smallest * np.abs(gemm.a).sum(axis=1, keepdims=True)
        if allowance.flushes:
            errors += reach * abs(gemm.alpha) * _subnormal_terms(gemm)
        if allowance.fp16_accumulation:
            addend = np.abs(gemm.scaled_addend) / (abs(gemm.beta) or 1)
            errors += reach * (_fp16_error(gemm.alpha) * unscaled + _fp16_error(gemm.beta) * addend)
        if allowance.rounds_product:
            product = np.abs(gemm.scale_result * gemm.alpha * gemm.product) + relative * gemm.magnitude + errors
            errors += gemm.out.unit_roundoff * product + gemm.out.min_positive
        if allowance.rounds_twice:
            errors += gemm.out.unit_roundoff * (np.abs(gemm.exact) + relative * gemm.magnitude + errors)
    return errors


def flushing_error(gemm: Gemm) -> Array:
    """What a result can lose where subnormal operands, products and sums count as zero."""
    return other_errors(gemm, Allowance(None, 1, flushes=True))


def _subnormal_terms(gemm: Gemm) -> Array | float:
    """The sum of |a||b| over the terms that have a subnormal factor."""
    a, b = np.abs(gemm.a), np.abs(gemm.b)
    small_a, small_b = a < FP32.min_normal, b < FP32.min_normal
    return np.asarray((a * small_a) @ b + a @ (b * small_b)) if a[small_a].any() or b[small_b].any() else 0.0


def _compound(unit: float, roundings: int) -> float:
    return float(np.expm1(min(roundings * np.log1p(unit), 100)))


def _combine(first: float, second: float) -> float:
    return first + second + first * second


def _chain_error(adder: Arithmetic, blocks: int) -> float:
    """Each block loses under L cuts and one final rounding. Truncation never enlarges a partial sum."""
    per_block = adder.block_length * 2.0**-adder.alignment_bits + 2.0**-adder.result_bits
    return blocks * per_block if adder.rounding == "toward-zero" else _compound(per_block, blocks)


def _block_underflow(adder: Arithmetic, accumulator: Format) -> float:
    cuts = (adder.block_length + 1) * 2.0**-adder.alignment_bits
    return accumulator.min_normal * (2.0**-adder.result_bits + cuts)


def _fp16_error(scalar: float) -> float:
    return abs(float(rounded(scalar, FP16)) - scalar)


def _unscaled(gemm: Gemm) -> tuple[Array | float, Array | float]:
    """The largest scale product of each output, and a bound on its sum of |a||b| without scales."""
    if gemm.scale_a is None or gemm.scale_b is None:
        return 1.0, gemm.product_magnitude
    largest = np.outer(np.abs(gemm.scale_a).max(axis=1, initial=0), np.abs(gemm.scale_b).max(axis=0, initial=0))
    return largest, np.outer(np.abs(gemm.a).sum(axis=1), np.abs(gemm.b).max(axis=0, initial=0))
