"""Applies expected failures to comparisons, and adds up the figures of one check."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from conformance.catalogue import REGIONS
from conformance.core.records import ACCUMULATIONS, Accumulation, CaseRecord, ErrorPoint, ExpectationResult, Tolerance
from conformance.core.sizes import Shape
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Observation, Outputs, Terms, Unjudged
from conformance.engine.samples import Operand, Sample
from conformance.engine.sweep import spelled
from conformance.reference.compiled import Array, c_ordered
from conformance.skus.conditions import meets
from conformance.skus.expectations import Expectation
from conformance.skus.schema import InlineRegion

# Registry files may call a quantiser's elements by the name of a cast's layer.
_SAME_LAYER = {"elements": "codes"}


def merged_tolerance(tolerances: Iterable[Tolerance | None]) -> Tolerance | None:
    if not (given := [each for each in tolerances if each]):
        return None
    figures = {
        name: max(values)
        for name in ("used", "derived", "overridden", "override_used", "detects")
        if (values := [value for each in given if (value := getattr(each, name)) is not None])
    }
    rule = "; ".join(dict.fromkeys(each.rule for each in given))
    override = next((each.override for each in given if each.override), None)
    needed, advised = _widest([each.needed for each in given]), _widest([each.advised for each in given])
    return Tolerance(rule=rule, override=override, needed=needed, advised=advised, **figures)


def _widest(pairs: Sequence[tuple[float, float] | None]) -> tuple[float, float] | None:
    given = [pair for pair in pairs if pair]
    return (max(atol for atol, _ in given), max(rtol for _, rtol in given)) if given else None


def loosest(accumulations: Iterable[str]) -> Accumulation:
    seen = set(accumulations)
    return next((each for each in reversed(ACCUMULATIONS) if each in seen), "")


class Tally:
    """Judges the calls of one check, and keeps the running totals from which its record is made."""

    def __init__(self, check: Check, terms: Terms, expectations: Sequence[Expectation]) -> None:
        self.check, self.terms = check, terms
        self._entries = {each.id: each.entry for each in expectations}
        self.results = {
            each.id: ExpectationResult.of(
                each.id, each.entry.excuses, each.measured, each.strict, each.entry.reason, each.entry.link
            )
            for each in expectations
        }
        self.checked, self.mismatched = Counter[str](), Counter[str]()
        self.warnings: list[str] = []
        self.coverage: list[str] = []
        # The forms of input that the kernel refused, and the shapes that it called unsupported.
        self.refused: set[str] = set()
        self.unsupported: list[Shape] = []
        # Whether the kernel was seen to be deterministic, and batch-invariant.
        self.properties: dict[str, str] = {}
        self._accumulation: Accumulation = ""
        self._unjudged = Counter[Unjudged]()
        self._judged_labels: set[str] = set()
        self._reasons: dict[str, Unjudged] = {}
        self._tolerances: list[Tolerance | None] = []
        self._points: list[ErrorPoint] = []
        self._inputs, self._outputs = hashlib.sha256(), hashlib.sha256()

    def find_policies(self, calls: Sequence[tuple[Sample, Outputs]], claimed: Mapping[str, str]) -> None:
        """Of the policies that nobody named, takes those with the fewest misses on these calls."""
        finder, named = self.check.parts.policies, {**claimed, **self.check.policies}
        if finder is None:
            return
        candidates = [
            replace(self.terms, policies=policies, required=tuple(key for key in policies if key in named))
            for policies in finder.candidates(calls, named)
        ]

        def misses(terms: Terms) -> int:
            return sum(each.count for call in calls for each in self.judge(*call, terms).misses)

        self.terms = min(candidates, key=misses) if len(candidates) > 1 else candidates[0]

    def judge(self, sample: Sample, outputs: Outputs, terms: Terms | None = None) -> Observation:
        comparisons = []
        for each in self.check.compare(sample, outputs, terms or self.terms):
            comparisons.append(each)
            if self.results and each.has_misses:
                self._excuse(each, sample)
            if (each.part or each.ends_if_wrong) and each.has_misses:
                break  # the other parts of a large result, or the other results, would only take time
        return Observation(sample, outputs, comparisons)

    def _excuse(self, comparison: Comparison, sample: Sample) -> None:
        """Where one entry explains all that is excused, another gets no credit for a few outputs that fit it too."""
        masks = {name: comparison.wrong & self._inside(name, comparison, sample) for name in self.results}
        excused = np.logical_or.reduce(list(masks.values()))
        whole = {name: mask for name, mask in masks.items() if np.array_equal(mask, excused)}
        comparison.excused, comparison.excused_by = np.asarray(excused), whole or masks
        comparison.wrong = comparison.wrong & ~excused

    def _inside(self, name: str, comparison: Comparison, sample: Sample) -> Array:
        entry = self._entries[name]
        inside = self._in_region(entry.region, comparison, sample)
        if entry.max_error is None or not inside.any():
            return inside
        return np.asarray(inside & (comparison.error_shares(sample.data) <= entry.max_error))

    @staticmethod
    def _in_region(region: str | InlineRegion, comparison: Comparison, sample: Sample) -> Array:
        if isinstance(region, str):
            return comparison.inside(REGIONS[region], sample)
        sizes = sample.sizes
        layer = _SAME_LAYER.get(comparison.layer, comparison.layer)
        if region.layer not in (None, comparison.layer, layer) or not all(
            key in sizes and meets(sizes[key], condition) for key, condition in region.shape.items()
        ):
            return np.asarray(False)
        return np.asarray(not region.magnitude or meets(comparison.magnitudes, region.magnitude))

    def excused_by(self, name: str, observation: Observation) -> list[tuple[Comparison, Array]]:
        masks = [(each, each.excused_by[name]) for each in observation.comparisons if name in each.excused_by]
        return [(each, mask) for each, mask in masks if mask.any()]

    def count(self, observation: Observation, times: int = 1) -> Observation:
        for each in observation.comparisons:
            self.checked[each.layer] += times * each.judged if each.counted else 0
            if each.counted and each.unjudged:
                self._count_unjudged(each)
            misses = each.count
            if misses and each.advisory:
                self.warnings.append(f"{misses:,} of {each.wrong.size:,} outputs {each.note}")
            elif misses:
                self.mismatched[each.layer] += times * misses
            if each.warning:
                self.warnings.append(each.warning)
            self._accumulation = loosest([self._accumulation, each.accumulation])
        for name, result in self.results.items():
            for comparison, mask in self.excused_by(name, observation):
                result.excused += times * int(np.count_nonzero(mask))
                result.example = result.example or comparison.example(mask)
                if self._entries[name].max_error is None:
                    self.terms = replace(self.terms, regions_seen=self.terms.regions_seen | {result.region})
        return observation

    def _count_unjudged(self, comparison: Comparison) -> None:
        self._unjudged.update(comparison.unjudged)
        if comparison.judged:
            self._judged_labels.add(comparison.label)
        else:
            self._reasons[comparison.label] = max(comparison.unjudged, key=comparison.unjudged.__getitem__)

    @property
    def never_judged(self) -> dict[str, Unjudged]:
        """The label of each result of which no output was judged on any input, and the reason."""
        return {label: reason for label, reason in self._reasons.items() if label not in self._judged_labels}

    def measure(self, observation: Observation) -> Observation:
        """Only the fixed corpus feeds digests and error figures, so that two reports are comparable."""
        self._inputs.update(observation.sample.digest)
        for each in observation.comparisons:
            if each.counted:
                for slab in each.whole.slabs():
                    self._outputs.update(_canonical(slab).data)
            if not np.any(each.excused) or each.advisory:
                self._tolerances.append(each.tolerance)
                if each.point:
                    self._points.append(each.point)
        return observation

    def _coverage(self) -> str:
        sentences = list(filter(None, self.coverage))
        sentences += [
            f"Not checked, because {why.value}: {count:,} outputs." for why, count in (+self._unjudged).items()
        ]
        if self.refused:
            sentences.append(f"The kernel refuses {' and '.join(f'some {form}' for form in sorted(self.refused))}.")
        if self.unsupported:
            sentences.append(f"Not checked, because the kernel calls them unsupported: {spelled(self.unsupported)}.")
        return " ".join(sentences)

    def record(self) -> CaseRecord:
        return CaseRecord(
            id="",
            outcome="passed",
            checked=self.checked.total(),
            mismatched=self.mismatched.total(),
            layers=tuple(self.checked),
            policies={**self.terms.policies, **self.properties} or None,
            tolerance=merged_tolerance(self._tolerances),
            errors=tuple(self._points),
            expectations=tuple(self.results.values()),
            warnings=tuple(dict.fromkeys(self.warnings)),
            inputs_digest=self._inputs.hexdigest()[:16],
            outputs_digest=self._outputs.hexdigest()[:16],
            accumulation=self._accumulation,
            coverage=self._coverage(),
        )


def _canonical(got: Operand) -> Array:
    """A change of NaN payload is not a change of result."""
    bits, fmt = c_ordered(got.bits), got.fmt
    # No format has a NaN among the codes of finite magnitudes, but for fnuz, which has only one.
    if (
        fmt is None
        or not bits.size
        or (bits & bits.dtype.type(fmt.sign_bit - 1 if fmt.signed else 0xFF)).max() <= fmt.max_code
    ):
        return bits
    return np.ascontiguousarray(np.where(np.isnan(got.values), fmt.code_for_nan, bits), bits.dtype)
