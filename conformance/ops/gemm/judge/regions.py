"""What the regions of a product may ask about it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.result import Result
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm


@dataclass(frozen=True)
class Facts:
    result: Result
    has_bias: bool
    has_strided_rows: bool = False

    @property
    def gemm(self) -> Gemm:
        return self.result.gemm

    @property
    def is_nan(self) -> Array:
        return np.asarray(np.isnan(self.result.values))

    @property
    def has_matrix_addend(self) -> bool:
        return self.gemm.addend is not None and not self.has_bias

    @property
    def has_nonfinite_addend(self) -> Array | bool:
        return self.gemm.addend is not None and ~np.isfinite(self.gemm.addend)

    def right_for(self, **changes: Any) -> Array:
        """Where the outputs pass as the answer to the problem with these changes."""
        return _passing(replace(self.result, gemm=replace(self.gemm, **changes)))

    def right_without_the_last(self, terms: int) -> Array:
        return self.right_for(a=self.gemm.a[:, :-terms], b=self.gemm.b[:-terms])

    def right_with_a_rounded_product(self) -> Array:
        return _passing(replace(self.result, allowance=replace(self.result.allowance, rounds_product=True)))


def _passing(result: Result) -> Array:
    """A failed statistic leaves none."""
    first, *others = judge(result)
    return np.asarray(~first.wrong & (not any(each.wrong.any() for each in others)))
