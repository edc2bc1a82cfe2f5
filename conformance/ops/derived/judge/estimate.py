"""Finds the exact result of a reference, and the error that each output may have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from conformance.core.formats import Format
from conformance.ops.derived.noise.rounding import Noise, empty_as
from conformance.ops.derived.noise.run import Output, Reference
from conformance.ops.derived.noise.variations import (
    First,
    Leaning,
    Noisy,
    OtherChoices,
    OtherJunk,
    OtherProducts,
    Variation,
)
from conformance.ops.derived.tracing.wide import is_within, power_of_two_below, rounded_to
from conformance.ops.shared.peaks import sigmas_allowed

# The first runs give each output's error. The others add to that, and show how large the statistics get by chance.
FIRST_RUNS, RUNS = 8, 16
# A result that is well within the tolerance after this many needs no more.
FEWEST_RUNS = 4
# Kernels flush float32's subnormals, also in the steps before the last, so no error counts below this.
SMALLEST_ERROR = 2.0**-110
# A statistic over fewer outputs says no more than the test of each output.
FEWEST_IN_A_GROUP = 16
# Sigma is at least what the rarest changes of a code could do, divided by this. It is as if one run in 16 had them.
_RARE_CODES = 4
# An integer of more than 8 bits, such as a sum of codes, may be off by this many sigmas.
INTEGER_SIGMAS = 4.5
LONG = (torch.int64, torch.uint64)
# A later noisy run that is this many of the first runs' sigmas off shows errors with no usual size.
_ERRATIC = 60
# A moved value that erred by this many roundings was another value in some run, as after a comparison at a tie.
_ANOTHER_VALUE = 8
# A result that cancels to nearly zero can have any gain. A larger one than this would overflow when squared.
_LARGEST_GAIN = 1e150


def is_code(fmt: Format | None) -> bool:
    """Whether a result of this format is judged by the codes that it may have. None stands for an integer."""
    return fmt is None or fmt.narrow


@dataclass(frozen=True)
class Estimate:
    """The exact value of one result, and how far a right kernel may be from it. `fmt` is None for integers.

    `sigma` is each output's root mean square error. It is 0 where the reference only moved the value, and Inf where
    it never wrote one. `spreads` has the largest root mean square of error / sigma that a noisy run gave, for each of
    `groups_of`, and `gain` is the root mean square of the runs' gains. `truncation` is what the SKU's adder takes off.

    An fp8 or integer result has `bounds` instead: the lowest and the highest value of each output.
    """

    exact: torch.Tensor
    sigma: torch.Tensor
    fmt: Format | None
    spreads: Sequence[float] = ()
    gain: float = 0.0
    truncation: torch.Tensor | None = None
    bounds: tuple[torch.Tensor, torch.Tensor] | None = None
    # Whether the noisy runs were far from one another, so that sixteen of them say little of a rare one.
    is_erratic: bool = False
    # A 64-bit integer result as it is, since float64 holds only 53 of its bits.
    integers: torch.Tensor | None = None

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

    def errors_in_sigmas(self, values: torch.Tensor) -> torch.Tensor:
        """0 where either side is Inf or NaN, and Inf for any error in a value that was only moved."""
        errors = torch.sub(values, self.exact, out=empty_as(self.exact)).nan_to_num_(0, 0, 0)
        return errors.div_(self.sigma).nan_to_num_(0, math.inf, -math.inf)


def groups_of(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The axes to average over: for the whole, for each row, and for each position along each axis."""
    axes = tuple(range(len(shape)))
    groups = dict.fromkeys([axes, axes[-1:], *(axes[:axis] + axes[axis + 1 :] for axis in axes)])
    return [each for each in groups if math.prod(shape[axis] for axis in each) >= FEWEST_IN_A_GROUP]


