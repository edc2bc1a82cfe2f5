"""FBGEMM's FP8 rowwise format, back to float32. Each row holds its own scale, by which the codes are divided."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from hypothesis import strategies as st

from conformance.core.formats import FP32
from conformance.core.scaling import ROW
from conformance.core.sizes import Shape
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Outputs, Terms, exactly
from conformance.engine.parts import Diagnoser, Inputs, LargeInputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Operand, Sample
from conformance.ops.quantize.inputs.tensors import QuantizerInputs
from conformance.reference.hfp8 import Rowwise


@dataclass(frozen=True)
class PackedInputs(Inputs):
    """A quantiser's inputs, quantised. None has a storage offset, since the scale is read as an aligned float32."""

    unpacked: QuantizerInputs
    rowwise: Rowwise

    def _packed(self, sample: Sample) -> Sample:
        return sample.with_operands(x=Operand(self.rowwise.pack(sample["x"].values), None))

    def fixed(self, depth: str) -> Iterator[Sample]:
        return map(self._packed, chain(self.unpacked.policy_samples(), self.unpacked.fixed(depth)))

    def generated(self) -> st.SearchStrategy[Sample]:
        return self.unpacked.generated().map(self._packed)

    def period(self, cols: int) -> Sample:
        return self._packed(self.unpacked.period(cols))


class RowShrinker(Diagnoser):
    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        x = sample["x"]
        if x.shape[0] > 1:
            yield sample.with_operands(x=x.with_bits(x.bits[[position[0]]]))


@dataclass(kw_only=True)
class RowwiseDequantizeCheck(Check):
    """`fn(rows)` must return each code divided by its row's scale, bit for bit."""

    kind = "fp8-rowwise-dequantize"

    forward: bool

    @cached_property
    def inputs(self) -> PackedInputs:
        rowwise = Rowwise.of(self.forward)
        return PackedInputs(QuantizerInputs(self.accepts, FP32, rowwise.element, ROW, rowwise.max_pos), rowwise)

    @cached_property
    def parts(self) -> Parts:
        return Parts(large=LargeInputs(self.inputs.period), diagnoser=RowShrinker())

    def returns(self, sample: Sample) -> list[Returned]:
        count, width = sample["x"].shape
        return [Returned("a result", FP32, (count, width - Rowwise.TRAILER))]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        packed, rowwise = sample["x"].bits, self.inputs.rowwise
        expected, codes = (
            Operand.of(rowwise.dequantize(packed), FP32),
            Operand(Rowwise.unpack(packed)[0], rowwise.element),
        )
        yield exactly("values", Operand(outputs[0], FP32), expected, codes)
