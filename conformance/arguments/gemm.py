"""Reads the arguments of `torch.addmm` and `torch._scaled_mm` as one `Gemm`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.core.errors import InputError, one_of
from conformance.core.formats import E2M1, E4M3, E8M0, GEMM_FLOATS, MX_ELEMENTS, OCP_FP8, Format, format_of
from conformance.core.scaling import MX, NVFP4, ROW, Scaling
from conformance.core.sizes import ceil_div
from conformance.reference.compiled import Array
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.reference.mx import SWIZZLE_TILE, swizzled_tiles, unswizzle_scales
from conformance.reference.packing import unpack
from conformance.reference.rounding import values_of

# The global scale joins alpha.
_NVFP4_BLOCKS = replace(NVFP4, outer=None)
# Along K, the usual first.
_FLOAT_BLOCKS = (128, 64, 32, 16, 256)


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
    global_scale_a: Any = None,
    global_scale_b: Any = None,
    a_dtype: object = None,
    b_dtype: object = None,
) -> CodedGemm:
    tensors.require_tensors(a=a, b=b)
    if a.ndim != 2 or b.ndim != 2:
        raise InputError(f"a must be [M, K] and b [K, N], got {tuple(a.shape)} and {tuple(b.shape)}")
    left, a_format = _codes("a", a, a_dtype, GEMM_FLOATS + MX_ELEMENTS, 1)
    beside_a = MX_ELEMENTS if a_format.narrow else (a_format, *MX_ELEMENTS)
    right, b_format = _codes(f"with a in {a_format.name}, b", b, b_dtype, beside_a, 0)
    if left.shape[1] != len(right):
        hint = "; if b is a weight of [N, K], pass b.T" if left.shape[1] == right.shape[1] else ""
        raise InputError(f"a must be [M, K] and b [K, N], got {tuple(a.shape)} and {tuple(b.shape)}{hint}")
    (m, k), n = left.shape, right.shape[1]
    out = format_of(out_dtype, GEMM_FLOATS + OCP_FP8, "the output")
    if (scale_a is None) != (scale_b is None) and not (scale_a is None and b_format.narrow and not a_format.narrow):
        raise InputError("give both scale_a and scale_b, or neither")
    for outer in (global_scale_a, global_scale_b):
        alpha *= 1 if outer is None else _lone("a global scale", outer)
    codes = Gemm(
        left,
        right,
        a_format,
        b_format,
        out,
        alpha=float(alpha),
        beta=float(beta),
        addend=None if addend is None else _addend(addend, m, n),
        # As in torch, only an fp8 output is scaled.
        scale_result=1.0 if scale_result is None or not out.narrow else _lone("scale_result", scale_result),
    )
    if scale_b is not None:
        of_b, scaling = _scales("scale_b", _as_tensor(scale_b), n, k, scale_layout, scale_b_order)
        of_a, other = (
            (np.ones((m, 1)), ROW) if scale_a is None else _scales("scale_a", _as_tensor(scale_a), m, k, scale_layout)
        )
        scaling = _shared(other, scaling) if scale_a is not None else scaling
        blocks = max(of_a.shape[1], of_b.shape[1])
        of_a, of_b = np.broadcast_to(of_a, (m, blocks)), np.broadcast_to(of_b, (n, blocks))
        codes = replace(codes, scale_a=of_a, scale_b=of_b.T, scaling=scaling)
    return CodedGemm(codes, out if addend is None else format_of(addend.dtype))


def _codes(
    role: str, tensor: torch.Tensor, dtype: object, among: Sequence[Format], k_axis: int
) -> tuple[Array, Format]:
    """uint8 holds pairs of fp4 codes, unless `dtype` says otherwise."""
    fmt = format_of(dtype or (E2M1 if tensor.dtype == torch.uint8 else tensor.dtype), among, role)
    if tensor.element_size() * 8 != fmt.word_bits:
        raise InputError(f"{role} is {tensor.dtype}, which cannot hold codes of {fmt.name}")
    codes = tensors.shared_bits(tensor)
    if fmt.bits == 6:
        codes = codes & 0x3F  # as the tensor cores read them
    return unpack(codes, k_axis) if fmt.packed else codes, fmt


def _lone(name: str, value: Any) -> float:
    if (tensor := _as_tensor(value)).numel() != 1:
        raise InputError(f"{name} is one number, got shape {tuple(tensor.shape)}")
    return float(tensor)


def _shared(first: Scaling, second: Scaling) -> Scaling:
    if first.scale_format != second.scale_format:
        raise InputError(
            f"both scales are e8m0, e4m3 or floats, got {first.scale_format.name} and {second.scale_format.name}"
        )
    if first.length and second.length and first.length != second.length:
        raise InputError(f"scale_a has blocks of {first.length} along K, and scale_b blocks of {second.length}")
    return first if first.length else second


def scale_b_is_ambiguous(gemm: Gemm, scale_b: Any, layout: str | None) -> bool:
    """Whether its shape could be [N, blocks] as well as [blocks, N]."""
    n, blocks = gemm.shape[1], ceil_div(gemm.k, gemm.scale_block or 1)
    return gemm.scaling.scale_format.narrow and layout != "swizzled" and n == blocks > 1 and np.shape(scale_b) == (n, n)


def _as_tensor(scale: Any) -> torch.Tensor:
    """A Python number becomes float32, as a kernel would get it, whatever torch's default dtype is."""
    if isinstance(scale, torch.Tensor | np.ndarray):
        tensors.require_tensors(**{"a scale": torch.as_tensor(scale)})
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
    name: str, scale: torch.Tensor, rows: int, k: int, layout: str | None, order: str | None = "nk"
) -> tuple[Array, Scaling]:
    """As [rows, blocks]. In the order "kn" they come as [blocks, rows], and None takes whichever fits."""
    turns = {None: (True, False), "kn": (True,), "nk": (False,)}[order and one_of("scale_b_order", order, ("kn", "nk"))]
    if scale.element_size() == 1:
        return _coded_scales(name, scale, rows, k, layout, turns)
    values = scale.double().detach().cpu().numpy()
    for turned in turns:
        if found := _float_scales(values.T if turned else values, rows, k):
            return found
    raise InputError(f"{name} has shape {values.shape}, which is none of tensor, row, 1x128 or 128x128 scaling")


