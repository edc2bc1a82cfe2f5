"""The contract of an MX cast: a power-of-two scale by a named mode, and elements that are exact under it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance.catalogue import POLICIES
from conformance.catalogue.quantize import OF_MX_ELEMENTS, OF_MX_SCALES
from conformance.core.formats import E8M0
from conformance.core.scaling import ANY_MX_MODE
from conformance.engine.samples import Operand
from conformance.ops.quantize.diagnose import e8m0_faults
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules import e8m0_scales, limits
from conformance.ops.quantize.rules.contract import Contract, Fault
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes, scale_values
from conformance.reference.rounding import encode, values_of

# Under these policies an Inf or NaN need not show once it is decoded.
_HIDING = ("saturated", "dropped")


@dataclass(frozen=True)
class MxContract(Contract):
    scale_regions = OF_MX_SCALES
    element_regions = OF_MX_ELEMENTS

    def candidates(self, finite_only: bool) -> dict[str, tuple[str, ...]]:
        if finite_only:
            return {}
        # An element with no NaN cannot keep one that the scale leaves out.
        nonfinite = tuple(policy for policy in POLICIES["nonfinite"] if self.element.has_nan or "skip" not in policy)
        return {"nonfinite": nonfinite, "inf_element": POLICIES["inf_element"]}

    def measure(self, calls: Sequence[Quantized], named: Mapping[str, str], lossy: bool = False) -> dict[str, str]:
        amax = np.concatenate([call.amax.ravel() for call in calls])
        scale = np.concatenate([call.scales.values.ravel() for call in calls])[np.isfinite(amax)]
        amax, mode = amax[np.isfinite(amax)], self.scaling.rule

        def rule(mode: str, maxima: Array) -> Array:
            return scale_values(scale_codes(maxima, self.element, mode))

        found = {key: named[key] for key in ("nan", "inf") if key in named}
        if mode == ANY_MX_MODE:
            best = max(POLICIES["scale_mode"][1:], key=lambda each: np.count_nonzero(rule(each, amax) == scale))
            mode = found["scale_mode"] = named.get("scale_mode", best)
        blocks = limits.Blocks(amax, scale, partial(rule, mode), e8m0_scales.per_scale(self.element, mode), False)
        found |= blocks.limits(named, lossy)
        usual = rule(mode, limits.effective(replace(calls[0], policies=found), np.zeros(1), blocks.per_scale))
        return blocks.zero_scale(usual[0]) | found

    def right_scales(self, call: Quantized) -> Operand:
        codes = e8m0_scales.right_codes(call)
        for key, blocks in (("nan", call.in_nan_block), ("inf", call.in_inf_block)):
            if call.policies.get(key) == "block":
                codes = np.where(blocks, np.uint8(E8M0.nan_code), codes)
            elif call.policies.get(key) in _HIDING:
                codes = np.where(blocks, call.scales.bits, codes)
        return Operand(codes, E8M0)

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
        if not self.element.has_nan or call.policies.get("nan") in _HIDING:
            free = free | np.isnan(call.x)
        return np.asarray(free | np.isinf(call.x)) if call.policies.get("inf") in _HIDING else free

    def wrong_codes(self, call: Quantized, right: Operand) -> Array:
        """fp4 and fp6 codes are often found by a search among magnitudes, which leaves the sign of zero open."""
        return (
            super().wrong_codes(call, right) if self.element.has_nan else np.asarray(call.codes.values != right.values)
        )

    def same_codes(self, predicted: Array, got: Array) -> Array:
        return super().same_codes(predicted, got) if self.element.has_nan else np.asarray(predicted == got)

    def scale_faults(self, policies: Mapping[str, str]) -> Iterator[Fault]:
        mode = policies.get("scale_mode", self.scaling.rule)
        for phrase, codes in e8m0_faults.scale_faults(self.source, self.element, mode, self.scaling):
            yield phrase, partial(_as_values, codes)

    def unsure_scales(self, call: Quantized) -> Array:
        usual = e8m0_scales.by_rule(call, call.finite_amax)
        return np.asarray(e8m0_scales.may_be_one_lower(call) & (call.scales.bits != usual))

    def element_faults(self) -> Iterator[Fault]:
        def with_code_0_as(code: int, call: Quantized) -> Array:
            used = call.scales.with_bits(np.where(call.scales.bits == 0, np.uint8(code), call.scales.bits))
            return values_of(self.encode(call, self.scaled(replace(call, scales=used))), self.element)

        yield "leaves blocks with scale code 0 unscaled, which wipes them out", partial(with_code_0_as, E8M0.bias)
        yield "divides blocks with scale code 0 by 2^-126, which halves them", partial(with_code_0_as, 1)


def _as_values(codes: e8m0_faults.Codes, call: Quantized) -> Array:
    return values_of(codes(call).astype(np.uint8), E8M0)
