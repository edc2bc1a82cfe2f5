"""Faults that only a large input shows."""

import torch

import conformance as cf
from conformance import reference
from tests.kernels import Shelf
from tests.kernels.addmm import in_float32

shelf = Shelf(cf.check_cast)
GRID = {"depth": "full", "large": ["corpus", "grid"]}
INDEX = {"depth": "full", "large": ["index"], "source": "bfloat16"}


def wrapping_rows(x):
    """Ranges of rows, and the row that each reads once its 32-bit offset has wrapped around."""
    first_bad = -(-(2**31) // x.shape[-1])
    for start in [*range(0, min(len(x), first_bad), 4096), *range(first_bad, len(x), 4096)]:
        stop = min(start + 4096, first_bad if start < first_bad else len(x), len(x))
        yield slice(start, stop), slice(start % first_bad, start % first_bad + stop - start)


@shelf.add(source="bfloat16", target="float8_e5m2", **GRID)
def cast_of_any_size(x):
    return x.to(torch.float8_e5m2)


@shelf.add("wrong only from row 65,535 on", source="bfloat16", target="float8_e5m2", **GRID)
def one_block_per_row(x):
    if x.ndim == 1:
        return cast_of_any_size(x)
    out = torch.empty(x.shape, dtype=torch.float8_e5m2)
    out[:65_535] = x[:65_535]
    return out


@shelf.add("wrong only from row 65,535 on", check=cf.check_addmm, depth="quick", large=["corpus", "grid"])
def gemm_with_one_block_per_row(c, a, b, *, beta, alpha):
    result = in_float32(c, a, b, beta=beta, alpha=alpha)
    result[65_535:] = 0
    return result


@shelf.add("wrong only from row 2,033,602 on", "A40 A41", target="float8_e5m2", multiple_of=(1, 1), **INDEX)
def cast_with_32_bit_offsets(x):
    out = torch.empty(x.shape, dtype=torch.float8_e5m2)
    for rows, read in wrapping_rows(x):
        out[rows] = x[read]
    return out


@shelf.add("wrong only from row 2,033,602 on", "A42", check=cf.check_mx_cast, **INDEX)
def mx_cast_with_32_bit_offsets(x):
    data, scales = (torch.empty(len(x), width, dtype=torch.uint8) for width in (x.shape[1], x.shape[1] // 32))
    for rows, read in wrapping_rows(x):
        data[rows], scales[rows] = map(torch.from_numpy, reference.mx_cast(x[read].float().numpy(), "float8_e4m3fn"))
    return data, scales
