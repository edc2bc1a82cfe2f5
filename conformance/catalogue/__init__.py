"""The built-in cases, and the vocabulary that a registry may use about them. Each operation has a file here.

Case ids and region names are a promise: users key their expectations and their stored reports on them.
"""

import re
from collections.abc import Iterable
from functools import cache

from conformance.catalogue import cast, embedding, gemm, quantize
from conformance.catalogue.terms import ANY_OPERATION, DEPTHS, LARGE_SIZES, Case, Region

__all__ = [
    "COMPARED",
    "DEPTHS",
    "EMULATED_OPERATIONS",
    "LARGE_SIZES",
    "MEASURED_POLICIES",
    "POLICIES",
    "REGIONS",
    "USER_PREFIX",
    "Case",
    "Region",
    "cases",
    "matches",
    "matching",
    "runs_in_the_emulator",
]

_OPERATIONS = (cast, quantize, gemm, embedding)

USER_PREFIX = "user/"
EMULATED_OPERATIONS = (
    "addmm",
    "addmm-upstream",
    "split-k-detector",
    "scaled-mm",
    "functional-scaled-mm",
    "bmm",
    "grouped-mm",
    "scaled-grouped-mm",
)
# The cases that a report sets side by side: one for each arithmetic, flag and output type.
COMPARED = (
    "addmm/*/blas/ieee",
    "addmm/*/blas/tf32",
    "addmm/*/blas/full",
    "addmm/*/blas/reduced",
    "addmm/float16/blas/full-fp16-accumulation",
    "scaled-mm/tensor/e4m3fn-e4m3fn/float32/slow",
    "scaled-mm/tensor/e4m3fn-e4m3fn/float32/fast",
    "scaled-mm/*/e4m3fn-e4m3fn/bfloat16/slow",
    "scaled-mm/tensor/e4m3fn-e4m3fn/bfloat16/fast",
    "functional-scaled-mm/*fp4/bfloat16",
    "user/*",
)
REGIONS: dict[str, Region] = {
    region.name: region for regions in (ANY_OPERATION, *(each.REGIONS for each in _OPERATIONS)) for region in regions
}
POLICIES = cast.POLICIES | quantize.POLICIES
MEASURED_POLICIES = quantize.MEASURED_POLICIES


@cache
def cases() -> dict[str, Case]:
    return {case.id: case for operation in _OPERATIONS for case in operation.cases()}


@cache
def _pattern(pattern: str, any_case: bool) -> re.Pattern[str]:
    # Not fnmatch: brackets are part of users' case ids. Each inner `*` is atomic, so matching stays linear.
    first, *rest = map(re.escape, pattern.split("*"))
    inner = "".join(f"(?=(?P<g{i}>.*?{piece}))(?P=g{i})" for i, piece in enumerate(rest[:-1]))
    return re.compile(first + inner + (f".*{rest[-1]}" if rest else ""), re.DOTALL | (re.IGNORECASE if any_case else 0))


def matches(patterns: Iterable[str], text: str, any_case: bool = True) -> bool:
    """Whole-text match, where `*` stands for any characters, slashes included."""
    return any(_pattern(pattern, any_case).fullmatch(text) for pattern in patterns)


def matching(patterns: Iterable[str]) -> list[str]:
    return [case_id for case_id in cases() if matches(patterns, case_id)]


def runs_in_the_emulator(case_id: str) -> bool:
    """Whether an emulated run takes the real code of this case. For `EMULATED_OPERATIONS`, a model stands in."""
    return case_id.startswith((USER_PREFIX, "mx-kernel/triton-"))
