"""The forms in which a quantiser returns its codes and scales."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from conformance.engine.check import Returned
from conformance.engine.comparison import Comparison, Outputs, exactly
from conformance.engine.samples import Operand
from conformance.formats import FP32, Format
from conformance.reference.compiled import Array
from conformance.reference.hfp8 import Rowwise
from conformance.reference.mx import SWIZZLE_TILE, swizzle_scales, swizzled_tiles, unswizzle_scales
from conformance.scaling import TENSOR, Scaling
from conformance.sizes import Shape

IN_ROWS = "in-rows"
PADDING = "padding"


@dataclass(frozen=True)
class Linear:
    """One scale per block. `column_major` says, for data and scales, which strides the subject promises."""

    element: Format
    scaling: Scaling
    column_major: tuple[bool, bool] | None

    def returns(self, shape: Shape) -> list[Returned]:
        return [Returned("data", self.element, shape, self._strides(0, shape)), self._scales(self.scaling.grid(shape))]

    def unpack(self, shape: Shape, outputs: Outputs) -> tuple[Array, Array]:
        """The codes, and the scales' bits with one entry per block."""
        return outputs[0], outputs[1]

    def rest(self, shape: Shape, outputs: Outputs, policies: Mapping[str, str]) -> Iterator[Comparison]:
        """Judges whatever else the form holds."""
        return iter(())

    def _scales(self, grid: Shape) -> Returned:
        lone = self.scaling.block == TENSOR.block
        return Returned("scales", self.scaling.scale_format, grid, self._strides(1, grid), any_shape=lone)

    def _strides(self, output: int, shape: Shape) -> Shape | None:
        if self.column_major is None:
            return None
        return (1, shape[0]) if self.column_major[output] else (shape[1], 1)


class Transposed(Linear):
    def unpack(self, shape: Shape, outputs: Outputs) -> tuple[Array, Array]:
        return outputs[0], outputs[1].T

    def _scales(self, grid: Shape) -> Returned:
        return super()._scales(grid[::-1])


class Swizzled(Linear):
    """cuBLAS's tiles, in any shape."""

    def returns(self, shape: Shape) -> list[Returned]:
        tiles = swizzled_tiles(*self._along_rows(shape))
        scales = Returned("scales", self.scaling.scale_format, (*tiles, SWIZZLE_TILE), any_shape=True)
        return [Returned("data", self.element, shape), scales]

    def unpack(self, shape: Shape, outputs: Outputs) -> tuple[Array, Array]:
        scales = unswizzle_scales(outputs[1], *self._along_rows(shape))
        return outputs[0], scales.T if self.scaling.runs_down else scales

    def rest(self, shape: Shape, outputs: Outputs, policies: Mapping[str, str]) -> Iterator[Comparison]:
        padding = ~swizzle_scales(np.ones(self._along_rows(shape), bool))
        yield from _padding(Operand(outputs[1].ravel(), None), padding, policies)

    def _along_rows(self, shape: Shape) -> Shape:
        grid = self.scaling.grid(shape)
        return grid[::-1] if self.scaling.runs_down else grid


class InRows(Linear):
    """FBGEMM's: each row ends in its scale and a zero. Its padding bytes are unspecified."""

    def returns(self, shape: Shape) -> list[Returned]:
        return [Returned("rows", None, (shape[0], Rowwise.padded(shape[1]) + Rowwise.TRAILER))]

    def unpack(self, shape: Shape, outputs: Outputs) -> tuple[Array, Array]:
        codes, scales, _ = Rowwise.unpack(outputs[0])
        return codes[:, : shape[1]], scales

    def rest(self, shape: Shape, outputs: Outputs, policies: Mapping[str, str]) -> Iterator[Comparison]:
        words = Rowwise.unpack(outputs[0])[2]
        yield exactly("zero words", Operand(words, FP32), Operand(np.zeros_like(words), FP32))


def _padding(stored: Operand, padding: Array, policies: Mapping[str, str]) -> Iterator[Comparison]:
    stale, zeros = padding & (stored.bits != 0), stored.with_bits(np.zeros_like(stored.bits))
    if policies.get("padding") == "zero":
        yield Comparison(PADDING, stale, stored, zeros, counted=False)
    elif stale.any() and "padding" not in policies:
        warning = (
            'the padding of its scales is not all zeros, which cuBLAS requires; padding="zero" makes that a failure, '
            'and padding="any" accepts it'
        )
        nothing, found = np.zeros_like(stale), {"padding": "any"}
        yield Comparison("scales", nothing, stored, zeros, warning=warning, counted=False, found_policies=found)


LAYOUTS: dict[str, type[Linear]] = {"linear": Linear, "transposed": Transposed, "swizzled": Swizzled, IN_ROWS: InRows}
