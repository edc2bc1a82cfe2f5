"""The sweep of a quantiser. A tall input repeats a few rows, so only those need the reference."""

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


def ordinary(source: Format, scaling: Scaling, shape: Shape, rng: np.random.Generator) -> Array:
    """Codes of normal values, whose magnitude differs from block to block. Some are small enough to be subnormal."""
    magnitudes = np.exp2(rng.uniform(-4, 4, scaling.grid(shape))).astype(np.float32)
    lower = np.where(rng.random(shape, np.float32) < _SMALL_SHARE, rng.integers(1, _MOST_LOWER, shape, np.int32), 0)
    return encode(
        np.ldexp(rng.standard_normal(shape, np.float32), -lower) * per_element(magnitudes, scaling, shape), source
    )


def sample(source: Format, scaling: Scaling, shape: Shape, layout: Layout) -> Sample:
    (rows, cols), group = shape, scaling.block[0] or 1
    pooled = _POOLED_ROWS if group == 1 else _POOLED_GROUPS * group
    if rows % group or rows <= pooled:
        pooled = rows
    x = Operand(ordinary(source, scaling, (pooled, cols), seeded("sweep", shape)), source, layout)
    pool = Sample(f"shape {list(shape)}, from the sweep", {"x": x})
    if pooled == rows:
        return pool
    chosen = picks(rows, pooled, group)
    return replace(pool.with_operands(x=x.with_bits(x.bits[chosen])), pool=Pool(pool, chosen, np.arange(cols)))


def pooled_outputs(pool: Pool, scaling: Scaling, codes: Array, scales: Array) -> tuple[Array, Array] | None:
    """Those of the pool's own rows, if every other row has the same as the one that it repeats."""
    rows, group = len(pool.sample["x"].bits), scaling.block[0]
    if not np.array_equal(codes, codes[pool.rows]):
        return None
    if group is None:
        return codes[:rows], scales
    repeats = np.array_equal(scales, scales[pool.rows[::group] // group])
    return (codes[:rows], scales[: rows // group]) if repeats else None
