"""When an output is right: it rounds a value near the exact one, or a named rule excuses it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformance.core.formats import Format
from conformance.ops.gemm.judge.result import Result
from conformance.reference.compiled import Array
from conformance.reference.rounding import rounded
from conformance.tensorcore.plans import round_output

FinalCast = Callable[[Array, Format], Array]


@dataclass(frozen=True)
class Excuse:
    """`covers` takes the result, the error allowed before the final cast, and the outputs that are still wrong."""

    name: str
    reason: str
    covers: Callable[[Result, Array | float, Array], Array | bool]


def _unsaturated(result: Result, allowed: Array | float, wrong: Array) -> Array | bool:
    gemm, got = result.gemm, result.values
    if not gemm.out.narrow or result.allowance.saturates:
        return False
    edges = rounded(gemm.exact - allowed, gemm.out), rounded(gemm.exact + allowed, gemm.out)
    return np.asarray(
        np.logical_or(*((np.isinf(edge) & (got == edge)) | (np.isnan(edge) & np.isnan(got)) for edge in edges))
    )


def _skipped_product(result: Result, allowed: Array | float, wrong: Array) -> Array | bool:
    gemm = result.gemm
    if gemm.alpha != 0:
        return False
    addend = gemm.scale_result * gemm.scaled_addend
    # beta, and then its product with the addend, are rounded to float32.
    slack = np.where(np.isfinite(addend), 2.0**-22 * np.abs(addend), 0)
    return np.asarray(~np.isfinite(gemm.product) & _rounds_near(addend, slack, result.values, gemm.out))


def _infinite_scale(result: Result, allowed: Array | float, wrong: Array) -> Array | bool:
    gemm = result.gemm
    if gemm.scale_a is None or gemm.scale_b is None:
        return False
    infinite = np.isinf(gemm.scale_a).any(axis=1, keepdims=True) | np.isinf(gemm.scale_b).any(axis=0)
    saturated = gemm.out.narrow & (np.abs(result.values) == gemm.out.max)
    return np.asarray(infinite & (saturated | ~np.isfinite(result.values)))


def _partial_overflow(result: Result, allowed: Array | float, wrong: Array) -> Array | bool:
    overflowed = wrong & ~np.isfinite(result.values) & np.isfinite(result.gemm.exact)
    if result.data.is_exact or not overflowed.any():
        return False
    up, down = result.may_overflow
    return np.asarray(overflowed & (up | (result.values < 0)) & (down | (result.values > 0)))


EXCUSES = (
    Excuse("unsaturated-fp8", "cuBLASLt saturates an fp8 output, but a CPU may let it overflow", _unsaturated),
    Excuse("skipped-product", "with alpha = 0, BLAS may skip a product that holds Inf or NaN", _skipped_product),
    Excuse(
        "infinite-scale", "an infinite scale gives Inf if applied last, and NaN if it meets a zero", _infinite_scale
    ),
    Excuse("partial-overflow", "a partial sum can overflow the type that holds it", _partial_overflow),
)


def _rounds_near(
    exact: Array, allowed: Array | float, got: Array, out: Format, cast: FinalCast = round_output
) -> Array:
    return np.asarray((cast(exact - allowed, out) <= got) & (got <= cast(exact + allowed, out)))


def within(result: Result, allowed: Array | float, cast: FinalCast = round_output) -> Array:
    """Whether each output is the final cast of some value within `allowed` of the exact one, or is excused."""
    return with_excuses(result, allowed, cast)[0]


def with_excuses(result: Result, allowed: Array | float, cast: FinalCast = round_output) -> tuple[Array, str]:
    """As `within`, and a warning that names each excuse that it took."""
    exact, got = result.gemm.exact, result.values
    right = _rounds_near(exact, allowed, got, result.gemm.out, cast) | (np.isnan(exact) & np.isnan(got))
    taken = []
    for excuse in EXCUSES:
        if not right.all() and (covered := excuse.covers(result, allowed, ~right) & ~right).any():
            right |= covered
            taken.append(f"some outputs pass only by the rule {excuse.name}: {excuse.reason}")
    return np.asarray(right), "; ".join(taken)
