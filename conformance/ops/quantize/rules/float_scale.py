"""The contract of any quantiser whose order of operations we do not know. docs/method.md explains it.

Each stage is judged in float64 against what the one before returned, and may go either way only within `BAND` of a tie.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.catalogue.cast import SUBNORMAL_RESULT
from conformance.catalogue.quantize import ZERO_TENSOR
from conformance.engine.samples import Operand
from conformance.ops.quantize.diagnose import float_scale_faults
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules import float_scale_policies, limits
from conformance.ops.quantize.rules.contract import Contract, Fault
from conformance.ops.quantize.rules.float_scale_bounds import Rule
from conformance.reference.compiled import Array


@dataclass(frozen=True)
class FloatScaleContract(Contract):
    scale_regions = (ZERO_TENSOR,)
    element_regions = (SUBNORMAL_RESULT,)
    unexplained = 0.02

    def measure(self, calls: Sequence[Quantized], named: Mapping[str, str], lossy: bool = False) -> dict[str, str]:
        found = float_scale_policies.of_scales(calls, named, lossy)
        return found | float_scale_policies.of_nonfinite(calls, found, named, lossy)

    def right_scales(self, call: Quantized) -> Operand:
        rule = Rule(call)
        nearest = Operand.of(rule.stored(rule.scale_for(call.finite_amax)), self.scaling.scale_format)
        return call.scales.with_bits(np.where(rule.scale_is_right, call.scales.bits, nearest.bits))

    def wrong_scales(self, call: Quantized, right: Operand) -> Array:
        return ~Rule(call).scale_is_right

    def scaled(self, call: Quantized) -> Array:
        return Rule(call).scaled

    def encode(self, call: Quantized, scaled: Array) -> Array:
        top = Rule(call).top
        return super().encode(call, np.clip(scaled, -top, top) if top < self.element.max else scaled)

    def free_codes(self, call: Quantized) -> Array:
        """Codes under a scale that is not finite or that vanishes, and those of Inf and NaN that decode as they may."""
        rule = Rule(call)
        return np.asarray(
            call.per_element(~np.isfinite(rule.divisor)) | rule.vanishes_harmlessly | rule.nonfinite_is_right
        )

    def wrong_codes(self, call: Quantized, right: Operand) -> Array:
        got = call.codes.values
        wrong: Array = (got != right.values) | ~np.isfinite(call.x)
        if wrong.any():
            inside = np.zeros(np.count_nonzero(wrong), bool)
            for limit in Rule(call).element_ranges(wrong):
                ends = [Operand(self.encode(call, end), self.element).values for end in limit]
                inside |= (np.minimum(*ends) <= got[wrong]) & (got[wrong] <= np.maximum(*ends))
            wrong[wrong] = ~(inside & np.isfinite(call.x[wrong]))
        return wrong

    def same_scales(self, predicted: Array, got: Array) -> Array:
        return np.asarray(np.isclose(predicted, got, rtol=limits.BAND, atol=0, equal_nan=True))

    def same_codes(self, predicted: Array, got: Array) -> Array:
        return np.asarray((predicted == got) | (np.isnan(predicted) & np.isnan(got)))

    def unsure_scales(self, call: Quantized) -> Array:
        rule = Rule(call)
        unusual = (
            ~np.isfinite(call.amax)
            | (call.amax == 0)
            | rule.may_vanish
            | (rule.ends[0] != rule.ends[1]) & rule.is_coarse
        )
        return np.asarray(unusual & rule.scale_is_right)

    def unsure_codes(self, call: Quantized) -> Array:
        rule = Rule(call)
        band = call.per_element(rule.element_band)
        near_a_tie = self.encode(call, rule.scaled * (1 - band)) != self.encode(call, rule.scaled * (1 + band))
        return np.asarray(self.free_codes(call) | near_a_tie)

    def scale_faults(self, policies: Mapping[str, str]) -> Iterator[Fault]:
        return float_scale_faults.of_scales(self.element, self.scaling)

    def element_faults(self) -> Iterator[Fault]:
        return float_scale_faults.of_elements(self.cast)
