"""A quick way to see that a large result is right, where its rows and columns repeat those of a small pool."""

from dataclasses import replace

import numpy as np

from conformance.core.formats import FP32
from conformance.engine.comparison import Comparison, Terms
from conformance.engine.samples import TRANSPOSED, Data, Operand, Pool, Sample
from conformance.ops.gemm.judge.envelope import Envelope
from conformance.ops.gemm.spec import GemmSpec
from conformance.reference.compiled import Array, kernel
from conformance.reference.rounding import value_table
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import round_output

# Checks that differ only in a back end, or in a flag that changes nothing here, share their intervals.
_intervals: dict[object, tuple[Array, Array]] = {}
# Each takes up to 64 KiB.
_MOST_KEPT = 2048


def screened(spec: GemmSpec, pool: Pool, codes: Array, terms: Terms, rounds_first: bool = False) -> Comparison | None:
    """A comparison with nothing wrong in it, or None if the outputs have to be judged in full."""
    got, data = Operand(codes, spec.out), pool.sample.data
    if terms.override and not data.is_exact and (terms.override[1].factor or 0) < 1:
        return None
    for accumulation, allowance in spec.allowance.ladder().items():
        if data is Data.ROUNDED_ONCE and not allowance.sums_in_float32:
            break
        if _inside(got, pool, *_surely_right(spec, pool.sample, allowance)):
            return Comparison.all_right(
                "probes" if data.is_exact else "bound", got, accumulation if data.is_random else ""
            )
    if rounds_first and data.is_random:
        allowance = replace(spec.allowance, rounds_product=True)
        if _inside(got, pool, *_surely_right(spec, pool.sample, allowance)):
            return Comparison.all_right("bound", got)
    return None


def _surely_right(spec: GemmSpec, pool: Sample, allowance: Allowance) -> tuple[Array, Array]:
    """The lowest and the highest value that is right for each output of a pool, whatever the plan."""
    values = [(name, operand.shape, operand.fmt, operand.checksum) for name, operand in pool.operands.items()]
    key = *values, *pool.scalars.values(), spec.out, spec.blocks, None if pool.data.is_exact else allowance
    ends = _intervals.get(key)
    if ends is None:
        # Every pass over b is quicker along K, since a pool has few columns.
        b = pool["b"].laid_out(TRANSPOSED)
        gemm = spec.gemm(pool.with_operands(b=b.with_bits(b.in_memory_order.T)))
        allowed = 0.0 if pool.data.is_exact else Envelope(gemm, allowance, 1).started().allowed
        low, high = (np.ascontiguousarray(round_output(gemm.exact + side * allowed, gemm.out)) for side in (-1, 1))
        if len(_intervals) >= _MOST_KEPT:
            _intervals.clear()
        ends = _intervals[key] = low, high
    return ends


def _inside(got: Operand, pool: Pool, low: Array, high: Array) -> bool:
    assert got.fmt
    # A row with the same codes as an earlier one of its pool's row needs no second look.
    bits = np.ascontiguousarray(got.bits)
    places = _rows_to_look_at(bits, pool.rows, len(low))
    bits, rows = bits[places] if len(places) < len(bits) else bits, pool.rows[places]
    if got.fmt == FP32:
        return _values_inside(bits.view(np.float32), rows, pool.cols, low, high)
    return _codes_inside(bits, value_table(got.fmt), rows, pool.cols, low, high)


@kernel
def _rows_to_look_at(codes: Array, rows: Array, pooled: int) -> Array:
    first, is_new = np.full(pooled, -1), np.ones(len(rows), np.bool_)
    for i in range(len(rows)):
        if first[rows[i]] < 0:
            first[rows[i]] = i
            continue
        ours, theirs, differing = codes[i], codes[first[rows[i]]], 0
        for j in range(len(ours)):
            differing |= ours[j] ^ theirs[j]
        is_new[i] = differing != 0
    return np.flatnonzero(is_new)


@kernel
def _values_inside(values: Array, rows: Array, cols: Array, low: Array, high: Array) -> bool:
    for i in range(len(rows)):
        lows, highs = low[rows[i]], high[rows[i]]
        for j in range(len(cols)):
            value, lowest = values[i, j], lows[cols[j]]
            if not (lowest <= value <= highs[cols[j]] or (value != value and lowest != lowest)):
                return False
    return True


@kernel
def _codes_inside(codes: Array, table: Array, rows: Array, cols: Array, low: Array, high: Array) -> bool:
    values = np.empty((1, len(cols)))
    for i in range(len(rows)):
        for j in range(len(cols)):
            values[0, j] = table[codes[i, j]]
        if not _values_inside(values, rows[i : i + 1], cols, low, high):
            return False
    return True
