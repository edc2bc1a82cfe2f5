"""Smaller versions of a failing input."""

from collections.abc import Iterator

import numpy as np

from conformance.core.sizes import Shape
from conformance.engine.samples import Sample


def windows(size: int, at: int, multiple: int) -> Iterator[slice]:
    """Parts of an axis that hold `at`. The later ones keep its lane, or all that lies before it."""
    start = at // multiple * multiple
    stop = min(start + multiple, size)
    lanes = [int(np.lcm(multiple, width)) for width in (2, 8, 32, 128)]
    parts = [(start, stop), *((at // lane * lane, stop) for lane in lanes), (0, stop)]
    parts += [(at // lane * lane, min(at // lane * lane + lane, size)) for lane in lanes]
    parts += [(at // lane * lane, size) for lane in lanes]
    yield from (slice(*part) for part in dict.fromkeys(parts) if part[1] - part[0] < size)


def smaller_arrays(sample: Sample, name: str, position: Shape, multiples: Shape) -> Iterator[Sample]:
    x = sample[name]
    for axis, (size, at, multiple) in enumerate(zip(x.shape, position, multiples, strict=True)):
        for window in windows(size, at, multiple):
            yield sample.with_operands(**{name: x.with_bits(x.bits[(slice(None),) * axis + (window,)].copy())})
    # Then clear whatever does not matter: all other values at once, else ever smaller groups of them.
    others = np.flatnonzero(x.bits)
    others = others[others != np.ravel_multi_index(position, x.shape)]
    for groups in (1, 2, 4):
        if groups > len(others):
            return
        for group in np.array_split(others, groups):
            bits = x.bits.copy()
            bits.flat[group] = 0
            yield sample.with_operands(**{name: x.with_bits(bits).laid_out(x.layout)})
