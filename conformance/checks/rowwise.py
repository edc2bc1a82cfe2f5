"""FBGEMM's FP8 rowwise format. Padding bytes are unspecified, so they are never compared."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from conformance.cases import rows
from conformance.cases.samples import PLAIN, Operand, Sample, Shape
from conformance.checks.base import Check, Comparison, Outputs, Returned, exactly
from conformance.formats import FP32, Format
from conformance.reference.dynamic import amax_over
from conformance.reference.hfp8 import Rowwise


@dataclass(kw_only=True)
class RowwiseCheck(Check):
    kind = "fp8-rowwise"

    source: Format = FP32
    forward: bool

    @property
    def _format(self) -> Rowwise:
        return Rowwise.of(self.forward)

    def directed(self, depth: str) -> Iterable[Sample]:
        return rows.directed(self.source, self._format.element, self._format.max_pos, -1, self.accepts)

    def generated(self) -> st.SearchStrategy[Sample]:
        return rows.generated(self.source, self.accepts)

    def period(self, cols: int) -> Sample:
        return rows.period(self.source, cols)

    def returns(self, sample: Sample) -> list[Returned]:
        count, cols = sample["x"].shape
        return [Returned("rows", None, (count, Rowwise.padded(cols) + 8))]

    def compare(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        layout, x = self._format, sample["x"].values
        codes, scale_bits, zero_bits = layout.unpack(outputs[0])
        scale, zero, amax = (
            Operand(scale_bits, FP32),
            Operand(zero_bits, FP32),
            Operand.of(amax_over(x, -1), self.source),
        )
        # The two kernels give a vanishing row different scales, and either is right.
        floored = layout.scale(x, floor_amax=True)
        yield exactly(
            "scales", scale, Operand.of(np.where(scale.values == floored, floored, layout.scale(x)), FP32), amax
        )
        yield exactly("zero words", zero, Operand(np.zeros_like(zero_bits), FP32), amax)
        expected = Operand(layout.codes(x, scale.values), layout.element)
        yield exactly("codes", Operand(codes[:, : x.shape[1]], layout.element), expected, sample["x"])


@dataclass(kw_only=True)
class RowwiseDequantizeCheck(RowwiseCheck):
    kind = "fp8-rowwise-dequantize"

    def _packed(self, sample: Sample) -> Sample:
        """No storage offset: the scale is read as an aligned float32."""
        return sample.with_operands(x=Operand(self._format.pack(sample["x"].values), None, PLAIN))

    def directed(self, depth: str) -> Iterable[Sample]:
        return map(self._packed, super().directed(depth))

    def generated(self) -> st.SearchStrategy[Sample]:
        return super().generated().map(self._packed)

    def period(self, cols: int) -> Sample:
        return self._packed(super().period(cols))

    def returns(self, sample: Sample) -> list[Returned]:
        count, width = sample["x"].shape
        return [Returned("a result", FP32, (count, width - 8))]

    def compare(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        packed = sample["x"].bits
        expected, codes = (
            Operand.of(self._format.dequantize(packed), FP32),
            Operand(packed[:, :-8], self._format.element),
        )
        yield exactly("values", Operand(outputs[0], FP32), expected, codes)

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        if (x := sample["x"]).shape[0] > 1:
            yield sample.with_operands(x=x.with_bits(x.bits[[position[0]]]))
