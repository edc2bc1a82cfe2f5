"""FBGEMM's HFP8 casts, for any exponent bits and bias."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from conformance.catalogue.cast import SIGNALLING_NAN
from conformance.core.formats import FP32, Format, hfp8
from conformance.engine.accepts import Accepts, filled
from conformance.engine.check import Options, Returned, Terms
from conformance.engine.comparison import Comparison, Outputs, exactly
from conformance.engine.samples import Operand, Sample
from conformance.ops.cast import inputs as casts
from conformance.ops.shared.arrays import ArrayCheck
from conformance.reference.hfp8 import hfp8_codes
from conformance.reference.rounding import encode


@dataclass(kw_only=True)
class Hfp8Check(ArrayCheck):
    exponent_bits: int
    bias: int

    def __post_init__(self) -> None:
        self.accepts = self.accepts.also(1, 1)

    def options(self) -> dict[str, Any]:
        return {"exponent_bits": self.exponent_bits, "bias": self.bias, **self.accepts.options()}

    @classmethod
    def from_options(cls, options: Options) -> "Hfp8Check":
        return cls(exponent_bits=options["exponent_bits"], bias=options["bias"], accepts=Accepts.from_options(options))

    @property
    def fmt(self) -> Format:
        return hfp8(self.exponent_bits, self.bias)


@dataclass(kw_only=True)
class Hfp8EncodeCheck(Hfp8Check):
    """fn(x, max_pos=...) returns the codes."""

    kind = "hfp8-encode"

    def _clamped_at(self, sample: Sample, binades_down: int = 0) -> Sample:
        return replace(
            sample, scalars={"max_pos": self.fmt.value(self.fmt.max_code - (binades_down << self.fmt.mantissa_bits))}
        )

    def directed(self, depth: str) -> Iterator[Sample]:
        samples = list(casts.directed(FP32, self.fmt, self.accepts))
        yield from map(self._clamped_at, samples)
        yield replace(self._clamped_at(samples[0], 1), name="max_pos one binade down")

    def generated(self) -> st.SearchStrategy[Sample]:
        return st.builds(self._clamped_at, casts.generated(FP32, self.fmt, self.accepts), st.integers(0, 1))

    def period(self, cols: int) -> Sample:
        return self._clamped_at(casts.period(FP32, self.fmt, self.accepts, cols))

    def from_values(self, values: Sequence[float]) -> Sample:
        return self._clamped_at(filled("witness", encode(values, FP32), FP32, (1, len(values))))

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("codes", self.fmt, sample["x"].shape)]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        x = sample["x"]
        expected = Operand(hfp8_codes(x.values, self.fmt, sample.scalars["max_pos"]), self.fmt)
        yield exactly("codes", Operand(outputs[0], self.fmt), expected, x, regions=[SIGNALLING_NAN], facts=x)


@dataclass(kw_only=True)
class Hfp8DecodeCheck(Hfp8Check):
    kind = "hfp8-decode"

    @staticmethod
    def _as_bytes(sample: Sample) -> Sample:
        return sample.with_operands(x=replace(sample["x"], fmt=None))

    def directed(self, depth: str) -> Iterable[Sample]:
        return map(self._as_bytes, casts.directed(self.fmt, FP32, self.accepts))

    def generated(self) -> st.SearchStrategy[Sample]:
        return casts.generated(self.fmt, FP32, self.accepts).map(self._as_bytes)

    def period(self, cols: int) -> Sample:
        return self._as_bytes(casts.period(self.fmt, FP32, self.accepts, cols))

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", FP32, sample["x"].shape)]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        codes = Operand(sample["x"].bits, self.fmt)
        yield exactly("values", Operand(outputs[0], FP32), Operand.of(codes.values, FP32), codes)
