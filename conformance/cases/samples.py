"""One call's inputs, as bit patterns with a memory layout."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from conformance.formats import Format
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, values_of

Shape = tuple[int, ...]


def seeded(*key: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


@dataclass(frozen=True)
class Layout:
    """How an array sits in its storage. `pad` widens the leading dimension and `step` the inner stride."""

    transposed: bool = False
    offset: int = 0
    pad: int = 0
    step: int = 1

    def strides(self, shape: Shape) -> Shape:
        order = range(len(shape)) if self.transposed else reversed(range(len(shape)))
        strides, stride, pad = [0] * len(shape), self.step, self.pad
        for axis in order:
            strides[axis] = stride
            stride, pad = stride * max(shape[axis], 1) + pad, 0
        return tuple(strides)

    def is_contiguous(self, shape: Shape) -> bool:
        pairs = zip(shape, self.strides(shape), PLAIN.strides(shape), strict=True)
        return all(size == 1 or mine == plain for size, mine, plain in pairs)

    def __str__(self) -> str:
        traits = {"transposed": self.transposed, "offset": self.offset, "strided": self.pad or self.step > 1}
        return ", ".join(name for name, present in traits.items() if present) or "contiguous"


PLAIN, TRANSPOSED = Layout(), Layout(transposed=True)


@dataclass(frozen=True, eq=False)
class Operand:
    """Codes of `fmt`, or plain integers where that is None."""

    bits: Array
    fmt: Format | None
    layout: Layout = PLAIN

    @staticmethod
    def of(values: ArrayLike, fmt: Format, layout: Layout = PLAIN) -> "Operand":
        return Operand(encode(values, fmt), fmt, layout)

    @property
    def shape(self) -> Shape:
        return tuple(self.bits.shape)

    @property
    def dtype(self) -> str:
        return self.fmt.name if self.fmt else self.bits.dtype.name

    @property
    def values(self) -> Array:
        return values_of(self.bits, self.fmt) if self.fmt else self.bits

    @cached_property
    def digest(self) -> bytes:
        header = f"{self.dtype} {self.shape} {self.layout.strides(self.shape)} {self.layout.offset}"
        digest = hashlib.sha256(header.encode())
        digest.update(np.ascontiguousarray(self.bits).data)
        return digest.digest()

    def show(self, index: Shape) -> str:
        code = int(self.bits[index])
        return self.fmt.show(code) if self.fmt else f"{code} (0x{code:02x})"

    def with_bits(self, bits: Array) -> "Operand":
        return replace(self, bits=bits)

    def laid_out(self, layout: Layout) -> "Operand":
        return replace(self, layout=layout)


@dataclass(frozen=True, eq=False)
class Sample:
    """`kind` tells a judge what it may assume. With `repeats`, the rows are tiled that many times."""

    name: str
    operands: Mapping[str, Operand]
    scalars: Mapping[str, float] = field(default_factory=dict)
    kind: str = ""
    repeats: int = 1

    def __getitem__(self, name: str) -> Operand:
        return self.operands[name]

    @property
    def size(self) -> int:
        return sum(operand.bits.size for operand in self.operands.values()) * self.repeats

    @property
    def digest(self) -> bytes:
        scalars = repr((sorted(self.scalars.items()), self.repeats)).encode()
        return b"".join([scalars, *(operand.digest for operand in self.operands.values())])

    def with_operands(self, **operands: Operand) -> "Sample":
        return replace(self, operands={**self.operands, **operands})

    def __str__(self) -> str:
        operands = [
            f"{name}: {each.dtype} {list(each.shape)}" + ("" if each.layout == PLAIN else f" ({each.layout})")
            for name, each in self.operands.items()
        ]
        repeats = [f"rows tiled {self.repeats:,} times"] if self.repeats > 1 else []
        return ", ".join([*operands, *(f"{name}={value}" for name, value in self.scalars.items()), *repeats])
