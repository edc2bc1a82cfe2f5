"""The dynamic cast of float8 training: one float32 encode multiplier per tensor, row or column."""

import numpy as np

from conformance.formats import Format
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, f32

_AMAX_FLOOR = 1e-12


def amax_over(x: Array, axis: int | None) -> Array:
    return np.asarray(np.abs(x).max(axis=axis, keepdims=axis is not None))


def dynamic_scale(x: Array, fmt: Format, axis: int | None, power_of_two: bool = False) -> Array:
    """Inf in `x` gives 0 and NaN gives NaN. A power-of-two scale rounds down."""
    scale = f32(fmt.max / np.maximum(amax_over(x, axis), _AMAX_FLOOR))
    if not power_of_two:
        return scale
    return np.where(scale > 0, np.ldexp(0.5, np.frexp(scale)[1]), scale)


def scaled_codes(x: Array, scale: Array, fmt: Format) -> Array:
    """The product is rounded to float32 before the cast; that step is part of the contract."""
    with np.errstate(invalid="ignore"):
        return encode(f32(x * scale), fmt, "saturate")
