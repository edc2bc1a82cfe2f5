"""Finds an error that follows the result, the addend or one term, where 16-bit partial sums would hide it.

Such partial sums make each output noisy, but their noise does not correlate with any of those. So the error is
regressed on each, and a slope counts only if it is large, far beyond chance, and beyond what the model's plans give.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.core.formats import Format
from conformance.ops.gemm.judge.result import Result
from conformance.ops.gemm.judge.statistics import suspects
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm, crossing
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import Plan, compute

# In unit roundoffs. Right results on unstructured data stay under 0.1, and truncation gives about 0.7.
GAIN_LIMIT = 0.3
# The share of a term or of the addend that may be missing, or be there in excess.
WEIGHT_LIMIT = 0.25
# A slope must be this many standard errors from zero, which thousands of terms do not reach by chance.
DEVIATIONS = 7.0
# In unit roundoffs of the output's size. A running sum in the output type may absorb a smaller term altogether.
SMALLEST_TERM = 1.25
# Structured data gives every plan some slope. Another plan may give this many times the largest in the model.
MODEL_MARGIN = 2.0
# Fewer outputs than this say little about their own standard error.
FEWEST_OUTPUTS = 128


@dataclass(frozen=True)
class SystematicError:
    """What the error follows, in words. `used` is its size as a share of the limit."""

    description: str
    used: float

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True)
class _Regression:
    """Regresses errors on the result, on the addend and on each term, in that order."""

    gemm: Gemm
    weights: Array

    @cached_property
    def _operands(self) -> tuple[Array, Array]:
        gemm = self.gemm
        a, b = (np.nan_to_num(each, posinf=0, neginf=0) for each in gemm.with_scales(gemm.a, gemm.b))
        return a * gemm.alpha * gemm.scale_result, b

    def _sums(self, factors: Array, power: int) -> Array:
        """For each regressor, the sum over the outputs of its power times `factors`."""
        gemm, (a, b) = self.gemm, self._operands
        whole = np.where(self.weights > 0, [gemm.exact, gemm.scale_result * gemm.scaled_addend], 0)
        terms = (factors @ (b**power).T * a**power).sum(axis=0)
        return np.concatenate([(whole**power * factors).sum(axis=(1, 2)), terms])

    @cached_property
    def energy(self) -> Array:
        return self._sums(self.weights, 2)

    def errors(self, values: Array) -> Array:
        errors = values - self.gemm.exact
        return np.where(np.isfinite(errors) & (self.weights > 0), errors, 0)

    def slopes(self, values: Array) -> Array:
        return np.nan_to_num(self._sums(self.weights * self.errors(values), 1) / self.energy)

    def standard_errors(self, values: Array) -> Array:
        return np.nan_to_num(np.sqrt(self._sums((self.weights * self.errors(values)) ** 2, 2)) / self.energy)


def systematic_error(result: Result, factor: float = 1) -> SystematicError | None:
    """The error that the result has beyond any allowed plan, if there is one. `factor` is that of an override."""
    allowance = result.allowance
    if not allowance.output_partials or allowance.fp16_accumulation or not result.data.is_ordinary:
        return None
    rows, cols = suspects(result.gemm, result.values)
    gemm, got = result.gemm.select(rows, cols), crossing(result.values, rows, cols)
    # Below the normal range the last rounding is no longer a share of the output.
    usable = np.isfinite(got) & (np.abs(gemm.exact) <= gemm.out.max) & (gemm.size >= gemm.out.min_normal)
    if usable.sum() < FEWEST_OUTPUTS:
        return None
    regression = _Regression(gemm, np.where(usable, 1 / gemm.size**2, 0))
    slopes = regression.slopes(got)
    limits = factor * np.maximum(_least_limits(regression, gemm.out), DEVIATIONS * regression.standard_errors(got))
    allowed, plans = limits, _plans(allowance, gemm.k)
    while (np.abs(slopes) > allowed).any():
        plan = next(plans, None)
        if plan is None:
            worst = int((np.abs(slopes) / allowed).argmax())
            return SystematicError(_described(worst, slopes[worst]), abs(slopes[worst]) / allowed[worst])
        allowed = np.maximum(allowed, limits + MODEL_MARGIN * np.abs(regression.slopes(compute(gemm, plan))))
    return None


def _least_limits(regression: _Regression, out: Format) -> Array:
    sizes = np.sqrt(regression.energy / np.count_nonzero(regression.weights))
    limits = np.where(sizes >= SMALLEST_TERM * out.unit_roundoff, WEIGHT_LIMIT, np.inf)
    limits[0] = GAIN_LIMIT * out.unit_roundoff
    return limits


def _plans(allowance: Allowance, k: int) -> Iterator[Plan]:
    yield replace(allowance.native_plan, rounds_product=True)
    yield from dict.fromkeys([*allowance.stand_ins(k), *allowance.worst_plans(k)])


def _described(regressor: int, slope: float) -> str:
    if regressor == 0:
        return f"on average the result is {abs(slope):.2%} too {'large' if slope > 0 else 'small'}"
    what = "the addend" if regressor == 1 else f"term {regressor - 2:,} of K"
    return f"on average {what} counts {1 + slope:.1f} times, not once"
