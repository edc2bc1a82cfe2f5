"""From codes and scales back to values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.catalogue.quantize import SCALE_OUTSIDE_RANGE
from conformance.core.formats import E8M0, FP32, Format, stored_format
from conformance.core.scaling import MX, MX_BLOCK, ROW
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.check import Options, Returned, Terms
from conformance.engine.comparison import Comparison, Outputs, exactly
from conformance.engine.samples import PLAIN, Operand, Sample
from conformance.ops.quantize.row_inputs import RowInputs
from conformance.ops.shared.arrays import ArrayCheck
from conformance.reference.compiled import Array
from conformance.reference.hfp8 import Rowwise
from conformance.reference.rounding import encode, values_of
from conformance.reference.scales import per_element


@dataclass(frozen=True)
class Dequantized:
    """What a region may ask. `scale` is each element's."""

    scale: Array
    target: Format


def quantized(name: str, element: Format, codes: Array, scales: Array) -> Sample:
    return Sample(
        name, {"x": Operand(codes.astype(np.uint8), element), "scales": Operand(scales.astype(np.uint8), E8M0)}
    )


def every_code_pair(element: Format) -> Sample:
    """Every element code under every scale code."""
    codes = np.tile(np.arange(256), (256, 1))
    return quantized("every code under every scale", element, codes, np.repeat(np.arange(256)[:, None], 8, axis=1))


def random_quantized(name: str, element: Format, rows: int, blocks: int, seed: int) -> Sample:
    rng = np.random.default_rng(seed)
    return quantized(
        name, element, rng.integers(0, 256, (rows, blocks * MX_BLOCK)), rng.integers(110, 140, (rows, blocks))
    )


@dataclass(kw_only=True)
class MxDequantizeCheck(ArrayCheck):
    """fn(data, scales) gives element times scale, rounded once to `target`."""

    kind = "mx-dequantize"

    element: Format
    target: Format

    def options(self) -> dict[str, Any]:
        return {"element": self.element.name, "target": self.target.name}

    @classmethod
    def from_options(cls, options: Options) -> "MxDequantizeCheck":
        return cls(element=stored_format(options["element"]), target=stored_format(options["target"]))

    @property
    def tiled_operands(self) -> tuple[str, ...]:
        return "x", "scales"

    def directed(self, depth: str) -> Iterator[Sample]:
        yield every_code_pair(self.element)
        for rows, blocks in ((1, 1), (3, 5), (129, 9)):
            yield random_quantized(f"{rows} rows of {blocks} blocks", self.element, rows, blocks, 0)

    def generated(self) -> st.SearchStrategy[Sample]:
        sizes = st.integers(1, 140), st.integers(1, 6), st.integers(0, 2**16)
        return st.builds(random_quantized, st.just("generated"), st.just(self.element), *sizes)

    def period(self, cols: int) -> Sample:
        rows, cols = self.accepts.period(cols)
        return random_quantized("large", self.element, rows, cols // MX_BLOCK, 0)

    def from_values(self, values: Sequence[float]) -> Sample:
        """Each value heads a block, as the largest power-of-two element times a scale."""
        scales = encode(np.array(values)[:, None] / 2.0**self.element.emax, E8M0)
        codes = encode(np.array(values)[:, None] / values_of(scales, E8M0), self.element, "saturate")
        return quantized("witness", self.element, np.pad(codes, ((0, 0), (0, MX_BLOCK - 1))), scales)

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.target, sample["x"].shape)]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        x = sample["x"]
        scale = per_element(sample["scales"].values, MX, x.shape)
        got, expected = Operand(outputs[0], self.target), Operand.of(x.values * scale, self.target)
        yield exactly("values", got, expected, x, regions=[SCALE_OUTSIDE_RANGE], facts=Dequantized(scale, self.target))

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        row, block = position[0], position[1] // MX_BLOCK
        if sample["scales"].bits.size > 1:
            codes = sample["x"].bits[[row], block * MX_BLOCK : (block + 1) * MX_BLOCK]
            yield quantized(sample.name, self.element, codes, sample["scales"].bits[[row]][:, [block]])


@dataclass(kw_only=True)
class RowwiseDequantizeCheck(ArrayCheck):
    """FBGEMM's FP8 rowwise format, back to float32."""

    kind = "fp8-rowwise-dequantize"

    forward: bool

    def options(self) -> dict[str, Any]:
        return {"forward": self.forward, **self.accepts.options()}

    @classmethod
    def from_options(cls, options: Options) -> "RowwiseDequantizeCheck":
        return cls(forward=options["forward"], accepts=Accepts.from_options(options))

    @property
    def _format(self) -> Rowwise:
        return Rowwise.of(self.forward)

    @property
    def _inputs(self) -> RowInputs:
        return RowInputs(FP32, self._format.element, self._format.max_pos, ROW, self.accepts)

    def _packed(self, sample: Sample) -> Sample:
        """No storage offset: the scale is read as an aligned float32."""
        return sample.with_operands(x=Operand(self._format.pack(sample["x"].values), None, PLAIN))

    def directed(self, depth: str) -> Iterable[Sample]:
        return map(self._packed, self._inputs.directed(depth))

    def generated(self) -> st.SearchStrategy[Sample]:
        return self._inputs.generated().map(self._packed)

    def period(self, cols: int) -> Sample:
        return self._packed(self._inputs.period(cols))

    def returns(self, sample: Sample) -> list[Returned]:
        count, width = sample["x"].shape
        return [Returned("a result", FP32, (count, width - Rowwise.TRAILER))]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        packed = sample["x"].bits
        expected = Operand.of(self._format.dequantize(packed), FP32)
        yield exactly(
            "values", Operand(outputs[0], FP32), expected, Operand(Rowwise.unpack(packed)[0], self._format.element)
        )

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        if (x := sample["x"]).shape[0] > 1:
            yield sample.with_operands(x=x.with_bits(x.bits[[position[0]]]))
