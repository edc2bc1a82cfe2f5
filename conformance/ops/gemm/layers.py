"""Judges one GEMM result: exactly for a probe, otherwise by the worst-case bound and the statistics."""

from collections.abc import Iterator

import numpy as np

from conformance.engine.comparison import Comparison
from conformance.engine.samples import Data, Operand
from conformance.ops.gemm.excuses import within
from conformance.ops.gemm.result import Result
from conformance.ops.gemm.statistics import SHARP_OUTPUTS, Statistic, relative_errors, statistic
from conformance.records import ErrorPoint, Tolerance
from conformance.reference.compiled import Array
from conformance.reference.rounding import spacing
from conformance.skus.schema import Override
from conformance.tensorcore.bounds import error_bound
from conformance.tensorcore.plans import round_output


def figure(values: Array) -> float:
    """The largest value, in a form that JSON can hold."""
    return float(f"{np.nan_to_num(values, nan=0, posinf=1e300).max(initial=0):.4g}")


def override_allowance(override: Override, exact: Array, derived: Array) -> Array:
    if override.factor:
        return override.factor * derived
    return np.asarray((override.atol or 0) + (override.rtol or 0) * np.abs(exact))


def with_override(tolerance: Tolerance, name: str, allowed: Array, shares: Array) -> Tolerance:
    figures = {"override": name, "overridden": figure(allowed), "override_used": figure(shares)}
    return tolerance.model_copy(update=figures)


def judge(result: Result) -> Iterator[Comparison]:
    """A probe stays exact under an override; everything else follows it."""
    out = result.gemm.out
    got, expected = Operand(result.codes, out), Operand.of(round_output(result.gemm.exact, out), out)
    if result.data.is_exact:
        note = "integer inputs whose result is exact under every allowed plan"
        yield Comparison("probes", ~within(result, 0.0), got, expected, note=note)
        return
    bounded = _bound_layer(result, got, expected)
    factor = result.override[1].factor if result.override else 1
    found = statistic(result, factor) if factor and not bounded.wrong.any() else None
    if result.data is Data.GIVEN and not found and not bounded.wrong.any() and _accepts_zeros(result, bounded):
        bounded.warning = "too few distinct outputs for the statistics, and the bound alone would accept zeros here"
    yield bounded
    if found:
        yield _statistics_layer(result, found, got, expected)


def _in_range(result: Result) -> Array:
    return np.asarray(np.isfinite(result.values) & (np.abs(result.gemm.exact) <= result.gemm.out.max))


def _bound_layer(result: Result, got: Operand, expected: Operand) -> Comparison:
    gemm, values, finite = result.gemm, result.values, _in_range(result)
    bound = error_bound(gemm, result.allowance)
    right = within(result, bound)
    error = np.where(finite, np.abs(values - gemm.exact), 0)
    allowed = np.where(finite, bound + spacing(np.abs(gemm.exact) + bound, gemm.out) / 2, 0)
    # Every result has the error of the final cast, so the share used leaves that out.
    used = figure(np.maximum(error - spacing(values, gemm.out) / 2, 0) / bound)
    # Directed samples span the format's range, so only the others give a meaningful absolute figure.
    shown = finite & (result.data is not Data.DIRECTED)
    tolerance = Tolerance(rule=result.allowance.describe(), used=used, derived=figure(allowed[shown]))
    point = _error_point(result, allowed)
    if result.override:
        name, override = result.override
        allowed = override_allowance(override, gemm.exact, allowed)
        right = np.where(finite, error <= allowed, right)
        tolerance = with_override(tolerance, name, allowed[shown], error / allowed)
    return Comparison("bound", ~right, got, expected, allowed=allowed, tolerance=tolerance, point=point)


def _error_point(result: Result, allowed: Array) -> ErrorPoint | None:
    gemm = result.gemm
    if not result.data.is_random or result.codes.size < SHARP_OUTPUTS:
        return None
    shares = relative_errors(gemm, result.values)
    rms, largest, bound = figure(np.sqrt(np.mean(shares**2))), figure(np.abs(shares)), figure(allowed / gemm.magnitude)
    return ErrorPoint(inputs=result.data.value, k=gemm.k, rms=rms, max=largest, bound=bound)


def _accepts_zeros(result: Result, bounded: Comparison) -> bool:
    exact, finite = result.gemm.exact, _in_range(result)
    return bool(np.any(exact[finite]) and (np.abs(exact) <= bounded.allowed)[finite].all())


def _statistics_layer(result: Result, found: Statistic, got: Operand, expected: Operand) -> Comparison:
    """A statistic has no place, so the output with the largest error stands for it."""
    worst = np.zeros(result.codes.shape, bool)
    worst.flat[np.abs(relative_errors(result.gemm, result.values)).argmax()] = found.used > 1
    share = Tolerance(rule=result.allowance.describe(), used=0 if result.override else figure(np.array(found.used)))
    return Comparison("statistics", worst, got, expected, note=str(found), counted=False, tolerance=share)
