"""Ordinary inputs of a quantiser, at any shape. A tall one repeats a few rows, so only those need the reference."""

from dataclasses import replace

import numpy as np

from conformance.core.formats import Format
from conformance.core.scaling import Scaling
from conformance.core.sizes import Shape
from conformance.engine.samples import Layout, Operand, Pool, Sample, picks, seeded
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode
from conformance.reference.scales import per_element

# Primes, so that no tile lines up with the pool: of single rows, or of the groups of rows that share scales.
_POOLED_ROWS, _POOLED_GROUPS = 7, 2
# This share of the values lies up to this many binades lower. e5m2 spans 32.
_SMALL_SHARE, _MOST_LOWER = 0.25, 32
# A planted maximum lies in this range, beyond nearly every normal value.
_PEAK = 6, 12
# The rows that hold a whole tensor's maximum are this many times larger than the others.
_OUTLIER = 64


def _normal_values(shape: Shape, rng: np.random.Generator) -> Array:
    lower = np.where(rng.random(shape, np.float32) < _SMALL_SHARE, rng.integers(1, _MOST_LOWER, shape, np.int32), 0)
    return np.asarray(np.ldexp(rng.standard_normal(shape, np.float32), -lower))


def _plant_maxima(values: Array, scaling: Scaling, rng: np.random.Generator) -> None:
    """Gives half of the blocks their maximum in their last element, and the others anywhere."""
    grid = scaling.grid(values.shape)
    at_the_end, places = rng.random(grid) < 0.5, []
    for blocks, span, size in zip(np.indices(grid), scaling.block_in(values.shape), values.shape, strict=True):
        starts = blocks * span
        lengths = np.minimum(span, size - starts)
        places.append(starts + np.where(at_the_end, lengths - 1, rng.integers(0, lengths)))
    values[tuple(places)] = rng.uniform(*_PEAK, grid) * rng.choice([-1, 1], grid)


def _encoded(values: Array, source: Format, scaling: Scaling, rng: np.random.Generator) -> Array:
    """Gives each block a magnitude of its own."""
    magnitudes = np.exp2(rng.uniform(-4, 4, scaling.grid(values.shape))).astype(np.float32)
    return encode(values * per_element(magnitudes, scaling, values.shape), source)


def ordinary(source: Format, scaling: Scaling, shape: Shape, rng: np.random.Generator) -> Array:
    """Codes of normal values, whose magnitude differs from block to block. Some are small enough to be subnormal."""
    values = _normal_values(shape, rng)
    if values.size:
        _plant_maxima(values, scaling, rng)
    if values.size and scaling.outer:
        values[-1 if rng.random() < 0.5 else rng.integers(len(values)), -1] *= _OUTLIER
    return _encoded(values, source, scaling, rng)


def sample(source: Format, scaling: Scaling, shape: Shape, layout: Layout) -> Sample:
    """An input of this shape. Two groups of rows occur only once, last and at random, and hold any shared maximum."""
    (rows, cols), group = shape, scaling.block[0] or 1
    name, rng = f"shape {list(shape)}, from the sweep", seeded("sweep", shape)
    repeated = _POOLED_ROWS if group == 1 else _POOLED_GROUPS * group
    if rows % group or rows <= repeated + 2 * group:
        return Sample(name, {"x": Operand(ordinary(source, scaling, shape, rng), source, layout)})
    values = _normal_values((repeated + 2 * group, cols), rng)
    _plant_maxima(values[repeated:] if scaling.block[0] is None else values, scaling, rng)
    if scaling.outer:
        values[rng.choice([repeated, -1])] *= _OUTLIER
    x = Operand(_encoded(values, source, scaling, rng), source, layout)
    chosen = picks(rows, repeated, group).copy()
    anywhere = rng.integers(repeated // group, rows // group - 1) * group
    chosen[anywhere : anywhere + group] = np.arange(repeated, repeated + group)
    chosen[-group:] = np.arange(repeated + group, len(values))
    pool = Sample(name, {"x": x})
    return replace(pool.with_operands(x=x.with_bits(x.bits[chosen])), pool=Pool(pool, chosen, np.arange(cols)))


def pooled_outputs(pool: Pool, scaling: Scaling, codes: Array, scales: Array) -> tuple[Array, Array] | None:
    """The codes and scales of the pool's own rows, if every other row has the same as the one that it repeats."""
    first, group = np.unique(pool.rows, return_index=True)[1], scaling.block[0]
    own_codes = codes[first]
    if not np.array_equal(codes, own_codes[pool.rows]):
        return None
    if group is None:
        return own_codes, scales
    own_scales = scales[first[::group] // group]
    return (own_codes, own_scales) if np.array_equal(scales, own_scales[pool.rows[::group] // group]) else None
