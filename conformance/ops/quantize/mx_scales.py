"""The scales of MX blocks. Under each policy, a block that holds Inf or NaN decodes to Inf or NaN."""

import numpy as np

from conformance.formats import E8M0, FP32
from conformance.ops.quantize.quantized import Quantized
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes
from conformance.reference.rounding import f32


def by_rule(call: Quantized, amax: Array) -> Array:
    return scale_codes(amax, call.element, call.scaling.rule)


def rceil_may_be_zero(call: Quantized) -> Array:
    """RCEIL is also defined by a float32 division, which differs at one subnormal quotient. Both are right."""
    on_the_edge = f32(call.finite_amax / call.element.max) == E8M0.min_normal
    return np.asarray(on_the_edge & (call.scales.bits == 0) & (call.scaling.rule == "rceil"))


def with_nonfinite_blocks(call: Quantized, scales: Array, policy: str | None = None) -> Array:
    """`scales` are the codes for each block's finite values, which is all that the "skip" policies look at."""
    if np.isfinite(call.amax).all():
        return scales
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
    return with_nonfinite_blocks(call, np.where(rceil_may_be_zero(call), np.uint8(0), by_rule(call, call.finite_amax)))
