"""A quick way to see that a large result is right, where its rows and columns repeat those of a small pool."""

from dataclasses import dataclass, field, replace

import numpy as np

from conformance.core.formats import FP32, Format
from conformance.engine.comparison import Comparison, Terms
from conformance.engine.samples import TRANSPOSED, Data, Operand, Pool
from conformance.ops.gemm.judge.envelope import Envelope
from conformance.ops.gemm.spec import GemmSpec
from conformance.reference.compiled import Array, inlined, kernel
from conformance.reference.rounding import value_table
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import round_output

# Of the intervals below. Each takes up to 64 KiB for each type.
_MOST_KEPT = 2048


def screened(spec: GemmSpec, pool: Pool, codes: Array, terms: Terms, rounds_first: bool = False) -> Comparison | None:
    """A comparison with nothing wrong in it, or None if the outputs have to be judged in full."""
    got, data = Operand(codes, spec.out), pool.sample.data
    if terms.override and not data.is_exact and (terms.override[1].factor or 0) < 1:
        return None
    for accumulation, allowance in spec.allowance.ladder().items():
        if data is Data.ROUNDED_ONCE and not allowance.sums_in_float32:
            break
        if _inside(got, pool, *_surely_right(spec, pool, allowance)):
            return Comparison.all_right(
                "probes" if data.is_exact else "bound", got, accumulation if data.is_random else ""
            )
    if rounds_first and data.is_random:
        allowance = replace(spec.allowance, rounds_product=True)
        if _inside(got, pool, *_surely_right(spec, pool, allowance)):
            return Comparison.all_right("bound", got)
    return None


@dataclass(frozen=True)
class _Interval:
    """The lowest and the highest value that is right for each used output of a pool, whatever the plan."""

    before_the_cast: tuple[Array, Array]
    _rounded: dict[Format, tuple[Array, ...]] = field(default_factory=dict)

    def rounded_to(self, out: Format) -> tuple[Array, ...]:
        if out not in self._rounded:
            self._rounded[out] = tuple(np.ascontiguousarray(round_output(end, out)) for end in self.before_the_cast)
        return self._rounded[out]


# Checks that differ only in a back end, the output type, or a flag that changes nothing here share their intervals.
_intervals: dict[object, _Interval] = {}


def _surely_right(spec: GemmSpec, pool: Pool, allowance: Allowance) -> tuple[Array, ...]:
    sample = pool.sample
    key: list[object] = [(name, each.shape, each.fmt, each.checksum) for name, each in sample.operands.items()]
    key += [*sample.scalars.values(), spec.blocks, *(used is None for used in pool.used)]
    if not sample.data.is_exact:
        rounds_early = allowance.rounds_product or allowance.rounds_twice or not allowance.sums_in_float32
        key += [allowance, spec.out if rounds_early else None]
    interval = _intervals.get(tuple(key))
    if interval is None:
        if len(_intervals) >= _MOST_KEPT:
            _intervals.clear()
        interval = _intervals[tuple(key)] = _interval(spec, pool, allowance)
    return interval.rounded_to(spec.out)


def _interval(spec: GemmSpec, pool: Pool, allowance: Allowance) -> _Interval:
    # Every pass over b is quicker along K, since a pool has few columns.
    b = pool.sample["b"].laid_out(TRANSPOSED)
    coded = spec.coded(pool.sample.with_operands(b=b.with_bits(b.in_memory_order.T)))
    gemm = coded.select(*(slice(None) if used is None else used for used in pool.used))
    allowed = 0.0 if pool.sample.data.is_exact else Envelope(gemm, allowance, 1).started().allowed
    return _Interval((gemm.exact - allowed, gemm.exact + allowed))


def _inside(got: Operand, pool: Pool, low: Array, high: Array) -> bool:
    assert got.fmt
    rows, cols = (
        picked if used is None else np.searchsorted(used, picked)
        for picked, used in zip((pool.rows, pool.cols), pool.used, strict=True)
    )
    cols = cols.astype(np.uintp)  # Numba tests a signed index for a negative value
    # A row with the same codes as an earlier one of its pool's row needs no second look.
    bits = np.ascontiguousarray(got.bits)
    places = _rows_to_look_at(bits, rows, len(low))
    if got.fmt == FP32:
        return _values_inside(bits.view(np.float32), places, rows, cols, low, high)
    return _codes_inside(bits, value_table(got.fmt), places, rows, cols, low, high)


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


@inlined
def _is_between(value: float, lowest: float, highest: float) -> bool:
    return (lowest <= value) & (value <= highest) | (value != value) & (lowest != lowest)


@kernel
def _values_inside(values: Array, places: Array, rows: Array, cols: Array, low: Array, high: Array) -> bool:
    inside = True
    for i in places:
        row, lows, highs = values[i], low[rows[i]], high[rows[i]]
        for j in range(len(cols)):
            inside &= _is_between(row[j], lows[cols[j]], highs[cols[j]])
    return inside


@kernel
def _codes_inside(codes: Array, table: Array, places: Array, rows: Array, cols: Array, low: Array, high: Array) -> bool:
    inside = True
    for i in places:
        row, lows, highs = codes[i], low[rows[i]], high[rows[i]]
        for j in range(len(cols)):
            inside &= _is_between(table[row[j]], lows[cols[j]], highs[cols[j]])
    return inside
