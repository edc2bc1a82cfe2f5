"""The exact value of one result, and how far a right kernel may be from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from conformance.core.formats import Format
from conformance.ops.derived.noise.rounding import empty_as
from conformance.ops.derived.tracing.wide import power_of_two_below

# Kernels flush float32's subnormals, also in the steps before the last, so no error counts below this.
SMALLEST_ERROR = 2.0**-110
# A statistic over fewer outputs says no more than the test of each output.
FEWEST_IN_A_GROUP = 16
LONG = (torch.int64, torch.uint64)


def is_code(fmt: Format | None) -> bool:
    """Whether a result of this format is judged by the codes that it may have. None stands for an integer."""
    return fmt is None or fmt.narrow


@dataclass(frozen=True)
class Overall:
    """How much the other outcomes may change a whole result: its root mean square error, and its gain."""

    error: float
    gain: float


@dataclass(frozen=True)
class Estimate:
    """What the runs of a reference say of one result. `fmt` is None for integers.

    `sigma` is each output's root mean square error. It is 0 where the reference only moved the value, and Inf where
    it never wrote one. `spreads` has the largest root mean square of error / sigma that a noisy run gave, for each of
    `groups_of`. `gain` and `offset` are the usual sizes of the runs' errors along the result and along its magnitude.
    `truncation` is what the SKU's adder takes off.

    If an output may have another outcome, `bounds` has the lowest and the highest finite one of each, or NaN, and
    `nonfinite` has `kinds_of_nonfinite` of the others. An fp8 or integer result always has bounds, and no sigma.
    """

    exact: torch.Tensor
    sigma: torch.Tensor
    fmt: Format | None
    spreads: Sequence[float] = ()
    gain: float = 0.0
    offset: float = 0.0
    truncation: torch.Tensor | None = None
    bounds: tuple[torch.Tensor, torch.Tensor] | None = None
    nonfinite: torch.Tensor | None = None
    overall: Overall | None = None
    # A 64-bit integer result as it is, since float64 holds only 53 of its bits.
    integers: torch.Tensor | None = None

    @property
    def is_code(self) -> bool:
        return is_code(self.fmt)

    @cached_property
    def widths(self) -> torch.Tensor | None:
        """How far apart each output's outcomes lie."""
        return (self.bounds[1] - self.bounds[0]).nan_to_num_(0, 0, 0) if self.bounds else None

    @cached_property
    def _sigma_range(self) -> tuple[float, float]:
        low, high = self.sigma.aminmax()
        return float(low), float(high)

    @cached_property
    def is_finite(self) -> bool:
        return math.isfinite(float(self.exact.sum()))

    @cached_property
    def unwritten(self) -> torch.Tensor | None:
        return self.sigma.isinf() if math.isinf(self._sigma_range[1]) else None

    @cached_property
    def rounded(self) -> torch.Tensor | None:
        """The outputs that have a rounding error, or None if all do. The others must not dilute the statistics."""
        error_of_zero = float(one_rounding(self.exact.new_zeros(1), self.fmt))
        if self._sigma_range[0] > error_of_zero and self.unwritten is None and self.is_finite:
            return None
        is_exact_zero = (self.exact == 0) & (self.sigma <= error_of_zero)
        return (self.sigma > 0) & self.sigma.isfinite() & self.exact.isfinite() & ~is_exact_zero

    @cached_property
    def in_sigmas(self) -> torch.Tensor:
        """The exact result divided by sigma, and 0 for the outputs that say nothing of a gain."""
        ratios = torch.div(self.exact, self.sigma, out=empty_as(self.exact))
        if self._sigma_range[0] <= SMALLEST_ERROR:
            ratios.masked_fill_(self.sigma <= SMALLEST_ERROR, 0)  # these underflow, or were only moved
        return ratios if self.rounded is None else ratios.masked_fill_(~self.rounded, 0)

    @cached_property
    def gain_by_chance(self) -> float:
        """The usual gain of independent errors. Eight runs alone may give far less."""
        weight = dot(self.in_sigmas, self.in_sigmas)
        return weight**-0.5 if weight else 0.0

    @cached_property
    def has_one_sign(self) -> bool:
        low, high = self.in_sigmas.aminmax()
        return bool(low >= 0 or high <= 0)

    @cached_property
    def group_sizes(self) -> list[torch.Tensor]:
        """For each of `groups_of`, how many outputs with a rounding error each group has."""
        shape, rounded = self.exact.shape, self.rounded
        if rounded is None:
            return [self.exact.new_full((), math.prod(shape[axis] for axis in axes)) for axes in groups_of(shape)]
        return [rounded.sum(axes, keepdim=True).double() for axes in groups_of(shape)]

    def spreads_of(self, z: torch.Tensor) -> list[torch.Tensor]:
        """The root mean square of `z` in each group, or 0 where the group is too small."""
        counted = z if self.rounded is None else z.masked_fill(~self.rounded, 0)
        return [
            (_norms(counted, axes) / sizes.clamp(min=1).sqrt()).mul_(sizes >= FEWEST_IN_A_GROUP)
            for axes, sizes in zip(groups_of(z.shape), self.group_sizes, strict=True)
        ]

    def errors_in_sigmas(self, values: torch.Tensor, right: torch.Tensor | None = None) -> torch.Tensor:
        """0 where either side is Inf or NaN, and Inf for any error in a value that was only moved."""
        errors = torch.sub(values, self.exact if right is None else right, out=empty_as(self.exact)).nan_to_num_(
            0, 0, 0
        )
        return errors.div_(self.sigma).nan_to_num_(0, math.inf, -math.inf)


