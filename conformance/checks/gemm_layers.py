"""Judges one GEMM result: exactly for a probe, otherwise by the worst-case bound and the statistics."""

from collections.abc import Callable, Iterator

import numpy as np

from conformance.cases.samples import Operand
from conformance.checks.base import Comparison, Regions
from conformance.checks.statistics import SHARP_OUTPUTS, relative_errors, statistic
from conformance.formats import Format
from conformance.records import ErrorPoint, Tolerance
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import encode, rounded, spacing
from conformance.skus.schema import Override
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.bounds import error_bound, may_overflow
from conformance.tensorcore.plans import round_output

NamedOverride = tuple[str, Override] | None
FinalCast = Callable[[Array, Format], Array]


def figure(values: Array) -> float:
    """The largest value, in a form that JSON can hold."""
    return float(f"{np.nan_to_num(values, nan=0, posinf=1e300).max(initial=0):.4g}")


def within(gemm: Gemm, allowance: Allowance, got: Array, bound: Array | float, cast: FinalCast = round_output) -> Array:
    """Whether each output is the final cast of some value within `bound` of the exact one."""
    exact, out = gemm.exact, gemm.out
    low, high = exact - bound, exact + bound
    right = ((cast(low, out) <= got) & (got <= cast(high, out))) | (np.isnan(exact) & np.isnan(got))
    if right.all():
        return np.asarray(right)
    if out.bits == 8:
        # cuBLASLt saturates an fp8 output and the CPU may not. Either is a policy.
        for edge in (rounded(low, out), rounded(high, out)):
            right |= ~np.isfinite(edge) & ((got == edge) | np.isnan(got) & np.isnan(edge))
    if gemm.alpha == 0:
        right |= np.isnan(exact) & ~np.isnan(gemm.scaled_addend)  # BLAS may skip the product
    if gemm.scale_a is not None and gemm.scale_b is not None:
        # An infinite scale gives Inf if it is applied last and NaN if it meets a zero first.
        infinite = np.isinf(gemm.scale_a).any(axis=1, keepdims=True) | np.isinf(gemm.scale_b).any(axis=0)
        right |= infinite & ~(np.abs(got) < out.max)
    if np.any(bound) and (overflowed := ~right & ~np.isfinite(got) & np.isfinite(exact)).any():
        right |= overflowed & may_overflow(gemm, allowance)
    return np.asarray(right)


def override_allowance(override: Override, exact: Array, derived: Array) -> Array:
    if override.factor:
        return override.factor * derived
    return np.asarray((override.atol or 0) + (override.rtol or 0) * np.abs(exact))


def judge_gemm(
    gemm: Gemm,
    allowance: Allowance,
    output: Array,
    kind: str,
    override: NamedOverride = None,
    regions: Regions | None = None,
    prefix: str = "",
) -> Iterator[Comparison]:
    """`output` holds codes. A probe stays exact under an override; everything else follows it."""
    got, regions = Operand(output, gemm.out), regions or {}
    values, exact = got.values, gemm.exact
    expected = Operand(encode(round_output(exact, gemm.out), gemm.out), gemm.out)
    if kind == "probe":
        note = "integer inputs whose result is exact under every allowed plan"
        yield Comparison(
            f"{prefix}probes", ~within(gemm, allowance, values, 0.0), got, expected, regions=regions, note=note
        )
        return

    bound = error_bound(gemm, allowance)
    right, finite = (within(gemm, allowance, values, bound), np.isfinite(values) & (np.abs(exact) <= gemm.out.max))
    error = np.where(finite, np.abs(values - exact), 0)
    allowed = np.where(finite, bound + spacing(np.abs(exact) + bound, gemm.out) / 2, 0)
    # Every result has the error of the final cast, so the share used leaves that out.
    used = figure(np.maximum(error - spacing(values, gemm.out) / 2, 0) / bound)
    # Directed samples span the format's range, so only random ones give a meaningful absolute figure.
    shown = finite & (kind != "directed")
    tolerance = Tolerance(rule=allowance.describe(), used=used, derived=figure(allowed[shown]))
    point = None
    if kind in ("normal", "uniform") and output.size >= SHARP_OUTPUTS:
        shares = relative_errors(gemm, values)
        rms, bounds = np.sqrt(np.mean(shares**2)), allowed / gemm.magnitude
        point = ErrorPoint(
            inputs=prefix + kind, k=gemm.k, rms=figure(rms), max=figure(np.abs(shares)), bound=figure(bounds)
        )
    if override:
        allowed = override_allowance(override[1], exact, allowed)
        right = np.where(finite, error <= allowed, right)
        tolerance = with_override(tolerance, override[0], allowed[shown], error / allowed)
    bounded = Comparison(
        f"{prefix}bound", ~right, got, expected, regions=regions, allowed=allowed, tolerance=tolerance, point=point
    )

    factor = override[1].factor if override else 1
    found = statistic(gemm, allowance, values, kind, factor) if factor and right.all() else None
    if (
        kind == "given"
        and not found
        and right.all()
        and np.any(exact[finite])
        and (np.abs(exact) <= allowed)[finite].all()
    ):
        bounded.warning = "too few distinct outputs for the statistics, and the bound alone would accept zeros here"
    yield bounded
    if found:
        worst = np.zeros(output.shape, bool)
        worst.flat[np.abs(relative_errors(gemm, values)).argmax()] = found.used > 1
        share = Tolerance(rule=tolerance.rule, used=0 if override else figure(np.array(found.used)))
        yield Comparison(
            f"{prefix}statistics",
            worst,
            got,
            expected,
            regions=regions,
            note=str(found),
            counted=False,
            tolerance=share,
        )


def with_override(tolerance: Tolerance, name: str, allowed: Array, shares: Array) -> Tolerance:
    figures = {"override": name, "overridden": figure(allowed), "override_used": figure(shares)}
    return tolerance.model_copy(update=figures)
