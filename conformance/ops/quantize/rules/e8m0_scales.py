"""The scales of MX blocks. Under each policy, a block that holds Inf or NaN decodes to Inf or NaN."""

import numpy as np

from conformance.core.formats import E8M0, FP32, Format
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules import limits
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes
from conformance.reference.rounding import encode, f32


def by_rule(call: Quantized, amax: Array) -> Array:
    """The scale codes for these maxima, under the kernel's mode and any epsilon that it adds in float32."""
    if epsilon := call.number("amax_epsilon"):
        amax = np.where(amax < FP32.max, f32(amax + epsilon), amax)
    return scale_codes(amax, call.element, call.mode)


def per_scale(element: Format, mode: str) -> float:
    """A maximum to which `mode` gives the scale 1. Under rceil it is the largest, so that floors agree."""
    return element.max if mode == "rceil" else 2.0**element.emax


def with_limits(call: Quantized, codes: Array) -> Array:
    """Under the kernel's floor, cap and scale for a zero block."""
    if not call.policies.keys() & set(limits.NAMES):
        return codes
    ends = limits.effective(call, np.array([0, FP32.max]), per_scale(call.element, call.mode))
    lowest, highest = scale_codes(ends, call.element, call.mode)
    codes = np.where(
        codes == E8M0.nan_code, codes, np.clip(codes, lowest, highest if "amax_cap" in call.policies else None)
    )
    if (zero := call.number("zero_scale")) is not None:
        codes = np.where(call.finite_amax == 0, encode(zero, E8M0), codes)
    return codes


def may_be_one_lower(call: Quantized) -> Array:
    """RCEIL is also defined by a float32 division. Both are right.

    With fp8 they differ at one subnormal quotient. With fp4 and fp6 the division rounds just above every threshold.
    """
    if call.mode != "rceil":
        return np.asarray(False)
    on_the_edge = (f32(call.finite_amax / call.element.max) == E8M0.min_normal) & (call.scales.bits == 0)
    if call.element.bits < 8:
        on_the_edge |= call.scales.bits == by_rule(call, call.finite_amax * (1 - 2 * FP32.unit_roundoff))
    return np.asarray(on_the_edge)


def with_nonfinite_blocks(call: Quantized, scales: Array, policy: str | None = None) -> Array:
    """`scales` are the codes for each block's finite values, which is all that the "skip" policies look at."""
    if np.isfinite(call.amax).all():
        return scales.astype(np.uint8)
    policy = policy or call.policies.get("nonfinite", "nan")
    as_if_2_to_the_128 = FP32.emax + 1 - call.element.emax + E8M0.bias
    # The scale of a block with Inf, and whether NaN is left out of the maximum.
    behaviours: dict[str, tuple[Array | int, bool]] = {
        "nan": (E8M0.nan_code, False),
        "max-scale": (E8M0.max_code, False),
        "exponent": (as_if_2_to_the_128, False),
        "skip": (scales, True),
        "max-scale-skip-nan": (E8M0.max_code, True),
        "exponent-skip-nan": (as_if_2_to_the_128, True),
    }
    inf_scale, skips_nan = behaviours[policy]
    scales = np.where(call.in_inf_block, inf_scale, scales)
    if not skips_nan:
        scales = np.where(call.in_nan_block, E8M0.nan_code, scales)
    return scales.astype(np.uint8)


def right_codes(call: Quantized) -> Array:
    codes = np.where(may_be_one_lower(call), call.scales.bits, by_rule(call, call.finite_amax))
    return with_nonfinite_blocks(call, with_limits(call, codes))
