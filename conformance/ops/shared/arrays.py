"""What the checks of a function of one array `x` share."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from conformance.core.sizes import Shape
from conformance.engine.check import Check
from conformance.engine.diagnose import shrink
from conformance.engine.samples import PLAIN, Layout, Sample
from conformance.engine.shapes import COLUMNS, ROWS, Space

# Decoding and prefill at the widths of Llama 3 and DeepSeek-V3.
_QUICK_LANDMARKS = ((1, 4096), (1, 14_336), (16, 7168), (3, 28_672), (2176, 4096), (8200, 128))
_FULL_LANDMARKS = ((2048, 7168), (4096, 4096), (4096, 14_336), (2, 128_256))
QUICK = Space((ROWS, COLUMNS), _QUICK_LANDMARKS, math.prod, 9 << 17)
FULL = Space((ROWS, COLUMNS), _QUICK_LANDMARKS + _FULL_LANDMARKS, math.prod, 1 << 23)


@dataclass(kw_only=True)
class ArrayCheck(Check):
    @property
    def tiled_operands(self) -> tuple[str, ...]:
        return ("x",)

    @property
    def free_layouts(self) -> tuple[str, ...]:
        return ("x",)

    def indexed_elements(self, period: Sample) -> int:
        """Both the input and the first output have to pass the limit."""
        return min(period.size, math.prod(self.returns(period)[0].shape))

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        if len(position) != (rank := len(sample["x"].shape)):
            position = (0,) * rank  # a miss in the padding of an output has no place in the input
        return shrink.smaller_arrays(sample, "x", position, self.accepts.multiples(len(position)))

    def swept_layout(self, turn: int) -> Layout:
        """Every third shape is unaligned. A caller's own shapes are few, and the corpus gives them every layout."""
        return Layout(offset=1) if turn % 3 == 2 and not self.accepts.contiguous_only else PLAIN

    @property
    def runs_down(self) -> bool:
        """Whether values that belong together lie along a column."""
        return False

    def fitted(self, sample: Sample) -> Iterable[Sample]:
        """The values are poured into as many calls as they need, in order, so that blocks stay whole."""
        x = sample["x"]
        if not self.accepts.shapes or not x.bits.size:
            yield sample
            return
        shape = self.accepts.nearest(x.shape)
        values, size = (x.bits.T if self.runs_down else x.bits).ravel(), math.prod(shape)
        for start in range(0, values.size, size):
            piece = values[start : start + size]
            bits = np.resize(piece, shape[::-1]).T if self.runs_down else np.resize(piece, shape)
            yield sample.with_operands(x=x.with_bits(bits))
