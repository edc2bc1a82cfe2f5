"""Lets torch code run at sizes for which there is no memory."""

import mmap
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from conformance.ops.derived.tracing.costs import TooCostly
from conformance.ops.derived.tracing.op_kinds import tensors_in, written_by
from conformance.reference.compiled import Array

# An operation on a tensor of more elements than this is not carried out.
_LARGEST_REAL = 1 << 18
# No GPU has room for a larger tensor and the others that go with it.
MOST_BYTES = 64 << 30
_MOST_OPERATIONS = 20_000
_MAP_NORESERVE = 0x4000


def _hollow(like: torch.Tensor) -> torch.Tensor:
    """Its pages read as zeros, and take no memory until they are written."""
    size = like.untyped_storage().nbytes()
    if size > MOST_BYTES:
        raise torch.OutOfMemoryError
    pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, int(like.storage_offset()), like.shape, like.stride())


def _outline(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _any_large(values: Any) -> bool:
    return any(tensor.numel() > _LARGEST_REAL for tensor in tensors_in(values))


class Hollow(TorchDispatchMode):
    """Large tensors get addresses, but no values. Small ones, such as lengths and block tables, are real.

    It is also a watcher of NumPy's draws, which cannot be hollow.
    """

    seed = 0
    _operations = 0

    def require_room(self, elements: int) -> None:
        if elements > _LARGEST_REAL:
            raise TooCostly

    def of_numpy(self, values: Array, distribution: object) -> Array:
        return values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise TooCostly
        if func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **kwargs)
        has_large = _any_large([*args, *kwargs.values()])
        if written := list(written_by(func, args, kwargs)):
            return func(*args, **kwargs) if not has_large else written[0] if len(written) == 1 else tuple(written)
        outlined, named = tree_map_only(torch.Tensor, _outline, (args, kwargs))
        if any(argument.name == "device" for argument in func._schema.arguments):
            named["device"] = torch.device("meta")
        try:
            results = func(*outlined, **named)
        except (RuntimeError, NotImplementedError):  # its result depends on values
            if has_large:
                raise TooCostly from None
            return func(*args, **kwargs)
        if has_large or _any_large([results]):
            return tree_map_only(torch.Tensor, _hollow, results)
        return func(*args, **kwargs)
