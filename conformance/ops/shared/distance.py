"""How far a tensor is from its reference, in the terms of `torch.testing.assert_close`."""

import math
from collections.abc import Iterator, Sequence

import torch

_AT_ONCE, _AT_ONCE_ON_A_GPU = 1 << 16, 1 << 22
# A needed atol is raised by this factor, so that it still passes once it is rounded for print.
_ROUNDING = 1.01


def differences(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """|actual - expected| and |expected|, a part at a time. Both are 0 where Inf or NaN agree."""
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    count = _AT_ONCE if expected.is_cpu else _AT_ONCE_ON_A_GPU
    for parts in zip(actual.flatten().split(count), expected.flatten().split(count), strict=True):
        got, want = (part.to(expected.device).to(wide) for part in parts)
        errors = (got - want).abs()
        if not math.isfinite(float(errors.sum())):
            errors.masked_fill_((got == want) | (got.isnan() & want.isnan()), 0)
            want = torch.where(errors == 0, 0, want)
        if errors.numel():
            yield errors, want.abs()


def needed_pair(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> tuple[float, float] | None:
    """An (atol, rtol) that passes these pairs of result and reference. None if an Inf or a NaN differs.

    rtol is one step of the coarsest float type among them, and atol is the least that covers the rest.
    """
    dtypes = [each.dtype for pair in pairs for each in pair if each.is_floating_point() or each.is_complex()]
    rtol = float(f"{max((torch.finfo(dtype).eps for dtype in dtypes), default=0):.3g}")
    atol = 0.0
    for pair in pairs:
        for error, size in differences(*pair):
            atol = max(atol, float((error - rtol * size).nan_to_num(math.inf, math.inf).max()))
    atol = float(f"{atol * _ROUNDING:.3g}")
    return (atol, rtol) if math.isfinite(atol) else None
