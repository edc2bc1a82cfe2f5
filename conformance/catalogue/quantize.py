"""Quantisers and dequantisers.

The facts of a region of scales are an `ops.quantize.result.Quantized`, and those of a region of elements its
`Elements`.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from conformance.catalogue.cast import SOFTWARE_E5M2, SUBNORMAL_RESULT
from conformance.catalogue.terms import RECENT_TORCHAO, Case, Region, case_id
from conformance.core.formats import BF16, E2M1, E4M3, E8M0, FP32, GEMM_FLOATS, OCP_FP8, OVERFLOW_POLICIES, SUB_BYTE
from conformance.core.scaling import SCALE_MODES

POLICIES: dict[str, tuple[str, ...]] = {
    "nonfinite": ("nan", "max-scale", "exponent", "skip", "max-scale-skip-nan", "exponent-skip-nan"),
    "inf_element": OVERFLOW_POLICIES,
    "computes_in": ("bfloat16", "float16"),
    "padding": ("zero", "any"),
    "scale": ("divisor", "multiplier"),
    "global_scale": ("divisor", "multiplier"),
    "scale_mode": ("exact", "rceil", "floor", "even", "from-1.75", "ceil"),
    # From the strictest: where a NaN or Inf of the input must show once the output is decoded.
    "nan": ("block", "element", "dropped"),
    "inf": ("block", "element", "saturated", "dropped"),
}
# These take a number, which a check measures.
MEASURED_POLICIES = ("amax_floor", "scale_floor", "amax_epsilon", "amax_cap", "zero_scale", "top")

_MX = ("mx-cast/*", "mx-kernel/*")
_ULP = 2 * FP32.unit_roundoff
# A float32 log2 of up to 2^7 has 7 fewer bits for its fraction, so it confuses this many ulps with a power of two.
_ULPS_LOST_BY_LOG2 = 128
# Below a power of two the ulps are half as wide, and the scales in question are under 2^64.
_ULPS_BELOW_A_POWER = 64


def _just_above_threshold(it: Any) -> Any:
    excess = it.significand(it.finite_amax) - it.element.max / 2**it.element.emax
    return (excess > 0) & (excess <= _ULPS_LOST_BY_LOG2 * _ULP) & _is_near(it)


def _is_near(it: Any) -> Any:
    """Whether a scale is at most about one step off: it takes the block's maximum to near the largest element."""
    scaled = it.finite_amax / it.scales.values
    return (scaled >= it.element.max / 4) & (scaled <= it.element.max * 2)


# Its facts are those of either stage.
NAN_BLOCK = Region("nan-block", "the scale and elements of an MX block that holds NaN", _MX, lambda it: it.in_nan_block)
OF_MX_SCALES = (
    Region(
        "just-above-rceil-threshold",
        "the scale of a block whose maximum is at most 128 ulps above the largest element times a power of two",
        _MX,
        _just_above_threshold,
    ),
    Region(
        "maximum-rounds-up-in-bf16",
        "the scale of a block whose maximum rounds to the next binade in bf16",
        _MX,
        lambda it: (it.significand(it.finite_amax) >= 2 - BF16.unit_roundoff) & _is_near(it),
    ),
    Region(
        "maximum-rounds-past-float32",
        "a NaN scale for a finite block whose maximum rounds up to 2^128",
        _MX,
        lambda it: (it.scales.bits == E8M0.nan_code) & it.rounds_past_float32,
    ),
    NAN_BLOCK,
)
OF_MX_ELEMENTS = (
    Region(
        "scale-code-0",
        "an element that is too small, in an MX block whose scale code is 0",
        _MX,
        lambda it: (it.scale_code == 0) & (abs(it.got.values) <= abs(it.cast(it.value))),
    ),
    NAN_BLOCK,
    Region(
        "clipped-element",
        "an MX element beyond the element type's range once scaled, that became Inf or NaN",
        _MX,
        lambda it: (abs(it.value) > it.target.max) & ~(abs(it.got.values) <= it.target.max),
    ),
    SUBNORMAL_RESULT,
    SOFTWARE_E5M2,
)
JUST_BELOW_POWER_OF_TWO = Region(
    "scale-just-below-power-of-two",
    "a dynamic scale at most 64 ulps below a power of two",
    ("float8-cast/*",),
    lambda it: 2 - it.significand(it.multiplier) <= _ULPS_BELOW_A_POWER * _ULP,
)
VANISHING_ROW = Region(
    "vanishing-row",
    "NaN under a scale of 0, in a row whose maximum divided by the fp8 maximum is 0 in the source type",
    ("float8-tensor/*",),
    lambda it: it.in_vanishing_block & (it.scale_code == 0) & (it.got.values != it.got.values),
)
# Its facts are an `ops.quantize.dequantize.Dequantized`.
SCALE_OUTSIDE_RANGE = Region(
    "scale-outside-output-range",
    "a dequantised element whose scale the output type cannot hold, if it is right for the scale rounded to that type",
    ("mx-dequantize/*",),
    lambda it: ((it.scale > it.target.max) | (it.scale < it.target.min_positive)) & it.right_for_a_rounded_scale,
)
ZERO_TENSOR = Region(
    "zero-tensor",
    "a NaN scale for an input that is all zeros, or so small that its global scale is 0",
    ("nvfp4-cast/*",),
    lambda it: (it.all_zero or it.outer == 0) and it.scales.values != it.scales.values,
)
REGIONS = (ZERO_TENSOR, *OF_MX_SCALES, *OF_MX_ELEMENTS, SCALE_OUTSIDE_RANGE, JUST_BELOW_POWER_OF_TWO, VANISHING_ROW)


