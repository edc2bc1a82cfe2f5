"""The public checks of matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from conformance.api.keywords import Multiples, Shapes
from conformance.arguments import grouped, tensors
from conformance.arguments.gemm import read_coded, scale_b_is_ambiguous
from conformance.core.errors import InputError, one_of
from conformance.core.formats import format_of
from conformance.core.records import Verdict
from conformance.core.scaling import SCALE_LAYOUTS
from conformance.engine import driver
from conformance.engine.accepts import Accepts
from conformance.engine.call import Subject
from conformance.ops.gemm.addmm import AddmmCheck
from conformance.ops.gemm.flags import Flags, Reduction
from conformance.ops.gemm.given import GivenGemmCheck
from conformance.ops.gemm.grouped import StackedCheck
from conformance.ops.gemm.matmul import MatmulCheck
from conformance.ops.gemm.scaled_mm import ScaledMmCheck
from conformance.skus import context

_BOTH_ORDERS = "scale_b is square, so both orders were tried, and {0!r} fits better; pass scale_b_order={0!r}"


def _weights(order: str) -> str:
    return one_of("order of weights", order, ("kn", "nk"))


def check_matmul(
    fn: Subject,
    *,
    dtype: object = "bfloat16",
    out_dtype: object = None,
    weights: str = "kn",
    batched: bool = False,
    bias: bool = False,
    sku: object = None,
    reduced_reduction: Reduction | None = False,
    fp16_accumulation: bool | None = False,
    tf32: bool | None = False,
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
    """Checks `fn(a, b)`, with b as [K, N], or with `weights="nk"` as [N, K]. With `bias`, `fn` gets that keyword too.

    With `batched`, each tensor has a leading axis. The flags are set for the check and then restored.
    `multiple_of` and `shapes` are for (M, N, K).
    """
    __tracebackhide__ = True
    flags, accepts = (
        Flags(reduced_reduction, fp16_accumulation, tf32),
        Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged),
    )
    plain = MatmulCheck.of(dtype, out_dtype, context.current().sku_for(sku, device), flags, accepts)
    plain = replace(plain, weights=_weights(weights), bias=bool(bias))
    check = StackedCheck(one=plain, split="batch") if batched else plain
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )


def check_grouped_mm(
    fn: Subject,
    *,
    dtype: object = "bfloat16",
    split: str = "m",
    scaling: str | None = None,
    out_dtype: object = None,
    weights: str = "kn",
    group_multiple: int = 1,
    scale_layout: str = "swizzled",
    global_scale: bool = False,
    power_of_two: bool = False,
    fast_accum: bool = False,
    sku: object = None,
    reduced_reduction: Reduction | None = False,
    tf32: bool | None = False,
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
    """Checks `fn(a, b, offs)`, called as `torch._grouped_mm` is; with a scaling, `fn(a, b, scale_a, scale_b, offs)`.

    `split="m"` takes a [M, K] and b [G, K, N] to [M, N], and `split="k"` takes a [M, K] and b [K, N] to [G, M, N].
    `group_multiple` says that the size of every group is a multiple of that. With a scaling, a 16-bit `dtype` is that
    of the result, and the operands are float8_e4m3fn, or float4_e2m1fn for "nvfp4".
    """
    __tracebackhide__ = True
    if not isinstance(group_multiple, int) or group_multiple < 1:
        raise InputError(f"group_multiple takes a positive integer, got {group_multiple!r}")
    accepts, target = (
        Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged),
        context.current().sku_for(sku, device),
    )
    one: MatmulCheck | ScaledMmCheck
    if scaling is None:
        # torch's kernels need strides of 16 bytes.
        one = MatmulCheck.of(dtype, out_dtype, target, Flags(reduced_reduction, False, tf32), accepts.needing(1, 8, 8))
    else:
        one_of("scaling of groups", scaling, ("row", "1x128", "128x128", "mx", "nvfp4"))
        operand, out = format_of(dtype), out_dtype or "bfloat16"
        if not operand.narrow:
            operand, out = format_of("e2m1" if scaling == "nvfp4" else "e4m3"), out_dtype or dtype
        one = replace(
            ScaledMmCheck.of(operand, operand, out, scaling, fast_accum, target, accepts),
            scale_layout=one_of("scale layout", scale_layout, ("linear", "swizzled")),
            global_scale=bool(global_scale),
            power_of_two=bool(power_of_two),
        )
    one = replace(one, weights=_weights(weights))
    check = StackedCheck(one=one, split=one_of("split", split, ("m", "k")), group_multiple=group_multiple)
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )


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
    weights: str = "kn",
    global_scale: bool = False,
    power_of_two: bool = False,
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

    `scaling` is "tensor", "row", "1x128", "128x128", "mx", "nvfp4", "row-tensor" or "tensor-row", and `scale_layout`
    is that of MX and NVFP4 scales. With `bias` or `scale_result`, `fn` gets that keyword too, and with `global_scale`
    it gets `global_scale_a` and `global_scale_b`. 16-bit activations have no scale, so `scale_a` is then None.
    `multiple_of` and `shapes` are for (M, N, K).
    """
    __tracebackhide__ = True
    accepts = Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged)
    check = replace(
        ScaledMmCheck.of(
            a_dtype, b_dtype, out_dtype, scaling, fast_accum, context.current().sku_for(sku, device), accepts
        ),
        scale_layout=one_of("scale layout", scale_layout, SCALE_LAYOUTS),
        weights=_weights(weights),
        global_scale=bool(global_scale),
        power_of_two=bool(power_of_two),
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
    global_scale_a: Any = None,
    global_scale_b: Any = None,
    offs: Any = None,
    a_dtype: object = None,
    b_dtype: object = None,
    sku: object = None,
    fast_accum: bool = False,
    reduced_reduction: Reduction | None = None,
    fp16_accumulation: bool | None = None,
    tf32: bool | None = None,
    raises: bool = True,
) -> Verdict:
    """Judges a result that you already have: out = alpha * (a * scale_a) @ (b * scale_b) + beta * c + bias.

    `a` may have leading axes, both may be batches, and with `offs` they are groups as in `torch._grouped_mm`. The SKU
    is that of `out`'s device. Flags are declared, not set; None reads torch's, and on a CPU means off.
    """
    __tracebackhide__ = True
    tensors.require_tensors(out=out)
    if c is not None and bias is not None:
        raise InputError("give c or bias, not both")
    keywords: dict[str, Any] = {"addend": c, "beta": beta} if bias is None else {"addend": bias}
    keywords |= {"alpha": alpha, "scale_a": scale_a, "scale_b": scale_b, "scale_result": scale_result}
    keywords |= {"global_scale_a": global_scale_a, "global_scale_b": global_scale_b, "scale_layout": scale_layout}
    shape, products = grouped.members(a, b, offs, keywords | {"a_dtype": a_dtype, "b_dtype": b_dtype})
    read = [read_coded(each.a, each.b, out.dtype, **each.keywords, scale_b_order=scale_b_order) for each in products]
    if tuple(out.shape) != shape:
        raise InputError(f"out has shape {tuple(out.shape)} and should be {shape}")
    if not out.numel() or not products:
        raise InputError(f"out has shape {shape} and is empty, so nothing can be checked")
    gemm, now = max((each.codes for each in read), key=lambda each: each.k), context.current()
    allowance = Flags(reduced_reduction, fp16_accumulation, tf32).allowance(
        now.sku_for(sku, out.device), gemm.a_format, gemm.out, gemm.scaling, fast_accum, gemm.b_format
    )
    check = GivenGemmCheck(a=gemm.a_format, b=gemm.b_format, out=gemm.out, scaling=gemm.scaling, allowance=allowance)
    codes, results = tensors.shared_bits(out), []
    for member, coded in zip(products, read, strict=True):
        readings = [(check.sample_of(coded, member.name), "")]
        if scale_b_order is None and scale_b_is_ambiguous(coded.codes, member.keywords["scale_b"], scale_layout):
            either = partial(read_coded, member.a, member.b, out.dtype, **member.keywords)
            readings = [
                (check.sample_of(either(scale_b_order=order), member.name), _BOTH_ORDERS.format(order))
                for order in ("nk", "kn")
            ]
        results.append(driver.Given(readings, [codes[member.place].reshape(coded.codes.shape)]))
    return driver.judge_given(check, results, now, out.device, raises)
