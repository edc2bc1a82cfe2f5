"""Reads the arguments of `torch.addmm` and `torch._scaled_mm` as one `Gemm`."""

from typing import Any

import numpy as np
import torch

from conformance import tensors
from conformance.errors import InputError, one_of
from conformance.formats import E8M0, GEMM_FLOATS, OCP_FP8, format_of
from conformance.reference.compiled import Array
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.reference.mx import SWIZZLE_TILE, scale_values, swizzled_tiles, unswizzle_scales
from conformance.scaling import BLOCK_1X128, MX, MX_BLOCK, ROW, Scaling
from conformance.sizes import Shape, ceil_div


def read_gemm(a: torch.Tensor, b: torch.Tensor, out_dtype: object, **keywords: Any) -> Gemm:
    return read_coded(a, b, out_dtype, **keywords).decoded()


def read_coded(
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: object,
    *,
    addend: torch.Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    scale_a: Any = None,
    scale_b: Any = None,
    scale_result: Any = None,
    scale_layout: str | None = None,
    scale_b_order: str | None = None,
) -> CodedGemm:
    tensors.require_tensors(a=a, b=b)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise InputError(f"a must be [M, K] and b [K, N], got {tuple(a.shape)} and {tuple(b.shape)}")
    (m, k), n = a.shape, b.shape[1]
    a_format = format_of(a.dtype, GEMM_FLOATS + OCP_FP8, "a")
    b_format = format_of(b.dtype, OCP_FP8 if a_format.narrow else [a_format], f"with a in {a_format.name}, b")
    out = format_of(out_dtype, GEMM_FLOATS + OCP_FP8, "the output")
    if (scale_a is None) != (scale_b is None):
        raise InputError("give both scale_a and scale_b, or neither")
    left, right, scaling = None, None, ROW
    if scale_a is not None:
        left, right, scaling = _scales(_as_tensor(scale_a), _as_tensor(scale_b), (m, n, k), scale_layout, scale_b_order)
    codes = Gemm(
        tensors.shared_bits(a),
        tensors.shared_bits(b),
        a_format,
        b_format,
        out,
        alpha=float(alpha),
        beta=float(beta),
        addend=None if addend is None else _addend(addend, m, n),
        scale_a=left,
        scale_b=right,
        scaling=scaling,
        # As in torch, only an fp8 output is scaled.
        scale_result=1.0 if scale_result is None or not out.narrow else float(scale_result),
    )
    return CodedGemm(codes, out if addend is None else format_of(addend.dtype))


def scale_b_is_ambiguous(gemm: Gemm, scale_b: Any, layout: str | None) -> bool:
    """Whether its shape could be [N, blocks] as well as [blocks, N]."""
    n, blocks = gemm.shape[1], ceil_div(gemm.k, MX_BLOCK)
    return gemm.scaling.is_mx and layout != "swizzled" and n == blocks > 1 and np.shape(scale_b) == (n, n)


def _as_tensor(scale: Any) -> torch.Tensor:
    """A Python number becomes float32, as a kernel would get it, whatever torch's default dtype is."""
    if isinstance(scale, torch.Tensor | np.ndarray):
        return torch.as_tensor(scale)
    return torch.tensor(scale, dtype=torch.float32, device="cpu")


def _addend(addend: torch.Tensor, m: int, n: int) -> Array:
    tensors.require_tensors(addend=addend)
    values = tensors.shared_bits(addend)
    try:
        return np.broadcast_to(values, (m, n))
    except ValueError:
        raise InputError(f"an addend of shape {values.shape} does not broadcast to {(m, n)}") from None


def _scales(
    scale_a: torch.Tensor, scale_b: torch.Tensor, shape: Shape, layout: str | None, order: str | None
) -> tuple[Array, Array, Scaling]:
    m, n, k = shape
    is_nk = one_of("scale_b_order", order or "kn", ("kn", "nk")) == "nk"
    coded = [scale.dtype in (torch.uint8, tensors.torch_dtype(E8M0.name)) for scale in (scale_a, scale_b)]
    if all(coded):
        blocks = ceil_div(k, MX_BLOCK)
        left = _mx_scales("scale_a", tensors.bits_of(scale_a), m, blocks, layout)
        codes = tensors.bits_of(scale_b)
        if codes.shape == (blocks, n) and layout != "swizzled" and not is_nk:
            codes = codes.T
        return left, _mx_scales("scale_b", codes, n, blocks, layout).T, MX
    if any(coded):
        raise InputError(f"scales are both e8m0 or both floats, got {scale_a.dtype} and {scale_b.dtype}")
    left = _float_scales("scale_a", scale_a.double().detach().cpu().numpy(), m, k)
    by_column = scale_b.double().detach().cpu().numpy()
    right = _float_scales("scale_b", by_column if is_nk else by_column.T, n, k)
    blocks = max(left.shape[1], right.shape[1])
    return np.broadcast_to(left, (m, blocks)), np.broadcast_to(right, (n, blocks)).T, BLOCK_1X128 if blocks > 1 else ROW


def _mx_scales(name: str, codes: Array, rows: int, blocks: int, layout: str | None) -> Array:
    """Linear where they have the logical shape; otherwise swizzled, as torch takes them."""
    linear = codes.shape == (rows, blocks) or (blocks == 1 and codes.size == rows)
    layout = one_of("scale layout", layout or ("linear" if linear else "swizzled"), ("linear", "swizzled"))
    swizzled = SWIZZLE_TILE * int(np.prod(swizzled_tiles(rows, blocks)))
    if codes.size != (swizzled if layout == "swizzled" else rows * blocks):
        raise InputError(
            f"{name} has shape {codes.shape}; MX scales are {rows} x {blocks}, or {swizzled} swizzled entries"
        )
    return scale_values(unswizzle_scales(codes, rows, blocks) if layout == "swizzled" else codes.reshape(rows, blocks))


def _float_scales(name: str, scale: Array, rows: int, k: int) -> Array:
    """As [rows, blocks], for tensor, row, 1x128 and 128x128 scaling."""
    blocks = ceil_div(k, 128)
    if scale.size == 1:
        return np.broadcast_to(scale.reshape(1, 1), (rows, 1))
    if scale.shape in ((rows,), (rows, 1), (rows, blocks)):
        return scale.reshape(rows, -1)
    if scale.shape == (ceil_div(rows, 128), blocks):
        return scale[np.arange(rows) // 128]
    shape = scale.shape[::-1] if name == "scale_b" else scale.shape
    raise InputError(f"{name} has shape {shape}, which is none of tensor, row, 1x128 or 128x128 scaling")
