"""The check of any quantiser. The scales are judged first, then the elements against the scales that were returned."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformance.catalogue import POLICIES
from conformance.core import scaling as scalings
from conformance.core.formats import E4M3, E8M0, FP32, Format
from conformance.core.scaling import Scaling
from conformance.core.sizes import Shape
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Outputs, Terms
from conformance.engine.harness import Call
from conformance.engine.parts import Calls, LargeInputs, Parts, Policies, combinations
from conformance.engine.returned import Returned
from conformance.engine.samples import Operand, Pool, Sample
from conformance.ops.quantize import layouts
from conformance.ops.quantize.diagnose.diagnoser import QuantizeDiagnoser
from conformance.ops.quantize.inputs import sweep
from conformance.ops.quantize.inputs.tensors import QuantizerInputs, matrix
from conformance.ops.quantize.result import ELEMENTS, GLOBAL_SCALE, SCALES, Elements, Quantized
from conformance.ops.quantize.rules import limits
from conformance.ops.quantize.rules.contract import Contract
from conformance.ops.quantize.rules.e8m0 import MxContract
from conformance.ops.quantize.rules.float_scale import FloatScaleContract
from conformance.ops.quantize.rules.float_scale_bounds import GIVEN, Rule
from conformance.ops.quantize.rules.libraries import MultiplierContract, RowwiseContract, SourceQuotientContract
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, rounded, values_of
from conformance.reference.scales import block_maxima

_CONTRACTS: dict[str, type[Contract]] = {
    **dict.fromkeys((*scalings.MX_MODES, scalings.ANY_MX_MODE), MxContract),
    scalings.FOUND: FloatScaleContract,
    scalings.MULTIPLIER: MultiplierContract,
    scalings.POWER_OF_TWO_MULTIPLIER: MultiplierContract,
    scalings.SOURCE_QUOTIENT: SourceQuotientContract,
    scalings.ROWWISE_MULTIPLIER: RowwiseContract,
}
FLOAT8_TENSOR = replace(scalings.ROW, rule=scalings.SOURCE_QUOTIENT)
FBGEMM_ROWWISE = replace(scalings.ROW, rule=scalings.ROWWISE_MULTIPLIER, layout=layouts.IN_ROWS)
# A calibrated scale is seldom just right. Under the second, the largest values saturate.
_MISFITS = (1.0, 0.6, 1.7)
# Until it is known whether a kernel divides or multiplies by its global scale, it gets one that suits both.
_NEUTRAL, _NEUTRAL_GLOBAL_SCALE = "neutral_global_scale", 1.5


@dataclass(kw_only=True)
class QuantizeCheck(Check):
    """`fn(x)` must return the codes of `x` and the scales of its blocks, and with two levels also the global scale."""

    kind = "quantize"

    source: Format
    element: Format
    scaling: Scaling
    # For the data and for the scales, whether the kernel promises column-major strides or row-major ones.
    column_major: tuple[bool, bool] | None = None
    # e8m0 scales come as the float32 values that they stand for.
    float_scales: bool = False
    # The kernel gets its outermost scale as an argument, and does not return it.
    static: bool = False
    padded_rows: bool = False
    three_d: bool = False
    # The outputs come from the caller, not from a kernel. If `calibrated`, their outermost scale is not from `x`.
    given: bool = False
    calibrated: bool = False

    def __post_init__(self) -> None:
        self.accepts = self.accepts.with_blocks(*(span or 1 for span in self.scaling.block))
        if self.element.packed and not self.given:
            pairs = (2, 1) if self.scaling.runs_down else (1, 2)
            self.accepts = self.accepts.also(*pairs).with_blocks(*self.accepts.whole)
        if (self.static or self.calibrated) and not self.scaling.outer:
            self.policies = {"scale": "divisor"} | self.policies | {"scale_mode": GIVEN}

    @cached_property
    def contract(self) -> Contract:
        return _CONTRACTS[self.scaling.rule](self.source, self.element, self.scaling)

    @cached_property
    def layout(self) -> layouts.Linear:
        return layouts.LAYOUTS[self.scaling.layout](self.element, self.scaling, self.column_major)

    @cached_property
    def inputs(self) -> QuantizerInputs:
        # Where scales are tiled or packed, or blocks span rows, nobody agrees on what a third axis means.
        is_plain = self.scaling.layout == "linear" and not self.padded_rows and not self.column_major
        three_d = self.three_d and is_plain and self.scaling.block[0] in (1, None) and not self.scaling.runs_down
        return QuantizerInputs(self.accepts, self.source, self.element, self.scaling, self.contract.top, three_d)

    @property
    def diagnoser(self) -> QuantizeDiagnoser:
        return QuantizeDiagnoser(self.accepts, self.contract, self.compare)

    @cached_property
    def parts(self) -> Parts:
        tiled = ("x", "scale") if self.scaling.block[0] else ("x",)
        return Parts(
            sweep=self.inputs,
            large=LargeInputs(self.inputs.period, tiled),
            policies=Policies(self._policy_samples, self._candidates),
            diagnoser=self.diagnoser,
        )

    def _policy_samples(self) -> Iterator[Sample]:
        is_open = self.static and self.scaling.outer and "global_scale" not in self.policies
        for sample in self.inputs.policy_samples():
            yield replace(sample, scalars={_NEUTRAL: True}) if is_open else sample

    def _candidates(self, calls: Calls, named: Mapping[str, str]) -> list[dict[str, str]]:
        choices = self.contract.candidates(self.accepts.finite_only)
        if "padding" in self.policies:
            choices["padding"] = POLICIES["padding"]
        measured = self._measured_policies(calls, named)
        return [picked | measured for picked in combinations(choices, named)]

    def _measured_policies(self, calls: Calls, named: Mapping[str, str]) -> dict[str, str]:
        quantized = [self._quantized(sample, *self._unpacked(sample, outputs, named), {}) for sample, outputs in calls]
        found = self.contract.measure(quantized, named)
        # The caller's own data must survive a floor that nobody named.
        inferred = self.given and self.scaling.scale_format != E4M3 and not named.keys() & set(limits.FLOORS)
        if inferred and any(limits.floor_wipes_out_data(replace(call, policies=found)) for call in quantized):
            return {key: value for key, value in found.items() if key not in limits.FLOORS}
        return found

    def call(self, sample: Sample, terms: Terms) -> Call:
        x = sample["x"]
        if not self.static:
            return Call({"x": x}, {})
        scale = self._static_scale(sample, {**self.policies, **terms.policies})
        shape: Shape = (*x.shape[:-1], scale.shape[1]) if x.bits.ndim > 2 else scale.shape
        if self.scaling.outer or self.scaling.block == (None, None):
            shape = ()
        return Call(
            {"x": x, "global_scale" if self.scaling.outer else "scale": scale.with_bits(scale.bits.reshape(shape))}, {}
        )

    def _static_scale(self, sample: Sample, policies: Mapping[str, str]) -> Operand:
        """The scale to give the kernel. It follows from the input alone, and stored witnesses rely on this rule."""
        convention = policies.get("global_scale" if self.scaling.outer else "scale")
        if convention is None or _NEUTRAL in sample.scalars:
            return Operand.of([[_NEUTRAL_GLOBAL_SCALE]], FP32)
        x, blocks = matrix(sample["x"]), self.scaling.outer or self.scaling
        fmt = blocks.scale_format
        if not x.bits.size:
            return Operand.of(np.ones((1, 1) if blocks.block == (None, None) else blocks.grid(x.shape)), fmt)
        amax = block_maxima(np.nan_to_num(np.abs(x.values), nan=0, posinf=0), blocks)
        top = self.element.max * (self.scaling.scale_format.max if self.scaling.outer else 1)
        scale = np.where(amax > 0, amax / top * _MISFITS[int(x.bits.flat[0]) % len(_MISFITS)], 1)
        return Operand.of(np.clip(1 / scale if convention == "multiplier" else scale, fmt.min_normal, fmt.max), fmt)

    def returns(self, sample: Sample) -> list[Returned]:
        x = sample["x"]
        returned = self.layout.returns(matrix(x).shape)
        if len(returned) == 1:
            return returned
        data, scales = returned
        if x.bits.ndim > 2:
            data, scales = replace(data, other_shapes=(x.shape,)), replace(scales, any_shape=True)
        if self.float_scales:
            scales = replace(scales, fmt=FP32)
        data = replace(data, spare_rows=self.padded_rows)
        returned = [data, replace(scales, spare_rows=self.padded_rows and self.scaling.layout == "linear")]
        if self.scaling.outer:
            returned.append(Returned(GLOBAL_SCALE, FP32, (1, 1), any_shape=True))
        return returned[:-1] if self.static else returned

    def _as_matrices(self, sample: Sample, outputs: Outputs, policies: Mapping[str, str]) -> Outputs:
        """The outputs without leading axes, and with the static scale in the place where it would be returned."""
        outputs = [*outputs, self._static_scale(sample, policies).bits] if self.static else outputs
        return outputs if sample["x"].bits.ndim == 2 else [each.reshape(-1, each.shape[-1]) for each in outputs]

    def _unpacked(
        self, sample: Sample, outputs: Outputs, policies: Mapping[str, str]
    ) -> tuple[Array, Array, float | None]:
        """The codes as a matrix, the scales' bits with one entry per block, and the global scale."""
        outputs = self._as_matrices(sample, outputs, policies)
        codes, scales = self.layout.unpack(matrix(sample["x"]).shape, outputs)
        if self.float_scales:
            scales = encode(values_of(scales, FP32), E8M0)
        return codes, scales, values_of(outputs[2], FP32).item() if self.scaling.outer else None

    def _quantized(
        self, sample: Sample, codes: Array, scales: Array, outer: float | None, policies: Mapping[str, str]
    ) -> Quantized:
        returned = Operand(codes, self.element), Operand(scales, self.scaling.scale_format)
        margin = sample["margin"].values if "margin" in sample.operands else None
        x, scalars = matrix(sample["x"]).values, sample.scalars
        given: dict[str, Any] = {"slack": scalars.get("slack", 0.0), "whole_amax": scalars.get("amax")}
        given |= {"margin": margin, "amax_margin": scalars.get("amax_margin", 0.0)}
        return Quantized(x, *returned, self.source, self.element, self.scaling, policies, outer, **given)

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> list[Comparison]:
        """The scales come first and the elements last, with anything else that the outputs hold in between."""
        codes, scales, outer = self._unpacked(sample, outputs, terms.policies)
        rest = list(self._rest(sample, outputs, terms))
        if sample.pool and (cleared := self._screened(sample.pool, codes, scales, outer, terms)):
            return [*cleared[:-1], *rest, cleared[-1]]
        call = self._quantized(sample, codes, scales, outer, terms.policies)
        return [*self._scale_stages(call), *rest, self._element_stage(call, matrix(sample["x"]))]

    def _screened(self, pool: Pool, codes: Array, scales: Array, outer: float | None, terms: Terms) -> list[Comparison]:
        """Judges only the rows that the input repeats. Empty unless that shows every output to be right."""
        own = sweep.pooled_outputs(pool, self.scaling, codes, scales)
        if own is None:
            return []
        call = self._quantized(pool.sample, *own, outer, terms.policies)
        of_scales, *of_outer = self._scale_stages(call)
        if any(stage.wrong.any() for stage in (of_scales, *of_outer, self._element_stage(call, pool.sample["x"]))):
            return []
        all_scales, all_codes = call.scales.with_bits(scales), call.codes.with_bits(codes)
        return [Comparison.all_right(SCALES, all_scales), *of_outer, Comparison.all_right(ELEMENTS, all_codes)]

    def _rest(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        if self.static and not self.scaling.outer:
            return
        matrices = self._as_matrices(sample, outputs, terms.policies)
        yield from self.layout.rest(matrix(sample["x"]).shape, matrices, terms.policies)
        if self.float_scales:
            got = Operand(outputs[1], FP32)
            nearest = Operand.of(rounded(got.values, E8M0), FP32)
            # Zero is what the bits of the smallest scale make in a float32 exponent, and Inf those of NaN.
            wrong = np.isfinite(got.values) & (got.values != 0) & (got.bits != nearest.bits)
            yield Comparison(SCALES, wrong, got, nearest, note="an MX scale is a power of two", counted=False)

    def _scale_stages(self, call: Quantized) -> Iterator[Comparison]:
        contract, regions = self.contract, self.contract.scale_regions
        amax, right = Operand.of(call.amax, self.source), contract.right_scales(call)
        wrong, unit = contract.wrong_scales(call, right), self.scaling.block_in(call.x.shape)
        yield Comparison(SCALES, wrong, call.scales, right, amax, unit, regions, call, aside=call.spoiler)
        if call.outer is not None and not self.static and not self.calibrated:
            rule = Rule(call)
            right_outer = np.float64(rule.right_outer) ** (-1 if call.policies["global_scale"] == "multiplier" else 1)
            got, expected = (Operand.of([[value]], FP32) for value in (call.outer, right_outer))
            yield Comparison(
                GLOBAL_SCALE, np.array([[not rule.outer_is_right]]), got, expected, regions=regions, facts=call
            )

    def _element_stage(self, call: Quantized, x: Operand) -> Comparison:
        contract, free = self.contract, self.contract.free_codes(call)
        right = Operand(contract.encode(call, contract.scaled(call)), self.element)
        # A free code is no part of the result, so it is kept out of the digest too.
        got = Operand(np.where(free, right.bits, call.codes.bits), self.element)
        facts = Elements(lambda: contract.scaled(call), got, self.element, contract.cast, call)
        wrong, regions = contract.wrong_codes(call, right) & ~free, contract.element_regions
        return Comparison(ELEMENTS, wrong, got, right, x, regions=regions, facts=facts, aside=call.about_element)
