"""Element-wise casts, judged bit for bit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.catalogue import POLICIES
from conformance.catalogue.cast import OF_CASTS
from conformance.core.cast_map import MAX_RUNS, CastMap, Run
from conformance.core.formats import E8M0, FP32, OVERFLOW_POLICIES, Format, stored_format
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts, filled
from conformance.engine.check import Options, Returned, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs, exactly
from conformance.engine.diagnose.experiments import Description, Laboratory
from conformance.engine.samples import Operand, Sample
from conformance.engine.shapes import Space
from conformance.engine.stages import Inspection
from conformance.ops.cast import exhaustive, inputs, known_faults, measure
from conformance.ops.cast.rule import CastRule
from conformance.ops.shared import arrays
from conformance.ops.shared.arrays import ArrayCheck
from conformance.ops.shared.rounding_facts import Rounded
from conformance.reference.rounding import encode, values_of


@dataclass(kw_only=True)
class CastCheck(ArrayCheck):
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
        for shape in self.accepts.shapes or ():
            replace(self.accepts, shapes=[shape], ragged=True).needing(*(1,) * len(shape))

    def options(self) -> dict[str, Any]:
        return {"source": self.source.name, "target": self.target.name, **self.accepts.options()}

    @classmethod
    def from_options(cls, options: Options) -> "CastCheck":
        source, target = stored_format(options["source"]), stored_format(options["target"])
        return cls(source=source, target=target, accepts=Accepts.from_options(options))

    def directed(self, depth: str) -> Iterable[Sample]:
        return inputs.directed(self.source, self.target, self.accepts)

    def generated(self) -> st.SearchStrategy[Sample]:
        return inputs.generated(self.source, self.target, self.accepts)

    def space(self, depth: str) -> Space:
        """A kernel that fixes its rank gets shapes of that rank."""
        space = arrays.QUICK if depth in ("brief", "quick") else arrays.FULL
        rank = len(self.accepts.multiples(2))
        if rank == 1:
            return replace(space, axes=(inputs.LENGTH,), landmarks=tuple((m * n,) for m, n in space.landmarks))
        leading = (inputs.BATCH,) * (rank - 2)
        landmarks = tuple((1,) * len(leading) + shape for shape in space.landmarks)
        return replace(space, axes=leading + space.axes, landmarks=landmarks)

    def at_shape(self, shape: Shape, turn: int) -> Iterable[Sample]:
        accepts = self.accepts
        if isinstance(accepts.multiple_of, int) and not accepts.shapes and turn % 4 == 3:
            # The same elements in three dimensions, as activations come.
            rows, cols = shape
            batch = next((each for each in (2, 3, 5) if rows % (each * accepts.multiple_of) == 0), 1)
            shape = accepts.fit(batch, rows // batch, cols)
        values = inputs.swept_values(self.source, self.target, accepts.finite_only)
        yield filled(f"shape {list(shape)}, from the sweep", values, self.source, shape, self.swept_layout(turn))

    def exhaust(self, inspection: Inspection) -> Iterable[Observation]:
        if self.source != FP32 or self.accepts.shapes:
            return ()  # a narrower source is exhausted at every depth, and float64 cannot be
        return exhaustive.every_float32(inspection, self._rule(inspection.tally.terms))

    def period(self, cols: int) -> Sample:
        return inputs.period(self.source, self.target, self.accepts, cols)

    def from_values(self, values: Sequence[float]) -> Sample:
        return filled("witness", encode(values, self.source), self.source, self.accepts.fit(len(values)))

    def freedoms(self) -> dict[str, tuple[str, ...]]:
        overflows = self.source.max > self.target.max or (self.source.specials == "ieee" and self.target.narrow)
        freedoms: dict[str, tuple[str, ...]] = {}
        if (overflows and self.target.has_nan) or "overflow" in self.policies:
            freedoms["overflow"] = OVERFLOW_POLICIES[::-1]
        if self.target == E8M0:
            # Rounding down is also what a truncating kernel does by mistake, so a caller has to name it.
            freedoms |= {"rounding": ("nearest", "up"), "nonpositive": POLICIES["nonpositive"]}
        return freedoms

    def policy_samples(self) -> Iterator[Sample]:
        if self.freedoms().keys() <= self.policies.keys():
            return
        hard = inputs.hard_values(self.source, self.target, self.accepts.finite_only)
        if self.source.max > 4 * self.target.max:
            # Enough ordinary overflows that a fault at the source's largest value cannot decide the policy.
            beyond = self.target.max * np.array([1.25, -1.25, 1.5, -1.5, 2, -2, 3, -3, 4, -4])
            hard = np.append(hard, encode(np.tile(beyond, 2), self.source))
        if self.target == E8M0:
            # Far from any tie, so that a fault at the ties cannot pass for another rounding policy.
            hard = np.append(hard, np.resize(encode([1.25, 1.75], self.source), 2 * len(hard)))
        yield filled("hard values", hard, self.source, self.accepts.fit(len(hard)))

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.target, sample["x"].shape)]

    def _rule(self, terms: Terms) -> CastRule:
        return CastRule(self.source, self.target, terms.policies)

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        rule, x, got = self._rule(terms), sample["x"], Operand(outputs[0], self.target)
        if not self.target.has_nan:
            # Libraries give NaN any code here, so it is no part of the result.
            got = got.with_bits(np.where(np.isnan(x.values), rule.expected(x).bits, got.bits))
        facts = Rounded(lambda: x.values, got, self.target, rule.cast)
        yield exactly("codes", got, rule.expected(x), x, regions=OF_CASTS, facts=facts)

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        return known_faults.cause(self._rule(terms), terms.required, observations)

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterable[Sample]:
        """Every place gets a value that was seen to go wrong."""
        return [filled("trial", np.roll(measure.wrong_inputs(failing), seed), self.source, shape)]

    def describe(self, lab: Laboratory) -> Description | None:
        return measure.describe(lab, self._rule(lab.terms))

    def cast_map(self, observations: Sequence[Observation]) -> str:
        observation = next((each for each in observations if each.sample.name == inputs.EVERY_VALUE), None)
        if observation is None or self.accepts.shapes or not (self.source.narrow or self.target.narrow):
            return ""
        x = inputs.corpus(self.source, self.target, self.accepts.finite_only)
        got = observation.outputs[0].ravel()[: len(x)]
        got = np.where(np.isnan(values_of(got, self.target)), got.dtype.type(self.target.code_for_nan), got)
        # A run never spans two signs, or NaN and numbers, so that its ends describe all of it.
        traits = got, np.isnan(values_of(x, self.source)), x & x.dtype.type(self.source.sign_bit)
        changes = np.logical_or.reduce([each[1:] != each[:-1] for each in traits])
        starts = np.flatnonzero(np.append(True, changes))
        stops = np.append(starts[1:], len(x))
        runs = [Run(int(x[i]), int(x[j - 1]), int(j - i), int(got[i])) for i, j in zip(starts, stops, strict=True)]
        return str(CastMap(self.source, self.target, runs)) if len(runs) <= MAX_RUNS else ""
