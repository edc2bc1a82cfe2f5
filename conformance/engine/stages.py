"""The order of one check: policies, corpus, the registry's witnesses, Hypothesis, the sweep, then large shapes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from conformance.catalogue import LARGE_SIZES
from conformance.core.errors import Unsupported, unknown
from conformance.engine import large_shapes, random_search, sweep
from conformance.engine.call import Caller, SubjectFault
from conformance.engine.check import Terms
from conformance.engine.comparison import Observation
from conformance.engine.diagnose.registry_entry import witness_samples
from conformance.engine.samples import Sample
from conformance.engine.tally import Tally
from conformance.skus.context import Context
from conformance.skus.expectations import Expectation

# Passing calls are kept as evidence for a diagnosis. At a caller's own shapes, larger ones than this would fill memory.
_LARGEST_KEPT = 1 << 21


class Inspection:
    def __init__(self, call: Caller, now: Context, terms: Terms) -> None:
        self.check, self.call, self.now = call.check, call, now
        self.tally = Tally(self.check, replace(terms, override=now.claims.override), now.claims.expectations)
        self.observations: list[Observation] = []

    @property
    def failed(self) -> bool:
        return any(each.misses for each in self.observations)

    def everything(self, depth: str, sizes: Sequence[str], time_limit: float | None) -> None:
        self._find_policies()
        if "corpus" in sizes:
            self._corpus(depth)
        for expectation in self.now.claims.expectations:
            self._witness(expectation)
        if "corpus" in sizes and not self.failed:
            self._search(depth)
        if "corpus" in sizes and not self.failed:
            self._sweep(depth, sweep.TIME_LIMITS[depth] if time_limit is None else time_limit)
        for size in LARGE_SIZES:
            if size in sizes and not self.failed:
                self._large(size, alone=len(sizes) == 1)

    def sample(self, sample: Sample) -> None:
        if sample.repeats > 1:
            self.observations += large_shapes.judge(self.call, self.tally, sample, self.call.launch(sample))
        else:
            self.observations.append(self.tally.measure(self.tally.count(self.observe(sample))))

    def observe(self, sample: Sample) -> Observation:
        """A refusal that the check allows gives an observation with nothing in it."""
        try:
            return self.tally.judge(sample, self.call(sample))
        except SubjectFault as fault:
            if not fault.crashed or not (kind := self.check.may_refuse(sample)):
                raise
        self.tally.refused.add(kind)
        return Observation(sample, (), [])

    def cast_map(self) -> str:
        return self.check.cast_map(self.observations)

    def _corpus(self, depth: str) -> None:
        for samples, measured in ((self.check.directed(depth), True), (self.check.supplement(depth), False)):
            for sample in chain.from_iterable(map(self.check.fitted, samples)):
                observation = self.tally.count(self.observe(sample))
                if not observation.outputs:
                    continue
                if measured:
                    self.tally.measure(observation)
                costly = self.check.accepts.shapes and sample.size + observation.outputs[0].size > _LARGEST_KEPT
                if observation.misses or not costly:
                    self.observations.append(observation)
                if observation.misses and costly:
                    return

    def _sweep(self, depth: str, time_limit: float) -> None:
        reach = sweep.extent(self.now, depth)
        if (space := self.check.space(reach)) is None:
            return
        shapes = sweep.Sweep(space, sweep.shapes_of(self.check, space, reach), time_limit, self.now)
        for turn, shape in enumerate(shapes):
            for sample in self.check.at_shape(shape, turn):
                if (observation := self.tally.swept(self.observe(sample))).misses:
                    self.observations.append(observation)
                    return
        self.tally.coverage = shapes.coverage(self.check.accepts, self.check.coverage_hint())
        if shapes.left_out:
            self.tally.warnings.append(shapes.left_out)

    def _search(self, depth: str) -> None:
        if smallest := random_search.smallest_failure(self.tally, self.observe, depth):
            self.observations.append(self.tally.count(smallest))
        elif depth == "exhaustive":
            self.observations += self.check.exhaust(self)

    def _large(self, size: str, alone: bool) -> None:
        try:
            if self.check.accepts.shapes:
                raise Unsupported("only the given shapes are tried")
            for sample, outputs in (
                large_shapes.past_grid_limit(self.call)
                if size == "grid"
                else large_shapes.past_index_limit(self.call, alone)
            ):
                self.observations += large_shapes.judge(self.call, self.tally, sample, outputs)
                outputs.clear()
                if self.failed:
                    return
        except Unsupported as reason:
            if alone:
                raise
            if not self.check.accepts.shapes:
                self.tally.warnings.append(f"not run {LARGE_SIZES[size].replace('-', ' ')}: {reason}")

    def _find_policies(self) -> None:
        samples = chain.from_iterable(map(self.check.fitted, self.check.policy_samples()))
        calls = [(sample, self.call(sample)) for sample in samples]
        self.tally.find_policies(calls, self.now.claims.policies)
        # The first call is where an autotuner or a fresh workspace goes wrong.
        for call in calls:
            if (observation := self.tally.judge(*call)).misses:
                self.observations.append(self.tally.count(observation))

    def _witness(self, expectation: Expectation) -> None:
        if (entry := expectation.entry.witness) is None:
            return
        if not (samples := witness_samples(self.check, entry)):
            names = [each.name for each in self.check.directed("quick")]
            problem = unknown("sample", entry.sample, names) if entry.sample else "it needs a `sample` here"
            self.tally.warnings.append(f"the witness of {expectation.id} did not run: {problem}")
            return
        result = self.tally.results[expectation.id]
        result.witness = "passed"
        for sample in samples:
            observation = self.observe(replace(sample, name=f"witness of {expectation.id}"))
            if observation.misses:
                self.observations.append(self.tally.count(observation))
            if excused := self.tally.excused_by(expectation.id, observation):
                comparison, mask = excused[0]
                result.witness, result.example = (
                    "failed",
                    f"{comparison.layer} {comparison.show(comparison.plainest_miss(mask))}",
                )
                return
