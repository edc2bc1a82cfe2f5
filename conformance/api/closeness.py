"""`torch.testing.assert_close`, under the registry and on record."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from conformance.api.keywords import Amount, public
from conformance.arguments.tensors import why_unreadable
from conformance.core.errors import InputError
from conformance.core.records import CaseRecord, Failure, Swallowed, Tolerance
from conformance.engine.overrides import overridden_pair
from conformance.ops.shared.distance import differences, needed_pair
from conformance.ops.shared.zeros import NOTHING_FINITE
from conformance.skus import context

# (atol, rtol), as `torch.testing.assert_close` documents them. Other dtypes must be equal.
_DEFAULTS = {
    torch.float16: (1e-5, 1e-3),
    torch.bfloat16: (1e-5, 1.6e-2),
    torch.float32: (1e-5, 1.3e-6),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1e-5, 1.3e-6),
    torch.complex128: (1e-7, 1e-7),
}
_HUGE = 1e300  # JSON holds no Inf
Pair = tuple[float, float]


@public()
def assert_close(
    actual: Any,
    expected: Any,
    *,
    atol: Amount | None = None,
    rtol: Amount | None = None,
    allow_zeros: bool = False,
    **options: Any,
) -> None:
    """Like `torch.testing.assert_close`, but it applies the registry's override and records the error in the report.

    Args:
        actual: The result: a tensor, or a collection of them.
        expected: The reference.
        atol: The absolute tolerance. An override for this test and GPU replaces the pair, or multiplies it.
        rtol: The relative tolerance.
        allow_zeros: Accepts a tolerance so wide that zeros would pass too, and tensors with no finite value.
        options: Further keywords of `torch.testing.assert_close`.
    """
    __tracebackhide__ = True
    if (atol is None) != (rtol is None):
        raise InputError("give both atol and rtol, or neither")
    leaves = _leaves(actual, expected)
    own = (atol or 0.0, rtol or 0.0)
    if atol is None:
        defaults = [_DEFAULTS.get(each.dtype, (0.0, 0.0)) for pair in leaves for each in pair] or [(0.0, 0.0)]
        own = max(each[0] for each in defaults), max(each[1] for each in defaults)
    now = context.current()
    if leaves and (leaves[0][0].is_cuda or now.is_emulated):
        now = now.on(str(leaves[0][0].device))
    pair, tolerance = (
        own,
        Tolerance(rule=f"atol {own[0]:g}, rtol {own[1]:g}", used=_share(leaves, own), derived=min(own[0], _HUGE)),
    )
    share = tolerance.used
    if now.claims.override:
        tolerance.override, override = now.claims.override
        pair = overridden_pair(override, *own)
        atol, rtol = pair
        tolerance.overridden, tolerance.override_used = pair[0], (share := _share(leaves, pair))
    tolerance.needed = needed_pair(leaves)
    checked = sum(pair[0].numel() for pair in leaves)
    record = CaseRecord(id="", outcome="passed", checked=checked, layers=("close",), tolerance=tolerance)
    now.records.append(record)
    try:
        torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, **options)
        if not allow_zeros:
            _require_telling(leaves, pair)
    except AssertionError as error:
        advice = ""
        if tolerance.needed and share > 1:
            advice = " If the result is right, use assert_matches, or a wider tolerance."
            advice += " It would pass with atol={:g}, rtol={:g}.".format(*tolerance.needed)
        headline, _, details = str(error).partition("\n")
        record.outcome, record.failure = (
            "failed",
            Failure(diagnosis=headline + advice, details=details.strip(), regions=["everywhere"]),
        )
        now.failures.append(Swallowed(diagnosis=headline, raised=True))
        raise AssertionError(f"{error}\n{advice.strip()}".strip()) from None


def _require_telling(leaves: list[tuple[torch.Tensor, torch.Tensor]], pair: Pair) -> None:
    """Raises AssertionError if zeros would pass in place of a tensor that should not be zero, or nothing is finite."""
    filled = [expected for _, expected in leaves if expected.numel()]
    if filled and not any(_is_finite(expected).any() for expected in filled):
        raise AssertionError(f"This comparison {NOTHING_FINITE}")
    for _, expected in leaves:
        zeros = torch.zeros((), device=expected.device).expand(expected.shape)
        if 0 < _share([(zeros, expected)], pair) <= 1:
            raise AssertionError(
                f"This comparison would also pass zeros: no expected value is beyond atol={pair[0]:g}, "
                f"rtol={pair[1]:g}. Give a smaller tolerance, or pass allow_zeros=True to accept that."
            )


def _is_finite(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.float() if tensor.element_size() == 1 else tensor).isfinite()


def _leaves(actual: Any, expected: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The pairs of plain tensors that can be measured. Whatever else is wrong with them, torch will say."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return [pair for key in actual if key in expected for pair in _leaves(actual[key], expected[key])]
    pairs = []
    for left, right in zip(tree_leaves(actual), tree_leaves(expected), strict=False):
        if all(isinstance(each, torch.Tensor | float | int) or hasattr(each, "__array__") for each in (left, right)):
            left, right = (
                torch.as_tensor(each, dtype=torch.float64 if isinstance(each, float) else None)
                for each in (left, right)
            )
            if left.shape == right.shape and not why_unreadable(left) and not why_unreadable(right):
                pairs.append((left.detach(), right.detach()))
    return pairs


def _share(leaves: list[tuple[torch.Tensor, torch.Tensor]], pair: Pair) -> float:
    share = 0.0
    for actual, expected in leaves:
        for error, size in differences(actual, expected):
            shares = (error / (pair[0] + pair[1] * size)).masked_fill_(error == 0, 0)
            share = max(share, float(shares.nan_to_num(_HUGE, _HUGE).max()))
    return min(share, _HUGE)
