"""One call's inputs, as bit patterns with a memory layout."""

import hashlib
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conformance.core.formats import Format
from conformance.core.sizes import Shape, ceil_div
from conformance.reference.compiled import Array, c_ordered
from conformance.reference.packing import pack
from conformance.reference.rounding import encode, values_of

_SLAB = 1 << 20


def seeded(*key: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


@dataclass(frozen=True)
class Layout:
    """How an array sits in its storage. `pad` widens the leading dimension and `step` the inner stride.

    With `batched`, transposing leaves the first axis where it is. With `broadcast`, all rows are equal and share
    their memory, so the stride between them is 0. In a transposed layout the columns do.
    """

    transposed: bool = False
    offset: int = 0
    pad: int = 0
    step: int = 1
    batched: bool = False
    broadcast: bool = False
    # The strides of a tensor that the user made, in place of all the above.
    given: Shape | None = None
    # The tensor stays on the host, also for a kernel on a GPU.
    on_host: bool = False

    def strides(self, shape: Shape) -> Shape:
        if self.given is not None:
            return tuple(self.given)
        order = list(range(len(shape)) if self.transposed else reversed(range(len(shape))))
        if self.transposed and self.batched:
            order = order[1:] + order[:1]
        strides, stride, pad = [0] * len(shape), self.step, self.pad
        for axis in order:
            strides[axis] = stride
            stride, pad = stride * max(shape[axis], 1) + pad, 0
        if self.broadcast:
            strides[self.repeated_axis(len(shape))] = 0
        return tuple(strides)

    def repeated_axis(self, rank: int) -> int:
        return max(rank - (1 if self.transposed else 2), 0)

    def is_contiguous(self, shape: Shape) -> bool:
        pairs = zip(shape, self.strides(shape), PLAIN.strides(shape), strict=True)
        return all(size == 1 or mine == plain for size, mine, plain in pairs)

    @property
    def traits(self) -> list[str]:
        traits = {"transposed": self.transposed, "offset": self.offset, "strided": self.pad or self.step > 1}
        traits["broadcast"] = self.broadcast
        return [name for name, present in traits.items() if present]

    def __str__(self) -> str:
        return ", ".join(self.traits) or (f"strides {list(self.given)}" if self.given else "contiguous")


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
    def code_type(self) -> np.dtype[Any]:
        return self.bits.dtype

    @property
    def dtype(self) -> str:
        return self.fmt.dtype if self.fmt else self.bits.dtype.name

    @property
    def values(self) -> Array:
        return values_of(self.bits, self.fmt) if self.fmt else self.bits

    @cached_property
    def digest(self) -> bytes:
        header = f"{self.dtype} {self.shape} {self.layout.strides(self.shape)} {self.layout.offset}"
        digest = hashlib.sha256(header.encode())
        for slab in self.slabs():
            digest.update(c_ordered(slab.bits).data)
        return digest.digest()

    @cached_property
    def checksum(self) -> int:
        """Of the bits alone."""
        return zlib.crc32(np.ascontiguousarray(self.bits).data)

    @cached_property
    def in_memory_order(self) -> Array:
        """Of a matrix."""
        return np.ascontiguousarray(self.bits.T if self.layout.transposed else self.bits)

    def as_stored(self) -> "Operand":
        """With 4-bit codes packed in pairs along the axis that is contiguous in memory."""
        if not (self.fmt and self.fmt.packed):
            return self
        return self.with_bits(pack(self.bits, -2 if self.layout.transposed else -1))

    def slabs(self) -> Iterator["Operand"]:
        """Runs of rows, so that a pass over a large array makes no copy of all of it."""
        if self.bits.size <= _SLAB:
            yield self
            return
        rows = max(_SLAB * len(self.bits) // self.bits.size, 1)
        for top in range(0, len(self.bits), rows):
            yield self.with_bits(self.bits[top : top + rows])

    def show(self, index: Shape) -> str:
        if self.bits.dtype.kind == "c":
            return str(self.bits[index])
        code = int(self.bits[index])
        if self.fmt:
            return self.fmt.show(code)
        return f"{code} (0x{code:02x})" if self.bits.dtype.kind == "u" else str(code)

    def with_bits(self, bits: Array) -> "Operand":
        return Operand(bits, self.fmt, self.layout)

    def laid_out(self, layout: Layout) -> "Operand":
        """The same values in another layout. A broadcast layout can hold only the first row, so it repeats that."""
        if layout.broadcast and self.bits.size:
            first = self.bits.take([0], layout.repeated_axis(self.bits.ndim))
            return Operand(np.broadcast_to(first, self.shape), self.fmt, layout)
        if layout == self.layout:
            return self
        return self._in_other_layouts.setdefault(layout, Operand(self.bits, self.fmt, layout))

    @cached_property
    def _in_other_layouts(self) -> dict[Layout, "Operand"]:
        """Checks share their pools, and with this also what each has worked out about them."""
        return {}

    def turned(self) -> "Operand":
        """The same memory with its last two axes swapped."""
        layout = replace(self.layout, transposed=not self.layout.transposed)
        return Operand(self.bits.swapaxes(-1, -2), self.fmt, layout)

    def write_into(self, memory: Array) -> None:
        """Stores the codes in a flat array, in their layout."""
        strides = [stride * memory.itemsize for stride in self.layout.strides(self.shape)]
        np.ndarray(self.shape, memory.dtype, memory.data, strides=strides)[...] = self.bits


class Label(int):
    """One of a list of values, such as a dtype, where a size is wanted. It is its place in the list, and has a name."""

    name: str

    def __new__(cls, place: int, name: str) -> "Label":
        label = super().__new__(cls, place)
        label.name = name
        return label

    def __reduce__(self) -> tuple[Any, ...]:
        return Label, (int(self), self.name)

    def __str__(self) -> str:
        return self.name

    def __format__(self, specification: str) -> str:
        return self.name


class Data(Enum):
    """What a judge may assume about a sample's values."""

    DIRECTED = "directed"  # nothing
    EXACT = "probe"  # the result is exact, and so is that of any part
    EXACT_IF_WHOLE = "whole-probe"  # the result is exact, but that of a part need not be
    ROUNDED_ONCE = "rounded-once"  # every partial sum is exact in the output type, and only the result is not
    NORMAL = "normal"  # independent, with a mean of zero
    UNIFORM = "uniform"  # independent, and of one sign
    GIVEN = "given"  # ordinary values of an unknown distribution

    @property
    def is_exact(self) -> bool:
        return self in (Data.EXACT, Data.EXACT_IF_WHOLE)

    @property
    def is_ordinary(self) -> bool:
        return self.is_random or self is Data.GIVEN

    @property
    def is_random(self) -> bool:
        return self in (Data.NORMAL, Data.UNIFORM)


@dataclass(frozen=True, eq=False)
class Pool:
    """A small sample, and which of its rows and columns a large one repeats. Its reference serves for both.

    `used` lists, in order, the only rows and the only columns that may be repeated. None stands for all.
    """

    sample: "Sample"
    rows: Array
    cols: Array
    used: tuple[Array | None, Array | None] = (None, None)


@lru_cache(maxsize=2048)
def picks(count: int, pool: int, group: int = 1, salt: int = 0) -> Array:
    """Which entry of a pool each of `count` repeats. Groups that share a scale stay together.

    Without `salt` the pool comes first, in order. After that there is no period for a wrong stride to fall in with.
    """
    rng, groups = seeded("picks", count, pool, salt), ceil_div(pool, group)
    chosen = rng.integers(0, groups, ceil_div(count, group))
    chosen[:groups] = ((np.arange(groups) + salt) % groups)[: len(chosen)]
    picked: Array = np.minimum(chosen[:, None] * group + np.arange(group), pool - 1).ravel()[:count]
    picked.flags.writeable = False  # every check that sweeps this size shares it
    return picked


@dataclass(frozen=True)
class Conditions:
    """What surrounds a call, apart from its values. None of it may change the result."""

    # The memory around each tensor holds NaN. Otherwise it holds finite numbers, which a hardware maximum cannot skip.
    nan_guards: bool = False
    # The rows of the `out=` buffer are padded.
    strided_out: bool = False
    # The input tensors were just used for another call, with other contents.
    reused: bool = False
    # The call is made a second time, and must give the same bits.
    twice: bool = False
    # The call is made again on only this many rows, which must give the same bits.
    fewer_rows: int = 0
    # Each autotuned Triton kernel takes the configuration of this number, and may first make the tuner's trial run.
    configuration: int = 0
    trial_run: bool = False


class Source:
    """What a check knows about a sample beyond its operands. The engine only stores it, as the plain `data`."""

    def __init__(self, data: Mapping[str, Any] | None = None) -> None:
        self._data = data or {}

    @property
    def data(self) -> Mapping[str, Any]:
        return self._data

    def saved(self, sample: "Sample", outputs: Sequence[Array]) -> "Sample":
        """The sample as a witness stores it, given the kernel's outputs."""
        return sample


@dataclass(frozen=True, eq=False)
class Sample:
    """The inputs of one call of a kernel. With `repeats`, the rows are tiled that many times."""

    name: str
    operands: Mapping[str, Operand]
    scalars: Mapping[str, float] = field(default_factory=dict)
    data: Data = Data.DIRECTED
    repeats: int = 1
    conditions: Conditions = Conditions()
    pool: Pool | None = None
    # The samples that this one joins, where it was made of such. They keep their pools.
    members: tuple["Sample", ...] = ()
    # Its sizes by name. Each is a number, or the operand and the axis that have it, so that it follows a crop.
    axes: Mapping[str, int | tuple[str, int]] = field(default_factory=dict)
    source: Source = field(default_factory=Source)

    def __getitem__(self, name: str) -> Operand:
        return self.operands[name]

    @cached_property
    def shape(self) -> Shape:
        """The sizes that `shapes` and the sweep speak of. With no named ones, they are those of the first operand."""
        if not self.axes:
            return next((operand.shape for operand in self.operands.values()), ())
        return tuple(size if isinstance(size, int) else self[size[0]].shape[size[1]] for size in self.axes.values())

    @property
    def sizes(self) -> dict[str, int]:
        """The same sizes, by the names that a region uses. The leading axes of a plain array count as rows."""
        if self.axes:
            return dict(zip(self.axes, self.shape, strict=True))
        *leading, columns = self.shape or (1,)
        return {"rows": math.prod(leading), "columns": columns, "m": math.prod(leading), "n": columns}

    @property
    def size(self) -> int:
        return sum(math.prod(operand.shape) for operand in self.operands.values()) * self.repeats

    @property
    def is_contiguous(self) -> bool:
        return all(each.layout.is_contiguous(each.shape) for each in self.operands.values())

    @property
    def digest(self) -> bytes:
        if self.members:
            return b"".join(member.digest for member in self.members)
        if self.pool:
            return repr([str(self), *(operand.checksum for operand in self.pool.sample.operands.values())]).encode()
        scalars = repr((sorted(self.scalars.items()), self.repeats, *self.source.data.values())).encode()
        return b"".join([scalars, *(operand.digest for operand in self.operands.values())])

    def with_operands(self, **operands: Operand) -> "Sample":
        return replace(self, operands={**self.operands, **operands}, pool=None, members=())

    def named_for(self, shape: Shape) -> "Sample":
        """The same, with any sizes in its name replaced by these."""
        name = re.sub(r"\d+(x\d+)+", "x".join(map(str, shape)), self.name)
        return replace(self, name=re.sub(r"\[[\d, ]+\]", str(list(shape)), name))

    def under(self, **conditions: Any) -> "Sample":
        return replace(self, conditions=replace(self.conditions, **conditions))

    def __str__(self) -> str:
        operands = [
            f"{name}: {each.dtype} {list(each.shape)}" + ("" if each.layout == PLAIN else f" ({each.layout})")
            for name, each in self.operands.items()
        ]
        repeats = [f"rows tiled {self.repeats:,} times"] if self.repeats > 1 else []
        return ", ".join([*operands, *(f"{name}={value}" for name, value in self.scalars.items()), *repeats])
