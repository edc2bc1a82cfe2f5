"""A comparison that could not have failed is no pass."""

from collections.abc import Callable
from dataclasses import replace

from conformance.engine.comparison import Comparison
from conformance.reference.compiled import Array

NOTHING_FINITE = (
    "proves nothing, because no expected value is finite. Look for Inf or NaN in the inputs, or for a mask that hides "
    "everything. To accept it, pass allow_zeros=True."
)


def failed_if_zeros_pass(
    comparison: Comparison, zeros_pass: Callable[[], bool], nonzero: Callable[[], Array], subject: str, remedy: str
) -> Comparison:
    """Turns a comparison that holds into a failure of the `nonzero` outputs, if all zeros would have passed too."""
    if comparison.has_misses or not zeros_pass():
        return comparison
    problem = (
        f"{subject} cannot be told from zeros: the rounding error that is allowed is as large as the result itself. "
        f"Use inputs that cancel less, or {remedy}. To accept it, pass allow_zeros=True."
    )
    return replace(comparison, wrong=nonzero(), problem=problem)
