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
_LONGEST_START, _TILES = 1 << 22, (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def wrong_maxima(scaling: Scaling) -> Iterator[Fault]:
    """Wrong ways to take a block's maximum. Each gives the maxima that it would find."""

    def without(skipped: Array, call: Quantized) -> Array:
        lines = call.along_rows(call.x)
        return call.finite_amax_of(call.along_rows(np.where(np.resize(skipped, lines.shape[1]), 0, lines)))

    yield "takes the block maximum without the absolute value", lambda call: call.finite_amax_of(np.maximum(call.x, 0))
    length = (scaling.block[0] if scaling.runs_down else scaling.length) or 0
    lanes = np.arange(length if length <= _MOST_LANES else 0)
    for lane in lanes:
        yield f"leaves lane {lane} out of the block maximum", partial(without, lanes == lane)
    if lanes.size:
        upper = lanes >= length // 2
        yield f"leaves lanes {length // 2} to {length - 1} out of the block maximum", partial(without, upper)
    yield from _partial_maxima(scaling)


def _partial_maxima(scaling: Scaling) -> Iterator[Fault]:
    """Maxima over only the start of a long block, as when a loop ends early or only one thread block takes part."""

    def over(is_seen: Callable[[Array, int], Array], axis: int | None, call: Quantized) -> Array:
        size = call.x.size if axis is None else call.x.shape[axis]
        span = size if axis is None else scaling.block[axis] or size
        seen = is_seen(np.arange(size) % max(span, 1), span)
        mask = seen.reshape(call.x.shape) if axis is None else np.expand_dims(seen, 1 - axis)
        return call.finite_amax_of(np.where(mask, call.x, 0))

    whole = "the tensor" if scaling.block == (None, None) else "a block"
    axes: dict[int | None, str] = {
        axis: noun for axis, noun in enumerate(("rows", "columns")) if scaling.block[axis] != 1
    }
    for axis, noun in (axes | {None: "elements"} if scaling.block == (None, None) else axes).items():
        longest = (None if axis is None else scaling.block[axis]) or _LONGEST_START
        for count in (1 << power for power in range(longest.bit_length() - 1)):
            first = f"the first {count:,} {noun}" if count > 1 else f"the first {noun[:-1]}"
            yield f"takes its maximum over only {first} of {whole}", partial(over, partial(_before, count), axis)
        if longest == _LONGEST_START:
            yield f"takes its maximum over only the first half of the {noun}", partial(over, _first_half, axis)
            for tile in _TILES:
                phrase = f"leaves the {noun} after the last multiple of {tile:,} out of its maximum"
                yield phrase, partial(over, partial(_in_whole_tiles, tile), axis)


def _before(count: int, places: Array, span: int) -> Array:
    return places < count


def _first_half(places: Array, span: int) -> Array:
    return places < max(span // 2, 1)


def _in_whole_tiles(tile: int, places: Array, span: int) -> Array:
    """A span that is shorter than a tile usually has a path of its own."""
    return places < (span // tile * tile or span)


def misplacements() -> Iterator[tuple[str, Callable[[Array], Array]]]:
    """Each takes the right scales, with blocks along rows, to what would be read back."""

    def swizzled(scales: Array) -> Array:
        return swizzle_scales(scales)[: scales.size].reshape(scales.shape)

    def linear(scales: Array) -> Array:
        return unswizzle_scales(padded(scales), *scales.shape)

    yield "writes its scales transposed", lambda scales: scales.T.reshape(scales.shape)
    yield "writes swizzled scales where linear ones are due", swizzled
    yield "writes linear scales where swizzled ones are due", linear
