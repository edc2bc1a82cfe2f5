"""The Hypothesis strategies behind the checks, for your own properties.

Each draws a small recipe and expands it, so a failure shrinks. Tensors are made on `device`, by default the CPU.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from hypothesis import strategies as st
from typing_extensions import Unpack

from conformance.api.casts import cast_check
from conformance.api.gemm import Scalings, plain_spec, scaled_spec
from conformance.api.keywords import Device, DType, accepts_of, public
from conformance.api.quantize import mx_check
from conformance.engine.call import Arguments
from conformance.engine.check import Check
from conformance.engine.comparison import Terms
from conformance.ops.gemm.check import GemmCheck

__all__ = ["addmm_inputs", "cast_inputs", "mx_inputs", "scaled_mm_inputs"]

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Limits(TypedDict, total=False):
    """Every strategy also takes these.

    multiple_of: As for a check.
    contiguous_only: As for a check.
    finite_only: As for a check.
    device: Where to put the tensors. The default is the CPU.
    """

    multiple_of: int | Sequence[int]
    contiguous_only: bool
    finite_only: bool
    device: Device


def _options(limits: Limits) -> dict[str, Any]:
    """A property cannot refuse an input, so blocks are whole."""
    return {**limits, "ragged": False, "sku": "cpu"}


def _calls(check: Check, limits: Limits) -> st.SearchStrategy[Call]:
    samples, device = check.inputs.generated(), str(limits.get("device", "cpu"))
    assert samples is not None
    calls = samples.map(lambda sample: Arguments.of(check, sample, check.call(sample, Terms()), device))
    return calls.map(lambda call: (tuple(call.args), call.kwargs))


@public(Limits)
def cast_inputs(
    source: DType = "float32", target: DType = "float8_e4m3fn", **limits: Unpack[Limits]
) -> st.SearchStrategy[torch.Tensor]:
    """Draws tensors that are hard to round.

    Args:
        source: The dtype of the tensors.
        target: The dtype to which they are hard to round.
    """
    return _calls(cast_check(source, target, accepts_of(limits)), limits).map(lambda call: call[0][0])


@public(Limits)
def mx_inputs(
    source: DType = "bfloat16", element: DType = "float8_e4m3fn", *, axis: int = -1, **limits: Unpack[Limits]
) -> st.SearchStrategy[torch.Tensor]:
    """Draws 2-D tensors whose MX blocks sit on scale thresholds and element ties.

    Args:
        source: The dtype of the tensors.
        element: The dtype to which they will be quantised.
        axis: The axis along which the blocks lie.
    """
    return _calls(mx_check(source, element, axis, "linear", _options(limits)), limits).map(lambda call: call[0][0])


@public(Limits)
def addmm_inputs(dtype: DType = "bfloat16", **limits: Unpack[Limits]) -> st.SearchStrategy[Call]:
    """Draws `(args, kwargs)` for `torch.addmm`.

    Args:
        dtype: The dtype of the operands.
    """
    spec = plain_spec(_options(limits), dtype, None, signature="addmm", addend_ranks=(2, 1))
    return _calls(GemmCheck(spec=spec, accepts=accepts_of(limits)), limits)


@public(Limits)
def scaled_mm_inputs(
    a_dtype: DType | None = None,
    b_dtype: DType | None = None,
    *,
    out_dtype: DType = "bfloat16",
    scaling: Scalings = "tensor",
    fast_accum: bool = False,
    **limits: Unpack[Limits],
) -> st.SearchStrategy[Call]:
    """Draws `(args, kwargs)` for `torch._scaled_mm`.

    Args:
        a_dtype: The dtype of a. The default is e4m3, or e2m1 for "nvfp4".
        b_dtype: The dtype of b, with the same default.
        out_dtype: The dtype of the result.
        scaling: The scaling, as for `check_scaled_mm`.
        fast_accum: The value of `use_fast_accum`.
    """
    options = _options(limits) | {"fast_accum": fast_accum}
    spec = scaled_spec(options, (a_dtype, b_dtype, out_dtype), scaling)
    return _calls(GemmCheck(spec=spec, accepts=accepts_of(options)), limits)
