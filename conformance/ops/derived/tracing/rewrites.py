"""Operations that are written again in simpler ones, where torch has no decomposition or its own hides a rounding."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from conformance.core.errors import InputError
from conformance.core.sizes import ceil_div
from conformance.ops.derived.tracing import recurrent_cells

# The numbers of `torch.nn.functional.ScalingType`, and the (rows, terms) that share a scale under each block scaling.
_TENSOR, _ROW = 0, 1
_BLOCKS = {2: (1, 16), 3: (1, 32), 4: (1, 128), 5: (128, 128)}


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 or x.is_complex() else x.float()


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """In float32 at least. Widening keeps the operands' origins, so a 16-bit matmul is still seen as one."""
    return _wide(a) @ _wide(b)


def complex_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.complex(a.real @ b.real - a.imag @ b.imag, a.real @ b.imag + a.imag @ b.real)


def _with_addend(c: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    product = product if alpha == 1 else product * alpha
    return product + (_wide(c) if beta == 1 else _wide(c) * beta) if beta else product


def _addmm(c: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """A 16-bit reference allows a rounding of the product before the addend joins."""
    product = _matmul(a, b) if out_dtype else _wide(a @ b)
    return _with_addend(c, product, beta, alpha).to(out_dtype or a.dtype)


def _addbmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _with_addend(c, _wide(a @ b).sum(0), beta, alpha).to(a.dtype)


def _scaled(x: Tensor, scale: Tensor, recipe: int, is_swizzled: bool = False) -> Tensor:
    """`x` is [rows, K]."""
    rows, terms = x.shape
    if recipe in (_TENSOR, _ROW):
        return x.float() * scale.reshape(-1, 1)
    height, length = _BLOCKS[recipe]
    blocks, scale = ceil_div(terms, length), scale.float()
    if is_swizzled:
        tiles = scale.reshape(ceil_div(rows, 128), ceil_div(blocks, 4), 32, 4, 4)
        scale = tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
    elif height > 1:
        scale = scale.T.repeat_interleave(height, 0)
    else:
        scale = scale.reshape(rows, -1)
    return x.float() * scale[:rows, :blocks].repeat_interleave(length, 1)[:, :terms]


def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, scale_result: Any = None, *rest: Any
) -> Tensor:
    if scale_a.numel() not in (1, len(a)) or scale_b.numel() not in (1, b.shape[1]) or scale_result is not None:
        raise InputError("the reference calls _scaled_mm with block scales or scale_result; use F.scaled_mm, or @")
    product = _matmul(a, b) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (product if bias is None else product + bias).to((rest[0] if rest else None) or a.dtype)


def _scaled_mm_v2(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    (scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b, bias, out_dtype), axes = rest[:8], rest[8:9]
    if len(scale_a) > 1 or len(scale_b) > 1 or any(axes):
        raise InputError("the reference calls scaled_mm with two levels of scales or contraction_dim; use @ instead")
    if {recipe_a[0], recipe_b[0]} <= {_TENSOR, _ROW}:
        return _scaled_mm(a, b, scale_a[0], scale_b[0], bias, None, out_dtype)
    left, right = (
        _scaled(a, scale_a[0], recipe_a[0], any(swizzle_a)),
        _scaled(b.T, scale_b[0], recipe_b[0], any(swizzle_b)),
    )
    product = left @ right.T
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _grouped_mm(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    if bias is not None:
        raise InputError("the reference calls grouped_mm with a bias; add the bias in a step of its own")
    dtype = out_dtype or a.dtype
    if offs is None:
        return _matmul(a, b).to(dtype)
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if a.ndim == b.ndim == 2:
        return torch.stack([_matmul(a[:, group], b[group]) for group in groups]).to(dtype)
    # Whatever lies past the last group is never written.
    out = a.new_empty((a.shape[-2], b.shape[-1]), dtype=dtype)
    for number, group in enumerate(groups):
        if a.ndim == 2:
            out[group] = _matmul(a[group], b[number])
        else:
            out[:, group] = _matmul(a[number], b[:, group])
    return out


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """In steps, each of which rounds in float32."""
    if half_to_float:
        return x.float().softmax(dim)
    wide = _wide(x)
    weights = (wide - wide.amax(dim, keepdim=True)).exp() if x.numel() else wide
    return (weights / weights.sum(dim, keepdim=True)).to(x.dtype)


def _int8_weights_mm(x: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    return (_matmul(x, weights.T) * scales.float()).to(x.dtype)


def _on_each(name: str) -> Callable[..., Any]:
    """A `_foreach_` operation, as a loop. An argument that is a list has one entry for each tensor."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        def nth(value: Any, index: int) -> Any:
            is_one_for_each = isinstance(value, Sequence) or (isinstance(value, Tensor) and value.ndim == 1)
            return value[index] if is_one_for_each else value

        count = next(len(arg) for arg in args if isinstance(arg, Sequence))
        rows = [[nth(arg, index) for arg in args] for index in range(count)]
        if name.startswith(("addcmul", "addcdiv")) and len(args) == 4:
            results = [getattr(torch.ops.aten, name)(*row[:3], value=row[3]) for row in rows]
        elif name == "norm":
            results = [torch.linalg.vector_norm(*row, **kwargs) for row in rows]
        else:
            # The first argument of pow may be a number.
            function = getattr(Tensor, name) if isinstance(rows[0][0], Tensor) else getattr(torch, name)
            if name.startswith(("maximum", "minimum")):
                function = getattr(Tensor, name.replace("maximum", "clamp_min").replace("minimum", "clamp_max"))
            results = [function(*row, **kwargs) for row in rows]
        return None if name.endswith("_") else results

    return apply


_REWRITTEN: dict[str, Callable[..., Any]] = {
    "addmm.default": _addmm,
    "addmm.dtype": _addmm,
    "baddbmm.default": _addmm,
    "baddbmm.dtype": _addmm,
    "addbmm.default": _addbmm,
    "mm.dtype": lambda a, b, out_dtype: _matmul(a, b).to(out_dtype),
    "bmm.dtype": lambda a, b, out_dtype: _matmul(a, b).to(out_dtype),
    "_softmax.default": _softmax,
    "_scaled_mm.default": _scaled_mm,
    "_scaled_mm_v2.default": _scaled_mm_v2,
    "_grouped_mm.default": _grouped_mm,
    "_weight_int8pack_mm.default": _int8_weights_mm,
    "_thnn_fused_lstm_cell.default": recurrent_cells.lstm,
    "_thnn_fused_lstm_cell_backward_impl.default": recurrent_cells.lstm_backward,
    "_thnn_fused_gru_cell.default": recurrent_cells.gru,
    "_thnn_fused_gru_cell_backward.default": recurrent_cells.gru_backward,
    # torch only sets a flag on a view here, and a `Wide` has no such flags.
    "_conj.default": torch.conj_physical,
    "_neg_view.default": torch.neg,
}


def rewritten(func: Any) -> Callable[..., Any] | None:
    name = func.overloadpacket.__name__
    if name.startswith("_foreach_") and "out" not in func._overloadname:
        return _on_each(name.removeprefix("_foreach_"))
    return _REWRITTEN.get(func.__name__)
