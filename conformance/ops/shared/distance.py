"""How far a tensor is from its reference, in the terms of `torch.testing.assert_close`."""

import math
from collections.abc import Iterator, Sequence

import torch

_AT_ONCE = 1 << 19
# A needed atol is raised by this factor, so that it still passes once it is rounded for print.
_ROUNDING = 1.01


def differences(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """|actual - expected| and |expected| wherever the two differ, a part at a time."""
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    for parts in zip(actual.flatten().split(_AT_ONCE), expected.flatten().split(_AT_ONCE), strict=True):
        got, want = (part.to(actual.device).to(wide) for part in parts)
        differs = (got != want) & ~(got.isnan() & want.isnan())
        if differs.any():
            yield (got - want).abs()[differs], want.abs()[differs]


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
