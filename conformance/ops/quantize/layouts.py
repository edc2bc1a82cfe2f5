"""The forms in which a quantiser returns its codes and scales."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from conformance.core.formats import E4M3, FP32, Format
from conformance.core.scaling import SCALE_TILES, Scaling
from conformance.core.sizes import Shape, round_up
from conformance.engine.comparison import Comparison, Outputs, exactly
from conformance.engine.returned import Returned
from conformance.engine.samples import Operand
from conformance.reference import tiles
from conformance.reference.compiled import Array
from conformance.reference.hfp8 import Rowwise

IN_ROWS = "in-rows"
PADDING = "padding"
# A tensor-map copy needs strides of 16 bytes, which is this many float32 or int32 entries.
_TMA_ENTRIES = 4


@dataclass(frozen=True)
class Linear:
    """One scale per block. `column_major` says, for data and scales, which strides the kernel promises."""

    element: Format
    scaling: Scaling
    column_major: tuple[bool, bool] | None

    def returns(self, shape: Shape) -> list[Returned]:
        return [Returned("data", self.element, shape, self._strides(0, shape)), self._scales(shape)]

    def unpack(self, shape: Shape, outputs: Outputs) -> tuple[Array, Array]:
        """The codes, and the scales' bits with one entry per block."""
        rows = self._by_row(shape, outputs[1])
        return outputs[0], rows if rows.shape == self.scaling.grid(shape) else rows[:: self._repeats]

    def rest(self, shape: Shape, outputs: Outputs, policies: Mapping[str, str]) -> Iterator[Comparison]:
        """Judges whatever else the form holds."""
        if (rows := self._by_row(shape, outputs[1])).shape != self.scaling.grid(shape):
            got, fmt = Operand(rows, self.scaling.scale_format), self.scaling.scale_format
            first = Operand(rows[np.arange(len(rows)) // self._repeats * self._repeats], fmt)
            yield exactly("scales", got, first, note="every row of a block has the block's scale", counted=False)
        padding = self._padding(shape)
        if padding.any() and policies.get("padding") != "any":
            stored = Operand(outputs[1].reshape(padding.shape), None)
            zeros = stored.with_bits(np.zeros_like(stored.bits))
            yield Comparison(PADDING, padding & (stored.bits != 0), stored, zeros, counted=False)

    @property
    def _repeats(self) -> int:
        """NVFP4's square blocks repeat their scale on every row, so that the GEMM need not know of them."""
        return (self.scaling.block[0] or 1) if self.scaling.scale_format == E4M3 and not self.scaling.runs_down else 1

    def _by_row(self, shape: Shape, stored: Array) -> Array:
        return stored

    def _padding(self, shape: Shape) -> Array:
        return np.zeros(0, bool)

    def _scales(self, shape: Shape) -> Returned:
        grid = self.scaling.grid(shape)
        repeated = ((shape[0], grid[1]),) if self._repeats > 1 else ()
        # One scale for each row or column may come as a vector.
        any_shape = None in self.scaling.block
        return Returned("scales", self.scaling.scale_format, grid, self._strides(1, grid), any_shape, repeated)

    def _strides(self, output: int, shape: Shape) -> Shape | None:
        if self.column_major is None:
            return None
        return (1, shape[0]) if self.column_major[output] else (shape[1], 1)


class Transposed(Linear):
    def _by_row(self, shape: Shape, stored: Array) -> Array:
        return stored.T

    def _scales(self, shape: Shape) -> Returned:
        grid = self.scaling.grid(shape)[::-1]
        return replace(super()._scales(shape), shape=grid, strides=self._strides(1, grid), other_shapes=())


class TmaAligned(Linear):
    """Column-major, with each column starting on 16 bytes."""

    def _scales(self, shape: Shape) -> Returned:
        return replace(super()._scales(shape), strides=(1, round_up(self.scaling.grid(shape)[0], _TMA_ENTRIES)))


class PackedInt32(Linear):
    """Four e8m0 codes of a row to each int32, the first in the lowest byte."""

    def _scales(self, shape: Shape) -> Returned:
        return Returned("scales", self.scaling.scale_format, self._padding(shape).shape, words="int32")

    def _by_row(self, shape: Shape, stored: Array) -> Array:
        return stored[:, : self.scaling.grid(shape)[1]]

    def _padding(self, shape: Shape) -> Array:
        rows, cols = self.scaling.grid(shape)
        return np.broadcast_to(np.arange(round_up(cols, 4)) >= cols, (rows, round_up(cols, 4)))


class Swizzled(Linear):
    """Padded tiles, of 128 x 4 scales for cuBLAS or of 8 x 4 for FlashInfer, in a tensor of any shape."""

    def returns(self, shape: Shape) -> list[Returned]:
        return [Returned("data", self.element, shape), self._scales(shape)]

    def _scales(self, shape: Shape) -> Returned:
        rows, cols = tiles.padded_shape(*self._along_rows(shape), layout=self.scaling.layout)
        height, width = SCALE_TILES[self.scaling.layout]
        return Returned(
            "scales", self.scaling.scale_format, (rows // height, cols // width, height * width), any_shape=True
        )

    def _by_row(self, shape: Shape, stored: Array) -> Array:
        scales = tiles.from_tiles(stored, *self._along_rows(shape), self.scaling.layout)
        return scales.T if self.scaling.runs_down else scales

    def _padding(self, shape: Shape) -> Array:
        return ~tiles.to_tiles(np.ones(self._along_rows(shape), bool), self.scaling.layout)

    def _along_rows(self, shape: Shape) -> tuple[int, int]:
        down, across = self.scaling.grid(shape)
        if self.scaling.runs_down:
            return across, down
        return shape[0] if self._repeats > 1 else down, across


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


PUBLIC: dict[str, type[Linear]] = {
    "linear": Linear,
    "transposed": Transposed,
    "swizzled": Swizzled,
    "swizzled-8x4": Swizzled,
    "tma-aligned": TmaAligned,
    "packed-int32": PackedInt32,
}
LAYOUTS = PUBLIC | {IN_ROWS: InRows}
