"""FBGEMM's HFP8 codes, its rowwise format and its embedding bags."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from conformance.core.formats import BF16, Format, hfp8
from conformance.core.sizes import round_up
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, f32, fma32, values_of

_EPSILON = float(np.float32(1e-20))


def hfp8_codes(x: Array, fmt: Format, max_pos: float) -> Array:
    """NaN and Inf encode to ±max_pos, by their sign bit."""
    return encode(np.copysign(np.fmin(np.abs(np.where(np.isnan(x), np.inf, x)), max_pos), x), fmt, "saturate")


@dataclass(frozen=True)
class Rowwise:
    """A row is its codes, unspecified padding to a multiple of 4, the float32 scale and a float32 zero."""

    TRAILER: ClassVar[int] = 8

    element: Format
    max_pos: float

    @staticmethod
    def of(forward: bool) -> "Rowwise":
        return Rowwise(hfp8(4, 15), 0.9375) if forward else Rowwise(hfp8(5, 31), 0.875)

    @staticmethod
    def padded(cols: int) -> int:
        return round_up(cols, 4)

    def scale(self, amax: Array, floor_amax: bool = False) -> Array:
        """The kernel for more than 20 rows puts a floor under the maximum as well as adding one."""
        if floor_amax:
            amax = np.maximum(amax, _EPSILON)
        return f32(self.max_pos / f32(_EPSILON + amax))

    def codes(self, x: Array, scale: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return hfp8_codes(f32(x * scale), self.element, self.max_pos)

    def pack(self, x: Array) -> Array:
        scale, cols = self.scale(np.abs(x).max(axis=-1, keepdims=True)), x.shape[-1]
        trailer = np.concatenate([scale, np.zeros_like(scale)], axis=-1).astype(np.float32).view(np.uint8)
        padding = np.zeros((len(x), self.padded(cols) - cols), np.uint8)
        return np.concatenate([self.codes(x, scale), padding, trailer], axis=-1)

    @staticmethod
    def unpack(rows: Array) -> tuple[Array, Array, Array]:
        """The codes with their padding, and the bits of the scale and of the zero word."""
        trailer = np.ascontiguousarray(rows[:, -Rowwise.TRAILER :]).view(np.uint32)
        return rows[:, : -Rowwise.TRAILER], trailer[:, :1], trailer[:, 1:]

    def dequantize(self, rows: Array) -> Array:
        codes, scale, _ = self.unpack(rows)
        return f32(values_of(codes, self.element) / scale.view(np.float32))


def embedding_bags(table: Array, indices: Array, offsets: Array, weights: Array | None, mean: bool) -> Array:
    """Pools rows of decoded values in index order, with one float32 fused multiply-add each."""
    pooled = np.zeros((len(offsets) - 1, table.shape[1]))
    for bag, (start, stop) in enumerate(pairwise(offsets)):
        for i in range(start, stop):
            pooled[bag] = fma32(1.0 if weights is None else weights[i], table[indices[i]], pooled[bag])
        if mean and stop > start:
            pooled[bag] = f32(pooled[bag] * f32(1 / (stop - start)))
    return pooled


def embedding_output(pooled: Array, out: Format) -> Array:
    """FBGEMM's bfloat16 output sends ties away from zero."""
    if out == BF16:
        return ((pooled.astype(np.float32).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    return encode(pooled, out)
