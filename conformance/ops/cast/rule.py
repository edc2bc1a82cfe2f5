"""The right result of a cast, under one choice of policies."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conformance.core.formats import E8M0, FP32, Format
from conformance.engine.samples import Operand
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, encode_e8m0, values_of


@dataclass(frozen=True)
class CastRule:
    source: Format
    target: Format
    policies: Mapping[str, str]

    def encode(self, values: Array) -> Array:
        overflow = self.policies.get("overflow", "nonfinite")
        if self.target != E8M0:
            return encode(values, self.target, overflow)
        if self.policies["nonpositive"] == "nan":
            values = np.where(values > 0, values, np.nan)
        return encode_e8m0(values, overflow, self.policies["rounding"])

    def cast(self, values: Array) -> Array:
        return values_of(self.encode(values), self.target)

    def expected(self, x: Operand) -> Operand:
        return Operand(self.encode(x.bits.view(np.float32) if x.fmt == FP32 else x.values), self.target)
