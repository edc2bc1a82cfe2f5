"""Holds a result against an estimate: each output, the spread of the errors in each group, and what all share."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from conformance.core.formats import FP32
from conformance.ops.derived.judge.estimate import Estimate, gain_of, groups_of, kinds_of_nonfinite, rms
from conformance.ops.derived.rules import Rule
from conformance.ops.derived.tracing.wide import rounded_to

# The spread of a group of n outputs may be larger by this over the root of n, by chance.
_SPREAD_OF_FEW = 8
# A gain or an offset may be a quarter of a step of the result's type. That allowance is never below this, since
# constants such as log2(e) are rounded to float32.
_LEAST_GAIN = 2.0**-20
# An error of more sigmas than this counts as this many, so that its square stays finite.
_HUGE = 1e30
# Any error in a value that must be exact uses this many times its tolerance.
_LARGEST_SHARE = 1e6


def _spread_allowed(outputs: Any) -> Any:
    return Rule.SPREAD.limit + _SPREAD_OF_FEW / outputs**0.5


@dataclass(frozen=True)
class Judgement:
    """Whether one result keeps to the limits of an estimate, and where it does not.

    `got` is the kernel's result in float64. An override's `factor` multiplies every limit.
    """

    estimate: Estimate
    got: torch.Tensor
    factor: float = 1.0
    # The result in its own type, which the low bits of a 64-bit integer need.
    given: torch.Tensor | None = None

    @cached_property
    def _low_bits(self) -> torch.Tensor | None:
        """The errors of integers that are the same in float64."""
        integers, exact = self.estimate.integers, self.estimate.exact
        if integers is None or self.given is None:
            return None
        given = torch.atleast_1d(self.given).to(exact.device)
        errors: torch.Tensor = (given.to(torch.int64) - integers.view(torch.int64)).double()
        return errors.masked_fill_(self.got != exact, 0)

    @cached_property
    def _is_all_finite(self) -> bool:
        return self.estimate.is_finite and math.isfinite(float(self.got.sum()))

    @cached_property
    def wrong_nonfinite(self) -> torch.Tensor:
        """Inf and NaN must match. A result that is within its tolerance of overflowing may be Inf."""
        estimate, got, exact = self.estimate, self.got, self.estimate.exact
        if self._is_all_finite:
            return torch.zeros((), dtype=torch.bool, device=got.device).expand(got.shape)
        differs = (~exact.isfinite() | ~got.isfinite()) & (got != exact) & ~(got.isnan() & exact.isnan())
        if estimate.bounds:
            differs &= ~(got.isfinite() & estimate.bounds[0].isfinite())
        if estimate.nonfinite is not None:
            differs &= (estimate.nonfinite & kinds_of_nonfinite(got)) == 0
        if estimate.fmt and not estimate.is_code:
            may_overflow = exact.abs() + Rule.PEAK.limit * estimate.sigma > estimate.fmt.max
            differs &= ~(got.isinf() & may_overflow & (got.sign() == exact.sign()))
        return differs if estimate.unwritten is None else differs & ~estimate.unwritten

    @cached_property
    def _untruncated(self) -> torch.Tensor:
        """The result, less the part of its error that the adder's truncation explains. That has only one sign."""
        estimate = self.estimate
        if estimate.truncation is None or estimate.is_code:
            return self.got
        room = estimate.sigma if estimate.widths is None else estimate.sigma + estimate.widths
        errors, cut = (each.div(room).nan_to_num_(0, 0, 0) for each in (self.got - estimate.exact, estimate.truncation))
        share = min(max(gain_of(errors.clamp_(-_HUGE, _HUGE), cut), 0), Rule.TRUNCATION.limit)
        return self.got.sub(estimate.truncation, alpha=share)

    @cached_property
    def z(self) -> torch.Tensor:
        """How far each output is from the nearest right value, in sigmas. For codes it is a share of the bounds."""
        estimate, values = self.estimate, self._untruncated
        if estimate.bounds and estimate.is_code:
            return self._share_of_bounds(*estimate.bounds)
        nearest = values.clamp(*estimate.bounds) if estimate.bounds else None
        return estimate.errors_in_sigmas(values, nearest).clamp_(-_HUGE, _HUGE)

    def _share_of_bounds(self, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        exact, unwritten = self.estimate.exact, self.estimate.unwritten
        errors = (self.got - exact).nan_to_num_(0, 0, 0)
        if self._low_bits is not None:
            errors += self._low_bits
        room = torch.where(errors > 0, high - exact, exact - low).abs_()
        shares = errors.div_(room).nan_to_num_(0, _HUGE, -_HUGE)
        return shares if unwritten is None else shares.masked_fill_(unwritten, 0)

    @property
    def sigmas(self) -> float:
        """The limit for each output."""
        return self.factor if self.estimate.is_code else self.factor * Rule.PEAK.limit

    @property
    def allowed(self) -> torch.Tensor:
        """The largest error of each output."""
        estimate = self.estimate
        if not estimate.bounds:
            return self.sigmas * estimate.sigma
        (low, high), exact = estimate.bounds, estimate.exact
        room = torch.where(self.got > exact, high - exact, exact - low).nan_to_num_(0, 0, 0)
        return room.mul_(self.factor) if estimate.is_code else room.add_(estimate.sigma, alpha=self.sigmas)

    @cached_property
    def output_share(self) -> float:
        low, high = self.z.aminmax()
        return max(-float(low), float(high)) / self.sigmas

    @cached_property
    def wrong_outputs(self) -> torch.Tensor:
        return (self.z.abs() > self.sigmas) | self.wrong_nonfinite if self.output_share > 1 else self.wrong_nonfinite

    @cached_property
    def group_shares(self) -> list[torch.Tensor]:
        """For each way of grouping the outputs, the share of its limit that each group uses."""
        estimate = self.estimate
        if estimate.is_code:
            return []
        groups = zip(estimate.spreads_of(self.z), estimate.spreads, estimate.group_sizes, strict=True)
        return [spread / (self.factor * most * _spread_allowed(sizes.clamp(min=1))) for spread, most, sizes in groups]

    def _shared_limit(self, usual: float) -> float:
        """For an error that all outputs share, and that has this usual size in the runs."""
        estimate, fmt = self.estimate, self.estimate.fmt
        if fmt is None or estimate.is_code:
            return math.inf
        least = max(fmt.unit_roundoff / 2, _LEAST_GAIN * min(fmt.unit_roundoff / FP32.unit_roundoff, 1))
        return self.factor * (Rule.GAIN.limit * max(usual, estimate.gain_by_chance * bool(usual)) + least)

    @property
    def gain_limit(self) -> float:
        return self._shared_limit(self.estimate.gain)

    def _share_along(self, way: torch.Tensor, limit: float) -> float:
        """Of the limit on the error that goes one way in all outputs. Those that have other outcomes are left out."""
        estimate = self.estimate

        def along(z: torch.Tensor) -> float:
            return gain_of(z if estimate.widths is None else z.masked_fill(estimate.widths > estimate.sigma, 0), way)

        error = along(self.z)
        if abs(error) > limit and estimate.fmt:
            # Where most outputs are one value, as after a clamp, rounding them rightly goes one way too.
            z = estimate.errors_in_sigmas(rounded_to(estimate.exact, estimate.fmt)).nan_to_num_(0, 0, 0)
            error = min(abs(error), abs(error - along(z)))
        return abs(error) / limit

    @cached_property
    def offset_share(self) -> float:
        """Rounding that always goes up, or always down, moves each output by a share of its magnitude."""
        estimate = self.estimate
        if estimate.is_code or estimate.has_one_sign:
            return 0.0
        return self._share_along(estimate.in_sigmas.abs(), self._shared_limit(estimate.offset))

    @property
    def _most_error(self) -> float:
        """The root mean square error of a result whose outputs have other outcomes."""
        estimate = self.estimate
        assert estimate.overall
        smooth = _spread_allowed(estimate.exact.numel()) * max(estimate.spreads[:1], default=1)
        return self.factor * math.hypot(estimate.overall.error, smooth * rms(estimate.sigma.nan_to_num(0, 0, 0)))

    @cached_property
    def overall_share(self) -> float:
        """Each output may have another outcome, but a right kernel takes only so many of them."""
        estimate = self.estimate
        if estimate.overall is None or not estimate.overall.error:
            return 0.0
        errors = (self._untruncated - estimate.exact).nan_to_num_(0, 0, 0).masked_fill_(estimate.sigma.isinf(), 0)
        gain = gain_of(errors, estimate.exact.nan_to_num(0, 0, 0))
        most_gain = self._shared_limit(max(estimate.gain, estimate.overall.gain / Rule.GAIN.limit))
        return max(rms(errors) / self._most_error, abs(gain) / most_gain)

    @cached_property
    def statistics_share(self) -> float:
        if self.estimate.is_code:
            return self.overall_share
        shared = self._share_along(self.estimate.in_sigmas, self.gain_limit), self.offset_share, self.overall_share
        return max([*shared, *(float(shares.max()) for shares in self.group_shares)])

    @cached_property
    def wrong_groups(self) -> torch.Tensor:
        """The outputs of the groups that err too much. A gain is a fault of all of them."""
        wrong = torch.zeros_like(self.got, dtype=torch.bool)
        if self.statistics_share <= 1:
            return wrong
        for shares in self.group_shares:
            wrong |= shares > 1
        return wrong if wrong.any() else ~wrong

    @property
    def share(self) -> float:
        """Of its tolerance, which the result uses. Codes have no such measure, and use none unless they fail."""
        if self.estimate.is_code and self.passed:
            return 0.0
        return min(max(self.output_share, self.statistics_share), _LARGEST_SHARE)

    @cached_property
    def passed(self) -> bool:
        is_within = self.output_share <= 1 and self.statistics_share <= 1
        return is_within and (self._is_all_finite or not self.wrong_nonfinite.any())

    @cached_property
    def would_pass_zeros(self) -> bool:
        estimate, exact = self.estimate, self.estimate.exact
        if not estimate.bounds:
            low, high = estimate.in_sigmas.aminmax()
            if max(-float(low), float(high)) > 2 * self.sigmas:
                return False
        # A value so small that a kernel may flush it is as good as zero.
        smallest = max(estimate.fmt.min_positive, 2.0**-100) if estimate.fmt else 0
        is_nonzero = (exact.abs() > smallest) & exact.isfinite() & estimate.sigma.isfinite()
        return bool(is_nonzero.any()) and replace(self, got=torch.where(exact.isfinite(), 0, exact), given=None).passed

    @property
    def largest_share_of_its_size(self) -> float:
        """The largest distance of an output from a right value, over the root mean square of the result."""
        size = rms(self.estimate.exact.nan_to_num(0, 0, 0))
        if self.estimate.is_code or not size:
            return 0.0
        return float((self.z * self.estimate.sigma).nan_to_num_(0, 0, 0).abs_().max()) / size

    @property
    def smallest_visible_error(self) -> float:
        """The root mean square error that would fail if it were spread over the result, as a share of the result's."""
        estimate = self.estimate
        room, exact, limit = estimate.sigma, estimate.exact, self.sigmas
        if estimate.widths is not None and estimate.is_code:
            room = estimate.widths / 2
        elif groups_of(exact.shape):
            limit = self.factor * estimate.spreads[0] * _spread_allowed(float(estimate.group_sizes[0].clamp(min=1)))
        if not estimate.is_code and estimate.rounded is not None:
            room, exact = room[estimate.rounded], exact[estimate.rounded]
        size, error = rms(exact if estimate.is_finite else exact.nan_to_num(0, 0, 0)), limit * rms(room)
        if estimate.overall and estimate.widths is not None and (estimate.widths > estimate.sigma).all():
            error = self._most_error
        return error / size if size else 0.0
