"""What the checks of a function of one array `x` share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from conformance.engine.check import Check
from conformance.engine.explain import shrinking
from conformance.engine.samples import Sample
from conformance.sizes import Shape


@dataclass(kw_only=True)
class ArrayCheck(Check):
    @property
    def tiled_operands(self) -> tuple[str, ...]:
        return ("x",)

    def indexed_elements(self, period: Sample) -> int:
        """Both the input and the first output have to pass the limit."""
        return min(period.size, math.prod(self.returns(period)[0].shape))

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        return shrinking.smaller_arrays(sample, "x", position, self.accepts.multiples(len(position)))
