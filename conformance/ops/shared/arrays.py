"""What the checks of a function of one array `x` share."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.diagnose import shrink
from conformance.engine.parts import EMPTY, Diagnoser, Form, Inputs
from conformance.engine.samples import PLAIN, Layout, Sample
from conformance.engine.shapes import COLUMNS, ROWS, Space

# Decoding and prefill at the widths of Llama 3 and DeepSeek-V3. A prompt has any length, so one is ragged.
_QUICK_LANDMARKS = ((1, 4096), (1, 14_336), (16, 7168), (3, 28_672), (2176, 4096), (2053, 2048), (8200, 128))
_FULL_LANDMARKS = ((2048, 7168), (4096, 4096), (4096, 14_336), (2, 128_256))
QUICK = Space((ROWS, COLUMNS), _QUICK_LANDMARKS, math.prod, 9 << 17)
FULL = Space((ROWS, COLUMNS), _QUICK_LANDMARKS + _FULL_LANDMARKS, math.prod, 1 << 23)
# The most elements in an input from Hypothesis.
MOST_GENERATED = 1 << 14
PARTIAL_BLOCKS = "partial blocks"


@dataclass(frozen=True)
class ArrayInputs(Inputs):
    """The inputs of a function of one array."""

    accepts: Accepts

    @property
    def plain_layouts(self) -> Mapping[str, Layout]:
        return {"x": PLAIN}

    @property
    def runs_down(self) -> bool:
        """Whether values that belong together lie along a column."""
        return False

    def swept_layout(self, turn: int) -> Layout:
        """Every third shape of a sweep is unaligned."""
        return Layout(offset=1) if turn % 3 == 2 and not self.accepts.contiguous_only else PLAIN

    def empty_shapes(self) -> list[Shape]:
        """A shape with no rows, if the kernel may take one."""
        return [(0, *self.accepts.in_whole_blocks.fit(1, 64)[1:])] if self.accepts.takes_empty else []

    def forms(self, sample: Sample) -> Iterator[Form]:
        if not sample["x"].bits.size:
            yield EMPTY
        yield from super().forms(sample)

    def fitted(self, sample: Sample) -> Iterator[Sample]:
        """Spreads the values over as many calls as they need, in order, so that blocks stay whole."""
        x = sample["x"]
        if not self.accepts.shapes:
            yield sample
            return
        shape = self.accepts.nearest(x.shape)
        values, size = (x.bits.T if self.runs_down else x.bits).ravel(), math.prod(shape)
        for start in range(0, values.size, size):
            piece = values[start : start + size]
            bits = np.resize(piece, shape[::-1]).T if self.runs_down else np.resize(piece, shape)
            yield sample.with_operands(x=x.with_bits(bits).laid_out(x.layout)).named_for(shape)


@dataclass(frozen=True)
class ArrayDiagnoser(Diagnoser):
    """Shrinks the input of a function of one array."""

    accepts: Accepts

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        shape = sample["x"].shape
        if len(position) != len(shape):
            position = (0,) * len(shape)  # a miss in the padding of an output has no place in the input
        return shrink.smaller_arrays(sample, "x", position, self.accepts.in_whole_blocks.multiples(len(shape)))
