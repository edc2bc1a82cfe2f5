"""Holds a result against an estimate: each output, the spread of the errors in each group of outputs, and the gain."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from conformance.core.formats import FP32
from conformance.ops.derived.judge.estimate import Estimate, dot, gain_of, groups_of
from conformance.ops.derived.tracing.wide import rounded_to
from conformance.ops.shared.peaks import sigmas_allowed

# A kernel may round at more places than its reference. Its errors may be this many times the noisy runs', and
# in a group of n outputs more by the second number over the root of n.
_SPREAD, _SPREAD_OF_FEW = 2.5, 8
# The gain may be this many times that of the noisy runs, plus a quarter of a step of the result's type.
GAINS = 10
# That allowance is never below this, since constants such as log2(e) are rounded to float32.
_LEAST_GAIN = 2.0**-20
# The adder's truncation is measured on a few rows, so a kernel's may be this many times as large.
_MOST_TRUNCATION = 1.25
# An error of more sigmas than this counts as this many, so that its square stays finite.
_HUGE = 1e30
# Any error in a value that must be exact uses this many times its tolerance.
_LARGEST_SHARE = 1e6


def rms(values: torch.Tensor) -> float:
    return math.sqrt(dot(values, values) / max(values.numel(), 1))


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
        # Under other choices at a tie, `exact` is no longer that of `integers`.
        return errors.masked_fill_((self.got != exact) | (integers.double() != exact), 0)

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
            differs &= ~((estimate.bounds[0] <= got) & (got <= estimate.bounds[1]))
        elif estimate.fmt:
            may_overflow = exact.abs() + sigmas_allowed(1) * estimate.sigma > estimate.fmt.max
            differs &= ~(got.isinf() & may_overflow & (got.sign() == exact.sign()))
        return differs if estimate.unwritten is None else differs & ~estimate.unwritten

    @cached_property
    def z(self) -> torch.Tensor:
        """Each error in sigmas, less the part that the adder's truncation explains. Truncation has only one sign."""
        estimate = self.estimate
        if estimate.bounds:
            return self._share_of_bounds(*estimate.bounds)
        z = estimate.errors_in_sigmas(self.got).clamp_(-_HUGE, _HUGE)
        if estimate.truncation is None:
            return z
        truncation = (estimate.truncation / estimate.sigma).nan_to_num_(0, 0, 0)
        return z.sub_(truncation, alpha=min(max(gain_of(z, truncation), 0), _MOST_TRUNCATION))

    def _share_of_bounds(self, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        exact, unwritten = self.estimate.exact, self.estimate.unwritten
        errors = (self.got - exact).nan_to_num_(0, 0, 0)
        if self._low_bits is not None:
            errors += self._low_bits
        room = torch.where(errors > 0, high - exact, exact - low).abs_()
        shares = errors.div_(room).nan_to_num_(0, _HUGE, -_HUGE)
        return shares if unwritten is None else shares.masked_fill_(unwritten, 0)

    @cached_property
    def spread(self) -> float:
        """The root mean square of z, over the outputs that have a rounding error."""
        rounded = self.estimate.rounded
        return rms(self.z if rounded is None else self.z[rounded])

    @cached_property
    def sigmas(self) -> float:
        """The limit for each output. A kernel that is noisier throughout, as the spread allows, has larger peaks."""
        if self.estimate.bounds:
            return self.factor
        peak = sigmas_allowed(self.z.numel())  # the largest of n errors grows like ln n
        noisiness = min(max(self.spread, 1), _SPREAD)
        return self.factor * peak * noisiness

    @property
    def allowed(self) -> torch.Tensor:
        """The largest error of each output."""
        estimate = self.estimate
        if estimate.bounds:
            low, high = estimate.bounds
            return self.factor * torch.where(self.got > estimate.exact, high - estimate.exact, estimate.exact - low)
        return self.sigmas * estimate.sigma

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
        if estimate.bounds:
            return []
        groups = zip(estimate.spreads_of(self.z), estimate.spreads, estimate.group_sizes, strict=True)
        return [
            spread / (self.factor * most * (_SPREAD + _SPREAD_OF_FEW / sizes.clamp(min=1).sqrt()))
            for spread, most, sizes in groups
        ]

    @property
    def gain_limit(self) -> float:
        fmt = self.estimate.fmt
        if fmt is None or self.estimate.bounds:
            return math.inf
        least = max(fmt.unit_roundoff / 2, _LEAST_GAIN * min(fmt.unit_roundoff / FP32.unit_roundoff, 1))
        return self.factor * (GAINS * self.estimate.gain + least)

    @cached_property
    def statistics_share(self) -> float:
        if self.estimate.bounds:
            return 0.0
        estimate = self.estimate
        gain = gain_of(self.z, estimate.in_sigmas)
        if abs(gain) > self.gain_limit and estimate.fmt:
            # Where most outputs are one value, as after a clamp, rounding them rightly is itself a gain.
            z = estimate.errors_in_sigmas(rounded_to(estimate.exact, estimate.fmt)).nan_to_num_(0, 0, 0)
            gain = min(abs(gain), abs(gain - gain_of(z, estimate.in_sigmas)))
        gain_share = abs(gain) / self.gain_limit
        return max([gain_share, *(float(shares.max()) for shares in self.group_shares)])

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
        if self.estimate.bounds and self.output_share <= 1:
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
            if max(-float(low), float(high)) > self.factor * _SPREAD * sigmas_allowed(exact.numel()):
                return False
        # A value so small that a kernel may flush it is as good as zero.
        smallest = max(estimate.fmt.min_positive, 2.0**-100) if estimate.fmt else 0
        is_nonzero = (exact.abs() > smallest) & exact.isfinite() & estimate.sigma.isfinite()
        return bool(is_nonzero.any()) and replace(self, got=torch.where(exact.isfinite(), 0, exact), given=None).passed

    @property
    def smallest_visible_error(self) -> float:
        """The root mean square error that would fail if it were spread over the result, as a share of the result's."""
        estimate = self.estimate
        room, exact, limit = estimate.sigma, estimate.exact, self.sigmas
        if estimate.bounds:
            room = (estimate.bounds[1] - estimate.bounds[0]).nan_to_num_(0, 0, 0) / 2
        elif groups_of(exact.shape):
            size = float(estimate.group_sizes[0].clamp(min=1))
            limit = self.factor * estimate.spreads[0] * (_SPREAD + _SPREAD_OF_FEW / math.sqrt(size))
        if not estimate.bounds and estimate.rounded is not None:
            room, exact = room[estimate.rounded], exact[estimate.rounded]
        size = rms(exact if estimate.is_finite else exact.nan_to_num(0, 0, 0))
        return limit * rms(room) / size if size else 0.0
