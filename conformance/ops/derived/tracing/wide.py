"""Tensors that hold float64 values, but report the dtype that they would have had."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from operator import or_
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from conformance.core.errors import InputError
from conformance.core.formats import FP8, FP32, FP64, WIDE, Format, format_of
from conformance.core.launches import emulated, watch_in_force
from conformance.core.private_torch import Private

WIDEST = (torch.float64, torch.complex128)
_ALIGNED_ADDRESS = 1024


class NotModelled(InputError):
    """A function does something that cannot be done in float64. `what` completes "It"."""

    def __init__(self, what: str, advice: str, is_in_triton: bool = False) -> None:
        super().__init__(f"the reference {what}; {advice}")
        self.what = what
        self.is_in_triton = is_in_triton


def address_for(tensor: torch.Tensor, caller: FrameType) -> int:
    """An emulated Triton needs only the alignment of an address. Any other code would read or write there."""
    # Triton writes the function that binds a kernel's arguments at run time.
    frame = caller.f_back if caller.f_code.co_filename == "<string>" and caller.f_back else caller
    is_in_triton = str(frame.f_globals.get("__name__")).partition(".")[0] == "triton"
    watch = watch_in_force()
    if is_in_triton and emulated and watch and watch.exact:
        return _ALIGNED_ADDRESS + int(tensor.storage_offset()) * tensor.element_size()
    advice = "write it in torch's own operations"
    raise NotModelled("passes a tensor's address to a custom kernel", advice, is_in_triton)


@cache
def format_for(dtype: torch.dtype) -> Format:
    return format_of(dtype.to_real(), WIDE + FP8, "a tensor of the reference")


def is_float(value: object) -> bool:
    """Whether it is a tensor of real or complex floating-point numbers."""
    return isinstance(value, torch.Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def is_within(fmt: Format, other: Format) -> bool:
    """Whether `other` holds every value of `fmt`."""
    if fmt is other:
        return True
    return fmt.mantissa_bits <= other.mantissa_bits and fmt.max <= other.max and fmt.min_positive >= other.min_positive


def least_precise(*formats: Format) -> Format:
    return min(formats, key=lambda fmt: fmt.mantissa_bits)


def widened(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype in WIDEST else values.to(torch.complex128 if values.is_complex() else torch.float64)


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """A flat tensor over all the memory that `tensor` lies in. It shares no other state with `tensor`."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def storage_length(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


@dataclass(frozen=True)
class Origin:
    """What is known of some values.

    `format` holds them all. `is_fp8` means that they are fp8 values, perhaps multiplied by scales. `working` is the
    least precise type of 16 bits or more among the tensors that they were computed from, and `from_fp8` says whether
    an fp8 tensor was among those. `after_product` says whether a matmul or a convolution went into them, and
    `after_sum` whether any sum did.

    `step` numbers the operation that computed them, if they were at most cast since. `products` has a bit for each
    product from which they follow one by one, and `exponentials` for each of whose exponentials they are multiples.
    """

    format: Format
    is_fp8: bool = False
    working: Format = FP64
    from_fp8: bool = False
    after_product: bool = False
    after_sum: bool = False
    step: int | None = None
    products: int = 0
    exponentials: int = 0

    @staticmethod
    def of(fmt: Format, sources: Sequence["Origin"] = (), is_fp8: bool = False, **own: Any) -> "Origin":
        """`own` has the fields that the operation itself decides."""
        fields: dict[str, Any] = {
            "working": least_precise(FP64 if fmt.narrow else fmt, *(source.working for source in sources)),
            "from_fp8": fmt.narrow or any(source.from_fp8 for source in sources),
            "after_product": any(source.after_product for source in sources),
            "after_sum": any(source.after_sum for source in sources),
            "products": reduce(or_, (source.products for source in sources), 0),
            "exponentials": reduce(or_, (source.exponentials for source in sources), 0),
        }
        return Origin(fmt, is_fp8 or fmt.narrow, **(fields | own))


def common_format(origins: Sequence[Origin]) -> Format:
    """A format that holds the values of all of them."""
    formats = [origin.format for origin in origins]
    return next((fmt for fmt in formats if all(is_within(other, fmt) for other in formats)), FP32)