def _coded_scales(
    name: str, scale: torch.Tensor, rows: int, k: int, layout: str | None, turns: Sequence[bool]
) -> tuple[Array, Scaling]:
    """Linear where they have the logical shape; otherwise swizzled, as torch takes them."""
    layout, codes = layout and one_of("scale layout", layout, ("linear", "swizzled")), tensors.bits_of(scale)
    candidates = [MX, _NVFP4_BLOCKS]
    if scale.dtype != torch.uint8:
        fmt = format_of(scale.dtype, (E8M0, E4M3), name)
        candidates = [MX, replace(MX, block=NVFP4.block)] if fmt == E8M0 else [_NVFP4_BLOCKS]
    for form, scaling in product(("linear", "swizzled", "flat"), candidates):
        blocks, matrix = ceil_div(k, scaling.length), None
        if form == "linear" and layout != "swizzled":
            matrix = next(
                (each for turned in turns if (each := codes.T if turned else codes).shape == (rows, blocks)), None
            )
        elif (
            form == "swizzled"
            and layout != "linear"
            and codes.size == SWIZZLE_TILE * math.prod(swizzled_tiles(rows, blocks))
        ):
            matrix = unswizzle_scales(codes, rows, blocks)
        elif form == "flat" and (layout == "linear" or (blocks == 1 and not layout)) and codes.size == rows * blocks:
            matrix = codes.reshape(rows, blocks)
        if matrix is not None:
            # The tensor cores ignore the sign of an e4m3 scale.
            return np.abs(values_of(matrix, scaling.scale_format)), scaling
    blocks = ceil_div(k, candidates[0].length)
    swizzled = SWIZZLE_TILE * math.prod(swizzled_tiles(rows, blocks))
    kind = "MX" if candidates[0].is_mx else "NVFP4"
    raise InputError(
        f"{name} has shape {codes.shape}; {kind} scales are {rows} x {blocks}, or {swizzled} swizzled entries"
    )


def _float_scales(scale: Array, rows: int, k: int) -> tuple[Array, Scaling] | None:
    if scale.size == 1:
        return np.broadcast_to(scale.reshape(1, 1), (rows, 1)), ROW
    if scale.shape in ((rows,), (rows, 1)):
        return scale.reshape(rows, 1), ROW
    if scale.shape == (ceil_div(rows, 128), ceil_div(k, 128)):
        scale = scale[np.arange(rows) // 128]
    for length in _FLOAT_BLOCKS:
        if scale.shape == (rows, ceil_div(k, length)):
            return scale, Scaling((1, length)) if scale.shape[1] > 1 else ROW
    return None
