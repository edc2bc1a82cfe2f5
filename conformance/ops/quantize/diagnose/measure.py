"""Measures what a quantiser does to its scales and to its elements. Each stage is described on its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance.core.formats import BF16
from conformance.engine.comparison import Observation
from conformance.engine.diagnose.experiments import MOST_VALUES, Description, Laboratory
from conformance.engine.diagnose.index_names import Indices, Rectangle, names_of, rectangles
from conformance.engine.samples import Operand, Sample, seeded
from conformance.ops.quantize.diagnose.known_faults import Diagnosis, Stage
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules.contract import Contract
from conformance.ops.quantize.rules.limits import BAND, effective
from conformance.ops.shared.value_ranges import Table, explains, spans_of
from conformance.reference.compiled import Array
from conformance.reference.rounding import rounded, value_table

# A clause, and whether it explains one stage of one call.
Finding = tuple[str, Callable[[Observation], bool]]
_LONGEST_BLOCK = 256
# Ranges are read from at most this many right results and as many wrong ones, and then held against all.
_MOST_READ = 1 << 17


def call_of(observation: Observation) -> Quantized:
    call = observation.comparisons[0].facts
    assert isinstance(call, Quantized)
    return call


@dataclass(frozen=True)
class Measurement:
    lab: Laboratory
    contract: Contract

    def describe(self) -> Description | None:
        lab = self.lab
        if math.prod(lab.base) > MOST_VALUES:
            return None
        seen, fresh = self._observed(lab.shapes(2, 300, 100), 10), self._observed(lab.shapes(3), 20)
        failing = [each for each in lab.failing if isinstance(each.comparisons[0].facts, Quantized)]
        clauses, tests = [], []
        for stage, noun, findings in ((0, "scales", self._of_scales), (-1, "elements", self._of_elements)):
            if not any(each.comparisons[stage].count for each in failing):
                continue
            confirmed = (each for each in findings([*seen, *failing]) if all(map(each[1], fresh)))
            clause, test = next(confirmed, (f"some of its {noun} are wrong in a way that was not found", None))
            clauses.append(clause)
            tests.append(test)
        if not any(tests):
            return None
        explained = sum(all(test(each) for test in tests if test) for each in failing)
        return Description(", and ".join(clauses), explained, len(failing))

    def _observed(self, shapes: Sequence[tuple[int, ...]], seed: int) -> list[Observation]:
        samples = (sample for number, shape in enumerate(shapes) for sample in self.lab.trials(shape, seed + number))
        return [self.lab.observe(replace(sample, pool=None)) for sample in [*samples, self._ramp(shapes[0], seed)]]

    def _ramp(self, shape: tuple[int, ...], seed: int) -> Sample:
        """Every bf16 value in the element's range, under a scale of 1, so that the ends of a range come out sharp."""
        element, sample = self.contract.element, next(self.lab.trials(shape))
        values = value_table(BF16)
        values = values[(np.abs(values) >= element.min_positive / 2) & (np.abs(values) <= element.max)]
        ramp = np.resize(seeded("ramp", seed).permutation(values), shape)
        rows, cols = self.contract.scaling.block_in(shape)
        ramp[::rows, ::cols] = element.max
        return sample.with_operands(x=Operand.of(ramp, self.contract.source, sample["x"].layout))

    def _of_scales(self, seen: list[Observation]) -> Iterator[Finding]:
        yield from self._known(seen, scales=True)
        yield from self._lanes()
        yield from self._maps(seen, 0, self._scale_table, ("block maxima", "scale"))
        if all(map(_only_moved, seen)):
            yield "it puts the right scales in the wrong places", _only_moved

    def _of_elements(self, seen: list[Observation]) -> Iterator[Finding]:
        yield from self._known(seen, scales=False)
        yield from self._maps(seen, -1, self._element_table, ("scaled values", "element"))

    def _known(self, seen: list[Observation], scales: bool) -> Iterator[Finding]:
        """A known fault of one stage, whatever is wrong with the other."""

        def cause(observations: Sequence[Observation]) -> str | None:
            unsure = self.contract.unsure_scales if scales else self.contract.unsure_codes
            stages = [
                Stage.of(call_of(each), each.comparisons[0 if scales else -1], unsure(call_of(each)))
                for each in observations
            ]
            return Diagnosis(self.contract, stages if scales else [], [] if scales else stages).cause()

        def holds(observation: Observation) -> bool:
            return bool(cause([*seen, observation]) == phrase)

        # A fault must also predict the outputs that are right.
        passing = [each for each in self.lab.passing if isinstance(each.comparisons[0].facts, Quantized)]
        if (phrase := cause(seen)) and cause([*seen, *passing]) == phrase:
            yield f"it {phrase}", holds

    def _lanes(self) -> Iterator[Finding]:
        """Each block gets its maximum in one lane, far above the rest."""
        scaling, sample = self.contract.scaling, next(self.lab.trials(self.lab.shapes(1, 300, 100)[0]))
        x, axis = sample["x"], 0 if scaling.runs_down else 1
        length = min(scaling.block[axis] or x.shape[axis], x.shape[axis])
        if length > _LONGEST_BLOCK or scaling.block[1 - axis] != 1 or scaling.outer:
            return
        missed, lines = np.zeros(length, bool), np.arange(x.shape[1 - axis])[:, None]
        for first in range(0, length, len(lines)):
            lane = (first + lines) % length
            values = np.where(np.arange(x.shape[axis]) % length == lane, 3.0, 3.0 / 64)
            peaks = Operand.of(values.T if scaling.runs_down else values, self.contract.source, x.layout)
            wrong = self.lab.observe(sample.with_operands(x=peaks)).comparisons[0].wrong
            missed[lane[(wrong.T if scaling.runs_down else wrong)[:, 0], 0]] = True
        for where in names_of(missed, "lane") if not missed.all() else ():
            # A block's length is fixed, so its lanes are best named by number.
            if "last" not in where.phrase or not scaling.block[axis]:
                verb = "are" if "lanes" in where.phrase or "every" in where.phrase else "is"
                yield f"{where.phrase} {verb} left out of the maximum", partial(self._without, where)

    def _without(self, where: Indices, observation: Observation) -> bool:
        call = call_of(observation)
        lines = call.along_rows(call.x)
        length = call.scaling.block[0 if call.scaling.runs_down else 1] or lines.shape[1]
        rest = replace(call, x=call.along_rows(np.where(np.resize(where.among(length), lines.shape[1]), 0, lines)))
        return not self.contract.wrong_scales(rest, self.contract.right_scales(rest)).any()

    def _scale_table(self, observation: Observation) -> tuple[Table, Array]:
        call, judged, fmt = call_of(observation), observation.comparisons[0], self.contract.scaling.scale_format
        table = Table(
            call.amax, judged.got.values, judged.expected.values, lambda x: rounded(x, fmt, "saturate"), 2 * BAND
        )
        # A floor hides a factor, and so does the scale of a zero block.
        unlimited = (call.amax > 0) & (effective(call, call.amax, call.element.max) == call.amax)
        telling = unlimited & (judged.wrong | (judged.expected.values > fmt.min_normal))
        return table, telling & ~np.asarray(judged.excused)

    def _element_table(self, observation: Observation) -> tuple[Table, Array]:
        call, judged = call_of(observation), observation.comparisons[-1]
        table = Table(self.contract.scaled(call), judged.got.values, judged.expected.values, self.contract.cast)
        unsure = self.contract.unsure_codes(call) | judged.excused
        # A kernel that halves or doubles its values has ties of its own among the subnormals.
        for factor in (0.5, 2):
            below, above = (table.cast(table.x * factor * (1 + side * BAND)) for side in (-1, 1))
            unsure = unsure | (below != above)
        return table, np.broadcast_to(~unsure, judged.wrong.shape)

    def _maps(
        self,
        seen: list[Observation],
        stage: int,
        table_of: Callable[[Observation], tuple[Table, Array]],
        nouns: tuple[str, str],
    ) -> Iterator[Finding]:
        widest = max((each.comparisons[stage].wrong for each in seen), key=np.sum)
        for where in dict.fromkeys([*rectangles(np.ones_like(widest))[:1], *rectangles(widest)]):

            def inside(observation: Observation, where: Rectangle = where) -> Table:
                table, counts = table_of(observation)
                return table.take(counts & where.among(counts.shape))

            def holds(observation: Observation, where: Rectangle = where) -> bool:
                wrong = observation.comparisons[stage].wrong
                return not (wrong & ~where.among(wrong.shape)).any() and explains(spans, inside(observation))

            tables = [inside(each) for each in seen]
            x, got, right = (np.concatenate([getattr(each, name) for each in tables]) for name in ("x", "got", "right"))
            if spans := spans_of(_thinned(replace(tables[0], x=x, got=got, right=right))):
                clause = ", and ".join(span.clause(*nouns) for span in spans)
                yield f"in {where.phrase} of its {nouns[1]}s, {clause}" if where.phrase else clause, holds


def _thinned(table: Table) -> Table:
    groups = np.flatnonzero(table.wrong), np.flatnonzero(~table.wrong)
    return table.take(np.concatenate([each[:: 1 + len(each) // _MOST_READ] for each in groups]))


def _only_moved(observation: Observation) -> bool:
    judged = observation.comparisons[0]
    if judged.wrong.any() and np.allclose(judged.got.values, judged.expected.values, 2 * BAND, 0, equal_nan=True):
        return False  # each scale is in its own place, and only its last bits are wrong
    got, right = (np.sort(each.values, None) for each in (judged.got, judged.expected))
    return bool(np.allclose(got, right, 2 * BAND, 0, equal_nan=True))
