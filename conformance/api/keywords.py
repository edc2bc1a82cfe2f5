"""What the keywords of several public functions share."""

import math
from collections.abc import Sequence

from conformance.catalogue import POLICIES
from conformance.core.errors import InputError, one_of
from conformance.core.formats import E4M3, E8M0, GEMM_FLOATS, format_of
from conformance.core.scaling import FOUND, TENSOR, Scaling
from conformance.ops.quantize.rules.limits import spelled

Multiples = int | Sequence[int]
Shapes = Sequence[Sequence[int | None]] | None
Block = Sequence[int | None]


def named(**policies: str | float | None) -> dict[str, str]:
    """The policies that the caller requires, as a verdict spells them."""
    return {key: _spelled(key, value) for key, value in policies.items() if value is not None}


def _spelled(key: str, value: str | float) -> str:
    if key in POLICIES:
        return one_of(f"{key} policy", str(value).lower(), POLICIES[key])
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not number >= 0:
        raise InputError(f"{key} takes a number that is not negative, got {value!r}")
    return spelled(number)


def scaling_of(block: Block, scale_dtype: object, global_scale: bool, layout: str) -> Scaling:
    sizes = tuple(block) if isinstance(block, Sequence) else ()
    if len(sizes) != 2 or not all(size is None or (isinstance(size, int) and size >= 1) for size in sizes):
        raise InputError(f"block takes (rows, columns), each a positive integer or None, got {block!r}")
    fmt = format_of(scale_dtype, (*GEMM_FLOATS, E8M0, E4M3), "scale_dtype")
    if global_scale and fmt != E4M3:
        raise InputError(f"a global scale goes with float8_e4m3fn scales, as in NVFP4, not with {fmt.name}")
    if layout == "packed-int32" and fmt != E8M0:
        raise InputError('scale_layout="packed-int32" holds float8_e8m0fnu scales; give that as scale_dtype')
    return Scaling((sizes[0], sizes[1]), fmt, FOUND, layout, TENSOR if global_scale else None)
