"""What the regions of a product may ask about it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.result import Result
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm


@dataclass(frozen=True)
class Facts:
    """`misread` gives a and b as a kernel that ignores their strides reads them. It is None if that changes nothing."""

    result: Result
    addend_rank: int
    misread: Callable[[], tuple[Array, Array]] | None = None

    @property
    def gemm(self) -> Gemm:
        return self.result.gemm

    @property
    def is_nan(self) -> Array:
        return np.asarray(np.isnan(self.result.values))

    @property
    def has_nonfinite_addend(self) -> Array | bool:
        return self.gemm.addend is not None and ~np.isfinite(self.gemm.addend)

    def right_for(self, **changes: Any) -> Array:
        """Where the outputs pass as the answer to the problem with these changes."""
        return _passing(replace(self.result, gemm=replace(self.gemm, **changes)))

    def right_without_the_last(self, terms: int) -> Array:
        return self.right_for(a=self.gemm.a[:, :-terms], b=self.gemm.b[:-terms])

    def right_if_strides_are_ignored(self) -> Array | bool:
        if self.misread is None:
            return False
        a, b = self.misread()
        return self.right_for(a=a, b=b)

    @cached_property
    def right_with_a_rounded_product(self) -> Array:
        return _passing(replace(self.result, allowance=replace(self.result.allowance, rounds_product=True)))


def _passing(result: Result) -> Array:
    """A failed statistic leaves none."""
    first, *others = judge(result)
    return np.asarray(~first.wrong & (not any(each.wrong.any() for each in others)))
