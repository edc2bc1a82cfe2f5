"""Runs a reference as often as a verdict needs, and makes estimates from the runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from conformance.core.errors import InputError
from conformance.core.formats import FP32, FP64, Format
from conformance.ops.derived.judge.estimate import (
    LONG,
    SMALLEST_ERROR,
    Estimate,
    gain_of,
    groups_of,
    is_code,
    one_rounding,
    part_size,
    rms,
)
from conformance.ops.derived.judge.outcomes import MILD, Outcomes
from conformance.ops.derived.noise.precision import KernelPrecision
from conformance.ops.derived.noise.rounding import Noise, empty_as, rounding_error
from conformance.ops.derived.noise.run import Output, Reference
from conformance.ops.derived.noise.variations import First, Free, Noisy, OtherJunk, OtherProducts, Variation
from conformance.ops.derived.rules import Rule
from conformance.ops.derived.tracing.wide import is_within, rounded_to

# The first runs give each output's error. The others add to that, and show how large the statistics get by chance.
_FIRST_RUNS, _RUNS = 8, 16
# A result that cancels to nearly zero can have any gain. A larger one than this would overflow when squared.
_LARGEST_GAIN = 1e150
# In an exact run, constants that are written to seven digits give a result this gain.
_GAIN_OF_CONSTANTS = 1e-6
_ORDER_OF_ATOMICS = 2.0**-40
# With `reordered`, an output has the error of this many roundings of its row's typical value.
_ROUNDINGS_IF_REORDERED = 2
# The wide runs give each of fewer tied scores than this a turn.
_CROWDED = 12


@dataclass(frozen=True)
class Stage:
    """How many noisy, wide and mild runs an estimate rests on. A result that uses at most `enough` needs no more."""

    noisy: int
    wide: int = 0
    mild: int = 0
    enough: float = 0.9


# With no run, the only error is one rounding.
ROUNDED_ONCE = Stage(0)
_EARLY = (Stage(4, enough=0.7), Stage(_FIRST_RUNS))
SMOOTH = Stage(_RUNS, enough=1)
# A step that goes the other way in a third of the runs is missed by all of the last stage's once in 300 million.
_WITH_DECISIONS = (Stage(_FIRST_RUNS, 4, 2), Stage(_FIRST_RUNS, 8, 4), Stage(_RUNS, 16, 4))
_A_LOOK_FOR_STEEP_STEPS = Stage(_RUNS, 4)
_LAST = Stage(_RUNS, 24, 24, enough=1)


class _Totals:
    """Running sums over the noisy runs of one result, so that memory does not grow with their number."""

    def __init__(self, output: Output, fmt: Format | None, precision: KernelPrecision) -> None:
        self.exact, self.bytes_of = output.values.double().contiguous(), output.bytes_of
        self.fmt = fmt = output.fmt if output.bytes_of else fmt
        self.squares, self.runs = empty_as(self.exact).zero_(), 0
        self.spreads = [1.0] * len(groups_of(self.exact.shape))
        # Of the later runs: whether each kept its numbers wide, its gain and its offset.
        self.shared_errors: list[tuple[bool, float, float]] = []
        self.integers = output.values if output.values.dtype in LONG else None
        self.early: Estimate | None = None
        self.unwritten: torch.Tensor | None = None
        self.row_error = Rule.ROWS.limit * rounding_error(precision.finest) if output.after_sum else 0.0
        self.is_reordered, self.is_exact = precision.freedoms.reordered, precision.freedoms.is_exact
        if self.is_reordered:
            self.row_error = _ROUNDINGS_IF_REORDERED * rounding_error(precision.coarsest)
        # The outputs that are only moved, and that the result's type holds.
        self.moved: torch.Tensor | None = None
        if output.computed is not True and fmt and not fmt.narrow:
            is_computed = torch.as_tensor(output.computed, device=self.exact.device)
            self.moved = ~is_computed & (rounded_to(self.exact, fmt) == self.exact)

    def like_exact(self, output: Output) -> torch.Tensor:
        """A comparison that falls the other way can change how many values a reference selects."""
        return output.values.double() if output.values.shape == self.exact.shape else self.exact

    def add(self, output: Output, noise: Noise) -> None:
        if is_code(self.fmt):
            return
        assert self.fmt
        result = self.like_exact(output)
        if not (output.fmt and is_within(output.fmt, self.fmt)):
            result = noise.rounded(result, self.fmt)
        for total, noisy, exact in _in_parts(self.squares, result, self.exact):
            errors = (noisy - exact).nan_to_num_(0, 0, 0)
            total.addcmul_(errors, errors)
        self.runs += 1
        if self.early is not None:
            z, in_sigmas = self.early.errors_in_sigmas(result).nan_to_num_(0, 0, 0), self.early.in_sigmas
            self.spreads = list(map(max, self.spreads, (float(now.max()) for now in self.early.spreads_of(z))))
            gain, offset = (
                max(min(gain_of(z, way), _LARGEST_GAIN), -_LARGEST_GAIN) for way in (in_sigmas, in_sigmas.abs())
            )
            self.shared_errors.append((noise.keeps_numbers_wide, gain, offset))

    def estimate(self) -> Estimate:
        exact = self.exact
        if is_code(self.fmt):
            sigma = self._with_unwritten(torch.zeros_like(exact))
            return Estimate(exact, sigma, self.fmt, bounds=(exact, exact), integers=self.integers)
        sigma = torch.div(self.squares, max(self.runs, 1), out=empty_as(exact)).sqrt_()
        if self.row_error:
            typical = torch.linalg.vector_norm(exact.nan_to_num(0, 0, 0), dim=-1, keepdim=True) / exact.shape[-1] ** 0.5
            # A zero that no run moved comes from a mask.
            sigma = torch.where(
                (exact == 0) & (sigma <= SMALLEST_ERROR), sigma, sigma.maximum(self.row_error * typical)
            )
        if self.is_reordered:
            # Another algorithm moves errors between outputs, as a chunk does between its tokens.
            sigma.clamp_(min=rms(sigma))
        for part, values in _in_parts(sigma, exact):
            part.clamp_(min=one_rounding(values.nan_to_num(0, 0, 0), self.fmt))
        if self.moved is not None:
            sigma.masked_fill_(self.moved & (self.squares == 0), 0)
        if self.is_exact:
            # Only each output is judged. The constants of a right formula may have errors that all outputs share.
            sigma.clamp_(min=FP32.unit_roundoff * rms(exact.nan_to_num(0, 0, 0)))
            spreads = [Rule.PEAK.limit] * len(self.spreads)
            return Estimate(
                exact, self._with_unwritten(sigma), self.fmt, spreads, _GAIN_OF_CONSTANTS, _GAIN_OF_CONSTANTS
            )
        gain, offset = (_usual_size([(run[0], run[place]) for run in self.shared_errors]) for place in (1, 2))
        return Estimate(exact, self._with_unwritten(sigma), self.fmt, list(self.spreads), gain, offset)

    def _with_unwritten(self, sigma: torch.Tensor) -> torch.Tensor:
        return sigma if self.unwritten is None else sigma.masked_fill_(self.unwritten, math.inf)


def _in_parts(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(part_size(tensors[0])) for tensor in tensors), strict=True)


def _usual_size(errors: Sequence[tuple[bool, float]]) -> float:
    """Of an error that all outputs share. What a rounded number adds is no random draw, so it is allowed only twice."""
    groups = [[error for kind, error in errors if kind is which] for which in (False, True)]
    if not all(groups):
        return 0.0
    means = [sum(group) / len(group) for group in groups]
    squares = sum((error - mean) ** 2 for group, mean in zip(groups, means, strict=True) for error in group)
    return math.sqrt(squares / (len(errors) - 2)) + 2 * max(map(abs, means)) / Rule.GAIN.limit


class Estimator:
    """Runs a reference, and estimates some of its results. `formats` has the kernel's type for each, by its number."""

    def __init__(self, reference: Reference, formats: dict[int, Format | None]) -> None:
        self.reference = reference
        self.formats = formats
        self._noisy = self._wide = self._mild = 0
        self._smooth: dict[int, list[Estimate]] = {}
        self._latest: tuple[Stage, list[Estimate]] | None = None
        self._outcomes: list[Outcomes] = []
        outputs = self._run(First(reference.findings))
        self._totals = [_Totals(*pair, reference.precision) for pair in zip(outputs, formats.values(), strict=True)]
        self._are_all_codes = all(is_code(totals.fmt) for totals in self._totals)
        if reference.findings.allocates_empty:
            for totals, other in zip(self._totals, self.results_under(OtherJunk(reference.findings)), strict=True):
                # A few operations have no deterministic form, so their last bits may differ from run to run.
                slack = _ORDER_OF_ATOMICS * rms(totals.exact.nan_to_num(0, 0, 0)) * (not is_code(totals.fmt))
                totals.unwritten = ~torch.isclose(other, totals.exact, _ORDER_OF_ATOMICS, slack, equal_nan=True)

    @property
    def exact(self) -> list[torch.Tensor]:
        return [totals.exact for totals in self._totals]

    @property
    def has_noisy_runs(self) -> bool:
        return self._noisy > 0

    def _run(self, variation: Variation) -> list[Output]:
        outputs = self.reference.run(variation)
        return [outputs[number] for number in self.formats]

    def decoded(self, number: int, result: torch.Tensor) -> torch.Tensor:
        """A kernel's result, as fp8 if the reference's holds fp8 codes in bytes."""
        dtype = self._totals[list(self.formats).index(number)].bytes_of
        return result.view(dtype) if dtype and result.element_size() == 1 else result

    def results_under(self, variation: Variation) -> list[torch.Tensor]:
        return [totals.like_exact(output) for totals, output in zip(self._totals, self._run(variation), strict=True)]

    def stages(self) -> Iterator[Stage]:
        """Each costs more than the one before, and allows more."""
        yield from _EARLY
        if self.reference.findings.decisions:
            yield from (*_WITH_DECISIONS, _LAST)
            return
        if self.reference.precision.freedoms.is_exact:
            return  # no step is steep for errors this small, and no statistic is judged
        yield SMOOTH
        self.at(_A_LOOK_FOR_STEEP_STEPS)
        if self._has_other_outcomes:
            yield _LAST

    def final(self) -> list[Estimate]:
        return self.at(list(self.stages())[-1])

    def at(self, stage: Stage) -> list[Estimate]:
        """Runs are never taken back, so a stage that was skipped gives the estimates of the runs so far."""
        if not stage.wide:
            return self._after(stage.noisy)
        if self._latest is None or self._latest[0].wide < stage.wide:
            self._latest = stage, self._with_outcomes(stage)
        return self._latest[1]

    def _after(self, runs: int) -> list[Estimate]:
        if runs not in self._smooth:
            if runs == _RUNS:
                for totals, early in zip(self._totals, self._after(_FIRST_RUNS), strict=True):
                    totals.early = early
            for seed in range(self._noisy, 0 if self._are_all_codes else runs):
                noise = self.reference.precision.noise(seed)
                outputs = self._run(Noisy(self.reference.findings, noise))
                for totals in self._totals:
                    totals.add(outputs.pop(0), noise)
            self._noisy = max(runs, self._noisy)
            estimates = [totals.estimate() for totals in self._totals]
            self._smooth[runs] = self._with_truncation(estimates) if runs == _RUNS else estimates
        return self._smooth[runs]

    @cached_property
    def _truncations(self) -> list[torch.Tensor] | None:
        """What the SKU's adder takes off each result."""
        findings = self.reference.findings
        if not findings.adders.truncate:
            return None
        truncated = self.results_under(OtherProducts(findings, findings.adders.truncated))
        return [(values - exact).nan_to_num_(0, 0, 0) for values, exact in zip(truncated, self.exact, strict=True)]

    def _with_truncation(self, estimates: list[Estimate]) -> list[Estimate]:
        if self._truncations is None:
            return estimates
        return [replace(each, truncation=cut) for each, cut in zip(estimates, self._truncations, strict=True)]

    @property
    def _has_other_outcomes(self) -> bool:
        return any(outcomes.has_changed for outcomes in self._outcomes)

    def _with_outcomes(self, stage: Stage) -> list[Estimate]:
        smooth = self._with_truncation(self._after(stage.noisy))
        self._outcomes = self._outcomes or list(map(Outcomes, smooth))
        for seed in range(self._wide, stage.wide):
            self._run_freely(seed, Rule.OUTCOMES.limit)
        self._wide = stage.wide
        if self._has_other_outcomes:
            for seed in range(self._mild, stage.mild):
                self._run_freely(_LAST.wide + seed, MILD)
            self._mild = stage.mild
        estimates, has_choices = [], bool(self.reference.findings.choices)
        for outcomes, estimate in zip(self._outcomes, smooth, strict=True):
            is_open = stage is _LAST and outcomes.has_outcomes_never_seen and self._has_a_crowded_tie
            estimates.append(outcomes.widened(estimate, has_choices, is_open))
        return estimates

    @cached_property
    def _has_a_crowded_tie(self) -> bool:
        """Whether so many scores compete for the last place of some choice that the runs cannot try them all."""
        for number, decision in enumerate(self.reference.findings.choices):
            assert decision.choice
            merits, slack = self.merits(number)
            last = merits.gather(1, decision.choice.as_rows(decision.outcome).long()).amin(1, keepdim=True)
            if ((merits - last).abs() <= slack).sum(1).max() >= _CROWDED:
                return True
        return False

    def _run_freely(self, seed: int, scale: float) -> None:
        findings = self.reference.findings
        variation = Free(findings, self.reference.precision.noise(seed, scale))
        if scale != MILD:
            # Only the even runs keep computed values equal, so they get the first and the last, which kernels pick.
            variation.turn = _LAST.wide // 4 + seed // 2 if seed % 2 else (seed // 4 if seed % 4 == 0 else ~(seed // 4))
        try:
            free = self.results_under(variation)
            is_replayed = variation.took_another_way and not self._are_all_codes
            replayed = self.results_under(Variation(findings, variation.taken)) if is_replayed else self.exact
        except InputError:  # errors this large may take an index out of its range
            free = replayed = self.exact
        if variation.truncates and self._truncations:
            free = [values - cut for values, cut in zip(free, self._truncations, strict=True)]
        for outcomes, *results in zip(self._outcomes, free, replayed, strict=True):
            outcomes.add(results[0], results[1], scale)

    @cached_property
    def _scores(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each choice, its exact scores and their root mean square errors."""

        def scores_under(variation: Variation) -> list[torch.Tensor]:
            variation.scores = []
            self.reference.run(variation)
            return variation.scores

        findings, precision = self.reference.findings, self.reference.precision
        exact = scores_under(Variation(findings))
        squares = [torch.zeros_like(scores) for scores in exact]
        for seed in range(_FIRST_RUNS):
            for total, noisy, right in zip(
                squares, scores_under(Noisy(findings, precision.noise(seed))), exact, strict=False
            ):
                if noisy.shape == right.shape:
                    total += (noisy - right).nan_to_num_(0, 0, 0).square_()
        return [(scores, total.div_(_FIRST_RUNS).sqrt_()) for scores, total in zip(exact, squares, strict=True)]

    def merits(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Of a choice, with how far a right kernel's may be from them. That is never 0, so that it can break a tie."""
        choice, (scores, errors) = self.reference.findings.choices[number].choice, self._scores[number]
        assert choice
        least = one_rounding(scores.nan_to_num(0, 0, 0), FP64)
        return choice.merits(scores), Rule.CHOICES.limit * choice.as_rows(errors.maximum(least))
