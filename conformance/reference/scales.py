"""Block maxima, the rules from a maximum to a scale, and a whole quantiser made of them."""

import numpy as np

from conformance.core.formats import Format
from conformance.core.scaling import MULTIPLIER, POWER_OF_TWO_MULTIPLIER, Scaling
from conformance.core.sizes import Shape
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes, scale_values
from conformance.reference.rounding import f32, rounded

# float8 training's floor, which keeps the multiplier of a zero tensor finite.
_AMAX_FLOOR = 1e-12


def block_maxima(values: Array, scaling: Scaling) -> Array:
    """The largest of the non-negative `values` in each block. NaN counts as the largest."""
    (down, across), (height, width) = scaling.grid(values.shape), scaling.block_in(values.shape)
    if values.shape != (down * height, across * width):
        values = np.pad(values, ((0, down * height - values.shape[0]), (0, across * width - values.shape[1])))
    return np.asarray(values.reshape(down, height, across * width).max(axis=1).reshape(down, across, width).max(axis=2))


def per_element(per_block: Array, scaling: Scaling, shape: Shape) -> Array:
    """Each block's entry, repeated over the block. The result may be a read-only view."""
    for axis, span in enumerate(scaling.block):
        if span is not None and span > 1:
            per_block = np.repeat(per_block, span, axis)
    return np.broadcast_to(per_block[: shape[0], : shape[1]], shape)


def multiplier_for(amax: Array, element: Format) -> Array:
    """Inf gives 0 and NaN gives NaN."""
    return f32(element.max / np.maximum(amax, _AMAX_FLOOR))


def scales_for(amax: Array, element: Format, scaling: Scaling) -> Array:
    """The scales as the quantiser stores them."""
    if scaling.is_mx:
        return scale_values(scale_codes(amax, element, scaling.rule))
    if scaling.rule == MULTIPLIER:
        return multiplier_for(amax, element)
    if scaling.rule == POWER_OF_TWO_MULTIPLIER:
        free = multiplier_for(amax, element)
        return np.where(free > 0, np.ldexp(0.5, np.frexp(free)[1]), free)
    return rounded(amax / element.max, scaling.scale_format, "saturate")


def quantize(x: Array, element: Format, scaling: Scaling) -> tuple[Array, Array]:
    """The elements' values, and for each block the factor that takes them back."""
    scales = scales_for(block_maxima(np.abs(x), scaling), element, scaling)
    spread = per_element(scales, scaling, x.shape)
    if scaling.rule in (MULTIPLIER, POWER_OF_TWO_MULTIPLIER):
        return rounded(f32(x * spread), element, "saturate"), f32(1 / scales)
    return rounded(x / np.where(spread > 0, spread, 1), element, "saturate"), scales
