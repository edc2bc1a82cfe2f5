"""Sorts torch's operations by the way in which they can err."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table

from conformance.core.errors import InputError


class Kind(Enum):
    VIEW = auto()
    MOVE = auto()  # each result is one of the inputs' values, or a constant
    COMPUTE = auto()  # each result is rounded once
    REDUCE = auto()
    PRODUCT = auto()
    CHOOSE = auto()


_NAMES = {
    Kind.MOVE: """
        _to_copy copy clone cat stack index index_select gather take masked_select embedding repeat flip roll tril triu
        where masked_fill masked_scatter index_fill index_copy fill zero slice_scatter select_scatter diag_embed
        constant_pad_nd reflection_pad1d replication_pad1d im2col abs neg relu clamp clamp_min clamp_max hardtanh
        maximum minimum amax amin aminmax max min nan_to_num max_pool2d_with_indices lift_fresh_copy
        empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones
        _local_scalar_dense nonzero equal any all bucketize searchsorted count_nonzero resize""",
    Kind.COMPUTE: """
        full full_like new_full scalar_tensor arange linspace eye floor_divide
        index_put _index_put_impl index_add scatter scatter_add scatter_reduce
        avg_pool2d _adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d""",
    Kind.REDUCE: "sum nansum mean cumsum prod cumprod var std var_mean std_mean linalg_vector_norm",
    Kind.PRODUCT: "mm bmm convolution",
    Kind.CHOOSE: "topk sort argmax argmin",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_COMPLEX = ("view_as_complex", "polar", "complex")
# These are single operations to torch, but a kernel rounds inside them, before a difference that cancels.
_TAKEN_APART = ("gelu", "silu", "elu", "softplus", "mish")


def name_of(func: Any) -> str:
    """That of the form which does not work in place."""
    name: str = func.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def _scaled_mm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    *_: Any,
) -> Any:
    if scale_a.numel() not in (1, len(a)) or scale_b.numel() not in (1, b.shape[1]) or scale_result is not None:
        raise InputError(
            "the reference calls _scaled_mm with block scales or scale_result; dequantise and use @ instead"
        )
    product = (a.float() @ b.float()) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _addmm(c: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    """torch's own decomposition widens the operands first, which would hide that the matmul is a 16-bit one."""
    wide = torch.promote_types(a.dtype, torch.float32)
    product = (a @ b).to(wide) * alpha
    return (product + c.to(wide) * beta if beta else product).to(a.dtype)


_REWRITTEN: dict[str, Callable[..., Any]] = {"_scaled_mm": _scaled_mm, "addmm": _addmm}


@cache
def treatment(func: Any) -> Kind | Callable[..., Any]:
    """The kind of an operation on floats, or a function that does the same in simpler ones."""
    name = name_of(func)
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        return func.decompose  # type: ignore[no-any-return]
    if func.namespace == "prims":
        return func.impl_aten  # type: ignore[no-any-return]
    if name in _REWRITTEN and func._overloadname == "default" and func.overloadpacket.__name__ == name:
        return _REWRITTEN[name]
    if func.namespace == "aten" and name not in _COMPLEX and torch.Tag.nondeterministic_seeded not in func.tags:
        if func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view":
            return Kind.VIEW
        if name in ("max", "min") and func._overloadname == "dim":
            return Kind.CHOOSE
        if name in _KINDS:
            return _KINDS[name]
        if _is_pointwise(name) and not (name in _TAKEN_APART and func in decomposition_table):
            return Kind.COMPUTE
        if func in decomposition_table:
            return decomposition_table[func]
    why = "is random" if torch.Tag.nondeterministic_seeded in func.tags else "cannot be modelled"
    raise InputError(f"the reference calls {func}, which {why}; write that step in other torch operations")


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return bool(packet) and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())  # type: ignore[union-attr]
