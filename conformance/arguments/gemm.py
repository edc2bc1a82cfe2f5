"""Reads the arguments of `torch.addmm` and `torch._scaled_mm` as one `Gemm`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.formats import E2M1, E4M3, E8M0, FP32, GEMM_FLOATS, MX_ELEMENTS, OCP_FP8, Format, format_of
from conformance.core.scaling import ROW, SCALE_TILES, Scaling
from conformance.core.sizes import Shape, ceil_div
from conformance.reference import tiles
from conformance.reference.compiled import Array
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.reference.packing import unpack
from conformance.reference.rounding import values_of

# The usual lengths of a block along K, for each format of scale. The most common comes first.
_LENGTHS = {E8M0: (32, 16, 128, 64, 256), E4M3: (16,), FP32: (128, 64, 32, 16, 256)}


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
        alpha = _number("alpha", alpha) * (1 if outer is None else _lone("a global scale", outer))
    codes = Gemm(
        left,
        right,
        a_format,
        b_format,
        out,
        alpha=float(alpha),
        beta=_number("beta", beta),
        addend=None if addend is None else _addend(addend, m, n),
        # As in torch, only an fp8 output is scaled.
        scale_result=1.0 if scale_result is None or not out.narrow else _lone("scale_result", scale_result),
    )
    if scale_b is not None:
        of_a, other = (
            (np.ones((m, 1)), ROW) if scale_a is None else _scales("scale_a", _as_tensor(scale_a), m, k, scale_layout)
        )
        scale_b = _as_tensor(scale_b)
        # One column of square blocks can have as many scales as there are columns. Beside block scales, it is blocks.
        lone_columns: dict[Shape, str] = {(of_a.shape[1], 1): "kn", (1, of_a.shape[1]): "nk"}
        order = scale_b_order or (lone_columns.get(tuple(scale_b.shape)) if 1 < n <= other.length else None)
        of_b, scaling = _scales("scale_b", scale_b, n, k, scale_layout, order)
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


def _number(name: str, value: Any) -> float:
    """A Python number keeps its precision, and a tensor must hold one number."""
    return float(value) if isinstance(value, int | float) else _lone(name, value)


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


def scalings_of(dtype: torch.dtype, name: str = "a scale") -> list[Scaling]:
    """The blocks along K that scales of this dtype may stand for, the most likely first."""
    if dtype.itemsize > 1:
        formats = [FP32]
    else:
        formats = [E8M0, E4M3] if dtype == torch.uint8 else [format_of(dtype, (E8M0, E4M3), name)]
    scalings = [Scaling((1, length), fmt) for fmt in formats for length in _LENGTHS[fmt]]
    # Plain bytes for blocks of 16 are NVFP4's.
    if len(formats) > 1:
        scalings[1] = scalings.pop()
    return scalings


def _scales(
    name: str, scale: torch.Tensor, rows: int, k: int, layout: str | None, order: str | None = "nk"
) -> tuple[Array, Scaling]:
    """The scales as [rows, blocks]. In the order "kn" they come as [blocks, rows], and None takes whichever fits."""
    is_coded = scale.element_size() == 1
    stored = tensors.bits_of(scale) if is_coded else scale.double().detach().cpu().numpy()
    if not is_coded and (stored.size == 1 or stored.shape in ((rows,), (rows, 1), (1, rows))):
        is_along_k = stored.size > 1 and stored.shape == ((1, rows) if order == "nk" else (rows, 1) if order else None)
        if not is_along_k:
            return np.broadcast_to(stored.reshape(-1, 1), (rows, 1)), ROW
    scalings = scalings_of(scale.dtype, name)
    for matrices, scaling in _readings(stored, scalings, rows, k, layout if is_coded else "linear", order):
        if len(matrices) > 1 and not np.array_equal(matrices[0], matrices[1], equal_nan=not is_coded):
            raise InputError(
                f'{name} is square, so its shape does not tell its order. Pass scale_b_order="kn" if it is '
                '[blocks of K, N], or "nk" if it is [N, blocks of K]'
            )
        if not is_coded:
            return matrices[0], scaling if matrices[0].shape[1] > 1 else ROW
        # The tensor cores ignore the sign of an e4m3 scale.
        return np.abs(values_of(matrices[0], scaling.scale_format)), scaling
    if not is_coded:
        raise InputError(f"{name} has shape {stored.shape}, which is none of tensor, row or block scaling")
    blocks, kind = ceil_div(k, scalings[0].length), "MX" if scalings[0].is_mx else "NVFP4"
    swizzled = math.prod(tiles.padded_shape(rows, blocks))
    raise InputError(
        f"{name} has shape {stored.shape}; {kind} scales are {rows} x {blocks}, or {swizzled} swizzled entries"
    )


def _readings(
    stored: Array, scalings: Sequence[Scaling], rows: int, k: int, layout: str | None, order: str | None
) -> Iterator[tuple[list[Array], Scaling]]:
    """Each way to read the scales as [rows, blocks], the most likely first. A square matrix has two at once."""
    orders = {None: [stored.T, stored], "kn": [stored.T], "nk": [stored]}[order]

    def linear(scaling: Scaling, rows_per_scale: int) -> list[Array]:
        shape = ceil_div(rows, rows_per_scale), ceil_div(k, scaling.length)
        fitting = [matrix for matrix in orders if matrix.shape == shape and layout not in SCALE_TILES]
        return [matrix.repeat(rows_per_scale, 0)[:rows] for matrix in fitting]

    def tiled(scaling: Scaling) -> list[Array]:
        blocks, tiling = ceil_div(k, scaling.length), layout or "swizzled"
        fits = tiling in SCALE_TILES and stored.size == math.prod(tiles.padded_shape(rows, blocks, tiling))
        return [tiles.from_tiles(stored, rows, blocks, tiling)] if fits else []

    def flat(scaling: Scaling) -> list[Array]:
        blocks = ceil_div(k, scaling.length)
        is_plain = scaling.scale_format.narrow and (layout == "linear" or (blocks == 1 and not layout))
        return [stored.reshape(rows, blocks)] if is_plain and stored.size == rows * blocks else []

    def square(scaling: Scaling) -> list[Array]:
        return linear(scaling, scaling.length)

    readers: list[Callable[[Scaling], list[Array]]] = [partial(linear, rows_per_scale=1), square, tiled]
    attempts = [*product(readers, scalings[:2]), *product(readers, scalings[2:]), *product([flat], scalings)]
    for read, scaling in attempts:
        if matrices := read(scaling):
            yield matrices, scaling
    for scaling, rows_per_scale in product(scalings, _LENGTHS[FP32]):
        if matrices := linear(scaling, rows_per_scale):
            yield matrices, scaling
