"""The order of one check: its policies, its corpus, the registry's witnesses, Hypothesis, then the large shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from conformance.catalogue import LARGE_SIZES
from conformance.context import Context
from conformance.engine import generating, large
from conformance.engine.calling import Caller
from conformance.engine.check import Terms
from conformance.engine.comparison import Observation
from conformance.engine.samples import Sample
from conformance.engine.tally import Tally
from conformance.errors import Unsupported, unknown
from conformance.skus.expectations import Expectation
from conformance.skus.schema import parse_number


class Inspection:
    def __init__(self, call: Caller, now: Context, terms: Terms) -> None:
        self.check, self.call, self.now = call.check, call, now
        self.tally = Tally(self.check, replace(terms, override=now.claims.override), now.claims.expectations)
        self.observations: list[Observation] = []

    @property
    def failed(self) -> bool:
        return any(each.misses for each in self.observations)

    def everything(self, depth: str, sizes: Sequence[str]) -> None:
        self._find_policies()
        if "corpus" in sizes:
            self._corpus(depth)
        for expectation in self.now.claims.expectations:
            self._witness(expectation)
        if "corpus" in sizes and not self.failed:
            self._search(depth)
        for size in LARGE_SIZES:
            if size in sizes and not self.failed:
                self._large(size, alone=len(sizes) == 1)

    def sample(self, sample: Sample) -> None:
        if sample.repeats > 1:
            self.observations += large.judge(self.call, self.tally, sample)
        else:
            self.observations.append(self.tally.measure(self.tally.count(self.observe(sample))))

    def observe(self, sample: Sample) -> Observation:
        return self.tally.judge(sample, self.call(sample))

    def cast_map(self) -> str:
        return self.check.cast_map(self.observations[0]) if self.observations else ""

    def _corpus(self, depth: str) -> None:
        for sample in self.check.directed(depth):
            self.sample(sample)
        for sample in self.check.supplement(depth):
            self.observations.append(self.tally.count(self.observe(sample)))

    def _search(self, depth: str) -> None:
        if smallest := generating.smallest_failure(self.tally, self.observe, depth):
            self.observations.append(self.tally.count(smallest))
        elif depth == "exhaustive":
            self.observations += self.check.exhaust(self)

    def _large(self, size: str, alone: bool) -> None:
        try:
            for sample in (
                large.past_grid_limit(self.call) if size == "grid" else large.past_index_limit(self.call, alone)
            ):
                self.sample(sample)
                if self.failed:
                    return
        except Unsupported as reason:
            if alone:
                raise
            self.tally.warnings.append(f"not run {LARGE_SIZES[size].replace('-', ' ')}: {reason}")

    def _candidate_terms(self) -> Iterator[Terms]:
        freedoms = self.check.freedoms()
        named = self.now.claims.policies | self.check.policies
        required = tuple(key for key in freedoms if key in named)
        options = [[named[key]] if key in named else candidates for key, candidates in freedoms.items()]
        for choice in product(*options):
            yield replace(self.tally.terms, policies=dict(zip(freedoms, choice, strict=True)), required=required)

    def _find_policies(self) -> None:
        """Of the policies that nobody named, takes those with the fewest misses on a sample that parts them."""
        candidates = list(self._candidate_terms())
        self.tally.terms = candidates[0]
        if len(candidates) == 1:
            return
        sample = self.check.policy_sample()
        outputs = self.call(sample)

        def misses(terms: Terms) -> int:
            self.tally.terms = terms
            return sum(int(np.count_nonzero(each.wrong)) for each in self.tally.judge(sample, outputs).misses)

        self.tally.terms = min(candidates, key=misses)

    def _witness(self, expectation: Expectation) -> None:
        if (entry := expectation.entry.witness) is None:
            return
        if entry.values:
            sample = self.check.from_values([parse_number(text) for text in entry.values])
        else:
            sample = next((each for each in self.check.directed("quick") if each.name == entry.sample), None)
        if sample is None:
            names = [each.name for each in self.check.directed("quick")]
            problem = unknown("sample", entry.sample, names) if entry.sample else "it needs a `sample` here"
            self.tally.warnings.append(f"the witness of {expectation.id} did not run: {problem}")
            return
        observation = self.observe(replace(sample, name=f"witness of {expectation.id}"))
        result, excused = self.tally.results[expectation.id], self.tally.excused_by(expectation.id, observation)
        result.witness = "failed" if excused else "passed"
        if excused:
            comparison, mask = excused[0]
            result.example = f"{comparison.layer} {comparison.show(comparison.plainest_miss(mask))}"
        if observation.misses:
            self.observations.append(self.tally.count(observation))
