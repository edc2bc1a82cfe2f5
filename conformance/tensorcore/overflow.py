"""Where an allowed plan takes a partial sum past the largest value of the type that holds it."""

import numpy as np

from conformance.core.formats import FP32
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.bounds import relative_bound

# The smallest tile that is dealt to parts, and the tiles that are multiples of it.
_STEP, _STEPS_PER_TILE = 32, (1, 2, 4)
# In a random k order, a running sum strays this many standard deviations from its course once in 10^8 times.
_STRAY = 3
# The worst-case bound lets a long fp16 sum grow without limit. Real ones stay within this share.
_MOST_GROWTH = 0.05


def overflows(gemm: Gemm, allowance: Allowance) -> tuple[Array, Array]:
    """For each output, whether a partial sum can reach +Inf, and whether one can reach -Inf. NaN takes both."""
    a, b = gemm.with_scales(gemm.a, gemm.b)
    # A partial is held before alpha is applied, or after.
    a = a * np.copysign(max(1, abs(gemm.alpha)), gemm.alpha)
    limit = (FP32 if allowance.sums_in_float32 else gemm.out).max
    limit /= 1 + min(relative_bound(gemm, allowance), _MOST_GROWTH)
    with np.errstate(all="ignore"):
        up, down = (_highest(sign * a, b, sign * gemm.scaled_addend, limit, allowance) for sign in (1, -1))
    return up > limit, down > limit


def _highest(a: Array, b: Array, addend: Array, limit: float, allowance: Allowance) -> Array:
    """The highest partial sum of each output. It is exact only in the sense of lying on the right side of `limit`."""
    total, addend = a @ b, np.maximum(addend, 0)
    positive_terms = (np.abs(a) @ np.abs(b) + total) / 2 + addend
    highest = np.maximum(total, 0) + _STRAY * np.sqrt(a**2 @ b**2) + addend
    open_question = (highest <= limit) & (positive_terms > limit)
    for row in np.flatnonzero(open_question.any(axis=1)):
        cols = np.flatnonzero(open_question[row])
        steps = np.add.reduceat(a[row, :, None] * b[:, cols], np.arange(0, len(b), _STEP))
        highest[row, cols] = _highest_in_order(steps, allowance.max_splits) + addend[row, cols]
    return np.asarray(np.minimum(highest, positive_terms))


def _highest_in_order(steps: Array, most_parts: int) -> Array:
    """Over any stretch of K, and any run of interleaved parts."""
    highest = _best_stretch(steps)
    for per_tile in _STEPS_PER_TILE:
        tiles = np.add.reduceat(steps, np.arange(0, len(steps), per_tile))
        for count in range(2, min(most_parts, len(tiles)) + 1):
            parts = np.pad(tiles, ((0, -len(tiles) % count), (0, 0))).reshape(-1, count, tiles.shape[1]).sum(axis=0)
            highest = np.maximum(highest, _best_stretch(parts))
    return highest


def _best_stretch(terms: Array) -> Array:
    running = np.cumsum(np.pad(terms, ((1, 0), (0, 0))), axis=0)
    return np.asarray((running - np.minimum.accumulate(running)).max(axis=0))
