"""Casts that take their scale from the data: float8 training's, and `Float8Tensor`'s."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from conformance.cases import rows
from conformance.cases.samples import Operand, Sample
from conformance.checks.base import Check, Comparison, Outputs, Regions, Returned, exactly
from conformance.formats import E8M0, FP32, Format
from conformance.reference.dynamic import amax_over, dynamic_scale, scaled_codes
from conformance.reference.rounding import encode, f32, rounded, spacing


@dataclass(kw_only=True)
class ScaledRowsCheck(Check):
    """fn(x) returns codes, and a float32 scale for each reduction of `x` over `axis`."""

    source: Format
    target: Format
    axis: int | None = -1

    def directed(self, depth: str) -> Iterable[Sample]:
        return rows.directed(self.source, self.target, self.target.max, self.axis, self.accepts)

    def generated(self) -> st.SearchStrategy[Sample]:
        return rows.generated(self.source, self.accepts)

    def period(self, cols: int) -> Sample:
        return rows.period(self.source, cols)

    def from_values(self, values: Sequence[float]) -> Sample:
        column = encode(values, self.source)[:, None]
        return rows.as_sample("witness", column.T if self.axis == 0 else column, self.source)

    def returns(self, sample: Sample) -> list[Returned]:
        shape = sample["x"].shape
        scale = () if self.axis is None else (shape[0], 1) if self.axis else (1, shape[1])
        return [Returned("data", self.target, shape), Returned("a scale", FP32, scale)]


@dataclass(kw_only=True)
class DynamicCastCheck(ScaledRowsCheck):
    """The scale is an encode multiplier. Codes are judged against the scale that was returned."""

    kind = "float8-cast"

    power_of_two: bool = False

    def compare(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        x, scale = sample["x"].values, Operand(outputs[1], FP32)
        expected = Operand.of(dynamic_scale(x, self.target, self.axis, self.power_of_two), FP32)
        free = dynamic_scale(x, self.target, self.axis)
        regions: Regions = {
            "scale-just-below-power-of-two": lambda: 2 * spacing(free, E8M0) - free <= 64 * spacing(free, FP32)
        }
        yield exactly("scales", scale, expected, Operand.of(amax_over(x, self.axis), self.source), regions=regions)
        codes = Operand(scaled_codes(x, scale.values, self.target), self.target)
        regions = {"subnormal-result": lambda: np.abs(x * scale.values) < self.target.min_normal}
        yield exactly("codes", Operand(outputs[0], self.target), codes, sample["x"], regions=regions)


@dataclass(kw_only=True)
class RowScaleCheck(ScaledRowsCheck):
    """The scale is a decode multiplier, amax / max in the source type.

    No rounding is promised for it, so it may be one unit off. Where it would vanish any stand-in will do, as
    long as the row decodes to finite values no further from the input than zero is.
    """

    kind = "float8-tensor"

    def compare(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        x, scale, got = sample["x"].values, Operand(outputs[1], FP32), Operand(outputs[0], self.target)
        amax = amax_over(x, -1)
        exact = amax / self.target.max
        vanishes = rounded(exact, self.source) == 0
        wrong = ~(np.abs(scale.values - exact) <= spacing(exact, self.source) * 1.5) & ~vanishes
        yield Comparison("scales", wrong, scale, Operand.of(exact, FP32), Operand.of(amax, self.source))

        expected = encode(np.where(vanishes, x * 0, f32(x / scale.values)), self.target, "saturate")
        regions: Regions = {
            "vanishing-row": lambda: vanishes,
            "subnormal-result": lambda: np.abs(x / scale.values) < self.target.min_normal,
        }
        codes = exactly("codes", got, Operand(expected, self.target), sample["x"], regions=regions)
        codes.wrong = np.where(vanishes, ~(np.abs(got.values * scale.values - x) <= amax), codes.wrong)
        yield codes
