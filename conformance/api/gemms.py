"""The public checks of matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from conformance import context, tensors
from conformance.api.keywords import Multiples, Shapes
from conformance.engine import driver
from conformance.engine.accepts import Accepts
from conformance.engine.calling import Subject
from conformance.errors import InputError, one_of
from conformance.ops.gemm.addmm import AddmmCheck
from conformance.ops.gemm.flags import Flags, Reduction
from conformance.ops.gemm.given import GivenGemmCheck
from conformance.ops.gemm.scaled_mm import ScaledMmCheck
from conformance.records import Verdict
from conformance.scaling import SCALE_LAYOUTS
from conformance.signatures import read_coded, scale_b_is_ambiguous


def check_addmm(
    fn: Subject,
    *,
    dtype: object = "bfloat16",
    sku: object = None,
    reduced_reduction: Reduction | None = None,
    fp16_accumulation: bool | None = None,
    tf32: bool | None = None,
    addend_ranks: Sequence[int] = (2, 1),
    allow_empty: bool = True,
    multiple_of: Multiples = 1,
    contiguous_only: bool = False,
    finite_only: bool = False,
    shapes: Shapes = None,
    ragged: bool = False,
    time_limit: float | None = None,
    device: object = None,
    depth: str | None = None,
    sizes: Sequence[str] | None = None,
    raises: bool = True,
) -> Verdict:
    """Checks `fn(c, a, b, *, beta, alpha)` against the tolerance that the SKU and the flags give.

    A flag that is None is read from torch; a value is set for the check and then restored. `multiple_of` is
    for (M, N, K). `allow_empty=False` leaves out K = 0.
    """
    __tracebackhide__ = True
    if not addend_ranks or not set(addend_ranks) <= {1, 2}:
        raise InputError(f"addend_ranks holds 1, 2 or both, got {addend_ranks!r}")
    flags, accepts = (
        Flags(reduced_reduction, fp16_accumulation, tf32),
        Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged),
    )
    check = replace(
        AddmmCheck.of(dtype, context.current().sku_for(sku, device), flags, accepts),
        addend_ranks=tuple(addend_ranks),
        allow_empty=allow_empty,
    )
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )


def check_scaled_mm(
    fn: Subject,
    *,
    a_dtype: object = "float8_e4m3fn",
    b_dtype: object = "float8_e4m3fn",
    out_dtype: object = "bfloat16",
    scaling: str = "tensor",
    fast_accum: bool = False,
    sku: object = None,
    bias: bool = False,
    scale_result: bool = False,
    scale_layout: str = "swizzled",
    multiple_of: Multiples = 1,
    contiguous_only: bool = False,
    finite_only: bool = False,
    shapes: Shapes = None,
    ragged: bool = False,
    time_limit: float | None = None,
    device: object = None,
    depth: str | None = None,
    sizes: Sequence[str] | None = None,
    raises: bool = True,
) -> Verdict:
    """Checks `fn(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum)`, called as `torch._scaled_mm` is.

    `scaling` is "tensor", "row", "1x128", "128x128" or "mx", and `scale_layout` is that of MX scales. With
    `bias` or `scale_result`, `fn` gets that keyword too. `multiple_of` is for (M, N, K).
    """
    __tracebackhide__ = True
    accepts = Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged)
    check = replace(
        ScaledMmCheck.of(
            a_dtype, b_dtype, out_dtype, scaling, fast_accum, context.current().sku_for(sku, device), accepts
        ),
        scale_layout=one_of("scale layout", scale_layout, SCALE_LAYOUTS),
        bias=bool(bias),
        scale_result=bool(scale_result),
    )
    if scale_result and not check.out.narrow:
        raise InputError("scale_result applies only to an fp8 out_dtype")
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )


def assert_gemm_close(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    c: torch.Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: torch.Tensor | None = None,
    scale_result: Any = None,
    scale_layout: str | None = None,
    scale_b_order: str | None = None,
    sku: object = None,
    fast_accum: bool = False,
    reduced_reduction: Reduction | None = None,
    fp16_accumulation: bool | None = None,
    tf32: bool | None = None,
    raises: bool = True,
) -> Verdict:
    """Judges a result that you already have: out = alpha * (a * scale_a) @ (b * scale_b) + beta * c + bias.

    The SKU is that of `out`'s device. Flags are declared, not set; None reads torch's. `verdict.layers` says
    whether the statistics applied as well as the bound.
    """
    __tracebackhide__ = True
    tensors.require_tensors(out=out)
    if c is not None and bias is not None:
        raise InputError("give c or bias, not both")
    addend, beta = (c, beta) if bias is None else (bias, 1)
    scales = {"scale_a": scale_a, "scale_b": scale_b, "scale_result": scale_result, "scale_layout": scale_layout}
    read = partial(read_coded, a, b, out.dtype, addend=addend, alpha=alpha, beta=beta, **scales)
    coded = read(scale_b_order=scale_b_order)
    gemm = coded.codes
    if tuple(out.shape) != gemm.shape or not out.numel():
        problem = "is empty, so nothing can be checked" if tuple(out.shape) == gemm.shape else f"should be {gemm.shape}"
        raise InputError(f"out has shape {tuple(out.shape)} and {problem}")
    flags = Flags(reduced_reduction, fp16_accumulation, tf32)
    allowance = flags.allowance(
        context.current().sku_for(sku, out.device), gemm.a_format, gemm.out, gemm.scaling, fast_accum
    )
    check = GivenGemmCheck(a=gemm.a_format, b=gemm.b_format, out=gemm.out, scaling=gemm.scaling, allowance=allowance)
    readings = [(check.sample_of(coded), "")]
    if scale_b_order is None and scale_b_is_ambiguous(gemm, scale_b, scale_layout):
        warning = "scale_b is square, so both orders were tried, and {0!r} fits better; pass scale_b_order={0!r}"
        readings = [(check.sample_of(read(scale_b_order=order)), warning.format(order)) for order in ("nk", "kn")]
    return driver.judge_given(check, readings, [tensors.shared_bits(out)], context.current(), out.device, raises)
