"""How many standard deviations the largest error of a right result may have."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class PeakLimit:
    """Rounding errors have an exponential tail, so the largest of n errors grows like ln n.

    An output may err by `fewest` standard deviations, or by `spare` plus ln n if that is more.
    """

    fewest: float
    spare: float

    def __call__(self, outputs: int) -> float:
        return max(self.fewest, self.spare + math.log(max(outputs, 1)))


# For a GEMM. Limits three lower would flag one right result in 20,000.
deviations = PeakLimit(fewest=13, spare=4)
