"""The GPUs side by side on the same cases: the error of each, and the atol and rtol that a test should give it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from conformance.catalogue import matches
from conformance.core.records import CaseRecord, ErrorPoint
from conformance.reporting.summary import Device, percent, share_used

STATED_K = 4096
ASSUMPTIONS = (
    f"For a 4096 x 4096 x {STATED_K} product of standard normal operands, against float64. atol scales with the "
    "size of the outputs. The error is the run's own, as a share of a typical output; atol and rtol are derived from "
    "the model of that GPU, and pass every way of summing that the flags allow."
)
# One case for each arithmetic, flag and output type. The others would repeat these.
_COMPARED = (
    "addmm/*/blas/ieee",
    "addmm/*/blas/tf32",
    "addmm/*/blas/full",
    "addmm/*/blas/reduced",
    "addmm/float16/blas/full-fp16-accumulation",
    "scaled-mm/tensor/e4m3fn-e4m3fn/float32/slow",
    "scaled-mm/tensor/e4m3fn-e4m3fn/float32/fast",
    "scaled-mm/*/e4m3fn-e4m3fn/bfloat16/slow",
    "functional-scaled-mm/*fp4/bfloat16",
    "user/*",
)
# The end of a case id with a flag on, that with it off, and what users call the flag.
_FLAGS = (
    ("/reduced", "/full", "reduced-precision reduction"),
    ("/fast", "/slow", "fast accumulation"),
    ("/tf32", "/ieee", "TF32"),
)
_COSTLY = 4


def typical_error(point: ErrorPoint) -> float:
    """As a share of a typical output. For normal operands the sum of |a||b| is 2K/pi, and an output the root of K."""
    return point.rms * 2 / math.pi * math.sqrt(point.k)


def _normal_points(record: CaseRecord | None) -> list[ErrorPoint]:
    points = {each.k: each for each in record.errors if each.inputs == "normal" and each.k} if record else {}
    return [points[k] for k in sorted(points)]


@dataclass(frozen=True)
class SideBySide:
    devices: Sequence[Device]

    @cached_property
    def _records(self) -> list[dict[str, CaseRecord]]:
        return [{each.id: each for each in device.records} for device in self.devices]

    def _stated(self, case: str) -> list[ErrorPoint | None]:
        return [next((p for p in _normal_points(each.get(case)) if p.k == STATED_K), None) for each in self._records]

    @cached_property
    def cases(self) -> list[str]:
        named = {case for records in self._records for case in records if matches(_COMPARED, case)}
        return sorted(case for case in named if any(self._stated(case)))

    @property
    def rows(self) -> list[list[str]]:
        return [[case, *map(_cell, self._stated(case))] for case in self.cases]

    @property
    def own_rows(self) -> list[list[str]]:
        """Of the tests that call `assert_close`."""
        cases = {
            case
            for records in self._records
            for case, each in records.items()
            if each.tolerance and each.tolerance.needed
        }
        return [[case, *(_own_cell(records.get(case)) for records in self._records)] for case in sorted(cases)]

    @property
    def curves(self) -> dict[str, list[list[tuple[int, float]]]]:
        """For each case and each device, (K, typical error)."""
        return {
            case: [
                [(p.k, typical_error(p)) for p in _normal_points(records.get(case)) if p.rms]
                for records in self._records
            ]
            for case in self.cases
        }

    @property
    def remarks(self) -> list[str]:
        return [*self._identical(), *self._costly_flags()]

    def _identical(self) -> Iterator[str]:
        for (one, ours), (other, theirs) in combinations(zip(self.devices, self._records, strict=True), 2):
            shared = [
                case
                for case in self.cases
                if case in ours and case in theirs and ours[case].executed and theirs[case].executed
            ]
            digests = [(ours[case].outputs_digest, theirs[case].outputs_digest) for case in shared]
            if digests and all(first and first == second for first, second in digests):
                yield f"{one.label} and {other.label} are identical, bit for bit, on their {len(shared)} cases here."

    def _costly_flags(self) -> Iterator[str]:
        for case in self.cases:
            for on, off, flag in (each for each in _FLAGS if case.endswith(each[0])):
                pairs = zip(self.devices, self._stated(case), self._stated(case.removesuffix(on) + off), strict=True)
                costs = [
                    f"{loose.atol:g} against {tight.atol:g} on {device.label}"
                    for device, loose, tight in pairs
                    if loose and tight and loose.atol and tight.atol and loose.atol > _COSTLY * tight.atol
                ]
                if costs:
                    yield f"In {case}, {flag} costs most of the tolerance: atol {'; '.join(costs)}."


def _cell(point: ErrorPoint | None) -> str:
    if point is None:
        return "not run"
    pair = f"; atol {point.atol:g}, rtol {point.rtol:.2g}" if point.atol is not None else ""
    return f"error {typical_error(point):.1e}{pair}"


def _own_cell(record: CaseRecord | None) -> str:
    if not record or not record.tolerance or not record.tolerance.needed:
        return "not run"
    atol, rtol = record.tolerance.needed
    return f"needs atol {atol:g}, rtol {rtol:g}; {percent(share_used(record))} used"
