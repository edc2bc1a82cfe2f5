"""The kinds of harder values. They replace the random draws inside the user's `make`.

Whatever `make` derives from a draw, such as scales and quantised weights, then stays consistent with it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

AS_DRAWN = "as-drawn"
# For uniform draws of one sign, on which a copy would pass as a ReLU.
BOTH_SIGNS = "both-signs"
# For the weights and statistics that a module starts with, which are no draws.
OTHER_WEIGHTS = "other-weights"
# Such draws then reach this many times their range to either side of 0.
_WIDTH_OF_BOTH_SIGNS = 4
# The chunked kernels of linear attention, whose tests draw uniformly, rightly err by the size of a whole chunk.
_NOT_FOR_UNIFORM_DRAWS = ("outlier-columns", "uneven-rows")


def _by_row(x: torch.Tensor, factors: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Each entry of a vector counts as a row."""
    shape = (*x.shape[:-1], 1) if x.ndim > 1 else x.shape
    rows = torch.arange(x.numel() // max(x.shape[-1], 1) if x.ndim > 1 else x.numel(), device=x.device)
    return x * factors(rows).view(shape).to(x.dtype)


def _outlier_columns(x: torch.Tensor) -> torch.Tensor:
    columns = torch.arange(x.shape[-1] if x.ndim else 1, device=x.device)
    return x * torch.where(columns % 61 == 3 % max(len(columns), 1), 60, 1).view(x.shape[-1:]).to(x.dtype)


# Each kind of values by its name, with what it does to standard normal ones, and the faults that it shows.
_CHANGES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    # An exponential that overflows, a soft cap that is ignored, a softmax without its maximum
    "times-32": lambda x: x * 32,
    "times-512": lambda x: x * 512,
    # A wrong epsilon
    "tiny": lambda x: x * 2**-10,
    # A variance that cancels; a running maximum that starts at 0
    "plus-8": lambda x: x + 8,
    "minus-128": lambda x: x - 128,
    # Scales that are shared or stale; a division by zero
    "outlier-columns": _outlier_columns,
    "uneven-rows": lambda x: _by_row(x, lambda rows: 2.0 ** (rows * 5 % 13 - 8)),
    "zero-rows": lambda x: _by_row(x, lambda rows: rows % 3 != 0),
}
KINDS = (AS_DRAWN, *_CHANGES, BOTH_SIGNS, OTHER_WEIGHTS)


@dataclass(frozen=True)
class Normal:
    mean: float | torch.Tensor = 0.0
    deviation: float | torch.Tensor = 1.0

    def takes(self, kind: str) -> bool:
        return kind in _CHANGES

    def harder(self, kind: str, values: torch.Tensor) -> torch.Tensor:
        deviation = self.deviation if isinstance(self.deviation, torch.Tensor) or self.deviation else 1
        return _CHANGES[kind]((values - self.mean) / deviation) * deviation + self.mean

    def allows(self, kind: str, values: torch.Tensor) -> bool:
        return True


@dataclass(frozen=True)
class Uniform:
    """Such a draw may be a mere habit, or it may state a domain, as that of a gate or a probability."""

    low: float = 0.0
    high: float = 1.0

    def takes(self, kind: str) -> bool:
        if kind == BOTH_SIGNS:
            return self.low < self.high and self.low * self.high >= 0
        return self.low < self.high and kind in _CHANGES and kind not in _NOT_FOR_UNIFORM_DRAWS

    def harder(self, kind: str, values: torch.Tensor) -> torch.Tensor:
        """Scaling keeps the sign, so that a scale or a variance stays positive."""
        if kind == BOTH_SIGNS:
            return (values - (self.low + self.high) / 2) * (2 * _WIDTH_OF_BOTH_SIGNS)
        unit = max(abs(self.low), abs(self.high))
        return _CHANGES[kind](values / unit) * unit

    def allows(self, kind: str, values: torch.Tensor) -> bool:
        """It never gives a whole row of zeros."""
        return kind != "zero-rows" and self.low <= float(values.min()) and float(values.max()) <= self.high


Distribution = Normal | Uniform
