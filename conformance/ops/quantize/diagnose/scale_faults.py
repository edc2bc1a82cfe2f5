"""Faults that scales of any format can have: a wrong maximum, or a wrong place."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules.contract import Fault
from conformance.reference.compiled import Array
from conformance.reference.mx import padded_for_swizzling, swizzle_scales, unswizzle_scales


def wrong_maxima(length: int) -> Iterator[Fault]:
    """Each gives the block maxima that it would find. `length` is that of a block, or 0 if it spans an axis."""

    def without(skipped: Array, call: Quantized) -> Array:
        lines = call.along_rows(call.x)
        return call.finite_amax_of(call.along_rows(np.where(np.resize(skipped, lines.shape[1]), 0, lines)))

    yield "takes the block maximum without the absolute value", lambda call: call.finite_amax_of(np.maximum(call.x, 0))
    lanes = np.arange(length)
    for lane in lanes:
        yield f"leaves lane {lane} out of the block maximum", partial(without, lanes == lane)
    if length:
        upper = lanes >= length // 2
        yield f"leaves lanes {length // 2} to {length - 1} out of the block maximum", partial(without, upper)


def misplacements() -> Iterator[tuple[str, Callable[[Array], Array]]]:
    """Each takes the right scales, with blocks along rows, to what would be read back."""

    def swizzled(scales: Array) -> Array:
        return swizzle_scales(scales)[: scales.size].reshape(scales.shape)

    def linear(scales: Array) -> Array:
        return unswizzle_scales(padded_for_swizzling(scales), *scales.shape)

    yield "writes its scales transposed", lambda scales: scales.T.reshape(scales.shape)
    yield "writes swizzled scales where linear ones are due", swizzled
    yield "writes linear scales where swizzled ones are due", linear
