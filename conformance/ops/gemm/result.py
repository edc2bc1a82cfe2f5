"""One product's outputs, with all that is needed to judge them."""

from dataclasses import dataclass
from functools import cached_property

from conformance.engine.check import NamedOverride
from conformance.engine.samples import Data
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import values_of
from conformance.tensorcore.allowance import Allowance


@dataclass(frozen=True, eq=False)
class Result:
    gemm: Gemm
    allowance: Allowance
    codes: Array
    data: Data
    override: NamedOverride = None

    @cached_property
    def values(self) -> Array:
        return values_of(self.codes, self.gemm.out)
