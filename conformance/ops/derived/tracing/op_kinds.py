"""Sorts torch's operations by the way in which they can err."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from conformance.core.errors import InputError
from conformance.core.private_torch import Private
from conformance.ops.derived.tracing.rewrites import rewritten
from conformance.ops.derived.tracing.wide import NotModelled


class Kind(Enum):
    VIEW = auto()
    MOVE = auto()  # each result is one of the inputs' values or a constant, whatever those values are
    SELECT = auto()  # the same, but the values decide which, or the sign may change
    COMPUTE = auto()  # each result is rounded once
    QUANTISE = auto()  # each result is rounded to an integer
    COMPOUND = auto()  # each result takes a few steps, or is a short sum, so its terms may cancel
    SCATTER = auto()  # values are added to the places that an index names
    REDUCE = auto()
    TRANSFORM = auto()  # each result mixes a whole row or matrix, as in a Fourier transform or a solve
    PRODUCT = auto()
    CHOOSE = auto()


_NAMES = {
    Kind.MOVE: """
        _to_copy copy clone cat stack index index_select gather take masked_select embedding repeat flip roll tril triu
        where masked_fill masked_scatter index_fill index_copy fill zero slice_scatter select_scatter diag_embed
        index_put _index_put_impl _unsafe_index _unsafe_index_put scatter put as_strided_scatter diagonal_scatter
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d im2col lift_fresh_copy pixel_shuffle pixel_unshuffle channel_shuffle max_unpool2d max_unpool3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d empty empty_like empty_strided empty_permuted new_empty new_empty_strided
        zeros zeros_like new_zeros ones ones_like new_ones""",
    Kind.SELECT: """
        abs neg relu clamp clamp_min clamp_max hardtanh maximum minimum amax amin aminmax max min nan_to_num complex
        conj_physical _conj_physical max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
        adaptive_max_pool3d cummax cummin median nanmedian kthvalue mode _local_scalar_dense nonzero nonzero_static
        equal allclose any all bucketize searchsorted count_nonzero isin _unique2 unique_consecutive unique_dim""",
    Kind.COMPUTE: "full full_like new_full scalar_tensor arange eye floor_divide polar histc bincount",
    Kind.QUANTISE: "round floor ceil trunc",
    Kind.COMPOUND: """
        addcdiv addcmul lerp col2im linalg_cross avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
        upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa
        _upsample_bicubic2d_aa avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
        max_pool2d_with_indices_backward upsample_nearest2d_backward upsample_bilinear2d_backward
        logaddexp logaddexp2 logit logcumsumexp""",
    Kind.SCATTER: "index_add scatter_add scatter_reduce index_reduce",
    Kind.REDUCE: "sum nansum mean cumsum prod cumprod var std var_mean std_mean linalg_vector_norm",
    Kind.TRANSFORM: """
        _fft_r2c _fft_c2r _fft_c2c linalg_solve_triangular triangular_solve linalg_inv_ex _linalg_solve_ex
        linalg_lu_solve linalg_cholesky_ex cholesky_solve""",
    Kind.PRODUCT: "mm bmm convolution convolution_backward",
    Kind.CHOOSE: "topk sort argmax argmin",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_COMPARING = ("gt", "ge", "lt", "le", "eq", "ne")
# The result of each jumps where an argument crosses a value.
DECIDING = (*_COMPARING, "sign", "sgn", "signbit", "heaviside", "floor_divide", "bucketize", "searchsorted")
_NUMBER_TYPES = ("number", "Optional[number]")
_SEQUENCES = (list, tuple)
# In float64 these would mean something else.
_BOUND_TO_A_DTYPE = ("resize", "resize_as", "set", "nextafter")
# These are single operations to torch, but a kernel rounds inside them, before a difference that cancels.
_TAKEN_APART = ("gelu", "silu", "elu", "celu", "softplus", "mish", "hardswish", "hardsigmoid", "linspace", "logspace")
# These hold a comparison, which has to be seen.
_COMPARE_INSIDE = ("hardshrink", "threshold", "threshold_backward", "hardtanh_backward", "leaky_relu_backward")


@cache
def name_of(func: Any) -> str:
    """That of the form which does not work in place."""
    name: str = func.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def moves_values(func: Any) -> bool:
    return _KINDS.get(name_of(func)) is Kind.MOVE and "_like" not in name_of(func) and "new_" not in name_of(func)


@cache
def is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


@cache
def _written_names(func: Any) -> list[tuple[int, str]]:
    if torch.Tag.inplace_view in func.tags:
        return []
    arguments = enumerate(func._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def written_by(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors whose values an operation may change."""
    if name_of(func) in ("native_batch_norm", "cudnn_batch_norm"):
        # Their schemas do not say that they update the running statistics in training.
        return tensors_in(args[3:5]) if args[5] else []
    return tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in _written_names(func)])


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Of an operation's arguments or results, which hold at most one level of lists."""
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def mapped(function: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """As `tree_map` on an operation's arguments, and several times quicker."""

    def one(value: Any) -> Any:
        return [function(item) for item in value] if isinstance(value, _SEQUENCES) else function(value)

    return [one(arg) for arg in args], {name: one(value) for name, value in kwargs.items()}


@cache
def _argument_names(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


@cache
def constants_of(func: Any) -> list[tuple[int, str]]:
    """The place and the name of each argument that is a Python number, where the operation stores it or compares it."""
    if _KINDS.get(name_of(func)) not in (Kind.MOVE, Kind.SELECT) and name_of(func) not in _COMPARING:
        return []
    arguments = enumerate(func._schema.arguments)
    return [(place, each.name) for place, each in arguments if str(each.type) in _NUMBER_TYPES]


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return {**dict(zip(_argument_names(func), args, strict=False)), **kwargs}


def refusal(func: Any) -> InputError:
    why = "is random" if not isinstance(func, str) and is_random(func) else "cannot be modelled"
    return NotModelled(f"calls {func}, which {why}", "write that step in other torch operations")


@cache
def treatment(func: Any) -> Kind | Callable[..., Any]:
    """The kind of an operation on floats, or a function that does the same in simpler ones."""
    if Private.HAS_KERNEL(func.name(), "CompositeImplicitAutograd"):
        return func.decompose  # type: ignore[no-any-return]
    if func.namespace == "prims":
        return func.impl_aten  # type: ignore[no-any-return]
    if func.namespace != "aten" or is_random(func):
        raise refusal(func)
    how = (
        None
        if name_of(func) in _BOUND_TO_A_DTYPE
        else rewritten(func) or _kind_of(func) or Private.DECOMPOSITIONS.found.get(func)
    )
    if how is None:
        raise refusal(func)
    return how


def _kind_of(func: Any) -> Kind | None:
    name = name_of(func)
    if func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view":
        return Kind.VIEW
    if name in ("max", "min") and func._overloadname == "dim":
        return Kind.CHOOSE
    if name in _KINDS:
        return _KINDS[name]
    if _is_pointwise(name) and not (name in _TAKEN_APART + _COMPARE_INSIDE and func in Private.DECOMPOSITIONS.found):
        return Kind.COMPUTE
    return None


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return bool(packet) and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())  # type: ignore[union-attr]
