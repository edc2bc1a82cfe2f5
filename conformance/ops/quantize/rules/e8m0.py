"""The contract of an MX cast: a power-of-two scale by a named mode, and elements that are exact under it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance.catalogue import POLICIES
from conformance.catalogue.quantize import OF_MX_ELEMENTS, OF_MX_SCALES
from conformance.core.formats import E8M0
from conformance.core.scaling import ANY_MX_MODE
from conformance.engine.accepts import Accepts
from conformance.engine.samples import Operand
from conformance.ops.quantize.diagnose import e8m0_faults
from conformance.ops.quantize.mx_inputs import MxInputs
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules import e8m0_scales, limits
from conformance.ops.quantize.rules.contract import Contract, Fault
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes, scale_values
from conformance.reference.rounding import encode, values_of


@dataclass(frozen=True)
class MxContract(Contract):
    elements_layer = "elements"
    scale_regions = OF_MX_SCALES
    element_regions = OF_MX_ELEMENTS

    def inputs(self, accepts: Accepts) -> MxInputs:
        return MxInputs(self.source, self.element, self.scaling, accepts)

    def freedoms(self, accepts: Accepts) -> dict[str, tuple[str, ...]]:
        return {} if accepts.finite_only else {key: POLICIES[key] for key in ("nonfinite", "inf_element")}

    def measure(self, calls: Sequence[Quantized], named: Mapping[str, str], any_size: bool = False) -> dict[str, str]:
        amax = np.concatenate([call.amax.ravel() for call in calls])
        scale = np.concatenate([call.scales.values.ravel() for call in calls])[np.isfinite(amax)]
        amax, mode = amax[np.isfinite(amax)], self.scaling.rule

        def rule(mode: str, maxima: Array) -> Array:
            return scale_values(scale_codes(maxima, self.element, mode))

        found = {}
        if mode == ANY_MX_MODE:
            best = max(POLICIES["scale_mode"][1:], key=lambda each: np.count_nonzero(rule(each, amax) == scale))
            mode = found["scale_mode"] = named.get("scale_mode", best)
        blocks = limits.Blocks(amax, scale, partial(rule, mode), e8m0_scales.per_scale(self.element, mode), False)
        found |= blocks.limits(named, any_size)
        usual = rule(mode, limits.effective(replace(calls[0], policies=found), np.zeros(1), blocks.per_scale))
        return blocks.zero_scale(usual[0]) | found

    def losses(self, found: Mapping[str, str]) -> list[str]:
        if "skip" not in (policy := found.get("nonfinite", "")):
            return limits.losses(found)
        return [
            *limits.losses(found),
            "it leaves NaN out of a block's maximum, so the scale does not show it; "
            f'nonfinite="nan" makes that a failure, and nonfinite="{policy}" accepts it',
        ]

    def right_scales(self, call: Quantized) -> Operand:
        return Operand(e8m0_scales.right_codes(call), E8M0)

    def scaled(self, call: Quantized) -> Array:
        return np.asarray(call.x / call.per_element(call.scales.values))

    def encode(self, call: Quantized, scaled: Array) -> Array:
        codes = super().encode(call, scaled)
        # Under an ordinary scale a saturated Inf would decode to an ordinary number.
        if call.policies.get("inf_element") == "nonfinite" or call.policies.get("nonfinite") == "skip":
            infinite = np.isinf(scaled)
            codes[infinite] = encode(scaled[infinite], self.element)
        return codes

    def free_codes(self, call: Quantized) -> Array:
        free = call.per_element(call.scales.bits == E8M0.nan_code)
        return free if self.element.has_nan else np.asarray(free | np.isnan(call.x))

    def wrong_codes(self, call: Quantized, right: Operand) -> Array:
        """fp4 and fp6 codes are often found by a search among magnitudes, which leaves the sign of zero open."""
        return (
            super().wrong_codes(call, right) if self.element.has_nan else np.asarray(call.codes.values != right.values)
        )

    def same_codes(self, predicted: Array, got: Array) -> Array:
        return super().same_codes(predicted, got) if self.element.has_nan else np.asarray(predicted == got)

    def scale_faults(self, policies: Mapping[str, str]) -> Iterator[Fault]:
        mode = policies.get("scale_mode", self.scaling.rule)
        for phrase, codes in e8m0_faults.scale_faults(self.source, self.element, mode):
            yield phrase, partial(lambda codes, call: values_of(codes(call).astype(np.uint8), E8M0), codes)

    def unsure_scales(self, call: Quantized) -> Array:
        usual = e8m0_scales.by_rule(call, call.finite_amax)
        return np.asarray(e8m0_scales.may_be_one_lower(call) & (call.scales.bits != usual))

    def element_faults(self) -> Iterator[Fault]:
        def with_code_0_as(code: int, call: Quantized) -> Array:
            used = call.scales.with_bits(np.where(call.scales.bits == 0, np.uint8(code), call.scales.bits))
            return values_of(self.encode(call, self.scaled(replace(call, scales=used))), self.element)

        yield "leaves blocks with scale code 0 unscaled, which wipes them out", partial(with_code_0_as, E8M0.bias)
        yield "divides blocks with scale code 0 by 2^-126, which halves them", partial(with_code_0_as, 1)
