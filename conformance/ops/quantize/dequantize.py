"""The check of any dequantiser: each output is code times scale, rounded once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import BF16, FP16, FP32, Format, stored_format
from conformance.core.scaling import Scaling
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.check import Check, Options, Returned, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs, differ
from conformance.engine.samples import Operand, Sample, seeded
from conformance.engine.shapes import COLUMNS, ROWS, Space, drawn
from conformance.ops.cast.inputs import MOST_GENERATED
from conformance.ops.quantize.rules.float_scale_bounds import is_power_of_two
from conformance.ops.quantize.rules.limits import BAND
from conformance.ops.shared import arrays
from conformance.reference.compiled import Array
from conformance.reference.mx import swizzle_scales
from conformance.reference.rounding import rounded, truncated, value_table
from conformance.reference.scales import per_element

# Every output takes the reference, so the sweep leaves out larger shapes than a cast's does.
_QUICK = replace(arrays.QUICK, most_work=1 << 17)
# With a global scale, in which order the factors are multiplied decides an output now and then.
_AGREEMENT = 0.999


@dataclass(kw_only=True)
class DequantizeCheck(Check):
    """fn(data, scales), or fn(data, scales, global_scale). Scales are divisors: they multiply the codes."""

    kind = "dequantize"

    element: Format
    scaling: Scaling
    target: Format

    def __post_init__(self) -> None:
        self.accepts = self.accepts.needing(*(span or 1 for span in self.scaling.block))
        self.accepts = self.accepts.also(1, 2 if self.element.packed else 1)

    def options(self) -> dict[str, Any]:
        formats = {"element": self.element.name, "target": self.target.name}
        return {**formats, "scaling": self.scaling.options(), **self.accepts.options()}

    @classmethod
    def from_options(cls, options: Options) -> "DequantizeCheck":
        element, target = stored_format(options["element"]), stored_format(options["target"])
        scaling, accepts = Scaling.from_options(options["scaling"]), Accepts.from_options(options)
        return cls(element=element, target=target, scaling=scaling, accepts=accepts)

    def _sample(self, shape: Shape, seed: int = 0, name: str = "") -> Sample:
        """Every code is as likely as the next, and the results stay inside the range of fp16."""
        shape = self.accepts.nearest(self.accepts.fit(*shape))
        rng, table = seeded("dequantize", shape, seed), value_table(self.element)
        usable = np.flatnonzero(np.isfinite(table) | (not self.accepts.finite_only)).astype(np.uint8)
        scales = np.exp2(rng.uniform(-10, 0, self.scaling.grid(shape)))
        if seed % 3 == 1:
            scales = np.exp2(np.rint(np.log2(scales)))
        operands = {"x": Operand(rng.choice(usable, shape), self.element)}
        operands["scales"] = Operand.of(scales * (448 if self.scaling.outer else 1), self.scaling.scale_format)
        if self.scaling.outer:
            operands["global_scale"] = Operand.of(2.0**-7 * (1 if seed % 3 == 1 else rng.uniform(1, 2)), FP32)
        return Sample(name or f"shape {list(shape)}", operands)

    def directed(self, depth: str) -> Iterator[Sample]:
        for seed, shape in enumerate(((256, 1024), (256, 1024), (1, 1), (3, 5), (33, 32), (129, 300))):
            yield self._sample(shape, seed)
        if not self.accepts.contiguous_only and not self.element.packed:
            for name, layout in self.accepts.views().items():
                sample = self._sample((37, 300), name=name)
                yield sample.with_operands(x=sample["x"].laid_out(layout))

    def may_refuse(self, sample: Sample) -> str:
        return "" if sample.is_contiguous else "views that are not contiguous"

    def generated(self) -> st.SearchStrategy[Sample]:
        shapes = drawn([ROWS, COLUMNS], MOST_GENERATED)
        return st.builds(self._sample, shapes, st.integers(0, 2**16), st.just("generated"))

    def space(self, depth: str) -> Space:
        return _QUICK if depth in ("brief", "quick") else arrays.FULL

    def at_shape(self, shape: Shape, turn: int) -> Iterable[Sample]:
        return [self._sample(shape, turn)]

    @property
    def tiled_operands(self) -> tuple[str, ...]:
        return ("x", "scales") if self.scaling.block[0] else ("x",)

    def period(self, cols: int) -> Sample:
        accepts = self.accepts.also(128, 1) if self.scaling.layout == "swizzled" else self.accepts
        return self._sample(accepts.period(cols), name="large")

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        scales = sample["scales"]
        if self.scaling.layout == "swizzled":
            scales = scales.with_bits(swizzle_scales(scales.bits))
        elif self.scaling.block == (None, None):
            scales = scales.with_bits(scales.bits.reshape(()))
        return {**sample.operands, "scales": scales}

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.target, sample["x"].shape)]

    def _factors(self, sample: Sample) -> Array:
        outer = sample["global_scale"].values if self.scaling.outer else 1.0
        return np.asarray(sample["scales"].values * outer)

    def _exact(self, sample: Sample, factors: Array) -> Array:
        return np.asarray(sample["x"].values * per_element(factors, self.scaling, sample["x"].shape))

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        factors, got = self._factors(sample), Operand(outputs[0], self.target)
        exact, values = self._exact(sample, factors), got.values
        expected = Operand.of(exact, self.target)
        wrong = (values != expected.values) & ~(np.isnan(values) & np.isnan(exact))
        if wrong.any():
            band = per_element(np.where(is_power_of_two(factors), 0, BAND), self.scaling, exact.shape)[wrong]
            ends = [rounded(exact[wrong] * (1 + side * band), self.target) for side in (-1, 1)]
            wrong[wrong] = ~((np.minimum(*ends) <= values[wrong]) & (values[wrong] <= np.maximum(*ends)))
        yield Comparison("values", wrong, got, expected, sample["x"])

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        x, scales = sample["x"], sample["scales"]
        for axis, (span, step) in enumerate(zip(self.scaling.block, self.accepts.multiples(2), strict=True)):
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
            same = ~differ(rounded(behaviour(one.sample), self.target) + 0.0, judged.got.values + 0.0)
            return all(part.mean() >= _AGREEMENT for part in (same, same[judged.wrong]) if part.size)

        failing_first = sorted(observations, key=lambda each: (not each.misses, each.sample.size))
        return next(
            (phrase for phrase, fault in self._faults() if all(fits(fault, each) for each in failing_first)), None
        )

    def _faults(self) -> Iterator[tuple[str, Callable[[Sample], Array]]]:
        def with_factors(change: Callable[[Array], Array]) -> Callable[[Sample], Array]:
            return lambda sample: self._exact(sample, change(self._factors(sample)))

        def swapped(sample: Sample) -> Array:
            codes = sample["x"].bits[:, np.arange(sample["x"].shape[1]) ^ 1]
            return self._exact(sample.with_operands(x=sample["x"].with_bits(codes)), self._factors(sample))

        yield "ignores the scales", with_factors(np.ones_like)
        yield "divides by the scales instead of multiplying", with_factors(np.reciprocal)
        yield "reads its scales transposed", with_factors(lambda scales: scales.T.reshape(scales.shape))
        yield "rounds its scales to bf16 before it multiplies", with_factors(lambda scales: rounded(scales, BF16))
        yield "rounds its scales to fp16 before it multiplies", with_factors(lambda scales: rounded(scales, FP16))
        yield "truncates its output", lambda sample: truncated(self._exact(sample, self._factors(sample)), self.target)
        if self.scaling.outer:
            yield "ignores the global scale", lambda sample: self._exact(sample, sample["scales"].values)
        if self.element.packed:
            yield "takes the even element from the high half of a byte", swapped