def _norms(z: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """A few rows at a time, since torch's own norm is slow across rows, and a squared copy is large."""
    if z.numel() <= _part_size(z):
        return z.square().sum(axes, keepdim=True).sqrt_()
    parts = z.split(max(_part_size(z) * len(z) // z.numel(), 1))
    sums = [part.square().sum(axes, keepdim=True) for part in parts]
    return (torch.stack(sums).sum(0) if 0 in axes else torch.cat(sums)).sqrt_()


def _part_size(x: torch.Tensor) -> int:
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


class _Totals:
    """Running sums over the noisy runs of one result, so that memory does not grow with their number."""

    def __init__(self, output: Output, fmt: Format | None, more_gain: float) -> None:
        self.more_gain = more_gain
        self.exact, self.bytes_of = output.values.double().contiguous(), output.bytes_of
        self.fmt = fmt = output.fmt if output.bytes_of else fmt
        self.squares, self.runs, self.gains = empty_as(self.exact).zero_(), 0, 0.0
        self.spreads = [1.0] * len(groups_of(self.exact.shape))
        self.is_byte = not output.values.is_floating_point() and output.values.element_size() == 1
        self.integers = output.values if output.values.dtype in LONG else None
        self.peak = 0.0
        self.early: Estimate | None = None
        self.unwritten: torch.Tensor | None = None
        # The outputs that are only moved, and that the result's type holds.
        self.moved: torch.Tensor | None = None
        if output.computed is not True and fmt and not fmt.narrow:
            is_computed = torch.as_tensor(output.computed, device=self.exact.device)
            self.moved = ~is_computed & (rounded_to(self.exact, fmt) == self.exact)

    def like_exact(self, output: Output) -> torch.Tensor:
        """A comparison that falls the other way can change how many values a reference selects."""
        return output.values.double() if output.values.shape == self.exact.shape else self.exact

    def add(self, output: Output, noise: Noise) -> None:
        result = self.like_exact(output)
        if self.fmt and not self.fmt.narrow and not (output.fmt and is_within(output.fmt, self.fmt)):
            result = noise.rounded(result, self.fmt)
        add_squared_errors(self.squares, result, self.exact)
        self.runs += 1
        if self.early is not None and not is_code(self.fmt):
            z = self.early.errors_in_sigmas(result).nan_to_num_(0, 0, 0)
            self.spreads = list(map(max, self.spreads, (float(now.max()) for now in self.early.spreads_of(z))))
            self.peak = max(self.peak, float(z.abs().max()))
            self.gains += min(abs(gain_of(z, self.early.in_sigmas)), _LARGEST_GAIN) ** 2

    def estimate(self, leaning: Sequence[Output], multiplies_codes: bool) -> Estimate:
        """`leaning` has the results under the rarest codes that a quantisation may give."""
        sigma = torch.div(self.squares, max(self.runs, 1), out=empty_as(self.exact)).sqrt_()
        if is_code(self.fmt):
            return self._of_codes(sigma, [self.like_exact(output) for output in leaning])
        for part, exact in zip(*(x.view(-1).split(_part_size(sigma)) for x in (sigma, self.exact)), strict=True):
            part.clamp_(min=one_rounding(exact, self.fmt))
        for output in leaning:
            change = (self.like_exact(output) - self.exact).nan_to_num_(0, 0, 0).abs_().div_(_RARE_CODES)
            if multiplies_codes:
                # A matmul spreads a code over its row, where the changes of two codes may cancel at one output.
                change.clamp_(min=change.square().mean(-1, keepdim=True).sqrt_())
            sigma.clamp_(min=change)
        if self.moved is not None:
            sigma.masked_fill_(self.moved & (sigma <= _ANOTHER_VALUE * one_rounding(self.exact, self.fmt)), 0)
        gain = math.sqrt(self.gains / max(self.runs - FIRST_RUNS, 1))
        estimate = Estimate(
            self.exact, self._with_unwritten(sigma), self.fmt, list(self.spreads), gain + self.more_gain
        )
        return replace(estimate, is_erratic=self.peak > _ERRATIC)

    def _of_codes(self, sigma: torch.Tensor, leaning: list[torch.Tensor]) -> Estimate:
        exact = self.exact
        low = high = exact
        # Where the reference itself rounds to codes, the two leaning runs give their range.
        if not (leaning and (self.is_byte or self.fmt)):
            low, high = exact - INTEGER_SIGMAS * sigma, exact + INTEGER_SIGMAS * sigma
        for values in leaning:
            low, high = low.fmin(values), high.fmax(values)
        return Estimate(exact, self._with_unwritten(sigma), self.fmt, bounds=(low, high), integers=self.integers)

    def _with_unwritten(self, sigma: torch.Tensor) -> torch.Tensor:
        return sigma if self.unwritten is None else sigma.masked_fill_(self.unwritten, math.inf)


def add_squared_errors(squares: torch.Tensor, result: torch.Tensor, exact: torch.Tensor) -> None:
    part = _part_size(exact)
    for total, noisy, right in zip(*(x.reshape(-1).split(part) for x in (squares, result, exact)), strict=True):
        errors = (noisy - right).nan_to_num_(0, 0, 0)
        total.addcmul_(errors, errors)


class Estimator:
    """Runs a reference, and estimates some of its results. `formats` has the kernel's type for each, by its number.

    `more_gain` adds to the gain that the noisy runs show.
    """

    def __init__(self, reference: Reference, formats: dict[int, Format | None], more_gain: float = 0.0) -> None:
        self.reference = reference
        self.formats = formats
        self._runs = 0
        self._stages: dict[int, list[Estimate]] = {}
        outputs = self._run(First(reference.findings))
        self._totals = [_Totals(*pair, more_gain) for pair in zip(outputs, formats.values(), strict=True)]
        if reference.findings.allocates_empty:
            for totals, output in zip(self._totals, self._run(OtherJunk(reference.findings)), strict=True):
                other = totals.like_exact(output)
                totals.unwritten = (other != totals.exact) & ~(other.isnan() & totals.exact.isnan())

    @property
    def device(self) -> torch.device:
        return self._totals[0].exact.device

    @property
    def has_noisy_runs(self) -> bool:
        return self._runs > 0

    def _run(self, variation: Variation) -> list[Output]:
        outputs = self.reference.run(variation)
        return [outputs[number] for number in self.formats]

    def decoded(self, number: int, result: torch.Tensor) -> torch.Tensor:
        """A kernel's result, as fp8 if the reference's holds fp8 codes in bytes."""
        dtype = self._totals[list(self.formats).index(number)].bytes_of
        return result.view(dtype) if dtype and result.element_size() == 1 else result

    def results_under(self, variation: Variation) -> list[torch.Tensor]:
        return [totals.like_exact(output) for totals, output in zip(self._totals, self._run(variation), strict=True)]

    def _run_up_to(self, runs: int) -> list[Estimate]:
        reference = self.reference
        for seed in range(self._runs, runs):
            noise = Noise(reference.precision.finest, seed)
            outputs = self._run(Noisy(reference.findings, noise))
            for totals in self._totals:
                totals.add(outputs.pop(0), noise)
        self._runs = max(runs, self._runs)
        leaning = {kind: self._leaning(kind) for kind in {is_code(fmt) for fmt in self.formats.values()}}
        return [
            totals.estimate(
                [outputs[place] for outputs in leaning[is_code(totals.fmt)]], reference.findings.multiplies_codes
            )
            for place, totals in enumerate(self._totals)
        ]

    def _leaning(self, for_codes: bool) -> list[list[Output]]:
        findings, finest = self.reference.findings, self.reference.precision.finest
        if not findings.quantisations:
            return []
        sigmas = sigmas_allowed(max(totals.exact.numel() for totals in self._totals))
        return [
            self._run(Leaning(findings, sign * sigmas, None if for_codes else Noise(finest, RUNS))) for sign in (1, -1)
        ]

    def after(self, runs: int) -> list[Estimate]:
        """The estimates from this many noisy runs. With none, the only error is one rounding.

        Runs are never taken back, so a stage that was skipped gives the estimates of the runs so far.
        """
        if runs not in self._stages:
            self._stages[runs] = self._estimated(max(runs, self._runs))
        return self._stages[runs]

    def _estimated(self, runs: int) -> list[Estimate]:
        if not runs:
            return [totals.estimate([], False) for totals in self._totals]
        if runs < RUNS:
            return self._run_up_to(runs)
        for totals, early in zip(self._totals, self.after(FIRST_RUNS), strict=True):
            totals.early = early
        estimates = self._run_up_to(RUNS)
        findings = self.reference.findings
        if not findings.adders.truncate:
            return estimates
        truncated = self.results_under(OtherProducts(findings, findings.adders.truncated))
        return [
            replace(estimate, truncation=(values - estimate.exact).nan_to_num_(0, 0, 0))
            for estimate, values in zip(estimates, truncated, strict=True)
        ]

    def completed(self, number: int, estimate: Estimate) -> Estimate:
        """The final estimate of a result, in place of one from fewer runs."""
        place = list(self.formats).index(number)
        is_preliminary = any(estimate is estimates[place] for estimates in self._stages.values())
        return self.after(RUNS)[place] if is_preliminary else estimate

    def under_other_choices(self, seed: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The results, and the choices that gave them."""
        variation = OtherChoices(self.reference.findings, Noise(self.reference.precision.finest, RUNS + seed))
        return self.results_under(variation), variation.made


def _per_row(values: torch.Tensor) -> torch.Tensor:
    return values.amax(-1, keepdim=True) if values.ndim > 1 else values


def nearer_rows(estimate: Estimate, got: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Where `other`, a result under other choices, is nearer to what the kernel gave."""
    distances = [_per_row((got - each).nan_to_num_(0).abs_()) for each in (other, estimate.exact)]
    return distances[0] < distances[1]


def rows_within(allowed: torch.Tensor, got: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Where `other`, a result under other choices, would explain what the kernel gave too."""
    return _per_row((got - other).nan_to_num_(0).abs_() - allowed) <= 0


def reaching(estimate: Estimate, other: torch.Tensor) -> Estimate:
    """With a sigma so large that `other` is right too."""
    return replace(estimate, sigma=estimate.sigma.maximum((other - estimate.exact).nan_to_num_(0, 0, 0).abs_()))


def with_nearer_rows(estimate: Estimate, got: torch.Tensor, other: torch.Tensor) -> Estimate:
    is_nearer = nearer_rows(estimate, got, other)
    exact = torch.where(is_nearer, other, estimate.exact)
    if estimate.bounds:
        low, high = (torch.where(is_nearer, other + end - estimate.exact, end) for end in estimate.bounds)
        return replace(estimate, exact=exact, bounds=(low, high))
    # The noisy runs made the first choice, so all that they tell of such a row is how large its errors are.
    largest = _per_row(estimate.sigma.nan_to_num(0, 0, 0)).maximum(one_rounding(other, estimate.fmt))
    return replace(estimate, exact=exact, sigma=torch.where(is_nearer, largest.maximum(estimate.sigma), estimate.sigma))
