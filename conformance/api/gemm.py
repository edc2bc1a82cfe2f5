"""The public checks of matrix products. Each adapts one signature to the GEMM check."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
import torch
from pydantic import Field
from typing_extensions import Unpack

from conformance.api.keywords import Block, DType, Options, accepts_of, public, require_unused, run
from conformance.arguments import grouped, tensors
from conformance.arguments.gemm import read_coded
from conformance.core.errors import InputError
from conformance.core.formats import (
    BF16,
    E2M1,
    E4M3,
    E8M0,
    FP16,
    FP32,
    GEMM_FLOATS,
    MX_ELEMENTS,
    OCP_FP8,
    Format,
    format_of,
)
from conformance.core.records import Verdict
from conformance.core.scaling import GEMM_SCALINGS, SCALE_TILES, TENSOR, Scaling, torch_layout
from conformance.engine import driver
from conformance.engine.harness import Kernel
from conformance.engine.samples import Operand
from conformance.ops.gemm.check import GemmCheck, given_sample
from conformance.ops.gemm.flags import Flags, Reduction
from conformance.ops.gemm.grouped import GroupedCheck
from conformance.ops.gemm.spec import GemmSpec
from conformance.skus import context
from conformance.tensorcore.allowance import Allowance

Order = Literal["kn", "nk"]
ScalingName = Literal["tensor", "row", "1x128", "128x128", "mx", "nvfp4", "row-tensor", "tensor-row"]
Scalings = ScalingName | tuple[Block, Block]
ScaleLayout = Literal["linear", "transposed", "swizzled", "swizzled-8x4"]
Scale = torch.Tensor | np.ndarray | float | list[Any] | None


class Precision(TypedDict, total=False):
    """The GEMM functions also take these, which say how precise the result must be. Each flag is off by default.
    None takes torch's current setting.

    sku: The GPU whose arithmetic sets the tolerance. The default is the device's own.
    reduced_reduction: Allows split-K partial sums in the output type. (False, False) forbids split-K altogether.
    fp16_accumulation: Allows an fp16 accumulator.
    tf32: Allows float32 operands to be cut to TF32.
    fast_accum: Allows an fp8 sum to stay in the tensor core's short accumulator, as `use_fast_accum=True` does.
    late_bias: Allows the product to be rounded to the output type before the bias or addend is added.
    overflow: What an fp8 result must give when it overflows. By default it saturates on a GPU, and on a CPU it may
        do either.
    """

    sku: str | None
    reduced_reduction: Reduction | None
    fp16_accumulation: bool | None
    tf32: bool | None
    fast_accum: bool
    late_bias: bool
    overflow: Literal["saturate", "nonfinite"] | None


class GemmOptions(Options, Precision, total=False):
    pass


def gemm_spec(options: Any, a: Format, b: Format, out: Format, **fields: Any) -> GemmSpec:
    """The description of a GEMM, with the tolerance that the keywords of `Precision` among `options` give it."""
    flags = Flags(
        options.get("reduced_reduction", False),
        options.get("fp16_accumulation", False),
        options.get("tf32", False),
        options.get("overflow"),
    )
    fast_accum = options.get("fast_accum", False)
    sku = context.current().sku_for(options.get("sku"), options.get("device"))
    if not out.narrow:
        require_unused("unless the result is fp8", overflow=flags.overflow)
    spec = GemmSpec(a=a, b=b, out=out, allowance=Allowance(None, 1), flags=flags, fast_accum=fast_accum, **fields)
    late_bias = options.get("late_bias", False)
    if not spec.addend_ranks and spec.signature != "given":
        require_unused("without a bias", late_bias=late_bias)
    allowance = flags.allowance(sku, a, out, spec.blocks, fast_accum, b)
    return replace(spec, allowance=replace(allowance, rounds_product=late_bias))


def plain_spec(options: Any, dtype: DType, out_dtype: DType | None, **fields: Any) -> GemmSpec:
    require_unused("without scales", fast_accum=options.get("fast_accum"))
    operand = format_of(dtype, GEMM_FLOATS)
    return gemm_spec(
        options, operand, operand, format_of(out_dtype or operand, GEMM_FLOATS + OCP_FP8, "out_dtype"), **fields
    )


def scaled_spec(
    options: Any,
    dtypes: tuple[DType | None, DType | None, DType],
    scaling: Scalings,
    scale_dtype: DType | None = None,
    scale_layout: str | None = None,
    global_scale: bool = False,
    **fields: Any,
) -> GemmSpec:
    """`dtypes` are those of a, b and the result. An operand's None stands for the scaling's usual element."""
    require_unused("to narrow weights", tf32=options.get("tf32"), fp16_accumulation=options.get("fp16_accumulation"))
    scaling_a, scaling_b = _scalings(scaling, scale_dtype)
    is_nvfp4 = scaling_b.scale_format == E4M3
    elements = (E2M1,) if is_nvfp4 else MX_ELEMENTS
    a = format_of(dtypes[0] or elements[0], (*elements, BF16, FP16), "a_dtype")
    b = format_of(dtypes[1] or elements[0], elements, "b_dtype")
    if global_scale and not is_nvfp4:
        raise InputError('global_scale goes with scaling="nvfp4"')
    if not scaling_a.length and not scaling_b.length:
        require_unused("to tensor or row scales", scale_layout=scale_layout)

    def as_passed(blocks: Scaling) -> Scaling:
        layout = scale_layout or torch_layout(blocks)
        if not scale_layout and fields.get("weights") == "nk" and layout not in SCALE_TILES:
            layout = "linear"
        if layout in SCALE_TILES and not (blocks.scale_format.narrow and blocks.block[0] == 1):
            raise InputError(f"scale_layout={layout!r} takes e8m0 or e4m3 scales, with one for each row")
        return replace(blocks, layout=layout, outer=TENSOR if global_scale else None)

    scalings = {"scaling_a": as_passed(scaling_a) if a.narrow else None, "scaling_b": as_passed(scaling_b)}
    out = format_of(dtypes[2], GEMM_FLOATS + OCP_FP8, "out_dtype")
    return gemm_spec(options, a, b, out, signature="scaled", **scalings, **fields)


def _scalings(scaling: Scalings, scale_dtype: DType | None) -> tuple[Scaling, Scaling]:
    """The scalings of a as [M, K] and of b as [N, K]."""
    if isinstance(scaling, str):
        of_a, of_b = GEMM_SCALINGS[scaling]
    elif all(len(block) == 2 and all(size is None or size >= 1 for size in block) for block in scaling):
        of_a, of_b = Scaling((scaling[0][0], scaling[0][1])), Scaling((scaling[1][1], scaling[1][0]))
    else:
        raise InputError(f"scaling takes a block for a as (M, K) and one for b as (K, N), got {scaling!r}")
    if len({of_a.length, of_b.length} - {0}) > 1 or any(each.length and not each.block[0] for each in (of_a, of_b)):
        raise InputError(f"blocks along K must have one length, and a fixed number of rows or columns; got {scaling!r}")
    if scale_dtype is None:
        return of_a, of_b
    allowed = (
        (of_b.scale_format,)
        if of_b.scale_format.narrow
        else (FP32, E8M0)
        if of_a.length == of_b.length > 0
        else (FP32,)
    )
    fmt = format_of(scale_dtype, allowed, "with this scaling, scale_dtype")
    return replace(of_a, scale_format=fmt), replace(of_b, scale_format=fmt)


def _run_single_or_batched(spec: GemmSpec, batched: bool, fn: Kernel, options: GemmOptions) -> Verdict:
    __tracebackhide__ = True
    accepts = accepts_of(options)
    check = (
        GroupedCheck(spec=spec, split="batch", accepts=accepts) if batched else GemmCheck(spec=spec, accepts=accepts)
    )
    return run(check, fn, options)


@public(Precision, Options)
def check_matmul(
    fn: Kernel,
    *,
    dtype: DType = "bfloat16",
    out_dtype: DType | None = None,
    weights: Order = "kn",
    batched: bool = False,
    bias: bool = False,
    **options: Unpack[GemmOptions],
) -> Verdict:
    """Checks a matrix product, `fn(a, b)`. torch's precision flags are set for the check and then restored.

    Args:
        fn: The kernel.
        dtype: The dtype of both operands.
        out_dtype: The dtype of the result, if it differs from that of the operands.
        weights: "kn" passes b as [K, N], and "nk" as [N, K], as in a linear layer.
        batched: Each tensor has a leading batch axis.
        bias: `fn` gets the keyword `bias` too.
    """
    __tracebackhide__ = True
    spec = plain_spec(options, dtype, out_dtype, signature="matmul", weights=weights, addend_ranks=(1,) if bias else ())
    return _run_single_or_batched(spec, batched, fn, options)


@public(Precision, Options)
def check_addmm(
    fn: Kernel,
    *,
    dtype: DType = "bfloat16",
    addend_ranks: Annotated[tuple[Literal[1, 2], ...], Field(min_length=1)] = (2, 1),
    **options: Unpack[GemmOptions],
) -> Verdict:
    """Checks `fn(c, a, b, *, beta, alpha)`, as `torch.addmm`. torch's flags are set for the check and then restored.

    Args:
        fn: The kernel.
        dtype: The dtype of the operands and of the result.
        addend_ranks: The ranks that `c` may have.
    """
    __tracebackhide__ = True
    spec = plain_spec(options, dtype, None, signature="addmm", addend_ranks=addend_ranks)
    return _run_single_or_batched(spec, False, fn, options)


@public(Precision, Options)
def check_scaled_mm(
    fn: Kernel,
    *,
    a_dtype: DType | None = None,
    b_dtype: DType | None = None,
    out_dtype: DType = "bfloat16",
    scaling: Scalings = "tensor",
    scale_dtype: DType | None = None,
    scale_layout: ScaleLayout | None = None,
    weights: Order = "kn",
    batched: bool = False,
    bias: bool = False,
    scale_result: bool = False,
    global_scale: bool = False,
    power_of_two: bool = False,
    **options: Unpack[GemmOptions],
) -> Verdict:
    """Checks `fn(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum)`, called as `torch._scaled_mm` is.

    Args:
        fn: The kernel.
        a_dtype: The dtype of a. The default is e4m3, or e2m1 for "nvfp4". With a 16-bit a, `scale_a` is None.
        b_dtype: The dtype of b, with the same default.
        out_dtype: The dtype of the result.
        scaling: The name of a scaling, or a block for a as (M, K) and one for b as (K, N).
        scale_dtype: "e8m0" for block scales in that type. The default is the scaling's own type, or else float32.
        scale_layout: How block scales lie in memory. The default is as `torch._scaled_mm` takes them.
        weights: "kn" passes b and its scales as [K, N], and "nk" as [N, K].
        batched: Each tensor has a leading batch axis.
        bias: `fn` gets the keyword `bias` too.
        scale_result: `fn` gets the keyword `scale_result` too, for an fp8 result.
        global_scale: `fn` gets `global_scale_a` and `global_scale_b` too, as for NVFP4.
        power_of_two: Every scale is a power of two.
    """
    __tracebackhide__ = True
    fields = {
        "weights": weights,
        "addend_ranks": (1,) if bias else (),
        "scale_result": scale_result,
        "power_of_two": power_of_two,
    }
    spec = scaled_spec(
        options, (a_dtype, b_dtype, out_dtype), scaling, scale_dtype, scale_layout, global_scale, **fields
    )
    if scale_result and not spec.out.narrow:
        raise InputError("scale_result applies only to an fp8 out_dtype")
    return _run_single_or_batched(spec, batched, fn, options)


@public(Precision, Options)
def check_grouped_mm(
    fn: Kernel,
    *,
    dtype: DType = "bfloat16",
    b_dtype: DType | None = None,
    out_dtype: DType | None = None,
    split: Literal["m", "k"] = "m",
    group_multiple: Annotated[int, Field(ge=1)] = 1,
    scaling: Scalings | None = None,
    scale_dtype: DType | None = None,
    scale_layout: Literal["linear", "swizzled", "swizzled-8x4"] | None = None,
    weights: Order = "kn",
    bias: bool = False,
    global_scale: bool = False,
    power_of_two: bool = False,
    **options: Unpack[GemmOptions],
) -> Verdict:
    """Checks a grouped GEMM, `fn(a, b, offs)`, or with a scaling `fn(a, b, scale_a, scale_b, offs)`.

    Args:
        fn: The kernel, called as `torch._grouped_mm` is. `offs` holds the end of each group.
        dtype: The dtype of the operands. With a scaling and no `b_dtype`, a 16-bit dtype is that of the result, and
            the operands are e4m3, or e2m1 for "nvfp4".
        b_dtype: With a scaling, the dtype of b. Then `dtype` is that of a, and a 16-bit a has no scale.
        out_dtype: The dtype of the result, if it differs from the default.
        split: "m" takes a [M, K] and b [G, K, N] to [M, N]. "k" takes a [M, K] and b [K, N] to [G, M, N].
        group_multiple: The size of every group is a multiple of this.
        scaling: The name of a scaling, or a block for a as (M, K) and one for b as (K, N).
        scale_dtype: "e8m0" for block scales in that type.
        scale_layout: How block scales lie in memory. By default MX and NVFP4 scales are swizzled.
        weights: "kn" passes each b as [K, N], and "nk" as [N, K].
        bias: `fn` gets the keyword `bias` too, as [G, N].
        global_scale: `fn` gets `global_scale_a` and `global_scale_b` too, with one for each group.
        power_of_two: Every scale is a power of two.
    """
    __tracebackhide__ = True
    if split == "k":
        require_unused('to split="k"', bias=bias)
    fields: dict[str, Any] = {"weights": weights, "addend_ranks": (1,) if bias else ()}
    if scaling is None:
        unused = {"b_dtype": b_dtype, "scale_dtype": scale_dtype, "scale_layout": scale_layout}
        require_unused("without a scaling", **unused, global_scale=global_scale, power_of_two=power_of_two)
        spec = plain_spec(options, dtype, out_dtype, signature="matmul", **fields)
    else:
        is_narrow = format_of(dtype).narrow
        a_dtype = dtype if is_narrow or b_dtype else None
        dtypes = a_dtype, b_dtype or a_dtype, out_dtype or (BF16 if is_narrow else dtype)
        spec = scaled_spec(
            options, dtypes, scaling, scale_dtype, scale_layout, global_scale, power_of_two=power_of_two, **fields
        )
        if any(not blocks.block[0] or blocks.length != spec.blocks.length for blocks in spec.scalings.values()):
            raise InputError(f"groups take row scales, or block scales for both operands, not {scaling!r}")
    check = GroupedCheck(spec=spec, split=split, group_multiple=group_multiple, accepts=accepts_of(options))
    return run(check, fn, options)


@public(Precision)
def assert_gemm_close(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    c: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    alpha: torch.Tensor | float = 1,
    beta: torch.Tensor | float = 1,
    scale_a: Scale = None,
    scale_b: Scale = None,
    scale_result: Scale = None,
    global_scale_a: Scale = None,
    global_scale_b: Scale = None,
    scale_layout: Literal["linear", "swizzled", "swizzled-8x4"] | None = None,
    scale_b_order: Order | None = None,
    offs: torch.Tensor | np.ndarray | Sequence[int] | None = None,
    a_dtype: DType | None = None,
    b_dtype: DType | None = None,
    allow_zeros: bool = False,
    raises: bool = True,
    **precision: Unpack[Precision],
) -> Verdict:
    """Judges a result that you already have: `out = alpha * (a * scale_a) @ (b * scale_b) + beta * c + bias`.

    Args:
        out: The result. The tolerance is that of its device.
        a: [..., K], or a batch [B, M, K].
        b: [K, N], or a batch or a stack of groups' weights.
        c: The addend, which is multiplied by `beta`.
        bias: An addend that is added as it is. With groups it may be [G, N].
        alpha: The factor of the product.
        beta: The factor of `c`.
        scale_a: The scales of a. The scaling follows from their shape and dtype.
        scale_b: The scales of b.
        scale_result: The factor of an fp8 result.
        global_scale_a: The global scale of a, as for NVFP4.
        global_scale_b: The global scale of b.
        scale_layout: How e8m0 and e4m3 scales lie in memory. By default they are linear if they have the logical
            shape, and otherwise swizzled.
        scale_b_order: Whether `scale_b` is [blocks of K, N] or [N, blocks of K]. A square one needs this.
        offs: The end of each group, as for `torch._grouped_mm`.
        a_dtype: The format of a's codes, if they are in uint8 and are not fp4.
        b_dtype: The same for b.
        allow_zeros: Accepts a tolerance so wide that zeros would pass too, and a product with no finite value.
        raises: False returns a failing verdict instead of raising `Mismatch`.
    """
    __tracebackhide__ = True
    tensors.require_tensors(out=out)
    if c is not None and bias is not None:
        raise InputError("give c or bias, not both")
    if c is None and bias is None:
        require_unused("without c or bias", late_bias=precision.get("late_bias"))
    if bias is not None and offs is not None and bias.ndim == 2 and len(bias) == len(offs):
        bias = bias[:, None]  # one row for each group, even where there are as many groups as rows
    keywords: dict[str, Any] = {"addend": c, "beta": beta} if bias is None else {"addend": bias}
    keywords |= {"alpha": alpha, "scale_a": scale_a, "scale_b": scale_b, "scale_result": scale_result}
    keywords |= {"global_scale_a": global_scale_a, "global_scale_b": global_scale_b, "scale_layout": scale_layout}
    shape, members = grouped.members(a, b, offs, keywords | {"a_dtype": a_dtype, "b_dtype": b_dtype})
    products = [read_coded(each.a, each.b, out.dtype, **each.keywords, scale_b_order=scale_b_order) for each in members]
    if tuple(out.shape) != shape:
        raise InputError(f"out has shape {tuple(out.shape)} and should be {shape}")
    if not out.numel() or not members:
        raise InputError(f"out has shape {shape} and is empty, so nothing can be checked")
    gemm = max((product.codes for product in products), key=lambda codes: codes.k)
    blocks = None if gemm.scale_b is None else gemm.scaling
    formats = gemm.a_format, gemm.b_format, gemm.out
    spec = gemm_spec(
        {**precision, "device": out.device}, *formats, signature="given", scaling_a=blocks, scaling_b=blocks
    )
    codes = tensors.shared_bits(out)
    results = (
        (given_sample(product, member.name), [codes[member.place].reshape(product.codes.shape)])
        for member, product in zip(members, products, strict=True)
    )
    check = GemmCheck(spec=spec, rejects_zeros=not allow_zeros)
    if not allow_zeros and not any(np.isfinite(slab.values).any() for slab in Operand(codes, gemm.out).slabs()):
        check = replace(check, rejects_nonfinite=True)
    return driver.judge_given(check, results, context.current(), out.device, raises, check.diagnoser.pieces)
