"""One product's outputs, with all that is needed to judge them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.engine.overrides import NamedOverride
from conformance.engine.samples import Data
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import spacing, values_of
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.overflow import overflows


@dataclass(frozen=True, eq=False)
class Result:
    """`outputs_in_all` is for a part of a larger result."""

    gemm: Gemm
    allowance: Allowance
    codes: Array
    data: Data
    override: NamedOverride = None
    outputs_in_all: int = 0

    @cached_property
    def values(self) -> Array:
        return values_of(self.codes, self.gemm.out)

    @cached_property
    def in_range(self) -> Array:
        return np.asarray(np.isfinite(self.values) & (np.abs(self.gemm.exact) <= self.gemm.out.max))

    @cached_property
    def excess(self) -> Array:
        """Each output's error beyond that of the final cast. Overflow is judged on its own, so it counts as 0."""
        gemm = self.gemm
        exact = np.clip(gemm.exact, -gemm.out.max, gemm.out.max) if gemm.out.narrow else gemm.exact
        beyond = np.abs(self.values - exact) - spacing(self.values, gemm.out) / 2
        return np.where(np.isfinite(beyond) & (beyond > 0), beyond, 0.0)

    @cached_property
    def may_overflow(self) -> tuple[Array, Array]:
        return overflows(self.gemm, self.allowance)
