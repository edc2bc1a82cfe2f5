"""The built-in cases, and the vocabulary that a registry may use about them. Each operation has a file here.

Case ids and region names are a promise: users key their expectations and their stored reports on them.
"""

import re
from collections.abc import Iterable
from functools import cache

from conformance.catalogue import cast, embedding, gemm, quantize
from conformance.catalogue.terms import ANY_OPERATION, DEPTHS, LARGE_SIZES, Case, Region

__all__ = [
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
REGIONS: dict[str, Region] = {
    region.name: region for regions in (ANY_OPERATION, *(each.REGIONS for each in _OPERATIONS)) for region in regions
}
POLICIES = cast.POLICIES | quantize.POLICIES
MEASURED_POLICIES = quantize.MEASURED_POLICIES


@cache
def cases() -> dict[str, Case]:
    return {case.id: case for operation in _OPERATIONS for case in operation.cases()}


@cache
def _pattern(pattern: str) -> re.Pattern[str]:
    # Not fnmatch: brackets are part of users' case ids. Each inner `*` is atomic, so matching stays linear.
    first, *rest = map(re.escape, pattern.lower().split("*"))
    inner = "".join(f"(?=(?P<g{i}>.*?{piece}))(?P=g{i})" for i, piece in enumerate(rest[:-1]))
    return re.compile(first + inner + (f".*{rest[-1]}" if rest else ""), re.DOTALL | re.IGNORECASE)


def matches(patterns: Iterable[str], text: str) -> bool:
    """Whole-text match in any letter case, where `*` stands for any characters, slashes included."""
    return any(_pattern(pattern).fullmatch(text) for pattern in patterns)


def matching(patterns: Iterable[str]) -> list[str]:
    return [case_id for case_id in cases() if matches(patterns, case_id)]