def groups_of(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The axes to average over: for the whole, for each row, and for each position along each axis."""
    axes = tuple(range(len(shape)))
    groups = dict.fromkeys([axes, axes[-1:], *(axes[:axis] + axes[axis + 1 :] for axis in axes)])
    return [each for each in groups if math.prod(shape[axis] for axis in each) >= FEWEST_IN_A_GROUP]


def _norms(z: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """A few rows at a time, since torch's own norm is slow across rows, and a squared copy is large."""
    if z.numel() <= part_size(z):
        return z.square().sum(axes, keepdim=True).sqrt_()
    parts = z.split(max(part_size(z) * len(z) // z.numel(), 1))
    sums = [part.square().sum(axes, keepdim=True) for part in parts]
    return (torch.stack(sums).sum(0) if 0 in axes else torch.cat(sums)).sqrt_()


def part_size(x: torch.Tensor) -> int:
    """On a CPU, this many values stay in the cache."""
    return 1 << (17 if x.is_cpu else 24)


def dot(first: torch.Tensor, second: torch.Tensor) -> float:
    return float(first.flatten() @ second.flatten())


def gain_of(z: torch.Tensor, in_sigmas: torch.Tensor) -> float:
    """The relative error that all outputs share. `in_sigmas` is the exact result divided by sigma."""
    weight = dot(in_sigmas, in_sigmas)
    return dot(z, in_sigmas) / weight if weight else 0.0


def one_rounding(exact: torch.Tensor, fmt: Format | None) -> torch.Tensor:
    """The root mean square error of rounding to the result's type."""
    if fmt is None:
        return torch.full_like(exact, SMALLEST_ERROR)
    share = 2 * fmt.unit_roundoff / math.sqrt(12)
    return power_of_two_below(exact).clamp_(max(fmt.min_normal, SMALLEST_ERROR / share), fmt.max).mul_(share)


def rms(values: torch.Tensor) -> float:
    return math.sqrt(dot(values, values) / max(values.numel(), 1))


def kinds_of_nonfinite(values: torch.Tensor) -> torch.Tensor:
    """A bit for each of NaN, Inf and -Inf, and 0 for a finite value."""
    return values.isnan() + 2 * values.isposinf().byte() + 4 * values.isneginf().byte()
