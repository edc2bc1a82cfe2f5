"""The public checks of quantisers and dequantisers. docs/quantisers.md describes them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypedDict

import torch
from typing_extensions import Unpack

from conformance.api.derived import ReferencePrecision, task_of
from conformance.api.keywords import Amount, Block, DType, Options, accepts_of, public, require_unused, run
from conformance.arguments import tensors
from conformance.catalogue import POLICIES
from conformance.core.errors import InputError
from conformance.core.formats import (
    BF16,
    E2M1,
    E4M3,
    E8M0,
    ELEMENTS,
    FP16,
    FP32,
    GEMM_FLOATS,
    MX_ELEMENTS,
    WIDE,
    format_of,
)
from conformance.core.records import Verdict
from conformance.core.scaling import ANY_MX_MODE, FOUND, MX_BLOCK, TENSOR, Scaling
from conformance.engine import driver
from conformance.engine.harness import Kernel
from conformance.ops.quantize.check import QuantizeCheck
from conformance.ops.quantize.dequantize import DequantizeCheck
from conformance.ops.quantize.given import pieces
from conformance.ops.quantize.rules.limits import spelled
from conformance.skus import context

ScaleLayout = Literal["linear", "transposed", "tma-aligned", "packed-int32", "swizzled", "swizzled-8x4"]
MxMode = Literal["rceil", "floor", "even", "from-1.75", "ceil"]


class Policies(TypedDict, total=False):
    """A quantiser's policies are the choices in which libraries differ. Give one of these keywords to require a choice.
    The check finds any that you leave out, but it never accepts one that loses data unless you name it.

    scale: "divisor" if `x` is divided by the returned scale, or "multiplier" if the kernel returns the reciprocal.
    top: The element to which a block's maximum is scaled. It is the format's largest, or 224 for e4m3fnuz.
    amax_floor: A block's maximum counts as at least this.
    scale_floor: A scale is at least this.
    amax_epsilon: A number that is added to every block's maximum.
    amax_cap: A block's maximum counts as at most this.
    zero_scale: The scale of a block of zeros, if it is not what the usual rule gives.
    nan: Where a NaN of the input shows once the output is decoded: in its whole "block", in its "element", or nowhere
        ("dropped").
    inf: The same for Inf. With "saturated" it may become the largest element.
    nonfinite: With e8m0 scales, the scale code of a block that holds Inf: 255 ("nan"), 254 ("max-scale"), or that of
        2^128 ("exponent"). A block that holds NaN has code 255, except that the two "skip-nan" forms leave NaN out of
        the maximum, and "skip" leaves out both. The element must then stay NaN or Inf.
    inf_element: With e8m0 scales, whether an Inf element becomes the largest value ("saturate") or Inf or NaN.
    computes_in: "bfloat16" or "float16", if the kernel rounds its scale, its multiplier or each quotient to that type.
    padding: Whether the padding of the scales must be "zero", which is the default, or may hold "any" bytes.
    """

    scale: Literal["divisor", "multiplier"] | None
    top: Amount | None
    amax_floor: Amount | None
    scale_floor: Amount | None
    amax_epsilon: Amount | None
    amax_cap: Amount | None
    zero_scale: Amount | None
    nan: Literal["block", "element", "dropped"] | None
    inf: Literal["block", "element", "saturated", "dropped"] | None
    nonfinite: Literal["nan", "max-scale", "exponent", "skip", "max-scale-skip-nan", "exponent-skip-nan"] | None
    inf_element: Literal["saturate", "nonfinite"] | None
    computes_in: DType | None
    padding: Literal["zero", "any"] | None


class QuantizeOptions(Options, Policies, total=False):
    pass


class GivenOptions(Policies, ReferencePrecision, total=False):
    pass


def scaling_of(block: Block, scale_dtype: DType, has_global_scale: bool, layout: str) -> Scaling:
    if len(block) != 2 or not all(size is None or size >= 1 for size in block):
        raise InputError(f"block takes (rows, columns), each a positive integer or None, got {block!r}")
    fmt = format_of(scale_dtype, (*GEMM_FLOATS, E8M0, E4M3), "scale_dtype")
    if has_global_scale and fmt != E4M3:
        raise InputError(f"a global scale goes with float8_e4m3fn scales, as in NVFP4, not with {fmt.name}")
    if layout == "packed-int32" and fmt != E8M0:
        raise InputError('scale_layout="packed-int32" holds float8_e8m0fnu scales; give that as scale_dtype')
    return Scaling((block[0], block[1]), fmt, FOUND, layout, TENSOR if has_global_scale else None)


def quantize_check(
    scaling: Scaling, options: Mapping[str, Any], is_inexact: bool = False, **fields: Any
) -> QuantizeCheck:
    """The one check behind every function here. `options` holds the caller's policies among its other keywords.

    e8m0 scales get the exact MX rule, unless they or the input are inexact, or the maximum goes to another `top`.
    """
    named = {key: options.get(key) for key in (*Policies.__annotations__, "scale_mode", "global_scale")}
    if named["computes_in"] is not None:
        named["computes_in"], is_inexact = format_of(named["computes_in"], (BF16, FP16), "computes_in").name, True
    policies = {key: value if key in POLICIES else spelled(value) for key, value in named.items() if value is not None}
    if scaling.is_mx and policies.get("scale_mode") == "exact":
        raise InputError('e8m0 scales are powers of two, so scale_mode cannot be "exact"')
    if scaling.is_mx and not is_inexact and "top" not in policies and policies.get("scale") != "multiplier":
        scaling = replace(scaling, rule=policies.pop("scale_mode", ANY_MX_MODE))
    else:
        require_unused("here; use nan and inf", nonfinite=named["nonfinite"], inf_element=named["inf_element"])
    three_d = isinstance(options.get("multiple_of", 1), int)
    return QuantizeCheck(scaling=scaling, accepts=accepts_of(options), policies=policies, three_d=three_d, **fields)


@public(Policies, Options)
def check_quantize(
    fn: Kernel,
    *,
    source: DType = "bfloat16",
    element: DType = "float8_e4m3fn",
    block: Block = (1, 128),
    scale_dtype: DType = "float32",
    scale_mode: Literal["exact"] | MxMode | None = None,
    global_scale: bool | Literal["divisor", "multiplier"] = False,
    scale_layout: ScaleLayout = "linear",
    static: bool = False,
    padded_rows: bool = False,
    column_major: tuple[bool, bool] | None = None,
    **options: Unpack[QuantizeOptions],
) -> Verdict:
    """Checks a quantiser, `fn(x) -> (data, scales)`: first its scales, then its data against those scales.

    Args:
        fn: The quantiser.
        source: The dtype of `x`.
        element: The dtype of the data.
        block: The (rows, columns) that share a scale. None spans that axis.
        scale_dtype: The dtype of the scales. With e8m0 they are held to the exact MX rule.
        scale_mode: How a block's maximum becomes its scale. None finds the mode. "exact" divides the maximum by the
            largest element, and "rceil" rounds that quotient up to a power of two. The others use the maximum's
            exponent: "floor" as it is, "ceil" rounded up, "even" after rounding the maximum to the element's
            precision, and "from-1.75" one higher where the significand is 1.75 or more.
        global_scale: `fn` returns a global scale too, as for NVFP4. True lets the check find how it is applied.
        scale_layout: How the scales lie in memory.
        static: The last output is an argument instead: `fn(x, scale) -> data`, or with a global scale
            `fn(x, global_scale) -> (data, scales)`.
        padded_rows: The outputs may have more rows than `x`.
        column_major: For the data and for the scales, whether the strides must be column-major or row-major.
    """
    __tracebackhide__ = True
    if static and not global_scale and scale_layout != "linear":
        raise InputError("static scales are given in the linear layout; let the function rearrange them")
    convention = global_scale if isinstance(global_scale, str) else None
    check = quantize_check(
        scaling_of(block, scale_dtype, bool(global_scale), scale_layout),
        {**options, "scale_mode": scale_mode, "global_scale": convention},
        is_inexact=static,
        source=format_of(source, GEMM_FLOATS, "source"),
        element=format_of(element, ELEMENTS, "element"),
        static=static,
        padded_rows=padded_rows,
        column_major=column_major,
    )
    return run(check, fn, options)


def mx_check(
    source: DType, element: DType, axis: int, layout: str, options: Mapping[str, Any], **fields: Any
) -> QuantizeCheck:
    if axis not in (-2, -1, 0, 1):
        raise InputError(f"inputs are 2-D, so axis is 0 or -1, not {axis!r}")
    scaling = scaling_of((1, MX_BLOCK) if axis % 2 else (MX_BLOCK, 1), E8M0, False, layout)
    formats: dict[str, Any] = {
        "source": format_of(source, GEMM_FLOATS, "source"),
        "element": format_of(element, MX_ELEMENTS, "element"),
    }
    return replace(quantize_check(scaling, options, **formats, **fields), three_d=False)


@public(Policies, Options)
def check_mx_cast(
    fn: Kernel,
    *,
    source: DType = "bfloat16",
    element: DType = "float8_e4m3fn",
    scale_mode: MxMode | None = "rceil",
    axis: int = -1,
    scale_dtype: DType = "float8_e8m0fnu",
    scale_layout: ScaleLayout = "linear",
    column_major: tuple[bool, bool] | None = None,
    **options: Unpack[QuantizeOptions],
) -> Verdict:
    """Checks an MX quantiser of 2-D tensors. It is `check_quantize` with blocks of 32 and e8m0 scales.

    Args:
        fn: The quantiser, `fn(x) -> (data, scales)`.
        source: The dtype of `x`.
        element: The dtype of the data.
        scale_mode: How a block's maximum becomes its scale, as for `check_quantize`. None finds the mode.
        axis: The axis along which the blocks lie.
        scale_dtype: With "float32", the scales come as the values that their codes stand for.
        scale_layout: How the scales lie in memory.
        column_major: For the data and for the scales, whether the strides must be column-major or row-major.
    """
    __tracebackhide__ = True
    float_scales = format_of(scale_dtype, (E8M0, FP32), "scale_dtype") == FP32
    fields = {"column_major": column_major, "float_scales": float_scales}
    return run(
        mx_check(source, element, axis, scale_layout, {**options, "scale_mode": scale_mode}, **fields), fn, options
    )


@public(Options)
def check_dequantize(
    fn: Kernel,
    *,
    element: DType = "float8_e4m3fn",
    block: Block = (1, 128),
    scale_dtype: DType = "float32",
    target: DType = "bfloat16",
    global_scale: bool = False,
    scale_layout: Literal["linear", "swizzled", "swizzled-8x4"] = "linear",
    **options: Unpack[Options],
) -> Verdict:
    """Checks that `fn(data, scales)` is each code times its scale, rounded once to `target`.

    Args:
        fn: The dequantiser.
        element: The dtype of the data.
        block: The (rows, columns) that share a scale. None spans that axis.
        scale_dtype: The dtype of the scales.
        target: The dtype of the result.
        global_scale: The call is `fn(data, scales, global_scale)`, and the global scale multiplies too.
        scale_layout: How the scales lie in memory.
    """
    __tracebackhide__ = True
    check = DequantizeCheck(
        element=format_of(element, ELEMENTS, "element"),
        scaling=scaling_of(block, scale_dtype, global_scale, scale_layout),
        target=format_of(target, GEMM_FLOATS, "target"),
        accepts=accepts_of(options),
    )
    return run(check, fn, options)


@public(Policies, ReferencePrecision)
def assert_quantized(
    data: torch.Tensor,
    scales: torch.Tensor,
    x: torch.Tensor | Callable[..., Any],
    *inputs: Any,
    block: Block = (1, 128),
    global_scale: torch.Tensor | float | None = None,
    slack: Amount = 0.0,
    element: DType | None = None,
    scale_layout: ScaleLayout = "linear",
    scale_mode: Literal["exact"] | MxMode | None = None,
    static: bool = False,
    raises: bool = True,
    **options: Unpack[GivenOptions],
) -> Verdict:
    """Judges codes and scales that you already have, as `check_quantize` would.

    Args:
        data: The codes.
        scales: The scales of the blocks.
        x: The tensor that was quantised. For a fused kernel, a plain torch function that computes that value. If
            it returns a tuple, such as the value and a residual, the value is the first tensor in it.
        inputs: The arguments of that function. The error that the kernel's value may have is derived from it.
        block: The (rows, columns) that share a scale. None spans that axis.
        global_scale: The global scale, as for NVFP4.
        slack: Where `x` is a tensor, the relative error that the kernel's own value may have.
        element: The format of the codes. It is needed only for fp6, and for fp8 codes in uint8.
        scale_layout: How the scales lie in memory.
        scale_mode: How a block's maximum becomes its scale. None finds the mode.
        static: The outermost scale was calibrated, and not taken from `x`.
        raises: False returns a failing verdict instead of raising `Mismatch`.
    """
    __tracebackhide__ = True
    tensors.require_tensors(data=data, scales=scales)
    margin = None
    if callable(x):
        require_unused("where x is a function", slack=slack)
        x, margin = task_of(x, inputs, data.device, options).forward.value_and_margin()
    else:
        precision = {name: options.get(name) for name in ReferencePrecision.__annotations__}
        require_unused("where x is a tensor", inputs=bool(inputs), **precision)
    tensors.require_tensors(x=x)
    if not x.numel() or not x.ndim:
        raise InputError(f"x has shape {tuple(x.shape)}, so nothing can be checked")
    if slack >= 1:
        raise InputError(f"slack takes a relative error from 0 up to 1, got {slack!r}")
    if element is None and data.dtype == torch.uint8 and data.numel() == x.numel():
        raise InputError("data is uint8 with one code in each byte; say which format with element=")
    scale_dtype: DType = E8M0 if scales.dtype in (torch.uint8, torch.int32) else scales.dtype
    if scales.dtype == torch.uint8 and global_scale is not None:
        scale_dtype = E4M3
    check = quantize_check(
        scaling_of(block, scale_dtype, global_scale is not None, scale_layout),
        {**options, "scale_mode": scale_mode},
        is_inexact=static or slack > 0 or margin is not None,
        source=format_of(x.dtype, WIDE, "x"),
        element=format_of(element or (E2M1 if data.dtype == torch.uint8 else data.dtype), ELEMENTS, "data"),
        given=True,
        calibrated=static,
    )
    outputs = (
        [data, scales] if global_scale is None else [data, scales, torch.as_tensor(global_scale, dtype=torch.float32)]
    )
    check, results = pieces(check, x, outputs, slack, margin)
    return driver.judge_given(check, results, context.current(), data.device, raises, check.diagnoser.pieces)
