"""Tensors that hold float64 values, but report the dtype that they would have had."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from conformance.core.errors import InputError
from conformance.core.formats import FP8, WIDE, Format, format_of


@cache
def format_for(dtype: torch.dtype) -> Format:
    return format_of(dtype, WIDE + FP8, "a tensor of the reference")


def is_within(fmt: Format, other: Format) -> bool:
    """Whether `other` holds every value of `fmt`."""
    return fmt.mantissa_bits <= other.mantissa_bits and fmt.max <= other.max and fmt.min_positive >= other.min_positive


@dataclass
class Origin:
    """What is known of the values in a tensor's memory. Its views share it.

    `format` holds them all. `is_fp8` means that they are fp8 values, perhaps multiplied by scales.
    """

    format: Format
    is_fp8: bool = False


class Wide(torch.Tensor):
    """On plain float64 inputs `x.to(q.dtype)` would do nothing, and the rounding that it stands for would be lost."""

    held: torch.Tensor
    origin: Origin
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, held: torch.Tensor, dtype: torch.dtype, origin: Origin) -> "Wide":
        self: Wide = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=dtype, device=held.device
        )
        self.held, self.origin = held, origin
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """One that a reference has kept, as in a cache, acts as a plain tensor once the run is over."""
        args, kwargs = tree_map_only(Wide, lambda each: each.held.to(each.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)

    def tolist(self) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.held.tolist()

    def numpy(self, **options: Any) -> NoReturn:
        raise InputError("the reference calls numpy() on a float tensor; only torch's own operations can be modelled")

    def data_ptr(self) -> NoReturn:
        raise InputError("the reference passes a tensor to a custom kernel; write it in torch's own operations")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {list(self.shape)}, held in float64>"