def cases() -> Iterator[Case]:
    for group in (_mx, _sub_byte, _blockwise, _mx_kernels, _float8_training, _fbgemm_rowwise):
        yield from group()


def _mx() -> Iterator[Case]:
    for source, element, mode in product((BF16, FP32), OCP_FP8, SCALE_MODES):
        params = {"source": source, "element": element, "scale_mode": mode}
        case = Case(case_id("mx-cast", source, element, mode), params, ("torchao",))
        yield case
        if source == BF16 and mode in ("floor", "rceil"):
            yield case.as_compiled("compile_fp8")
        if (source, element, mode) == (BF16, E4M3, "rceil"):
            yield Case(f"{case.id}/swizzled", params | {"scale_layout": "swizzled"}, RECENT_TORCHAO)
            yield from case.as_large()
    for element, target in product(OCP_FP8, GEMM_FLOATS):
        case = Case(case_id("mx-dequantize", element, target), {"element": element, "target": target}, RECENT_TORCHAO)
        yield case
        if (element, target) == (E4M3, BF16):
            yield from case.as_large()


def _sub_byte() -> Iterator[Case]:
    for source, element, mode in product((BF16, FP32), SUB_BYTE, SCALE_MODES):
        params = {"source": source, "element": element, "scale_mode": mode}
        quick = mode == "rceil" or (source == BF16 and (element == E2M1 or mode == "floor"))
        yield Case(case_id("mx-cast", source, element, mode), params, RECENT_TORCHAO, "quick" if quick else "full")
    for source, (name, two_levels) in product((BF16, FP32), {"one-level": False, "two-level": True}.items()):
        yield Case(case_id("nvfp4-cast", source, name), {"source": source, "global_scale": two_levels}, RECENT_TORCHAO)


def _blockwise() -> Iterator[Case]:
    for source, block in product((BF16, FP32), ((1, 128), (128, 1), (128, 128))):
        name, params = case_id("blockwise-cast", source, "x".join(map(str, block))), {"source": source, "block": block}
        yield Case(name, params, (*RECENT_TORCHAO, "torchao_blockwise"), "quick" if source == BF16 else "full")


def _mx_kernels() -> Iterator[Case]:
    """Never fp16: the CUDA operator accepts it and then exits the process."""
    triton, cuda = ("mxfp8_cast", "torchao", "torchao_triton"), ("mxfp8_cast", "torchao", "torchao_cuda_op")
    # The sources that each takes, what it needs, and what more it needs past 2^31 elements.
    kernels = {
        "cuda-dim1": ((BF16, FP32), cuda, ()),
        "triton-dim0": ((BF16,), triton, ("torchao_triton_int64",)),
        "triton-dim1": ((BF16, FP32), triton, ("torchao_triton_int64",)),
        "to-mx-transposed": ((BF16, FP32), ("torchao",), ()),
    }
    for kernel, (sources, requires, index_requires) in kernels.items():
        for source, mode in product(sources, ("floor", "rceil")):
            params = {"kernel": kernel, "source": source, "scale_mode": mode}
            case = Case(case_id("mx-kernel", kernel, source, mode), params, requires)
            yield case
            if (source, mode) == (BF16, "rceil"):
                yield from case.as_large(index_requires)
            if kernel == "cuda-dim1":
                yield Case(case_id("mx-opcheck", kernel, source, mode), params, requires)


def _float8_training() -> Iterator[Case]:
    axes = {"tensorwise": None, "rowwise": -1, "columnwise": 0}
    for source, target, (name, axis), power_of_two in product(GEMM_FLOATS, OCP_FP8, axes.items(), (False, True)):
        params = {"source": source, "target": target, "axis": axis, "power_of_two": power_of_two}
        name = case_id("float8-cast", source, target, name, "power-of-two" if power_of_two else "free")
        quick = source == FP32 or (source, target) == (BF16, E4M3)
        case = Case(name, params, RECENT_TORCHAO, "quick" if quick else "full")
        yield case
        if (source, target, power_of_two) == (BF16, E4M3, False):
            yield from case.as_large()
    for source in GEMM_FLOATS:
        yield Case(case_id("float8-tensor", source), {"source": source}, RECENT_TORCHAO)


def _fbgemm_rowwise() -> Iterator[Case]:
    requires = ("cuda", "fbgemm", "fbgemm_cuda")
    for name, forward in (("forward", True), ("backward", False)):
        group = [
            Case(case_id("fp8-rowwise", source, name), {"source": source, "forward": forward}, requires)
            for source in GEMM_FLOATS
        ]
        group.append(Case(case_id("fp8-rowwise-dequantize", name), {"forward": forward}, requires))
        for case in group:
            yield case
            if forward:
                yield from case.as_large()