@dataclass(eq=False)
class Memory:
    """The storage of a `Wide` and of its views.

    `values` is any tensor in that storage. It stays in the caller's own dtype for as long as it can, so that a large
    cache is never widened as a whole. Memory that is `shared` must be copied before a write. Memory that is `pinned`
    is also seen through integer views, so it keeps its dtype and its place. `computed` says whether any value was
    computed and not only moved. `marks` tells which ones, where it is only some: see `provenance`.
    """

    values: torch.Tensor
    origin: Origin
    computed: bool = False
    shared: bool = False
    pinned: bool = False
    marks: torch.Tensor | None = None
    # Float64 copies of the parts of the caller's tensor that were read. All runs share them.
    parts_read: dict[object, torch.Tensor] | None = field(default=None, repr=False)

    @property
    def is_wide(self) -> bool:
        return self.values.dtype in WIDEST

    def prepare_to_write(self, widen: bool) -> None:
        if self.pinned:
            self.parts_read = None
        elif widen and not self.is_wide:
            self.values, self.shared, self.parts_read = widened(whole_storage(self.values)), False, None
        elif self.shared:
            self.values, self.shared, self.parts_read = whole_storage(self.values).clone(), False, None


class Wide(torch.Tensor):
    """A tensor that holds float64 values but reports its original dtype, so that the reference's casts are seen."""

    memory: Memory
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: torch.Tensor, dtype: torch.dtype, memory: Memory) -> "Wide":
        self: Wide = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=like.device
        )
        self.memory = memory
        # Native code would otherwise get a null pointer.
        Private.REFUSE_ADDRESS(self)
        return self

    @property
    def origin(self) -> Origin:
        return self.memory.origin

    def part_of(self, storage: torch.Tensor) -> torch.Tensor:
        """This tensor's elements in a storage that is laid out as its memory is."""
        if storage.is_complex() != self.dtype.is_complex:
            flat = whole_storage(storage)
            pairs = flat[: len(flat) // 2 * 2]
            storage = torch.view_as_real(flat) if storage.is_complex() else torch.view_as_complex(pairs.view(-1, 2))
        return storage.as_strided(self.shape, self.stride(), self.storage_offset())

    @property
    def stored(self) -> torch.Tensor:
        """The values where they lie, which may be in a narrow dtype."""
        return self.part_of(self.memory.values)

    @property
    def held(self) -> torch.Tensor:
        """The values in float64. They must not be written to."""
        memory = self.memory
        if memory.is_wide or memory.parts_read is None:
            return widened(self.stored)
        parts = memory.parts_read
        key = self.shape, self.stride(), self.storage_offset(), self.dtype
        if key not in parts and None not in parts:
            # Parts that overlap, as the prefixes of a sequence do, could add up to far more than the whole.
            if self.numel() + sum(part.numel() for part in parts.values()) < storage_length(memory.values):
                parts[key] = widened(self.stored)
            else:
                parts.clear()
                parts[None] = widened(whole_storage(memory.values))
        return parts[key] if key in parts else self.part_of(parts[None])

    def plain(self) -> torch.Tensor:
        return self.stored.to(self.dtype, copy=True)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside a run, as in a traceback, it acts as a plain tensor."""
        if has_other_wrappers(types):
            return NotImplemented
        args, kwargs = tree_map_only(Wide, Wide.plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def tolist(self) -> Any:
        with Private.WITHOUT_DISPATCH():
            return self.held.tolist()

    def numpy(self, **options: Any) -> NoReturn:
        raise NotModelled("calls numpy() on a float tensor", "only torch's own operations can be modelled")

    def data_ptr(self) -> int:
        return address_for(self, sys._getframe(1))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {list(self.shape)}, held in float64>"


def has_other_wrappers(types: Sequence[type]) -> bool:
    """Whether an operation has a tensor subclass among its arguments that must first take it apart into plain ones."""
    return any(hasattr(kind, "__tensor_flatten__") for kind in types)


def power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    """Of each float64 magnitude, by keeping only the bits of its exponent."""
    return (values.view(torch.int64) & 0x7FF << FP64.mantissa_bits).view(torch.float64)


def rounded_to(values: torch.Tensor, fmt: Format) -> torch.Tensor:
    """A float64 copy, rounded to nearest even. A format without Inf saturates, as it does in kernels."""
    step = power_of_two_below(values).clamp_(fmt.min_normal, fmt.max * 2).mul_(2 * fmt.unit_roundoff)
    rounded = (values / step).round_().mul_(step)
    if fmt.specials == "ieee":
        return torch.where(rounded.abs() > fmt.max, rounded * math.inf, rounded)
    return rounded.clamp_(-fmt.max, fmt.max) if fmt.signed else rounded.abs_().clamp_(fmt.min_positive, fmt.max)
