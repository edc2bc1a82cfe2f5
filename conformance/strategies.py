"""The Hypothesis strategies behind the checks, for your own properties.

Each draws a small recipe and expands it, so a failure shrinks. Keywords mean what they do in the `check_*`
functions. Tensors are made on `device`, by default the CPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from conformance.api.casts import cast_check
from conformance.api.quantize import mx_check
from conformance.engine.accepts import Accepts
from conformance.engine.check import Check
from conformance.engine.witness import Witness
from conformance.ops.gemm.addmm import AddmmCheck
from conformance.ops.gemm.flags import Flags
from conformance.ops.gemm.scaled_mm import ScaledMmCheck
from conformance.skus import context

__all__ = ["addmm_inputs", "cast_inputs", "mx_inputs", "scaled_mm_inputs"]

Call = tuple[tuple[Any, ...], dict[str, Any]]


def _calls(check: Check, device: object) -> st.SearchStrategy[Call]:
    samples = check.generated()
    assert samples is not None
    return samples.map(lambda sample: Witness(check, sample, str(device))).map(lambda each: (each.args, each.kwargs))


def cast_inputs(
    source: object = "float32",
    target: object = "float8_e4m3fn",
    *,
    multiple_of: int | Sequence[int] = 1,
    contiguous_only: bool = False,
    finite_only: bool = False,
    device: object = "cpu",
) -> st.SearchStrategy[torch.Tensor]:
    """Tensors of `source` that are hard to round to `target`."""
    check = cast_check(source, target, Accepts(multiple_of, contiguous_only, finite_only))
    return _calls(check, device).map(lambda call: call[0][0])


def mx_inputs(
    source: object = "bfloat16",
    element: object = "float8_e4m3fn",
    *,
    axis: int = -1,
    multiple_of: int | Sequence[int] = 1,
    contiguous_only: bool = False,
    finite_only: bool = False,
    device: object = "cpu",
) -> st.SearchStrategy[torch.Tensor]:
    """2-D tensors whose blocks along `axis` sit on scale thresholds and element ties."""
    check = mx_check(source, element, "rceil", axis, "linear", Accepts(multiple_of, contiguous_only, finite_only))
    return _calls(check, device).map(lambda call: call[0][0])


def addmm_inputs(
    dtype: object = "bfloat16",
    *,
    multiple_of: int | Sequence[int] = 1,
    contiguous_only: bool = False,
    device: object = "cpu",
) -> st.SearchStrategy[Call]:
    """(args, kwargs) for `torch.addmm`."""
    sku, accepts = context.current().sku("cpu"), Accepts(multiple_of, contiguous_only)
    return _calls(AddmmCheck.of(dtype, sku, Flags(False, False, False), accepts), device)


def scaled_mm_inputs(
    a_dtype: object = "float8_e4m3fn",
    b_dtype: object = "float8_e4m3fn",
    *,
    out_dtype: object = "bfloat16",
    scaling: str = "tensor",
    fast_accum: bool = False,
    multiple_of: int | Sequence[int] = 1,
    contiguous_only: bool = False,
    device: object = "cpu",
) -> st.SearchStrategy[Call]:
    """(args, kwargs) for `torch._scaled_mm`."""
    sku, accepts = context.current().sku("cpu"), Accepts(multiple_of, contiguous_only)
    return _calls(ScaledMmCheck.of(a_dtype, b_dtype, out_dtype, scaling, fast_accum, sku, accepts), device)
