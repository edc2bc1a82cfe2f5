"""One pass over a large result, tile by tile, that finds how far off each row and column is at worst."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from conformance.reference.compiled import Array, bitcast, in_parallel, inlined, kernel
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.reference.rounding import values_of

# BLAS is near its peak on a tile of this side, and all that one needs takes about 250 MiB.
_TILE = 2048
# A share is counted under the top bits of its float32 form: 256 bins to a binade.
_BIN_SHIFT = 15
_BINS = 1 << (31 - _BIN_SHIFT)
# Squares are summed in float32. Smaller ones than this, beside the largest, would make slow subnormal products.
_SMALLEST_SQUARE = 2.0**-62


@dataclass(frozen=True)
class Scan:
    """Of each output's error beyond the final cast, as a share of its size. A share may be too high, never too low."""

    by_row: Array
    worst_column: Array
    by_column: Array
    histogram: Array

    def count_above(self, share: float) -> int:
        return int(self.histogram[(np.float32(share).view(np.int32) >> _BIN_SHIFT) + 1 :].sum())


def scan(coded: CodedGemm, codes: Array) -> Scan:
    gemm, (m, n) = coded.codes, codes.shape
    found = Scan(np.zeros(m), np.zeros(m, np.int64), np.zeros(n), np.zeros(_BINS, np.int64))
    out = gemm.out
    spec = out.min_normal, out.unit_roundoff, out.max if out.narrow else np.inf
    # Fresh memory for each tile would cost more than the sums.
    scratch = np.empty((3, min(m, _TILE) * min(n, _TILE)))
    for top, left in product(range(0, m, _TILE), range(0, n, _TILE)):
        rows, cols = slice(top, top + _TILE), slice(left, left + _TILE)
        exact, squares = _reference(gemm.select(rows, cols), coded, scratch)
        got = np.ascontiguousarray(values_of(codes[rows, cols], out))
        figures = found.by_row[rows], found.worst_column[rows], found.by_column[cols], found.histogram
        _fold(got, exact, squares, spec, left, *figures)
    return found


def _reference(tile: Gemm, coded: CodedGemm, scratch: Array) -> tuple[Array, Array]:
    """The exact values, and the summed squares of their terms. `tile` holds codes."""
    exact, squares = sums = np.ndarray((2, *tile.shape), buffer=scratch)
    sums.fill(0)
    factor = tile.alpha * tile.scale_result
    for start in range(0, tile.k, _TILE):
        a, b = _scaled_operands(tile, start)
        _add(exact, np.matmul(a, b, out=np.ndarray(tile.shape, buffer=scratch[2])), factor)
        (a, top_a), (b, top_b) = _squares(a), _squares(b)
        _add(
            squares, np.matmul(a, b, out=np.ndarray(tile.shape, np.float32, scratch[2])), (factor * top_a * top_b) ** 2
        )
    if tile.addend is not None and tile.beta != 0:
        addend = values_of(tile.addend, coded.addend_format)
        addend *= tile.beta * tile.scale_result
        exact += addend
        squares += np.square(addend, out=addend)
    return exact, squares


def _scaled_operands(tile: Gemm, start: int) -> tuple[Array, Array]:
    terms = slice(start, start + _TILE)
    a, b = values_of(tile.a[:, terms], tile.a_format), values_of(tile.b[terms], tile.b_format)
    if tile.scale_a is None or tile.scale_b is None:
        return a, b
    first = start // tile.scale_block if tile.scale_block else 0
    return replace(tile, a=a, b=b, scale_a=tile.scale_a[:, first:], scale_b=tile.scale_b[first:]).with_scales(a, b)


def _squares(values: Array) -> tuple[Array, float]:
    """As float32 shares of the largest square, and the largest magnitude."""
    squares = np.empty_like(values, np.float32)
    flat, out = values.ravel("K"), squares.ravel("K")
    top = _largest_finite(flat) or 1.0
    in_parallel(lambda part: _square_all(flat[part], 1 / top, out[part]), flat.size, flat.size)
    return squares, top


def _add(total: Array, term: Array, factor: float) -> None:
    in_parallel(lambda rows: _add_rows(total[rows], term[rows], factor), len(total), total.size)


@kernel
def _add_rows(total: Array, term: Array, factor: float) -> None:
    for i in range(len(total)):
        for j in range(total.shape[1]):
            total[i, j] += factor * term[i, j]


@kernel
def _largest_finite(values: Array) -> Any:
    top = 0
    for i in range(values.size):
        magnitude = bitcast(abs(values[i]))
        top = max(top, magnitude if magnitude < 0x7FF << 52 else 0)
    return bitcast(top)


@kernel
def _square_all(values: Array, factor: float, squares: Array) -> None:
    for i in range(values.size):
        square = (values[i] * factor) ** 2
        squares[i] = square if square > _SMALLEST_SQUARE else 0.0


@inlined
def _share(got: Any, exact: Any, squares: Any, spec: Any) -> Any:
    min_normal, roundoff, largest = spec
    target = min(max(exact, -largest), largest) if exact == exact else exact
    # The gap on the side of the exact value, which below a power of two is the narrower one.
    binade = max(bitcast((bitcast(abs(got)) - (abs(target) < abs(got))) & (0x7FF << 52)), min_normal)
    beyond = abs(got - target) - binade * roundoff
    if beyond <= 0 or got == target or (got != got and exact != exact):
        return 0.0
    share = beyond / np.sqrt(squares + exact * exact)
    return share if share > 0 else np.inf


@kernel
def _fold(
    got: Array,
    exact: Array,
    squares: Array,
    spec: Any,
    left: int,
    by_row: Array,
    worst_column: Array,
    by_column: Array,
    histogram: Array,
) -> None:
    for i in range(len(got)):
        for j in range(got.shape[1]):
            share = _share(got[i, j], exact[i, j], squares[i, j], spec)
            if share > 0:
                histogram[bitcast(np.float32(share)) >> _BIN_SHIFT] += 1
                by_column[j] = max(by_column[j], share)
                if share > by_row[i]:
                    by_row[i], worst_column[i] = share, left + j
