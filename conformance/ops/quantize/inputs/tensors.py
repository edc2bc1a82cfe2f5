"""The inputs of any quantiser: hard blocks laid out as tensors, and ordinary tensors of many shapes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import Format
from conformance.core.scaling import ROWWISE_MULTIPLIER, Scaling
from conformance.core.sizes import Shape, ceil_div
from conformance.engine.parts import FirstRows, Form, Sweep
from conformance.engine.samples import PLAIN, Layout, Operand, Sample, seeded
from conformance.engine.shapes import COLUMNS, ROWS, Space, drawn
from conformance.ops.quantize.inputs import sweep
from conformance.ops.quantize.inputs.blocks import Blocks
from conformance.ops.shared import arrays
from conformance.ops.shared.arrays import MOST_GENERATED, PARTIAL_BLOCKS, ArrayInputs
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, values_of
from conformance.reference.scales import per_element

# How far a block reaches along an axis that it spans: more than one tile, and no whole number of them.
_SPANNED = (3, 200)
# FBGEMM changes kernel between 20 and 21 rows, and swizzled scales have tiles of 128 rows and 4 blocks.
_SHAPES = ((1, 1), (1, 160), (3, 5), (20, 33), (21, 64), (33, 32), (3, 1030), (128, 128), (129, 160), (259, 288))
# A tensor with a global scale is tried in one of so many binades.
_GLOBAL_BINADES = 6


@dataclass(frozen=True)
class QuantizerInputs(ArrayInputs, Sweep):
    """`top` is the value to which a maximum is scaled. With `three_d`, some inputs have a leading axis."""

    source: Format
    element: Format
    scaling: Scaling
    top: float
    three_d: bool = False

    @property
    def runs_down(self) -> bool:
        return self.scaling.runs_down

    @cached_property
    def _block(self) -> Shape:
        spanned = self.accepts.in_whole_blocks.fit(*(_SPANNED[::-1] if self.runs_down else _SPANNED))
        return tuple(span or size for span, size in zip(self.scaling.block, spanned, strict=True))

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self.source, self.element, self.scaling, self.top, math.prod(self._block))

    def _sample(self, name: str, bits: Array, layout: Layout = PLAIN) -> Sample:
        return Sample(name, {"x": Operand(np.ascontiguousarray(bits), self.source).laid_out(layout)})

    def _tensor_of(self, blocks: Array, shape: Shape) -> Array:
        """A tensor of whole blocks, which repeats these until it is full."""
        (height, width), (rows, cols) = self._block, self.accepts.in_whole_blocks.fit(*shape)
        grid = np.resize(blocks, (rows // height, cols // width, height, width))
        return grid.transpose(0, 2, 1, 3).reshape(rows, cols)

    def _laid_out(self, name: str, blocks: Array, layout: Layout = PLAIN) -> Iterator[Sample]:
        """One input that holds all the blocks, or one for each where a block is a whole tensor."""
        (height, width), (spans_down, spans_across) = self._block, (span is None for span in self.scaling.block)
        if spans_down and spans_across:
            for number, block in enumerate(blocks):
                yield self._sample(f"{name}, tensor {number}", block.reshape(height, width), layout)
            return
        across = len(blocks) if spans_down else 1 if spans_across else 7
        shape = ceil_div(len(blocks), across) * height, across * width
        yield self._sample(name, self._tensor_of(blocks, shape), layout)

    def _ordinary(self, name: str, shape: Shape, layout: Layout = PLAIN, seed: int = 0) -> Sample:
        return self._sample(name, sweep.ordinary(self.source, self.scaling, shape, seeded(shape, seed)), layout)

    def policy_samples(self) -> Iterator[Sample]:
        """NaN and Inf come apart, so that each shows its own policy even where one scale serves the whole tensor."""
        yield from self._laid_out("a ladder of maxima", self._blocks.ladder())
        if not self.accepts.finite_only:
            yield from self._laid_out("blocks with NaN", self._blocks.holding(np.nan))
            yield from self._laid_out("blocks with Inf", self._blocks.holding(np.inf))
            yield from self._laid_out("blocks of Inf and NaN", self._blocks.mixtures())

    def fixed(self, depth: str) -> Iterator[Sample]:
        blocks, whole = self._blocks, self.accepts.in_whole_blocks
        yield from self._laid_out("the maximum in each lane", blocks.lanes())
        yield from self._laid_out("every scale threshold", blocks.thresholds())
        yield from self._whole_range(depth)
        yield from self._laid_out("every element tie", blocks.ties())
        yield from self._laid_out("zero blocks", blocks.zeros())
        yield self._sample("all zeros", encode(np.zeros(whole.fit(*self._block)), self.source))
        yield from self._laid_out("ordinary blocks", blocks.ordinary())
        shapes = [accepts.fit(*shape) for shape in _SHAPES for accepts in (whole, self.accepts)]
        for shape in dict.fromkeys([*shapes, *self.empty_shapes()]):
            yield self._ordinary(f"shape {list(shape)}", shape)
        for name, layout in self._views().items():
            yield self._ordinary(name, whole.fit(37, 300), layout)
            # A second path for views may lack the first one's floor.
            yield from self._laid_out(f"{name}, with small maxima", blocks.ladder()[[0, 1, 8, -1]], layout)
        if self.three_d and not self.accepts.shapes:
            for batch, rows in ((1, 1), (2, 3)):
                rows, cols = whole.fit(rows, 256)
                x = self._ordinary("", (batch * rows, cols))["x"]
                yield self._sample(f"shape {[batch, rows, cols]}", x.bits.reshape(batch, rows, cols))

    def _views(self) -> Mapping[str, Layout]:
        """FBGEMM's operator takes any contiguous tensor, and has a path of its own for one with a storage offset."""
        if self.scaling.rule == ROWWISE_MULTIPLIER:
            return {f"view offset by {offset}": Layout(offset=offset) for offset in (1, 2, 3)}
        return self.accepts.views()

    def _whole_range(self, depth: str) -> Iterator[Sample]:
        """A global scale follows the largest block, so under one each binade needs a tensor of its own."""
        if not self.scaling.outer:
            yield from self._laid_out("a maximum in every binade", self._blocks.every_binade(depth != "quick"))
            return
        values = values_of(self._ordinary("", self.accepts.in_whole_blocks.fit(4, 128))["x"].bits, self.source)
        for power in self._blocks.binades[::-_GLOBAL_BINADES]:
            bits = encode(values * (1.375 * power / np.abs(values).max()), self.source)
            yield self._sample(f"a tensor whose maximum is near 2^{math.log2(power):.0f}", bits)

    def generated(self) -> st.SearchStrategy[Sample]:
        hard = self._hard_blocks()

        def expand(shape: Shape, layout: Layout, seed: int, hard_share: float, zero_row: int | None) -> Sample:
            shape = self.accepts.in_whole_blocks.fit(*shape)
            bits = self._mixed(shape, hard, hard_share, seeded(shape, seed))
            if zero_row is not None:
                bits[zero_row % len(bits)] = 0
            return self._sample("generated", bits, layout)

        shapes, zero_rows = drawn([ROWS, COLUMNS], MOST_GENERATED), st.none() | st.integers(0, 1024)
        shares = st.sampled_from([0.0, 0.1, 1.0])
        return st.builds(expand, shapes, self.accepts.layouts(), st.integers(0, 2**16), shares, zero_rows)

    def _hard_blocks(self) -> Array | None:
        """Blocks that can stand anywhere in a tensor. None where a scale reaches beyond a block of fixed size."""
        if None in self.scaling.block or self.scaling.outer:
            return None
        blocks = self._blocks
        nonfinite = [] if self.accepts.finite_only else [blocks.holding(np.nan), blocks.holding(np.inf)]
        return np.concatenate([blocks.every_binade(False), blocks.ties(), blocks.zeros(), *nonfinite])

    def _mixed(self, shape: Shape, hard: Array | None, share: float, rng: np.random.Generator) -> Array:
        """An ordinary tensor in which this share of the blocks are hard ones, with their lanes shuffled."""
        bits = sweep.ordinary(self.source, self.scaling, shape, rng)
        if hard is None:
            return bits
        grid = self.scaling.grid(shape)
        chosen = rng.permuted(hard[rng.integers(0, len(hard), math.prod(grid))], axis=1)
        return np.where(
            per_element(rng.random(grid) < share, self.scaling, shape), self._tensor_of(chosen, shape), bits
        )

    def period(self, cols: int) -> Sample:
        accepts = self.accepts.in_whole_blocks
        # Swizzled scales repeat only in whole tiles.
        shape = (accepts.also(128, 1) if self.scaling.is_tiled else accepts).period(cols)
        return self._sample("large", self._mixed(shape, self._hard_blocks(), 1 / 3, seeded("period")))

    def from_values(self, values: Sequence[float]) -> Sample:
        blocks = np.pad(np.array(values)[:, None], ((0, 0), (0, self._blocks.length - 1)))
        return replace(next(self._laid_out("", encode(blocks, self.source))), name="witness")

    def forms(self, sample: Sample) -> Iterator[Form]:
        x = sample["x"]
        if x.bits.ndim > 2:
            yield Form("3-D inputs", "multiple_of=(1, 1)", lambda: sample.with_operands(x=matrix(x)))
        elif self.accepts.rounded_to_blocks(x.shape) != x.shape:
            yield Form(PARTIAL_BLOCKS, "ragged=False", lambda: self._padded(sample))
        yield from super().forms(sample)

    def _padded(self, sample: Sample) -> Sample:
        """The same values, filled up to whole blocks with zeros."""
        x, pool = sample["x"], sample.pool
        shape = self.accepts.rounded_to_blocks(x.shape)
        padding = [(0, whole - size) for whole, size in zip(shape, x.shape, strict=True)]
        padded = sample.with_operands(x=x.with_bits(np.pad(x.bits, padding))).named_for(shape)
        if pool and shape[0] == x.shape[0]:
            pooled = pool.sample["x"].with_bits(np.pad(pool.sample["x"].bits, padding))
            return replace(padded, pool=replace(pool, sample=pool.sample.with_operands(x=pooled)))
        return padded

    def space(self, full: bool) -> Space:
        return arrays.FULL if full else arrays.QUICK

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        yield sweep.sample(self.source, self.scaling, shape, self.swept_layout(turn))

    @property
    def first_rows(self) -> FirstRows | None:
        return self._first_rows if self.scaling.block[0] == 1 and not self.scaling.outer else None

    def _first_rows(self, sample: Sample, count: int) -> Sample:
        return sample.with_operands(x=sample["x"].with_bits(sample["x"].bits[:count]))


def matrix(x: Operand) -> Operand:
    """The operand as a matrix, whose rows are all its leading axes."""
    return x if x.bits.ndim == 2 else x.with_bits(x.bits.reshape(-1, x.shape[-1]))
