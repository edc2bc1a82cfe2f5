"""What an MX cast may do with a block that holds Inf or NaN. Under each policy it decodes to Inf or NaN."""

import numpy as np

from conformance.formats import E8M0, FP32, MX_BLOCK, Format
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes, scale_values
from conformance.reference.rounding import encode, f32


def blocks_of(x: Array) -> Array:
    return x.reshape(len(x), -1, MX_BLOCK)


def per_element(per_block: Array) -> Array:
    return np.repeat(per_block, MX_BLOCK, axis=1)


def finite_amax(x: Array) -> Array:
    return np.asarray(np.abs(blocks_of(x)).max(axis=2, where=np.isfinite(blocks_of(x)), initial=0))


def rounds_past_float32(amax: Array, element: Format) -> Array:
    """Whether a maximum becomes 2^128 when it is rounded to the element type's precision."""
    return np.asarray(amax >= (2 - element.unit_roundoff) * 2.0**FP32.emax)


def with_nonfinite_blocks(scales: Array, x: Array, element: Format, policy: str) -> Array:
    """`scales` are those of each block's finite values, which is all that the "skip" policies look at."""
    if np.isfinite(x).all():
        return scales
    inf_scales: dict[str, Array | int] = {
        "nan": E8M0.nan_code,
        "max-scale": E8M0.max_code,
        "exponent": FP32.emax + 1 - element.emax + E8M0.bias,  # as if Inf were 2^128
        "skip": scales,
    }
    inf_scale = inf_scales[policy.removesuffix("-skip-nan")]
    scales = np.where(np.isinf(blocks_of(x)).any(axis=2), inf_scale, scales)
    if "skip" not in policy:
        scales = np.where(np.isnan(blocks_of(x)).any(axis=2), E8M0.nan_code, scales)
    return scales.astype(np.uint8)


def finite_scales(amax: Array, element: Format, scale_mode: str, returned: Array) -> Array:
    """RCEIL is also defined by a float32 division, which differs at one subnormal quotient. Both are right."""
    scales = scale_codes(amax, element, scale_mode)
    if scale_mode == "rceil":
        scales[(scales == 1) & (returned == 0) & (f32(amax / element.max) == E8M0.min_normal)] = 0
    return scales


def scaled(x: Array, scales: Array) -> Array:
    return np.asarray((blocks_of(x) / scale_values(scales)[:, :, None]).reshape(x.shape))


def element_codes(x: Array, scales: Array, element: Format, policies: dict[str, str]) -> Array:
    codes = encode(scaled(x, scales), element, "saturate")
    # Under an ordinary scale a saturated Inf would decode to an ordinary number.
    if policies.get("inf_element") == "nonfinite" or policies.get("nonfinite") == "skip":
        codes[np.isinf(x)] = encode(x[np.isinf(x)], element)
    return codes
