"""The public checks. docs/own-kernels.md describes the keywords that they share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from conformance import context, tensors
from conformance import scaling as scalings
from conformance.catalogue import POLICIES
from conformance.engine import driver
from conformance.engine.accepts import Accepts
from conformance.engine.calling import Subject
from conformance.engine.witness import Witness
from conformance.errors import InputError, one_of
from conformance.formats import BF16, E8M0, FP8, FP16, GEMM_FLOATS, OCP_FP8, WIDE, format_of
from conformance.ops.cast.check import CastCheck
from conformance.ops.gemm.addmm import AddmmCheck
from conformance.ops.gemm.flags import Flags, Reduction
from conformance.ops.gemm.given import GivenGemmCheck
from conformance.ops.gemm.scaled_mm import ScaledMmCheck
from conformance.ops.quantize.check import QuantizeCheck
from conformance.records import Verdict
from conformance.scaling import SCALE_LAYOUTS, SCALE_MODES
from conformance.signatures import read_coded, scale_b_is_ambiguous
from conformance.skus.loading import load_registry

Multiples = int | Sequence[int]
Shapes = Sequence[Sequence[int | None]] | None


def _named(**policies: str | None) -> dict[str, str]:
    return {key: one_of(f"{key} policy", value, POLICIES[key]) for key, value in policies.items() if value is not None}


def cast_check(source: object, target: object, accepts: Accepts, **policies: str | None) -> CastCheck:
    source = format_of(source, role="source")
    target = format_of(target, WIDE + FP8 if source.narrow else (*FP8, BF16, FP16), "target")
    if target != E8M0 and policies.get("rounding"):
        raise InputError("rounding is a policy of float8_e8m0fnu only; other targets round ties to even")
    return CastCheck(source=source, target=target, accepts=accepts, policies=_named(**policies))


def check_cast(
    fn: Subject,
    *,
    source: object = "float32",
    target: object = "float8_e4m3fn",
    overflow: str | None = None,
    rounding: str | None = None,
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
    """Checks that `fn(x)` is `x` rounded once to `target`, bit for bit. It may return the codes as uint8.

    `overflow` is "saturate" or "nonfinite"; None finds the policy that `fn` follows and holds it to that.
    `rounding` does the same for an e8m0 target: "nearest", "up" or "down".
    """
    __tracebackhide__ = True
    check = cast_check(
        source,
        target,
        Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged),
        overflow=overflow,
        rounding=rounding,
    )
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )


def mx_check(source: object, element: object, mode: str, axis: int, layout: str, accepts: Accepts) -> QuantizeCheck:
    if axis not in (-2, -1, 0, 1):
        raise InputError(f"inputs are 2-D, so axis is 0 or -1, not {axis!r}")
    mode, layout = one_of("scale mode", str(mode).lower(), SCALE_MODES), one_of("scale layout", layout, SCALE_LAYOUTS)
    return QuantizeCheck(
        source=format_of(source, GEMM_FLOATS, "source"),
        element=format_of(element, OCP_FP8, "element"),
        scaling=scalings.mx(mode, axis % 2, layout),
        accepts=accepts,
    )


def check_mx_cast(
    fn: Subject,
    *,
    source: object = "bfloat16",
    element: object = "float8_e4m3fn",
    scale_mode: str = "rceil",
    axis: int = -1,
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
        policies=_named(nonfinite=nonfinite, padding=padding),
    )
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


def replay(
    witness: Witness | str | PathLike[str],
    fn: Subject | None = None,
    *,
    device: object = None,
    raises: bool = True,
    skus: Sequence[str | PathLike[str]] | str | PathLike[str] | None = None,
) -> Verdict:
    """Runs `fn` on a saved failing input and judges it as the check that saved it did.

    Without `fn` it judges the stored outputs again, which needs no GPU. `skus` then names registry files to lay
    over the shipped one, whose expected failures and overrides replace those of the saved run.
    """
    __tracebackhide__ = True
    witness = witness if isinstance(witness, Witness) else Witness.load(witness)
    if fn is not None:
        if skus is not None:
            raise InputError("skus applies to stored outputs only; leave out the function, or use --sku-file in pytest")
        return driver.rerun(witness, fn, context.current(), device, raises)
    overlays = [skus] if isinstance(skus, str | PathLike) else skus
    registry = None if overlays is None else load_registry([Path(path) for path in overlays])
    return driver.judge_recorded(witness, registry, context.current(), raises)
