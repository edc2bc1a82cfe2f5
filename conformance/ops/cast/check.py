"""Element-wise casts, judged bit for bit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.catalogue import POLICIES
from conformance.catalogue.cast import OF_CASTS
from conformance.core.cast_map import MAX_RUNS, CastMap, Run
from conformance.core.formats import E8M0, FP32, OVERFLOW_POLICIES, Format
from conformance.core.records import CaseRecord
from conformance.core.sizes import Shape
from conformance.engine.accepts import filled, require_holdable
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs, Terms, exactly
from conformance.engine.diagnose.experiments import Description, Laboratory
from conformance.engine.parts import BulkRunner, LargeInputs, Parts, Policies, combinations
from conformance.engine.returned import Returned
from conformance.engine.samples import Operand, Sample
from conformance.ops.cast import exhaustive, known_faults, measure
from conformance.ops.cast.inputs import EVERY_VALUE, CastInputs, corpus
from conformance.ops.cast.rule import CastRule
from conformance.ops.shared.arrays import ArrayDiagnoser
from conformance.ops.shared.rounding_facts import Rounded
from conformance.reference.rounding import values_of


@dataclass(frozen=True)
class CastDiagnoser(ArrayDiagnoser):
    source: Format
    target: Format

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        return known_faults.cause(CastRule(self.source, self.target, terms.policies), terms.required, observations)

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterable[Sample]:
        """Every place gets a value that was seen to go wrong."""
        return [filled("trial", np.roll(measure.wrong_inputs(failing), seed), self.source, shape)]

    def describe(self, lab: Laboratory) -> Description | None:
        return measure.describe(lab, CastRule(self.source, self.target, lab.terms.policies))


@dataclass(kw_only=True)
class CastCheck(Check):
    """`fn(x)` must return each element of `x` rounded once from `source` to `target`."""

    kind = "cast"

    source: Format
    target: Format

    def __post_init__(self) -> None:
        if self.source.packed or self.target.packed:
            step = self.accepts.multiple_of
            even = math.lcm(step, 2) if isinstance(step, int) else (*step[:-1], math.lcm(step[-1], 2))
            # A view of packed bytes is no view of the codes.
            plain = self.accepts.contiguous_only or self.source.packed
            self.accepts = replace(self.accepts, multiple_of=even, contiguous_only=plain)
        # The given shapes may differ in rank, so each is held against the multiples on its own.
        for shape in self.accepts.shapes or ():
            replace(self.accepts, shapes=(shape,)).also(*(1,) * len(shape))
            require_holdable([size or 1 for size in shape], shape)

    @cached_property
    def inputs(self) -> CastInputs:
        return CastInputs(self.accepts, self.source, self.target)

    @cached_property
    def parts(self) -> Parts:
        return Parts(
            sweep=self.inputs,
            large=LargeInputs(self.inputs.period),
            policies=Policies(self.inputs.policy_samples, lambda calls, named: combinations(self.choices, named)),
            diagnoser=CastDiagnoser(self.accepts, self.source, self.target),
            exhaust=self._exhaust,
            annotate=self._add_cast_map,
        )

    @property
    def choices(self) -> dict[str, tuple[str, ...]]:
        overflows = self.source.max > self.target.max or (self.source.specials == "ieee" and self.target.narrow)
        candidates: dict[str, tuple[str, ...]] = {}
        if (overflows and self.target.has_nan) or "overflow" in self.policies:
            candidates["overflow"] = OVERFLOW_POLICIES[::-1]
        if self.target == E8M0:
            # Rounding down is also what a truncating kernel does by mistake, so a caller has to name it.
            candidates |= {"rounding": ("nearest", "up"), "nonpositive": POLICIES["nonpositive"]}
        return candidates

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.target, sample["x"].shape)]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        rule = CastRule(self.source, self.target, terms.policies)
        x, got = sample["x"], Operand(outputs[0], self.target)
        expected = rule.expected(x)
        if not self.target.has_nan:
            # Libraries give NaN any code here, so it is no part of the result.
            got = got.with_bits(np.where(np.isnan(x.values), expected.bits, got.bits))
        facts = Rounded(lambda: x.values, got, self.target, rule.cast)
        yield exactly("codes", got, expected, x, regions=OF_CASTS, facts=facts)

    def _exhaust(self, runner: BulkRunner) -> Iterable[Observation]:
        if self.source != FP32 or self.accepts.shapes:
            return ()  # a narrower source is exhausted at every depth, and float64 cannot be
        return exhaustive.every_float32(runner, self.accepts, CastRule(self.source, self.target, runner.terms.policies))

    def _add_cast_map(self, record: CaseRecord, observations: Sequence[Observation], is_compared: bool) -> None:
        record.cast_map = self._cast_map(observations)

    def _cast_map(self, observations: Sequence[Observation]) -> str:
        """The outputs on the sorted inputs, run-length coded."""
        observation = next((each for each in observations if each.sample.name == EVERY_VALUE), None)
        if observation is None or self.accepts.shapes or not (self.source.narrow or self.target.narrow):
            return ""
        x = corpus(self.source, self.target, self.accepts.finite_only)
        got = observation.outputs[0].ravel()[: len(x)]
        got = np.where(np.isnan(values_of(got, self.target)), got.dtype.type(self.target.code_for_nan), got)
        # A run never spans two signs, or NaN and numbers, so that its ends describe all of it.
        traits = got, np.isnan(values_of(x, self.source)), x & x.dtype.type(self.source.sign_bit)
        changes = np.logical_or.reduce([each[1:] != each[:-1] for each in traits])
        starts = np.flatnonzero(np.append(True, changes))
        stops = np.append(starts[1:], len(x))
        runs = [Run(int(x[i]), int(x[j - 1]), int(j - i), int(got[i])) for i, j in zip(starts, stops, strict=True)]
        return str(CastMap(self.source, self.target, runs)) if len(runs) <= MAX_RUNS else ""
