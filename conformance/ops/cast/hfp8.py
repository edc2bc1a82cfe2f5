"""FBGEMM's HFP8 casts, for any exponent bits and bias."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hypothesis import strategies as st

from conformance.catalogue.cast import OF_HFP8
from conformance.core.formats import FP32, Format, hfp8
from conformance.engine import guards
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Outputs, Terms, exactly, unequal
from conformance.engine.harness import Call
from conformance.engine.parts import LargeInputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import PLAIN, Operand, Sample
from conformance.ops.cast.inputs import CastInputs
from conformance.ops.shared.arrays import ArrayDiagnoser
from conformance.reference.compiled import Array
from conformance.reference.hfp8 import hfp8_codes


@dataclass(frozen=True)
class ClampedInputs(CastInputs):
    """A cast's inputs, each with the `max_pos` at which the encoder clamps."""

    def _clamped(self, sample: Sample, binades_down: int = 0) -> Sample:
        code = self.target.max_code - (binades_down << self.target.mantissa_bits)
        return replace(sample, scalars={"max_pos": self.target.value(code)})

    def fixed(self, depth: str) -> Iterator[Sample]:
        samples = list(super().fixed(depth))
        yield from map(self._clamped, samples)
        yield replace(self._clamped(samples[0], 1), name="max_pos one binade down")

    def generated(self) -> st.SearchStrategy[Sample]:
        return st.builds(self._clamped, super().generated(), st.integers(0, 1))

    def period(self, cols: int) -> Sample:
        return self._clamped(super().period(cols))

    def from_values(self, values: Sequence[float]) -> Sample:
        return self._clamped(super().from_values(values))


@dataclass(frozen=True)
class Converted:
    """What a region may ask about one call. `convert` gives the right result for any input."""

    x: Operand
    got: Operand
    convert: Callable[[Operand], Operand]
    nan_guards: bool

    @property
    def is_view(self) -> bool:
        return not self.x.layout.is_contiguous(self.x.shape)

    @property
    def is_right(self) -> Array:
        return ~unequal(self.got, self.convert(self.x))

    @cached_property
    def misread(self) -> "Converted":
        # HFP8 codes are passed as plain bytes, and the gaps of a view depend on that.
        as_passed = self.x if self.x.fmt == FP32 else replace(self.x, fmt=None)
        codes = guards.read_without_strides(as_passed, self.nan_guards, PLAIN)
        return replace(self, x=self.x.with_bits(codes.bits))

    def compared(self, layer: str) -> Comparison:
        return exactly(layer, self.got, self.convert(self.x), self.x, regions=OF_HFP8, facts=self)


@dataclass(kw_only=True)
class Hfp8Check(Check):
    exponent_bits: int
    bias: int

    def __post_init__(self) -> None:
        self.accepts = self.accepts.also(1, 1)

    @property
    def fmt(self) -> Format:
        return hfp8(self.exponent_bits, self.bias)

    @cached_property
    def inputs(self) -> CastInputs:
        return CastInputs(self.accepts, self.fmt, FP32)

    @cached_property
    def parts(self) -> Parts:
        large = LargeInputs(self.inputs.period)
        return Parts(large=large, diagnoser=ArrayDiagnoser(self.accepts))


@dataclass(kw_only=True)
class Hfp8EncodeCheck(Hfp8Check):
    """`fn(x, max_pos=...)` must return the codes."""

    kind = "hfp8-encode"

    @cached_property
    def inputs(self) -> CastInputs:
        return ClampedInputs(self.accepts, FP32, self.fmt)

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("codes", self.fmt, sample["x"].shape)]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        def encoded(x: Operand) -> Operand:
            return Operand(hfp8_codes(x.values, self.fmt, sample.scalars["max_pos"]), self.fmt)

        got = Operand(outputs[0], self.fmt)
        yield Converted(sample["x"], got, encoded, sample.conditions.nan_guards).compared("codes")


@dataclass(kw_only=True)
class Hfp8DecodeCheck(Hfp8Check):
    """`fn(x)` takes the codes as uint8, and must return their float32 values."""

    kind = "hfp8-decode"

    def call(self, sample: Sample, terms: Terms) -> Call:
        return Call({"x": replace(sample["x"], fmt=None)}, {})

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", FP32, sample["x"].shape)]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        def decoded(codes: Operand) -> Operand:
            return Operand.of(codes.values, FP32)

        codes = Operand(sample["x"].bits, self.fmt, sample["x"].layout)
        yield Converted(codes, Operand(outputs[0], FP32), decoded, sample.conditions.nan_guards).compared("values")
