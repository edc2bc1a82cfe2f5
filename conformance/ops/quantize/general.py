"""The check of a quantiser whose rule is found: with float, e8m0 or e4m3 scales, in one level or two."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.core.formats import BF16, FP16, FP32
from conformance.core.sizes import Shape
from conformance.engine.check import Options, Returned, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs
from conformance.engine.samples import PLAIN, Operand, Sample
from conformance.ops.quantize.check import QuantizeCheck, matrix
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules.float_scale_bounds import GIVEN, Rule
from conformance.reference.compiled import Array
from conformance.reference.rounding import rounded, values_of
from conformance.reference.scales import block_maxima

GLOBAL_SCALE = "global scale"
# A calibrated scale is seldom just right. Under the second, the largest values saturate.
_MISFITS = (1.0, 0.6, 1.7)


@dataclass(kw_only=True)
class GeneralQuantizeCheck(QuantizeCheck):
    """With `static` the subject gets its outermost scale, and does not return it. `padded_rows` allows spare rows."""

    kind = "quantize-general"

    static: bool = False
    padded_rows: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.element.packed and not self.scaling.runs_down:
            self.accepts = self.accepts.also(1, 2)
        if self.static:
            key = "global_scale" if self.scaling.outer else "scale"
            self.policies = {key: "divisor"} | self.policies | ({} if self.scaling.outer else {"scale_mode": GIVEN})

    def options(self) -> dict[str, Any]:
        # What we give a static subject depends on the convention, so a witness has to keep that.
        given = {key: self.policies[key] for key in ("scale", "global_scale") if self.static and key in self.policies}
        return {**super().options(), "static": self.static, "padded_rows": self.padded_rows, "conventions": given}

    @classmethod
    def from_options(cls, options: Options, **more: Any) -> QuantizeCheck:
        own = {"static": options["static"], "padded_rows": options["padded_rows"], "policies": options["conventions"]}
        return super().from_options(options, **own)

    @property
    def tiled_operands(self) -> tuple[str, ...]:
        return ("x", "scale") if self.scaling.block[0] else ("x",)

    def may_refuse(self, sample: Sample) -> str:
        x = sample["x"]
        if x.bits.ndim > 2:
            return "3-D inputs"
        return "views that are not contiguous" if not sample.is_contiguous else ""

    def directed(self, depth: str) -> Iterable[Sample]:
        """Where scales are tiled or packed, what a third axis does to them is not agreed."""
        plain = self.scaling.layout == "linear" and not self.padded_rows and not self.column_major
        return (sample for sample in super().directed(depth) if plain or sample["x"].bits.ndim == 2)

    def shape_of(self, sample: Sample) -> Shape:
        return matrix(sample["x"]).shape

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        if sample["x"].bits.ndim > 2:
            return iter([sample.with_operands(x=matrix(sample["x"]))])
        return super().smaller(sample, position)

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        if not self.static:
            return sample.operands
        given = self._given(sample)
        if self.scaling.outer or self.scaling.block == (None, None):
            return {
                **sample.operands,
                "global_scale" if self.scaling.outer else "scale": given.with_bits(given.bits.reshape(())),
            }
        leading = sample["x"].shape[:-1] if sample["x"].bits.ndim > 2 else given.shape[:1]
        return {**sample.operands, "scale": given.with_bits(given.bits.reshape(*leading, -1))}

    def _given(self, sample: Sample) -> Operand:
        """It follows from the input alone, so that any part of an input has one. Stored witnesses rely on this rule."""
        x, blocks = matrix(sample["x"]), self.scaling.outer or self.scaling
        amax = block_maxima(np.nan_to_num(np.abs(x.values), nan=0, posinf=0), blocks)
        top = self.element.max * (self.scaling.scale_format.max if self.scaling.outer else 1)
        scale = np.where(amax > 0, amax / top * _MISFITS[int(x.bits.flat[0]) % len(_MISFITS)], 1)
        if self.policies["global_scale" if self.scaling.outer else "scale"] == "multiplier":
            scale = 1 / scale
        fmt = blocks.scale_format
        return Operand.of(np.clip(scale, fmt.min_normal, fmt.max), fmt)

    def returns(self, sample: Sample) -> list[Returned]:
        x = sample["x"]
        data, scales = self._layout.returns(matrix(x).shape)
        if x.bits.ndim > 2:
            data = replace(data, other_shapes=(x.shape,))
            scales = replace(scales, any_shape=True)
        returned = [replace(data, spare_rows=self.padded_rows)]
        returned.append(replace(scales, spare_rows=self.padded_rows and self.scaling.layout == "linear"))
        if self.scaling.outer:
            returned.append(Returned(GLOBAL_SCALE, FP32, (1, 1), any_shape=True))
        return returned[:-1] if self.static else returned

    def _as_matrices(self, sample: Sample, outputs: Outputs) -> Outputs:
        outputs = [*outputs, self._given(sample).bits] if self.static else outputs
        return outputs if sample["x"].bits.ndim == 2 else [each.reshape(-1, each.shape[-1]) for each in outputs]

    def _unpacked(self, sample: Sample, outputs: Outputs) -> tuple[Array, Array, float | None]:
        outputs = self._as_matrices(sample, outputs)
        codes, scales, _ = super()._unpacked(sample, outputs)
        return codes, scales, values_of(outputs[2], FP32).item() if self.scaling.outer else None

    def _rest(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        return super()._rest(sample, self._as_matrices(sample, outputs), terms)

    def _stages(self, sample: Sample, call: Quantized) -> Iterator[Comparison]:
        scales, elements = super()._stages(sample, call)
        yield scales
        if call.outer is not None and not self.static:
            rule = Rule(call)
            right = np.float64(rule.right_outer) ** (-1 if call.policies["global_scale"] == "multiplier" else 1)
            got, expected = (Operand.of([[value]], FP32) for value in (call.outer, right))
            wrong = np.array([[not rule.outer_is_right]])
            yield Comparison(GLOBAL_SCALE, wrong, got, expected, regions=self.contract.scale_regions, facts=call)
        yield elements

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        if all(each.sample["x"].bits.ndim > 2 for each in observations if each.misses) and observe:
            return "is wrong only on 3-D inputs, whose leading axes should all count as rows"
        outers = [each for one in observations for each in one.comparisons if each.layer == GLOBAL_SCALE]
        for name, fmt in (("bf16", BF16), ("fp16", FP16)):
            narrow = all(np.array_equal(rounded(each.got.values, fmt), each.got.values, True) for each in outers)
            if narrow and sum(each.count for each in outers) > 1:
                return f"keeps its global scale in {name}"
        return super().cause(observations, observe, terms)


@dataclass(kw_only=True)
class GivenQuantizeCheck(GeneralQuantizeCheck):
    """Codes and scales that the user already has. Scales that were calibrated are judged only as divisors."""

    kind = "quantized"

    calibrated: bool = False

    def __post_init__(self) -> None:
        self.accepts = self.accepts.also(1, 1)
        if self.calibrated and not self.scaling.outer:
            self.policies = {"scale": "divisor"} | self.policies | {"scale_mode": GIVEN}

    def options(self) -> dict[str, Any]:
        return {**super().options(), "calibrated": self.calibrated}

    @classmethod
    def from_options(cls, options: Options, **more: Any) -> QuantizeCheck:
        check = super().from_options(options)
        assert isinstance(check, GivenQuantizeCheck)
        return replace(check, calibrated=options["calibrated"])

    def keywords(self, sample: Sample) -> dict[str, Any]:
        return {}

    def _stages(self, sample: Sample, call: Quantized) -> Iterator[Comparison]:
        return (each for each in super()._stages(sample, call) if not (self.calibrated and each.layer == GLOBAL_SCALE))

    def parts(self, observation: Observation) -> Iterator[tuple[Sample, Outputs]]:
        """The rows of the first wrong block, where they can be judged alone."""
        height, miss = self.scaling.block[0], observation.misses[0]
        if height is None or self.scaling.outer or self.scaling.layout != "linear" or miss.wrong.ndim != 2:
            return
        x = matrix(observation.sample["x"])
        codes, scales, _ = self._unpacked(observation.sample, observation.outputs)
        band = miss.position(miss.plainest_miss(miss.wrong))[0] // height
        rows = slice(band * height, (band + 1) * height)
        part = observation.sample.with_operands(x=x.with_bits(x.bits[rows]).laid_out(PLAIN))
        yield replace(part, name=f"the given tensors from row {rows.start:,}"), [codes[rows], scales[[band]]]
