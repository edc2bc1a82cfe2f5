"""The sweep of a product. Rows of a and columns of b repeat a small pool, so its reference serves any M and N."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.core.formats import FP32
from conformance.core.sizes import Shape
from conformance.engine.samples import Data, Operand
from conformance.engine.shapes import COLUMNS, DEPTH, ROWS, Space
from conformance.ops.gemm.judge.envelope import Envelope
from conformance.reference.compiled import Array, kernel
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import value_table
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import round_output

# Primes, so that no tile lines up with the pool. From this K on a pool is dear, and takes the smaller sides.
_SIDES, _SMALLER_SIDES, _LONG_K = (61, 67), (13, 17), 1024
AXES = (replace(ROWS, name="M"), replace(COLUMNS, name="N"), DEPTH)

_QUICK_LANDMARKS = (
    # Decoding at a model's width, where libraries have a kernel for each range of batch sizes.
    *((m, 4096, 4096) for m in (1, 7, 16, 32, 61, 256)),
    # Prefill, an MLP's down projection, a vocabulary, and a long prompt.
    *((2176, 2048, 2048), (3, 1024, 14_336), (5, 32_896, 128), (8200, 136, 128)),
    # A long ragged K, with more than one tile each way.
    (17, 25, 32_771),
)
# The layers of Llama 3 8B and DeepSeek-V3, from decoding to prefill.
_LAYERS = ((4096, 4096), (6144, 4096), (14_336, 4096), (4096, 14_336), (576, 7168), (7168, 2048))
_FULL_LANDMARKS = (*((m, n, k) for m in (1, 8, 48, 333) for n, k in _LAYERS), (4096, 4096, 4096), (4096, 4096, 14_336))
# Moving an element costs about as much as this many of a CPU's multiply-adds.
_MULTIPLIES_PER_ELEMENT = 128


def _work(shape: Shape) -> int:
    m, n, k = shape
    return m * k + k * n + 2 * m * n + m * n * k // _MULTIPLIES_PER_ELEMENT


QUICK = Space(AXES, _QUICK_LANDMARKS, _work, 5 << 20)
FULL = Space(AXES, _QUICK_LANDMARKS + _FULL_LANDMARKS, _work, 40 << 20)


def space(depth: str) -> Space:
    return QUICK if depth in ("brief", "quick") else FULL


def pool_shape(k: int, exact: bool) -> Shape:
    """Each row of a probe holds few terms, so it keeps all its rows."""
    rows, cols = _SMALLER_SIDES if k >= _LONG_K else _SIDES
    return _SIDES[0] if exact else rows, cols, k


def taken(operand: Operand, rows: Array | None = None, cols: Array | None = None) -> Operand:
    """These rows and columns, built in the order in which the subject will get them."""
    bits, indices = operand.bits, [rows, cols]
    if operand.layout.transposed:
        bits, indices = np.ascontiguousarray(bits.T), indices[::-1]
    for axis in (1, 0):
        if (index := indices[axis]) is not None:
            bits = bits.take(index, axis)
    return operand.with_bits(bits.T if operand.layout.transposed else bits)


@dataclass(frozen=True, eq=False)
class Intervals:
    """The values that are surely right for each output of a pool, under one kind of accumulation."""

    gemm: Callable[[], Gemm]
    allowance: Allowance
    data: Data

    @cached_property
    def _ends(self) -> tuple[Array, Array]:
        gemm = self.gemm()
        allowed = 0.0 if self.data.is_exact else Envelope(gemm, self.allowance, 1).started().allowed
        low, high = (np.ascontiguousarray(round_output(gemm.exact + side * allowed, gemm.out)) for side in (-1, 1))
        return low, high

    def hold(self, got: Operand, rows: Array, cols: Array) -> bool:
        assert got.fmt
        if got.fmt == FP32:
            return _values_inside(got.bits.view(np.float32), rows, cols, *self._ends)
        return _codes_inside(got.bits, value_table(got.fmt), rows, cols, *self._ends)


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
