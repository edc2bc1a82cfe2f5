"""Element-wise casts. The regions' facts are an `ops.shared.rounding_facts.Rounded`."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from conformance.catalogue.terms import Case, Region, case_id
from conformance.core.formats import BF16, E4M3, E5M2, E8M0, FP8, FP16, FP32, FP64, OCP_FP8, OVERFLOW_POLICIES, WIDE

POLICIES: dict[str, tuple[str, ...]] = {
    "overflow": OVERFLOW_POLICIES,
    "rounding": ("nearest", "up", "down"),
    "nonpositive": ("magnitude", "nan"),
}
_FLOAT32_QUIET_BIT = 1 << 22

SUBNORMAL_RESULT = Region(
    "subnormal-result",
    "a magnitude, once scaled, below the target's smallest normal value",
    ("cast/*", "mx-cast/*", "mx-kernel/*", "float8-cast/*", "float8-tensor/*", "blockwise-cast/*"),
    lambda it: abs(it.value) < it.target.min_normal,
)
SOFTWARE_E5M2 = Region(
    "software-e5m2",
    "what Triton's software e5m2 cast gives: ties go away from zero, and NaN becomes -0",
    ("cast/*/e5m2", "cast/*/e5m2/*", "mx-cast/*/e5m2/*"),
    lambda it: it.target == E5M2 and it.gave(it.software_e5m2),
)
OF_CASTS = (
    Region(
        "float32-moves-the-result",
        "a result that is right for the float64 input once that is narrowed to float32",
        ("cast/float64/*",),
        lambda it: it.gave(it.cast(it.in_float32)),
    ),
    Region(
        "truncated-to-fp16-first",
        "a result that is right for the input once that is cut toward zero to fp16",
        ("cast/*",),
        lambda it: it.gave(it.cast(it.cut_to_fp16)),
    ),
    SOFTWARE_E5M2,
    Region(
        "below-first-e8m0-tie",
        "a magnitude strictly between 2^-127 and 1.5 * 2^-127 that is rounded up",
        ("cast/*",),
        lambda it: (abs(it.value) > E8M0.min_normal) & (abs(it.value) < 1.5 * E8M0.min_normal) & (it.got.bits == 1),
    ),
    SUBNORMAL_RESULT,
)


def _holds_a_payload(it: Any) -> Any:
    x = it.x.bits
    is_signalling = (it.x.values != it.x.values) & (x & _FLOAT32_QUIET_BIT == 0)
    return is_signalling & (it.got.bits == x & 0xFF | x >> 24 & 0x80)


# The facts of these are an `ops.cast.hfp8.Converted`.
SIGNALLING_NAN = Region(
    "signalling-nan",
    "the code of a float32 NaN whose quiet bit is clear, if it is that NaN's sign and lowest byte",
    ("hfp8-encode/*",),
    lambda it: it.x.fmt == FP32 and _holds_a_payload(it),
)
READ_AS_CONTIGUOUS = Region(
    "read-as-contiguous",
    "a result for a view that is what the same memory gives when it is read as contiguous rows",
    ("hfp8-*",),
    lambda it: it.is_view and it.misread.is_right | SIGNALLING_NAN.holds(it.misread),
)
OF_HFP8 = (SIGNALLING_NAN, READ_AS_CONTIGUOUS)
REGIONS = (*OF_CASTS, *OF_HFP8)

_LARGE = ((BF16, E4M3), (FP32, E4M3), (FP16, E5M2), (E4M3, BF16), (BF16, E8M0))
# (exponent bits, bias)
_HFP8_FORMATS = ((4, 7), (4, 15), (5, 15), (5, 31), (3, 3), (2, 1), (6, 31), (1, 0), (7, 63))


def cases() -> Iterator[Case]:
    narrowing = [*product(WIDE, FP8), *product((FP32, FP64), (BF16, FP16))]
    for source, target in [*narrowing, *product(FP8, WIDE)]:
        case = Case(case_id("cast", source, target), {"source": source, "target": target})
        yield case
        if {source, target} & set(OCP_FP8) and {source, target} & {BF16, FP32}:
            yield case.as_compiled("compile_fp8")
        if (source, target) in _LARGE:
            yield from case.as_large()
    for (bits, bias), operation in product(_HFP8_FORMATS, ("hfp8-encode", "hfp8-decode")):
        case = Case(case_id(operation, f"e{bits}-bias{bias}"), {"exponent_bits": bits, "bias": bias}, ("fbgemm", "cpu"))
        yield case
        if (bits, bias) == _HFP8_FORMATS[0]:
            yield from case.as_large()
