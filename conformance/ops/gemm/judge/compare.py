"""Judges one GEMM result: exactly for a probe, otherwise by the envelope and the statistics."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from conformance.core.records import ErrorPoint, Tolerance
from conformance.engine.comparison import Comparison
from conformance.engine.overrides import figure, overridden
from conformance.engine.samples import Data, Operand
from conformance.ops.gemm.judge.envelope import Envelope
from conformance.ops.gemm.judge.excuses import with_excuses, within
from conformance.ops.gemm.judge.result import Result
from conformance.ops.gemm.judge.statistics import SHARP_OUTPUTS, Statistic, relative_errors, statistic
from conformance.ops.gemm.judge.systematic import SystematicError, systematic_error
from conformance.ops.shared import zeros
from conformance.reference.compiled import Array
from conformance.reference.rounding import spacing
from conformance.tensorcore.bounds import error_bound, flushing_error
from conformance.tensorcore.plans import round_output

# Zeros would widen the envelope through further plans, but not by this factor.
_CLEAR_OF_ZERO = 8


@lru_cache(maxsize=1)
def envelope_of(result: Result) -> Envelope:
    """The last is kept, since a part of a large result is asked for its envelope again."""
    allowance = result.allowance
    if result.data is Data.ROUNDED_ONCE:
        allowance = replace(allowance, output_partials=False)
    envelope = Envelope(result.gemm, allowance, max(result.outputs_in_all, result.codes.size))
    return envelope.fitted(result.excess, lambda allowed: ~within(result, allowed))


def judge(result: Result) -> Iterator[Comparison]:
    """A probe stays exact under an override; everything else follows it."""
    out = result.gemm.out
    got, expected = Operand(result.codes, out), Operand.of(round_output(result.gemm.exact, out), out)
    if result.data.is_exact:
        right, warning = with_excuses(result, 0.0)
        note = "these inputs have an exact result, in whatever order they are summed"
        yield Comparison("probes", ~right, got, expected, note=note, warning=warning)
        return
    bounded = _bound_layer(result, got, expected)
    yield bounded
    factor = result.override[1].factor if result.override else 1
    if not factor or bounded.wrong.any():
        return
    found: Statistic | SystematicError | None = statistic(result, factor)
    if found is None or found.used <= 1:
        found = systematic_error(result, factor) or found
    if found:
        yield _statistics_layer(result, found, got, expected)


def _bound_layer(result: Result, got: Operand, expected: Operand) -> Comparison:
    gemm, finite, envelope = result.gemm, result.in_range, envelope_of(result)
    before_cast = envelope.allowed
    right, warning = with_excuses(result, before_cast)
    allowed = _after_cast(result, before_cast)
    # Directed samples span the format's range, so only the others give a meaningful absolute figure.
    shown = finite & result.data.is_ordinary
    # Every result has the error of the final cast, so the share used leaves that out.
    used = figure(np.where(finite, result.excess, 0) / before_cast)
    tolerance = Tolerance(rule=result.allowance.describe(), used=used, derived=figure(allowed[shown]))
    point = _error_point(result, envelope)
    accumulation = _accumulation(result) if right.all() else ""
    if result.override:
        error = np.where(finite, np.abs(result.values - gemm.exact), 0)
        allowed, tolerance = overridden(result.override, tolerance, error, gemm.exact, allowed, shown)
        right = np.where(finite, error <= allowed, right)
    figures: dict[str, Any] = {"tolerance": tolerance, "point": point, "accumulation": accumulation}
    return Comparison("bound", ~right, got, expected, allowed=allowed, warning=warning, **figures)


def _after_cast(result: Result, before_cast: Array) -> Array:
    last_place = spacing(np.abs(result.gemm.exact) + before_cast, result.gemm.out)
    return np.where(result.in_range, before_cast + last_place / 2, 0)


def _accumulation(result: Result) -> str:
    """The most precise kind of accumulation that explains a right result. Only ordinary data tells them apart."""
    if not result.data.is_ordinary:
        return ""
    *tighter, (loosest, _) = result.allowance.ladder().items()
    for name, allowance in tighter:
        strict = replace(result, allowance=allowance)
        if (
            within(strict, error_bound(result.gemm, allowance)).all()
            and within(strict, envelope_of(strict).allowed).all()
        ):
            return name
    return loosest


def _error_point(result: Result, envelope: Envelope) -> ErrorPoint | None:
    gemm = result.gemm
    if not result.data.is_random or result.codes.size < SHARP_OUTPUTS:
        return None
    shares, allowed = relative_errors(gemm, result.values), _after_cast(result, envelope.bound)
    rms, largest, bound = figure(np.sqrt(np.mean(shares**2))), figure(np.abs(shares)), figure(allowed / gemm.magnitude)
    return ErrorPoint(inputs=result.data.value, k=gemm.k, rms=rms, max=largest, bound=bound)


def failed_if_zeros_pass(result: Result, comparison: Comparison, zeros_pass: Callable[[], bool]) -> Comparison:
    """The test against zeros. It is skipped where zeros are right, or are plainly outside the bound."""
    finite, exact, allowed = result.in_range, result.gemm.exact, comparison.allowed
    if allowed is None or not comparison.counted or comparison.wrong.any():
        return comparison
    nonzero = finite & (round_output(exact, result.gemm.out) != 0)
    if result.allowance.flushes:
        nonzero &= np.abs(exact) > flushing_error(result.gemm)  # zero is a right answer there
    if not nonzero.any() or (np.abs(exact) > _CLEAR_OF_ZERO * allowed)[finite].any():
        return comparison
    return zeros.failed_if_zeros_pass(comparison, zeros_pass, lambda: nonzero, "This result", "fewer precision flags")


def _statistics_layer(
    result: Result, found: Statistic | SystematicError, got: Operand, expected: Operand
) -> Comparison:
    """A statistic has no place, so the output with the largest error stands for it."""
    worst = np.zeros(result.codes.shape, bool)
    worst.flat[np.abs(relative_errors(result.gemm, result.values)).argmax()] = found.used > 1
    share = Tolerance(rule=result.allowance.describe(), used=0 if result.override else figure(np.array(found.used)))
    return Comparison("statistics", worst, got, expected, note=str(found), counted=False, tolerance=share)
