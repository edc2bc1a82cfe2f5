"""MX blocks: 32 elements that share one e8m0 scale."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conformance.core.errors import InputError, one_of
from conformance.core.formats import E8M0, MX_ELEMENTS, Format, format_of
from conformance.core.scaling import MX_BLOCK, MX_MODES
from conformance.reference.compiled import Array, bitcast, in_parallel, inlined, kernel
from conformance.reference.rounding import as_floats, encode_one, encoder, values_of

_NAN_SCALE, _MAX_SCALE, _SCALE_BIAS = E8M0.nan_code, E8M0.max_code, E8M0.bias


def mx_cast(x: ArrayLike, element: object, scale_mode: str = "rceil", axis: int = -1) -> tuple[Array, Array]:
    """Quantises blocks of 32 along `axis` and returns (element codes, scale codes) as uint8.

    Elements saturate. A block of zeros has scale code 0. One that holds Inf or NaN has scale code 255 and
    NaN elements. fp4 codes are not packed.
    """
    fmt = format_of(element, MX_ELEMENTS, "element")
    rule, values = _scale_rule(fmt, scale_mode), np.asarray(x)
    if not -values.ndim <= axis < values.ndim or values.shape[axis] % MX_BLOCK:
        raise InputError(f"axis {axis} of shape {values.shape} does not divide into blocks of {MX_BLOCK}")
    values = as_floats(np.moveaxis(values, axis, -1))
    blocks, spec = values.reshape(-1, MX_BLOCK), encoder(fmt, "saturate", values.dtype)
    words = blocks.view(f"int{8 * blocks.itemsize}")
    codes, scales = np.empty(blocks.shape, np.uint8), np.empty(len(blocks), np.uint8)

    def quantise(part: slice) -> None:
        largest = np.empty(len(scales[part]), words.dtype)
        _largest_magnitudes(words[part], words.dtype.type(np.iinfo(words.dtype).max), largest)
        _choose_scales(largest.view(blocks.dtype), rule, scales[part])
        _encode_blocks(blocks[part], scales[part], spec, codes[part])

    in_parallel(quantise, len(blocks), blocks.size)
    scales_shape = (*values.shape[:-1], values.shape[-1] // MX_BLOCK)
    return np.moveaxis(codes.reshape(values.shape), -1, axis), np.moveaxis(scales.reshape(scales_shape), -1, axis)


def scale_codes(amax: Array, element: Format, scale_mode: str) -> Array:
    """The scale code for each block maximum; 255 for Inf and NaN."""
    scales = np.empty(amax.shape, np.uint8)
    _choose_scales(as_floats(amax).reshape(-1), _scale_rule(element, scale_mode), scales.reshape(-1))
    return scales


def scale_values(scales: Array) -> Array:
    return values_of(scales, E8M0)


def _scale_rule(element: Format, scale_mode: str) -> tuple[int, int]:
    """What to add to a float64's bits so that the mantissa carries exactly when the mode rounds up."""
    one = 1 << 52
    first_rounded_up = {
        "floor": one,
        "rceil": int((element.max / 2.0**element.emax - 1) * one) + 1,
        "ceil": 1,
        "from-1.75": 3 * one // 4,
        "even": one - (one >> (element.mantissa_bits + 1)),
    }[one_of("scale mode", scale_mode, MX_MODES)]
    return one - first_rounded_up, 1023 + element.emax - _SCALE_BIAS


@kernel
def _largest_magnitudes(words: Array, magnitude_mask: Any, largest: Array) -> None:
    """Compares bit patterns, which vectorises and ranks NaN above Inf."""
    for block in range(len(words)):
        row, top = words[block], words.dtype.type(0)
        for lane in range(len(row)):
            top = max(top, words.dtype.type(row[lane] & magnitude_mask))
        largest[block] = top


@kernel
def _choose_scales(amax: Array, rule: Any, scales: Array) -> None:
    carry, rebias = rule
    for block in range(len(amax)):
        value = np.float64(amax[block])
        code = ((bitcast(value) + carry) >> 52) - rebias
        scales[block] = min(max(code, 0), _MAX_SCALE) if value < np.inf else _NAN_SCALE


@inlined
def _reciprocal(scale: Any) -> Any:
    power = bitcast((1023 + _SCALE_BIAS - np.int64(scale)) << 52)
    return power if scale != _NAN_SCALE else np.nan


@kernel
def _encode_blocks(blocks: Array, scales: Array, spec: Any, codes: Array) -> None:
    """The product is exact, unless it underflows to something that rounds to zero anyway."""
    for block in range(len(blocks)):
        factor, values, out = blocks.dtype.type(_reciprocal(scales[block])), blocks[block], codes[block]
        for lane in range(len(values)):
            out[lane] = encode_one(values[lane] * factor, spec)
