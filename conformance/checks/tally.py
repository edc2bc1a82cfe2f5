"""Applies expected failures to comparisons, and adds up the figures of one check."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np

from conformance.cases.samples import Operand, Sample
from conformance.checks.base import Check, Comparison, Observation, Outputs
from conformance.records import CaseRecord, ErrorPoint, ExpectationResult, Tolerance
from conformance.reference.compiled import Array
from conformance.skus.expectations import Expectation


def region_mask(region: str, sample: Sample, comparison: Comparison) -> Array | bool:
    if region == "everywhere":
        return True
    if region == "non-contiguous":
        return not all(each.layout.is_contiguous(each.shape) for each in sample.operands.values())
    return comparison.regions[region]() if region in comparison.regions else False


def merged_tolerance(tolerances: Iterable[Tolerance | None]) -> Tolerance | None:
    if not (given := [each for each in tolerances if each]):
        return None
    figures = {
        name: max(values)
        for name in ("used", "derived", "overridden", "override_used")
        if (values := [value for each in given if (value := getattr(each, name)) is not None])
    }
    rule = "; ".join(dict.fromkeys(part for each in given for part in each.rule.split("; ")))
    override = next((each.override for each in given if each.override), None)
    return Tolerance(rule=rule, override=override, **figures)


class Tally:
    def __init__(self, check: Check, expectations: Iterable[Expectation]) -> None:
        self.check = check
        self.results = {
            each.id: ExpectationResult(
                id=each.id,
                region=each.entry.region,
                evidence="measured" if each.measured else "reported",
                strict=each.strict,
                reason=each.entry.reason,
                link=each.entry.link,
            )
            for each in expectations
        }
        self.checked, self.mismatched = Counter[str](), Counter[str]()
        self.warnings: list[str] = []
        self._tolerances: list[Tolerance | None] = []
        self._points: list[ErrorPoint] = []
        self._inputs, self._outputs = hashlib.sha256(), hashlib.sha256()

    def judge(self, sample: Sample, outputs: Outputs) -> Observation:
        comparisons = list(self.check.compare(sample, outputs))
        for each in comparisons:
            if self.results and each.wrong.any():
                each.excused = np.zeros_like(each.wrong)
                for result in self.results.values():
                    each.excused |= each.wrong & region_mask(result.region, sample, each)
                each.wrong = each.wrong & ~each.excused
        return Observation(sample, outputs, comparisons)

    def excused_by(self, name: str, observation: Observation) -> list[tuple[Comparison, Array]]:
        masks = [
            (each, each.excused & region_mask(self.results[name].region, observation.sample, each))
            for each in observation.comparisons
            if isinstance(each.excused, np.ndarray)
        ]
        return [(each, mask) for each, mask in masks if mask.any()]

    def count(self, observation: Observation, times: int = 1) -> Observation:
        for each in observation.comparisons:
            self.checked[each.layer] += times * each.wrong.size * each.counted
            if misses := int(np.count_nonzero(each.wrong)):
                self.mismatched[each.layer] += times * misses * (not each.advisory)
                if each.advisory:
                    self.warnings.append(f"{misses:,} of {each.wrong.size:,} outputs {each.note}")
            self.warnings += [each.warning] if each.warning else []
        for name, result in self.results.items():
            for comparison, mask in self.excused_by(name, observation):
                result.excused += times * int(np.count_nonzero(mask))
                result.example = (
                    result.example or f"{comparison.layer} {comparison.show(comparison.plainest_miss(mask))}"
                )
        return observation

    def measure(self, observation: Observation) -> Observation:
        """Only the fixed corpus feeds digests and error figures, so that two reports are comparable."""
        self._inputs.update(observation.sample.digest)
        for each in observation.comparisons:
            if each.counted:
                self._outputs.update(_canonical(each.got).data)
            if not np.any(each.excused) or each.advisory:
                self._tolerances.append(each.tolerance)
                self._points += [each.point] if each.point else []
        return observation

    def record(self) -> CaseRecord:
        return CaseRecord(
            id="",
            outcome="passed",
            checked=self.checked.total(),
            mismatched=self.mismatched.total(),
            layers=tuple(self.checked),
            policies=dict(self.check.policies) or None,
            tolerance=merged_tolerance(self._tolerances),
            errors=tuple(self._points),
            expectations=tuple(self.results.values()),
            warnings=tuple(dict.fromkeys(self.warnings)),
            inputs_digest=self._inputs.hexdigest()[:16],
            outputs_digest=self._outputs.hexdigest()[:16],
        )


def _canonical(got: Operand) -> Array:
    """A change of NaN payload is not a change of result."""
    return np.ascontiguousarray(
        np.where(np.isnan(got.values), got.fmt.nan_code, got.bits) if got.fmt else got.bits, got.bits.dtype
    )
