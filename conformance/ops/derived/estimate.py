"""Finds the exact result of a reference, and the error that each output may have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from conformance.core.formats import Format
from conformance.ops.derived.noise import Noise
from conformance.ops.derived.running import Reference

# The first runs give each output's error. The others add to that, and show how large the statistics get by chance.
_FIRST_RUNS, RUNS = 8, 16
# Kernels flush float32's subnormals, also in the steps before the last, so no error counts below this.
_SMALLEST_ERROR = 2.0**-110
# A statistic over fewer outputs says no more than the test of each output.
_FEWEST_IN_A_GROUP = 16


@dataclass(frozen=True)
class Estimate:
    """`sigma` is each output's root mean square error. `fmt` is the result's format, or None for integers.

    `spreads` has the largest root mean square of error / sigma that a noisy run gave, for each of `groups_of`.
    `gain` is the root mean square of the runs' gains.
    """

    exact: torch.Tensor
    sigma: torch.Tensor
    fmt: Format | None
    spreads: Sequence[float]
    gain: float


def groups_of(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The axes to average over: for the whole, for each row, and for each position along each axis."""
    axes = tuple(range(len(shape)))
    groups = dict.fromkeys([axes, axes[-1:], *(axes[:axis] + axes[axis + 1 :] for axis in axes)])
    return [each for each in groups if math.prod(shape[axis] for axis in each) >= _FEWEST_IN_A_GROUP]


def spreads_of(z: torch.Tensor) -> list[torch.Tensor]:
    squares = z.square()
    return [squares.mean(axes, keepdim=True).sqrt_() for axes in groups_of(z.shape)]


def gain_of(z: torch.Tensor, in_sigmas: torch.Tensor) -> float:
    """The relative error that all outputs share. `in_sigmas` is the exact result divided by sigma."""
    weight = float(in_sigmas.flatten() @ in_sigmas.flatten())
    return float(z.flatten() @ in_sigmas.flatten()) / weight if weight else 0.0


def one_rounding(exact: torch.Tensor, fmt: Format | None) -> torch.Tensor:
    """The root mean square error of rounding to the result's type."""
    if fmt is None:
        return torch.full_like(exact, _SMALLEST_ERROR)
    # Keeping only the exponent's bits gives the power of two below.
    power = (exact.nan_to_num(0, 0, 0).view(torch.int64) & 0x7FF << 52).view(torch.float64)
    return power.clamp_(min=fmt.min_normal).mul_(2 * fmt.unit_roundoff / math.sqrt(12)).clamp_(min=_SMALLEST_ERROR)


def in_range(values: torch.Tensor, fmt: Format | None) -> torch.Tensor:
    """As float64 with at least one axis. A kernel saturates an fp8 result."""
    values = torch.atleast_1d(values.double())
    return values.clamp(-fmt.max, fmt.max) if fmt and fmt.narrow and fmt.specials != "ieee" else values


class _Totals:
    """Running sums over the noisy runs, so that memory does not grow with their number."""

    def __init__(self, exact: torch.Tensor, fmt: Format | None) -> None:
        self.exact, self.fmt = exact, fmt
        self.squares, self.runs, self.gains = torch.zeros_like(exact), 0, 0.0
        self.spreads = [1.0] * len(groups_of(exact.shape))
        self._early_sigma: torch.Tensor | None = None

    def add(self, result: torch.Tensor) -> None:
        errors = result.sub_(self.exact).nan_to_num_(0, 0, 0)
        self.squares.addcmul_(errors, errors)
        self.runs += 1
        if self._early_sigma is not None:
            z = errors.div_(self._early_sigma)
            self.spreads = [
                max(before, float(now.max())) for before, now in zip(self.spreads, spreads_of(z), strict=True)
            ]
            self.gains += gain_of(z, (self.exact / self._early_sigma).nan_to_num_(0, 0, 0)) ** 2
        elif self.runs == _FIRST_RUNS:
            self._early_sigma = self._sigma()

    def _sigma(self) -> torch.Tensor:
        return (self.squares / self.runs).sqrt_().clamp_(min=one_rounding(self.exact, self.fmt))

    def estimate(self) -> Estimate:
        self._early_sigma, gain = None, math.sqrt(self.gains / (self.runs - _FIRST_RUNS))
        return Estimate(self.exact, self._sigma(), self.fmt, self.spreads, gain)


def estimates(reference: Reference, exact: Sequence[torch.Tensor], formats: Sequence[Format | None]) -> list[Estimate]:
    """`exact` holds the results of the exact run, and `formats` the types in which the kernel returns them."""
    totals = [_Totals(in_range(each, fmt), fmt) for each, fmt in zip(exact, formats, strict=True)]
    for seed in range(RUNS):
        noise = Noise(reference.precision, seed)
        results = reference.noisy(noise)
        for total in totals:
            result = in_range(results.pop(0), total.fmt).contiguous()
            # A comparison that falls the other way can change how many values a reference selects.
            if result.shape != total.exact.shape:
                result = total.exact.clone()
            total.add(noise.round_(result, total.fmt) if total.fmt else result)
        del result
    return [totals.pop(0).estimate() for _ in formats]


def with_nearer_rows(estimate: Estimate, got: torch.Tensor, other: torch.Tensor) -> Estimate:
    """Takes the rows of `other`, a result under other choices, wherever they are nearer to what the kernel gave."""
    other = in_range(other, estimate.fmt)
    if other.shape != got.shape:
        return estimate

    def per_row(values: torch.Tensor) -> torch.Tensor:
        return values.amax(-1, keepdim=True) if values.ndim > 1 else values

    distances = [per_row((got - each).nan_to_num_(0).abs_()) for each in (other, estimate.exact)]
    is_nearer = distances[0] < distances[1]
    # The noisy runs made the first choice, so all that they tell of such a row is how large its errors are.
    sigma = torch.where(is_nearer, per_row(estimate.sigma).maximum(one_rounding(other, estimate.fmt)), estimate.sigma)
    return replace(estimate, exact=torch.where(is_nearer, other, estimate.exact), sigma=sigma)
