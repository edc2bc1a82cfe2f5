"""Faults that scales of any format can have: a wrong maximum, or a wrong place."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from conformance.core.scaling import Scaling
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules.contract import Fault
from conformance.reference.compiled import Array
from conformance.reference.tiles import padded, swizzle_scales, unswizzle_scales

# Each lane is a candidate, and a longer block has too many to try.
_MOST_LANES = 128


def wrong_maxima(scaling: Scaling) -> Iterator[Fault]:
    """Wrong ways to take a block's maximum. Each gives the maxima that it would find."""

    def without(skipped: Array, call: Quantized) -> Array:
        lines = call.along_rows(call.x)
        return call.finite_amax_of(call.along_rows(np.where(np.resize(skipped, lines.shape[1]), 0, lines)))

    yield "takes the block maximum without the absolute value", lambda call: call.finite_amax_of(np.maximum(call.x, 0))
    length = (scaling.block[0] if scaling.runs_down else scaling.length) or 0
    if not 0 < length <= _MOST_LANES:
        return
    lanes = np.arange(length)
    for lane in lanes:
        yield f"leaves lane {lane} out of the block maximum", partial(without, lanes == lane)
    upper = lanes >= length // 2
    yield f"leaves lanes {length // 2} to {length - 1} out of the block maximum", partial(without, upper)


def misplacements() -> Iterator[tuple[str, Callable[[Array], Array]]]:
    """Each takes the right scales, with blocks along rows, to what would be read back."""

    def swizzled(scales: Array) -> Array:
        return swizzle_scales(scales)[: scales.size].reshape(scales.shape)

    def linear(scales: Array) -> Array:
        return unswizzle_scales(padded(scales), *scales.shape)

    yield "writes its scales transposed", lambda scales: scales.T.reshape(scales.shape)
    yield "writes swizzled scales where linear ones are due", swizzled
    yield "writes linear scales where swizzled ones are due", linear
