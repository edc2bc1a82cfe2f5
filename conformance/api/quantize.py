"""The public checks of quantisers and their inverses. docs/quantisers.md describes them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from conformance.api.keywords import Block, Multiples, Shapes, named, scaling_of
from conformance.arguments import tensors
from conformance.core import scaling as scalings
from conformance.core.errors import InputError, one_of
from conformance.core.formats import (
    E2M1,
    E8M0,
    ELEMENTS,
    FP32,
    GEMM_FLOATS,
    MX_ELEMENTS,
    WIDE,
    format_of,
)
from conformance.core.records import Verdict
from conformance.core.scaling import ANY_MX_MODE, MX_MODES
from conformance.engine import driver
from conformance.engine.accepts import Accepts
from conformance.engine.call import Subject, SubjectFault, validated
from conformance.engine.samples import Operand, Sample
from conformance.ops.quantize import layouts
from conformance.ops.quantize.check import QuantizeCheck
from conformance.ops.quantize.dequantize import DequantizeCheck
from conformance.ops.quantize.general import GeneralQuantizeCheck, GivenQuantizeCheck
from conformance.skus import context


def mx_check(
    source: object, element: object, mode: str | None, axis: int, layout: str, accepts: Accepts
) -> QuantizeCheck:
    if axis not in (-2, -1, 0, 1):
        raise InputError(f"inputs are 2-D, so axis is 0 or -1, not {axis!r}")
    mode = ANY_MX_MODE if mode is None else one_of("scale mode", str(mode).lower(), MX_MODES)
    layout = one_of("scale layout", layout, layouts.PUBLIC)
    return QuantizeCheck(
        source=format_of(source, GEMM_FLOATS, "source"),
        element=format_of(element, MX_ELEMENTS, "element"),
        scaling=scalings.mx(mode, axis % 2, layout),
        accepts=accepts,
    )


def check_mx_cast(
    fn: Subject,
    *,
    source: object = "bfloat16",
    element: object = "float8_e4m3fn",
    scale_mode: str | None = "rceil",
    axis: int = -1,
    scale_dtype: object = "float8_e8m0fnu",
    amax_floor: float | None = None,
    scale_floor: float | None = None,
    amax_cap: float | None = None,
    zero_scale: float | None = None,
    nonfinite: str | None = None,
    padding: str | None = None,
    scale_layout: str = "linear",
    column_major: tuple[bool, bool] | None = None,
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
    """Checks `fn(x) -> (data, scales)` on 2-D inputs: first the scales, then the data against those scales.

    "linear" scales have x's shape with `axis` divided by 32, "transposed" ones the reverse of that shape,
    and "swizzled" ones cuBLAS's layout. `column_major` also checks the strides of (data, scales).
    `scale_mode=None` finds the mode. With `scale_dtype="float32"` the scales come as their values.
    """
    __tracebackhide__ = True
    check = replace(
        mx_check(
            source,
            element,
            scale_mode,
            axis,
            scale_layout,
            Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged),
        ),
        column_major=column_major,
        float_scales=format_of(scale_dtype, (E8M0, FP32), "scale_dtype") == FP32,
        policies=named(
            nonfinite=nonfinite,
            padding=padding,
            amax_floor=amax_floor,
            scale_floor=scale_floor,
            amax_cap=amax_cap,
            zero_scale=zero_scale,
        ),
    )
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )


def check_quantize(
    fn: Subject,
    *,
    source: object = "bfloat16",
    element: object = "float8_e4m3fn",
    block: Block = (1, 128),
    scale_dtype: object = "float32",
    global_scale: bool | str = False,
    scale_layout: str = "linear",
    static: bool = False,
    padded_rows: bool = False,
    column_major: tuple[bool, bool] | None = None,
    scale: str | None = None,
    scale_mode: str | None = None,
    amax_floor: float | None = None,
    scale_floor: float | None = None,
    amax_cap: float | None = None,
    zero_scale: float | None = None,
    top: float | None = None,
    nan: str | None = None,
    inf: str | None = None,
    padding: str | None = None,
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
    """Checks `fn(x) -> (data, scales)`, or with `global_scale`, `(data, scales, global scale)`.

    `block` is (rows, columns), where None spans that axis. With `static`, the last of those is an argument and not a
    result: `fn(x, scale) -> data`, or `fn(x, global_scale) -> (data, scales)`. A policy that is None is found, and
    `fn` is held to it everywhere.
    """
    __tracebackhide__ = True
    policies = named(
        scale=scale,
        global_scale=global_scale if isinstance(global_scale, str) else None,
        scale_mode=scale_mode,
        amax_floor=amax_floor,
        scale_floor=scale_floor,
        amax_cap=amax_cap,
        zero_scale=zero_scale,
        top=top,
        nan=nan,
        inf=inf,
        padding=padding,
    )
    layout = one_of("scale layout", scale_layout, layouts.PUBLIC)
    if static and not global_scale and layout != "linear":
        raise InputError("static scales are given in the linear layout; let the function rearrange them")
    check = GeneralQuantizeCheck(
        source=format_of(source, GEMM_FLOATS, "source"),
        element=format_of(element, ELEMENTS, "element"),
        scaling=scaling_of(block, scale_dtype, bool(global_scale), layout),
        static=bool(static),
        padded_rows=bool(padded_rows),
        column_major=column_major,
        accepts=Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged),
        policies=policies,
    )
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )


def check_dequantize(
    fn: Subject,
    *,
    element: object = "float8_e4m3fn",
    block: Block = (1, 128),
    scale_dtype: object = "float32",
    target: object = "bfloat16",
    global_scale: bool = False,
    scale_layout: str = "linear",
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
    """Checks that `fn(data, scales)` is each code times its scale, rounded once to `target`.

    With `global_scale` it is `fn(data, scales, global_scale)`, and that multiplies too.
    """
    __tracebackhide__ = True
    layout = one_of("scale layout", scale_layout, ("linear", "swizzled"))
    check = DequantizeCheck(
        element=format_of(element, ELEMENTS, "element"),
        scaling=scaling_of(block, scale_dtype, bool(global_scale), layout),
        target=format_of(target, GEMM_FLOATS, "target"),
        accepts=Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged),
    )
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )


def assert_quantized(
    data: torch.Tensor,
    scales: torch.Tensor,
    x: torch.Tensor,
    *,
    block: Block = (1, 128),
    global_scale: Any = None,
    slack: float = 0.0,
    element: object = None,
    scale_layout: str = "linear",
    static: bool = False,
    scale: str | None = None,
    scale_mode: str | None = None,
    amax_floor: float | None = None,
    scale_floor: float | None = None,
    amax_cap: float | None = None,
    zero_scale: float | None = None,
    top: float | None = None,
    nan: str | None = None,
    inf: str | None = None,
    padding: str | None = None,
    raises: bool = True,
) -> Verdict:
    """Judges codes and scales that you already have, as `check_quantize` would.

    For a fused kernel, `x` is your reference for the value before quantising, and `slack` is the relative error that
    the kernel's own value may have. `static` says that the outermost scale was calibrated, not taken from `x`.
    `element` is needed only for fp6, and for fp8 codes in uint8.
    """
    __tracebackhide__ = True
    tensors.require_tensors(data=data, scales=scales, x=x)
    if not x.numel() or not x.ndim:
        raise InputError(f"x has shape {tuple(x.shape)}, so nothing can be checked")
    if not isinstance(slack, int | float) or not 0 <= slack < 1:
        raise InputError(f"slack takes a relative error from 0 up to 1, got {slack!r}")
    if element is None and data.dtype == torch.uint8 and data.numel() == x.numel():
        raise InputError("data is uint8 with one code in each byte; say which format with element=")
    policies = named(
        scale=scale,
        global_scale=None,
        scale_mode=scale_mode,
        amax_floor=amax_floor,
        scale_floor=scale_floor,
        amax_cap=amax_cap,
        zero_scale=zero_scale,
        top=top,
        nan=nan,
        inf=inf,
        padding=padding,
    )
    layout = one_of("scale layout", scale_layout, layouts.PUBLIC)
    scale_dtype = E8M0 if scales.dtype in (torch.uint8, torch.int32) else scales.dtype
    check = GivenQuantizeCheck(
        source=format_of(x.dtype, WIDE, "x"),
        element=format_of(element or (E2M1 if data.dtype == torch.uint8 else data.dtype), ELEMENTS, "data"),
        scaling=scaling_of(block, scale_dtype, global_scale is not None, layout),
        calibrated=bool(static),
        policies=policies,
    )
    bits = np.atleast_2d(tensors.bits_of(x))
    sample = Sample("the given tensors", {"x": Operand(bits, check.source)}, {"slack": float(slack)})
    given = [torch.atleast_2d(data), torch.atleast_2d(scales)]
    if global_scale is not None:
        given.append(torch.as_tensor(global_scale, dtype=torch.float32))
    try:
        outputs = [tensors.bits_of(each) for each in validated(sample, given, check.returns(sample))]
    except SubjectFault as fault:
        raise InputError(
            f"with x of shape {list(x.shape)} and block={block}, got {fault.what.removeprefix('returned ')}"
        ) from None
    return driver.judge_given(check, [driver.Given([(sample, "")], outputs)], context.current(), data.device, raises)
