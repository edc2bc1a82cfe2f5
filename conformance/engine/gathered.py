"""A matrix that repeats rows and columns of a small one. Most are only ever written into a kernel's input."""

from functools import cached_property
from typing import Any

import numpy as np

from conformance.core.sizes import Shape
from conformance.engine.samples import Operand
from conformance.reference.compiled import Array, kernel


class Gathered(Operand):
    """The entries of `pool` at these rows and columns, where None stands for all. `bits` is built when it is read."""

    pool: Operand
    indices: tuple[Array | None, Array | None]

    def __init__(self, pool: Operand, rows: Array | None, cols: Array | None) -> None:
        vars(self).update(fmt=pool.fmt, layout=pool.layout, pool=pool, indices=(rows, cols))

    @cached_property
    def bits(self) -> Array:
        """In the memory order in which the kernel will get them."""
        bits, (rows, cols) = self._in_memory_order()
        bits = bits if cols is None else bits.take(cols, 1)
        bits = bits if rows is None else bits.take(rows, 0)
        return bits.T if self.layout.transposed else bits

    @cached_property
    def shape(self) -> Shape:
        return tuple(
            size if index is None else len(index) for size, index in zip(self.pool.shape, self.indices, strict=True)
        )

    @property
    def code_type(self) -> np.dtype[Any]:
        return self.pool.code_type

    def turned(self) -> Operand:
        return super().turned() if self._is_built else Gathered(self.pool.turned(), *self.indices[::-1])

    def write_into(self, memory: Array) -> None:
        if self._is_built or self.layout.step > 1 or self.layout.broadcast or self.layout.given:
            super().write_into(memory)
            return
        bits, (rows, cols) = self._in_memory_order()
        stride = self.layout.strides(self.shape)[int(self.layout.transposed)]
        if rows is None and cols is not None:
            _gather_columns(bits, cols.astype(np.uintp), memory, stride)
            return
        bits = bits if cols is None else bits.take(cols, 1)
        _gather_rows(bits, np.arange(len(bits)) if rows is None else rows.astype(np.int64), memory, stride)

    @property
    def _is_built(self) -> bool:
        """Whoever asked for `bits` may have changed them, so they count from then on."""
        return "bits" in vars(self)

    def _in_memory_order(self) -> tuple[Array, tuple[Array | None, ...]]:
        return self.pool.in_memory_order, self.indices[::-1] if self.layout.transposed else self.indices


@kernel
def _gather_rows(pool: Array, rows: Array, memory: Array, stride: int) -> None:
    width = pool.shape[1]
    for i in range(len(rows)):
        source, target = pool[rows[i]], memory[i * stride : i * stride + width]
        for j in range(width):
            target[j] = source[j]


@kernel
def _gather_columns(pool: Array, cols: Array, memory: Array, stride: int) -> None:
    for i in range(len(pool)):
        source, target = pool[i], memory[i * stride : i * stride + len(cols)]
        for j in range(len(cols)):
            target[j] = source[cols[j]]
