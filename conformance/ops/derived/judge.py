"""Holds a result against an estimate: each output, the spread of the errors in each group of outputs, and the gain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from conformance.core.formats import FP32
from conformance.engine.diagnose.index_names import names_of
from conformance.ops.derived.estimate import Estimate, gain_of, groups_of, spreads_of

# An output may err by this many sigmas, or by the logarithm of the number of outputs. Sigma has only 16 samples.
_FEWEST_SIGMAS = 12
# A kernel may round at more places than its reference. Its errors may be this many times the noisy runs', and
# in a group of n outputs more by the second number over the root of n.
_SPREAD, _SPREAD_OF_FEW = 2.5, 8
# The gain may be this many times that of the noisy runs, plus a quarter of a step of the result's type.
_GAINS = 10
# That allowance is never below this, since constants such as log2(e) are rounded to float32.
_LEAST_GAIN = 2.0**-20
# Truncating both operands of a matmul to TF32 makes its result smaller by less than this.
_GAIN_OF_TF32 = 2.0**-9
# An integer result, such as an int8 code, may be off by this many sigmas. Where no run changed it, it is exact.
_INTEGER_SIGMAS = 4.5
# The errors lie in some positions of an axis if at most this share of them is affected.
_LOCAL = 0.9
# An error of more sigmas than this is shown as this many, so that its square stays finite.
_HUGE = 1e30


def sigmas_allowed(outputs: int) -> float:
    return max(_FEWEST_SIGMAS, math.log(max(outputs, 1)))


@dataclass(frozen=True)
class Judgement:
    """`got` is the kernel's result in float64. An override's `factor` multiplies every limit."""

    estimate: Estimate
    got: torch.Tensor
    factor: float = 1.0

    @cached_property
    def _expects_nonfinite(self) -> torch.Tensor:
        return ~self.estimate.exact.isfinite()

    @cached_property
    def wrong_nonfinite(self) -> torch.Tensor:
        """Inf and NaN must match. A result that is within its tolerance of overflowing may be Inf."""
        got, exact, fmt = self.got, self.estimate.exact, self.estimate.fmt
        differs = (self._expects_nonfinite | ~got.isfinite()) & (got != exact) & ~(got.isnan() & exact.isnan())
        if fmt and differs.any():
            may_overflow = exact.abs() + _FEWEST_SIGMAS * self.estimate.sigma > fmt.max
            differs &= ~(got.isinf() & may_overflow & (got.sign() == exact.sign()))
        return differs

    @cached_property
    def z(self) -> torch.Tensor:
        """Each error in sigmas. It is 0 where either side is Inf or NaN."""
        return (self.got - self.estimate.exact).nan_to_num_(0, 0, 0).div_(self.estimate.sigma).clamp_(-_HUGE, _HUGE)

    @cached_property
    def sigmas(self) -> float:
        """The limit for each output. A kernel that is noisier throughout, as the spread allows, has larger peaks."""
        if self.estimate.fmt is None:
            return self.factor * _INTEGER_SIGMAS
        return self.factor * sigmas_allowed(self.z.numel()) * min(max(_rms(self.z), 1), _SPREAD)

    @cached_property
    def wrong_outputs(self) -> torch.Tensor:
        return (self.z.abs() > self.sigmas) | self.wrong_nonfinite

    @cached_property
    def output_share(self) -> float:
        return float(self.z.abs().max()) / self.sigmas

    @cached_property
    def group_shares(self) -> dict[tuple[int, ...], torch.Tensor]:
        """For each way of grouping the outputs, the share of its limit that each group uses."""
        shares = {}
        for axes, spread, most in zip(groups_of(self.z.shape), spreads_of(self.z), self.estimate.spreads, strict=True):
            size = self.z.numel() // spread.numel()
            shares[axes] = spread / (self.factor * most * (_SPREAD + _SPREAD_OF_FEW / math.sqrt(size)))
        return shares

    @property
    def _in_sigmas(self) -> torch.Tensor:
        return (self.estimate.exact / self.estimate.sigma).nan_to_num_(0, 0, 0)

    @property
    def _gain_limit(self) -> float:
        fmt = self.estimate.fmt
        if fmt is None:
            return math.inf
        least = max(fmt.unit_roundoff / 2, _LEAST_GAIN * min(fmt.unit_roundoff / FP32.unit_roundoff, 1))
        return self.factor * (_GAINS * self.estimate.gain + least)

    @cached_property
    def statistics_share(self) -> float:
        gain_share = abs(gain_of(self.z, self._in_sigmas)) / self._gain_limit
        return max([gain_share, *(float(each.max()) for each in self.group_shares.values())])

    @cached_property
    def wrong_groups(self) -> torch.Tensor:
        """The outputs of the groups that err too much. A gain is a fault of all of them."""
        wrong = torch.zeros_like(self.wrong_nonfinite)
        for shares in self.group_shares.values() if self.statistics_share > 1 else ():
            wrong |= shares > 1
        return ~wrong if self.statistics_share > 1 and not wrong.any() else wrong

    @property
    def passed(self) -> bool:
        return self.statistics_share <= 1 and not self.wrong_outputs.any()

    @property
    def would_pass_zeros(self) -> bool:
        exact, fmt = self.estimate.exact, self.estimate.fmt
        is_nonzero = (exact.abs() > (fmt.min_positive if fmt else 0)) & ~self._expects_nonfinite
        if not is_nonzero.any() or float(self._in_sigmas.abs().max()) > self.factor * _SPREAD * sigmas_allowed(
            exact.numel()
        ):
            return False
        return Judgement(self.estimate, torch.where(self._expects_nonfinite, exact, 0), self.factor).passed

    def description(self) -> str:
        """What is wrong, as the rest of a sentence that starts with the name of the result."""
        if count := int(self.wrong_nonfinite.sum()):
            where = f"{count:,} of {self.got.numel():,} outputs{_places(self.wrong_nonfinite)}"
            return f"and the reference disagree on Inf or NaN at {where}."
        wrong = self._region
        if self.estimate.fmt is None:
            return f"has {int(wrong.sum()):,} of {wrong.numel():,} integers wrong{_places(wrong)}."
        z, where = self.z[wrong], _places(wrong)
        text = f"is wrong{where or ' throughout'}. Its errors{' there' if where else ''} are {_times(_rms(z))} "
        text += f"the expected rounding error, and the largest is {_times(float(z.abs().max()))}."
        if gain := self._telling_gain:
            text += f" Those outputs are {abs(gain) * 100:.3g}% too {'large' if gain > 0 else 'small'} on average."
        return text

    @property
    def looks_like_rounding(self) -> bool:
        """Whether the errors could be those of a less precise type: they are everywhere, and have little gain."""
        has_little_gain = abs(self._telling_gain) <= _GAIN_OF_TF32
        return has_little_gain and not self.wrong_nonfinite.any() and not _places(self._region)

    @cached_property
    def _telling_gain(self) -> float:
        """The gain of the wrong outputs, if it accounts for much of their error. Otherwise 0."""
        z, in_sigmas = self.z[self._region], self._in_sigmas[self._region]
        gain = gain_of(z, in_sigmas)
        is_telling = abs(gain) > self._gain_limit and len(z) > 1 and abs(gain) * _rms(in_sigmas) > _rms(z) / 2
        return gain if is_telling else 0.0

    @cached_property
    def _region(self) -> torch.Tensor:
        """Bad rows make every column look bad. So this is the smallest failing set without which the rest passes."""
        regions = [self.wrong_outputs, *((shares > 1) | self.wrong_outputs for shares in self.group_shares.values())]
        for region in sorted(regions, key=lambda each: int(each.sum())):
            if region.any() and replace(self, got=torch.where(region, self.estimate.exact, self.got)).passed:
                return region
        return torch.ones_like(self.wrong_outputs)


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if 10 <= ratio < 1e9 else f"{ratio:.2g} times"


def _rms(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) / math.sqrt(max(values.numel(), 1))


def _places(wrong: torch.Tensor) -> str:
    """Such as " in rows from 64 on (axis 2)". Empty if every axis is affected all along."""
    phrases = list(_along_each_axis(wrong))
    return f" in {', and '.join(phrases)}" if phrases else ""


def _along_each_axis(wrong: torch.Tensor) -> Iterator[str]:
    for axis, size in enumerate(wrong.shape):
        mask = wrong.movedim(axis, 0).reshape(size, -1).any(1).cpu().numpy()
        if mask.mean() > _LOCAL:
            continue
        noun = "column" if axis == wrong.ndim - 1 else "row" if wrong.ndim == 2 else "position"
        places = np.flatnonzero(mask)
        names = [each.phrase for each in names_of(mask, noun)]
        some = f"{len(places):,} of the {noun}s from {places[0]:,} to {places[-1]:,}"
        phrase = f"{noun} {places[0]:,}" if len(places) == 1 else next(iter(names), some)
        yield f"{phrase} of axis {axis}" if noun == "position" else phrase
