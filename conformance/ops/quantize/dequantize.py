"""The check of any dequantiser: each output is code times scale, rounded once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.catalogue.quantize import SCALE_OUTSIDE_RANGE
from conformance.core.formats import BF16, FP16, FP32, Format
from conformance.core.scaling import Scaling
from conformance.core.sizes import Shape
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs, Terms, differ
from conformance.engine.harness import Call
from conformance.engine.parts import Diagnoser, LargeInputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Operand, Sample
from conformance.ops.quantize.inputs.codes import DequantizerInputs
from conformance.ops.quantize.rules.float_scale_bounds import is_power_of_two
from conformance.ops.quantize.rules.limits import BAND
from conformance.reference.compiled import Array
from conformance.reference.rounding import rounded, truncated, values_of
from conformance.reference.scales import per_element
from conformance.reference.tiles import to_tiles

# With a global scale, in which order the factors are multiplied decides an output now and then.
_AGREEMENT = 0.999


@dataclass(frozen=True)
class Dequantized:
    """What a region may ask. `scale` is each element's."""

    scale: Array
    target: Format
    codes: Operand
    got: Operand

    @property
    def right_for_a_rounded_scale(self) -> Array:
        return ~differ(self.got.values, rounded(self.codes.values * rounded(self.scale, self.target), self.target))


@dataclass(kw_only=True)
class DequantizeCheck(Check):
    """`fn(data, scales)`, or `fn(data, scales, global_scale)`, must return the codes multiplied by their scales."""

    kind = "dequantize"

    element: Format
    scaling: Scaling
    target: Format

    def __post_init__(self) -> None:
        pairs = self.accepts.also(1, 2 if self.element.packed else 1)
        self.accepts = pairs.with_blocks(*(span or 1 for span in self.scaling.block))

    @cached_property
    def inputs(self) -> DequantizerInputs:
        return DequantizerInputs(self.accepts, self.element, self.scaling)

    @cached_property
    def parts(self) -> Parts:
        large = LargeInputs(self.inputs.period, ("x", "scales") if self.scaling.block[0] else ("x",))
        return Parts(sweep=self.inputs, large=large, diagnoser=DequantizeDiagnoser(self))

    def call(self, sample: Sample, terms: Terms) -> Call:
        scales = sample["scales"]
        if self.scaling.is_tiled:
            # Rows of padding belong to no element, and real quantisers leave anything there.
            scales = scales.with_bits(to_tiles(scales.bits, self.scaling.layout, self.scaling.scale_format.nan_code))
        elif self.scaling.block == (None, None) and scales.bits.size:
            scales = scales.with_bits(scales.bits.reshape(()))
        return Call({**sample.operands, "scales": scales}, {})

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.target, sample["x"].shape)]

    def factors(self, sample: Sample) -> Array:
        """What each block is multiplied by."""
        outer = sample["global_scale"].values if self.scaling.outer else 1.0
        return np.asarray(sample["scales"].values * outer)

    def exact(self, sample: Sample, factors: Array) -> Array:
        return np.asarray(sample["x"].values * per_element(factors, self.scaling, sample["x"].shape))

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        x, got = sample["x"], Operand(outputs[0], self.target)
        scale, values = per_element(self.factors(sample), self.scaling, x.shape), got.values
        exact = x.values * scale
        expected = Operand.of(exact, self.target)
        wrong = (values != expected.values) & ~(np.isnan(values) & np.isnan(exact))
        if wrong.any():
            # The product may be rounded to float32 first, unless the scale is a power of two.
            slack = np.where(is_power_of_two(scale[wrong]), 0, BAND * np.abs(exact[wrong]) + FP32.min_positive / 2)
            low, high = (rounded(exact[wrong] + side * slack, self.target) for side in (-1, 1))
            wrong[wrong] = ~((low <= values[wrong]) & (values[wrong] <= high))
        facts = Dequantized(scale, self.target, x, got)

        def aside(index: Shape) -> str:
            return f", under the scale {float(scale[index])!r}"

        yield Comparison("values", wrong, got, expected, x, regions=[SCALE_OUTSIDE_RANGE], facts=facts, aside=aside)


@dataclass(frozen=True)
class DequantizeDiagnoser(Diagnoser):
    check: DequantizeCheck

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        x, scales = sample["x"], sample["scales"]
        for axis, (span, step) in enumerate(
            zip(self.check.scaling.block, self.check.accepts.multiples(2), strict=True)
        ):
            length = int(np.lcm(span or 1, step))
            start, before = position[axis] // length * length, (slice(None),) * axis
            if length < x.shape[axis]:
                blocks = slice(start // span, (start + length) // span) if span else slice(None)
                codes = x.bits[(*before, slice(start, start + length))]
                yield sample.with_operands(
                    x=x.with_bits(codes), scales=scales.with_bits(scales.bits[(*before, blocks)])
                )

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        def fits(behaviour: Callable[[Sample], Array], one: Observation) -> bool:
            judged = one.comparisons[0]
            same = ~differ(rounded(behaviour(one.sample), self.check.target) + 0.0, judged.got.values + 0.0)
            return all(part.mean() >= _AGREEMENT for part in (same, same[judged.wrong]) if part.size)

        failing_first = sorted(observations, key=lambda each: (not each.misses, each.sample.size))
        return next(
            (phrase for phrase, fault in self._faults() if all(fits(fault, each) for each in failing_first)), None
        )

    def _faults(self) -> Iterator[tuple[str, Callable[[Sample], Array]]]:
        def with_factors(change: Callable[[Array], Array]) -> Callable[[Sample], Array]:
            return lambda sample: self.check.exact(sample, change(self.check.factors(sample)))

        def swapped(sample: Sample) -> Array:
            codes = sample["x"].bits[:, np.arange(sample["x"].shape[1]) ^ 1]
            return self.check.exact(sample.with_operands(x=sample["x"].with_bits(codes)), self.check.factors(sample))

        def by_bare_shift(sample: Sample) -> Array:
            return self.check.exact(sample, values_of(sample["scales"].bits.astype(np.uint32) << 23, FP32))

        yield "ignores the scales", with_factors(np.ones_like)
        yield "divides by the scales instead of multiplying", with_factors(np.reciprocal)
        yield "reads its scales transposed", with_factors(lambda scales: scales.T.reshape(scales.shape))
        yield "rounds its scales to bf16 before it multiplies", with_factors(lambda scales: rounded(scales, BF16))
        yield "rounds its scales to fp16 before it multiplies", with_factors(lambda scales: rounded(scales, FP16))
        yield (
            "truncates its output",
            lambda sample: truncated(self.check.exact(sample, self.check.factors(sample)), self.check.target),
        )
        if self.check.scaling.is_mx:
            yield "decodes e8m0 with a bare shift, so code 0 is 0 and code 255 is Inf", by_bare_shift
        if self.check.scaling.outer:
            yield "ignores the global scale", lambda sample: self.check.exact(sample, sample["scales"].values)
        if self.check.element.packed:
            yield "takes the even element from the high half of a byte", swapped
