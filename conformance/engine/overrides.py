"""Applies a registry's override to the error that a check would otherwise allow."""

import numpy as np

from conformance.core.records import Tolerance
from conformance.reference.compiled import Array
from conformance.skus.schema import Override

NamedOverride = tuple[str, Override] | None


def figure(values: Array | float) -> float:
    """The largest value, in a form that JSON can hold."""
    return float(f"{np.nan_to_num(np.asarray(values), nan=0, posinf=1e300).max(initial=0):.4g}")


def overridden_pair(override: Override, atol: float, rtol: float) -> tuple[float, float]:
    """An override multiplies a test's own pair, or replaces it."""
    if override.factor:
        return override.factor * atol, override.factor * rtol
    return override.atol or 0, override.rtol or 0


def overridden(
    named: tuple[str, Override], tolerance: Tolerance, errors: Array, exact: Array, derived: Array, shown: Array
) -> tuple[Array, Tolerance]:
    """The error that each output may have in place of `derived`, and the tolerance with the override's figures.

    `shown` marks the outputs whose allowed error is worth reporting.
    """
    name, override = named
    if override.factor:
        allowed = override.factor * derived
    else:
        allowed = (override.atol or 0) + (override.rtol or 0) * np.abs(exact)
    figures = {"override": name, "overridden": figure(allowed[shown]), "override_used": figure(errors / allowed)}
    return allowed, tolerance.model_copy(update=figures)
