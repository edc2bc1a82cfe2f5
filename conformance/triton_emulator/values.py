"""The types of Triton's IR, and how their values are held.

A value is an array with one axis for the programs that run together, and then the axes of its tile. An axis along which
nothing changes may have length 1. Floats of 16 bits or fewer are held as their codes, which are cheap to move.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from conformance.core.formats import BF16, E4M3, E5M2, FP16, FP32, FP64, Format
from conformance.core.sizes import Shape
from conformance.reference import rounding
from conformance.reference.compiled import Array

FORMATS = {"f8E4M3FN": E4M3, "f8E5M2": E5M2, "bf16": BF16, "f16": FP16, "f32": FP32, "f64": FP64}
# For each rounding mode, what rounds to a whole number.
TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


class Unknown(Exception):
    """Something that cannot be emulated. Whoever catches it adds the source line."""


@dataclass(frozen=True)
class Type:
    """`shape` is empty for a scalar. Of a pointer or a descriptor, `element` is what it points to."""

    shape: Shape
    element: str
    is_address: bool = False

    @cached_property
    def fmt(self) -> Format | None:
        return None if self.is_address else FORMATS.get(self.element)

    @cached_property
    def element_bytes(self) -> int:
        if self.element in FORMATS:
            return FORMATS[self.element].bits // 8
        if self.element not in ("i1", "i8", "i16", "i32", "i64"):
            raise Unknown(f"the type {self.element}")
        return max(int(self.element[1:]) // 8, 1)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.is_address:
            return np.dtype(np.int64)
        if self.fmt:
            return np.dtype(self.fmt.name) if self.fmt.bits > 16 else rounding.code_dtype(self.fmt)
        return np.dtype(bool if self.element == "i1" else f"i{self.element_bytes}")

    @cached_property
    def word(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.dtype.itemsize}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def decoded(x: Array, fmt: Format | None) -> Array:
    """The numbers that a value stands for. Those of a narrow format come as float32."""
    return rounding.looked_up(x, fmt, np.float32) if fmt and fmt.bits <= 16 else x


def encoded(x: Array, fmt: Format, mode: str = "rn") -> Array:
    """Rounds as PTX's `cvt` does in this mode. To nearest, a format of 8 bits or fewer saturates."""
    if mode != "rn":
        x = _directed(x.astype(np.float64), fmt, mode)
    if fmt.bits > 16:
        return x.astype(fmt.name, copy=False)
    return rounding.encode(x, fmt, "saturate" if fmt.narrow and mode == "rn" else "nonfinite")


def _directed(x: Array, fmt: Format, mode: str) -> Array:
    step = rounding.spacing(x, fmt)
    low, high = -math.inf if mode == "rd" else -fmt.max, math.inf if mode == "ru" else fmt.max
    return np.where(np.isfinite(x), np.clip(TO_WHOLE[mode](x / step) * step, low, high), x)


def saturated(x: Array, dtype: np.dtype[Any]) -> Array:
    """A GPU's cast of a float to an integer. It cuts toward zero, saturates, and takes NaN to 0."""
    limits, wide = np.iinfo(dtype), x.astype(np.float64)
    is_above = wide >= float(limits.max)
    inside = np.where(is_above | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(dtype)
    return np.where(is_above, dtype.type(limits.max), inside)


def unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def spread(x: Array, shape: Shape, programs: int = 0) -> Array:
    """With every axis of its tile at full length, and that of the programs too if their number is given."""
    whole = (programs or len(x), *shape)
    return x if x.shape == whole else np.broadcast_to(x, whole)


def rows_of(x: Array, rows: Array) -> Array:
    """Its part for some of the programs."""
    return x if len(x) == 1 else x[rows]


def with_rank(x: Array, rank: int) -> Array:
    """A scalar as a tile of this many axes."""
    return x.reshape(x.shape + (1,) * (rank + 1 - x.ndim))
