"""Inputs for a quantiser with blocks of any shape. They are built one block to a row, and then laid out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import E4M3, FP16, Format
from conformance.core.scaling import Scaling
from conformance.core.sizes import Shape, ceil_div
from conformance.engine.accepts import Accepts
from conformance.engine.samples import PLAIN, Layout, Operand, Sample, seeded
from conformance.engine.shapes import COLUMNS, ROWS, drawn
from conformance.ops.cast.inputs import MOST_GENERATED, beside, both_signs, ties_of
from conformance.ops.quantize.inputs.sweep import ordinary
from conformance.ops.quantize.mx_inputs import THRESHOLDS
from conformance.ops.quantize.rules import limits
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, values_of

# How far a block reaches along an axis that it spans: more than one tile, and no whole number of them.
_SPANNED = (3, 200)
# A set of blocks is thinned to about this many elements, and to this many calls where each block needs its own.
_MOST_ELEMENTS, _MOST_CALLS = 1 << 19, 32
# The first are powers of two, under which a tie stays a tie.
_SCALES_OF_TIES = (2.0**-7, 2.0**-3, 0.3 / 64, 0.77 / 64, 1 / 448)
# Enough that a scale which is rounded twice lands on the wrong side of a tie.
_ORDINARY_BLOCKS = 4000


@dataclass(frozen=True)
class BlockInputs:
    source: Format
    element: Format
    scaling: Scaling
    accepts: Accepts

    @property
    def _block(self) -> Shape:
        spanned = self.accepts.fit(*(_SPANNED[::-1] if self.scaling.runs_down else _SPANNED))
        return tuple(span or size for span, size in zip(self.scaling.block, spanned, strict=True))

    @property
    def _length(self) -> int:
        return math.prod(self._block)

    @property
    def _is_lone(self) -> bool:
        return self.scaling.block == (None, None)

    def _sample(self, name: str, bits: Array, layout: Layout = PLAIN) -> Sample:
        return Sample(name, {"x": Operand(np.ascontiguousarray(bits), self.source, layout)})

    def _laid_out(self, name: str, blocks: Array, layout: Layout = PLAIN) -> Iterator[Sample]:
        height, width = self._block
        if self._is_lone:
            for number, block in enumerate(blocks):
                yield self._sample(f"{name}, tensor {number}", block.reshape(height, width), layout)
            return
        across = 1 if self.scaling.block[1] is None else len(blocks) if self.scaling.block[0] is None else 3
        rows, cols = self.accepts.fit(ceil_div(len(blocks), across) * height, across * width)
        grid = np.resize(blocks, (rows // height, cols // width, height, width))
        yield self._sample(name, grid.transpose(0, 2, 1, 3).reshape(rows, cols), layout)

    def _thinned(self, items: Array) -> Array:
        most = _MOST_CALLS if self._is_lone else _MOST_ELEMENTS // self._length
        return items.take(np.unique(np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)))

    def _under(self, maxima: Array, lanes: Array | None = None) -> Array:
        """One block for each maximum, which is given as a code. Its sign alternates."""
        count, rng = len(maxima), seeded("blocks", len(maxima))
        shares = rng.random((count, self._length), np.float32) * 1.8 - 0.9
        blocks = encode(values_of(maxima, self.source)[:, None] * shares, self.source)
        signs = (np.arange(count) % 2 * self.source.sign_bit).astype(maxima.dtype)
        blocks[np.arange(count), rng.integers(0, self._length, count) if lanes is None else lanes] = maxima | signs
        return blocks

    def _ladder(self) -> Array:
        fmt, top = self.scaling.scale_format, self.element.max
        maxima = limits.ladder(self.source, limits.SMALLEST_MAXIMUM * 2, limits.LARGEST_MAXIMUM)
        if fmt == FP16:
            maxima = np.minimum(maxima, top * FP16.max / 2)
        if fmt == E4M3:
            # Every scale from beyond the largest to under the smallest, subnormal ones included.
            maxima = np.append(0, top * E4M3.max * np.exp2(np.arange(1, -23, -0.3)))
        return self._under(encode(maxima, self.source, "saturate"))

    def _nonfinite(self) -> Iterator[Sample]:
        """Apart, so that each shows its own policy even where one scale serves the whole tensor."""
        for name, value in (("NaN", np.nan), ("Inf", np.inf)):
            blocks = self._under(encode(np.full(8, 3.0), self.source))
            lanes = [0, 1, self._length // 2, self._length - 1]
            blocks[[0, 2, 4, 6], lanes] = encode([value, -value, value, value], self.source)
            yield from self._laid_out(f"blocks with {name}", blocks)

    def policy_samples(self) -> Iterator[Sample]:
        yield from self._laid_out("a ladder of maxima", self._ladder())
        if not self.accepts.finite_only:
            yield from self._nonfinite()

    def _lanes(self) -> Array:
        lanes = self._thinned(np.arange(self._length).repeat(2))
        return self._under(encode(np.full(len(lanes), 3.0), self.source), lanes)

    def _thresholds(self) -> Array:
        """Where a rule for a power of two steps. The last offset is beyond the band."""
        steps = [*THRESHOLDS, self.element.max / 2.0**self.element.emax]
        ulps = [-1, 0, 1] + ([1 << 9] if self.source.bits > 16 else [])
        return self._under(self._thinned(beside(np.outer([0.125, 4], steps).ravel(), self.source, ulps).ravel()))

    def _ties(self) -> Array:
        ties, top, blocks = ties_of(self.element)[:-1], self.element.max, []
        for scale in np.multiply(_SCALES_OF_TIES, 64 if top < E4M3.max else 1):
            lead = encode(top * scale, self.source)
            # Under the scale that the rounded maximum really gets.
            points = ties * float(values_of(lead, self.source)) / top
            codes = both_signs(np.minimum(beside(points, self.source, [-1, 0, 1]), lead), self.source)
            rest = max(self._length - 1, 1)
            blocks.append(np.insert(np.resize(codes, (ceil_div(len(codes), rest), rest)), 0, lead, axis=1))
        if self.scaling.outer:
            # This maximum makes the global scale a power of two.
            blocks.append(self._under(encode([top * E4M3.max / 8], self.source)))
        return np.concatenate(blocks)[:, : self._length]

    def _zeros(self) -> Array:
        blocks = self._under(encode(np.full(8, 0.7), self.source))
        blocks[1], blocks[3], blocks[5, 1:] = 0, self.source.sign_bit, 0
        return blocks

    def _ordinary(self, name: str, shape: Shape, layout: Layout = PLAIN, seed: int = 0) -> Sample:
        shape = self.accepts.fit(*shape)
        return self._sample(name, ordinary(self.source, self.scaling, shape, seeded(shape, seed)), layout)

    def directed(self, depth: str) -> Iterator[Sample]:
        yield from self.policy_samples()
        yield from self._laid_out("the maximum in each lane", self._lanes())
        yield from self._laid_out("every scale threshold", self._thresholds())
        yield from self._laid_out("every element tie", self._ties())
        yield from self._laid_out("zero blocks", self._zeros())
        yield self._sample("all zeros", np.zeros(self.accepts.fit(*self._block), self._zeros().dtype))
        maxima = encode(np.exp2(seeded("maxima").uniform(-6, 6, _ORDINARY_BLOCKS)), self.source)
        yield from self._laid_out("ordinary blocks", self._under(self._thinned(maxima)))
        for shape in dict.fromkeys(
            self.accepts.fit(*each) for each in ((1, 2), (3, 5), (33, 32), (129, 80), (259, 300))
        ):
            yield self._ordinary(f"shape {list(shape)}", shape)
        for name, layout in self.accepts.views().items():
            yield self._ordinary(name, (37, 300), layout)
            # A second path for views may lack the first one's floor.
            yield from self._laid_out(f"{name}, with small maxima", self._ladder()[[0, 1, 2, -1]], layout)
        if self.scaling.block[0] in (1, None) and not self.scaling.runs_down and not self.accepts.shapes:
            for batch, rows in ((1, 1), (2, 3)):
                rows, cols = self.accepts.fit(rows, 256)
                x = self._ordinary("", (batch * rows, cols))["x"]
                yield self._sample(f"shape {[batch, rows, cols]}", x.bits.reshape(batch, rows, cols))

    def generated(self) -> st.SearchStrategy[Sample]:
        def expand(shape: Shape, layout: Layout, seed: int, zero_row: int | None) -> Sample:
            sample = self._ordinary("generated", (shape[0], max(shape[1], 2)), layout, seed)
            if zero_row is not None:
                sample["x"].bits[zero_row % sample["x"].shape[0]] = 0
            return sample

        shapes, zero_rows = drawn([ROWS, COLUMNS], MOST_GENERATED), st.none() | st.integers(0, 1024)
        return st.builds(expand, shapes, self.accepts.layouts(), st.integers(0, 2**16), zero_rows)

    def period(self, cols: int) -> Sample:
        # Swizzled scales repeat only in whole tiles.
        accepts = self.accepts.also(128, 1) if self.scaling.layout.startswith("swizzled") else self.accepts
        return self._ordinary("large", accepts.period(cols))

    def from_values(self, values: Sequence[float]) -> Sample:
        blocks = np.pad(np.array(values)[:, None], ((0, 0), (0, self._length - 1)))
        return replace(next(self._laid_out("", encode(blocks, self.source))), name="witness")
