"""MX casts and dequantisation. The scale is judged first, then the elements against the scale returned."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from conformance.cases import mx as cases
from conformance.cases.samples import Operand, Sample, Shape
from conformance.catalogue import POLICIES
from conformance.checks import mx_policies as rules
from conformance.checks.base import Check, Comparison, Observation, Observe, Outputs, Regions, Returned, differ, exactly
from conformance.checks.cast_causes import software_e5m2
from conformance.checks.mx_causes import Blocks, MxDiagnosis
from conformance.formats import BF16, E5M2, E8M0, FP32, MX_BLOCK, Format
from conformance.reference.compiled import Array
from conformance.reference.mx import SWIZZLE_TILE, swizzled_tiles, unswizzle_scales
from conformance.reference.rounding import encode, rounded, spacing, values_of

SCALE_LAYOUTS = ("linear", "transposed", "swizzled")


@dataclass(kw_only=True)
class MxCastCheck(Check):
    """`axis` is 0 or 1. `column_major` says, for data and scales, which strides the subject promises."""

    kind = "mx-cast"

    source: Format
    element: Format
    scale_mode: str
    axis: int = 1
    scale_layout: str = "linear"
    column_major: tuple[bool, bool] | None = None

    def __post_init__(self) -> None:
        self.accepts = self.accepts.also(*self._unit)

    @property
    def _unit(self) -> Shape:
        return (1, MX_BLOCK) if self.axis else (MX_BLOCK, 1)

    @property
    def _cases(self) -> cases.MxCases:
        return cases.MxCases(self.source, self.element, self.axis, self.accepts)

    def _turned(self, array: Array) -> Array:
        """To and from the orientation in which blocks lie along rows."""
        return array if self.axis else array.T

    def directed(self, depth: str) -> Iterable[Sample]:
        return self._cases.directed(depth)

    def generated(self) -> st.SearchStrategy[Sample]:
        return self._cases.generated()

    def period(self, cols: int) -> Sample:
        whole_tiles = self.accepts.also(128, 1) if self.scale_layout == "swizzled" else self.accepts
        return cases.MxCases(self.source, self.element, self.axis, whole_tiles).period(cols)

    def from_values(self, values: Sequence[float]) -> Sample:
        blocks = np.pad(np.array(values)[:, None], ((0, 0), (0, MX_BLOCK - 1)))
        return self._cases.arrange("witness", encode(blocks, self.source), (len(blocks), 1))

    def freedoms(self) -> dict[str, tuple[str, ...]]:
        return {} if self.accepts.finite_only else {key: POLICIES[key] for key in ("nonfinite", "inf_element")}

    def policy_sample(self) -> Sample:
        return self._cases.nonfinite()

    def returns(self, sample: Sample) -> list[Returned]:
        rows, cols = sample["x"].shape
        linear = (rows // self._unit[0], cols // self._unit[1])
        if self.scale_layout == "swizzled":
            tiles = swizzled_tiles(*(linear if self.axis else linear[::-1]))
            return [
                Returned("data", self.element, (rows, cols)),
                Returned("scales", E8M0, (*tiles, SWIZZLE_TILE), any_shape=True),
            ]
        shapes = (rows, cols), linear[::-1] if self.scale_layout == "transposed" else linear
        return [
            Returned(name, fmt, shape, self.column_major and ((1, shape[0]) if self.column_major[i] else (shape[1], 1)))
            for i, (name, fmt, shape) in enumerate(zip(("data", "scales"), (self.element, E8M0), shapes, strict=True))
        ]

    def _scales_along_rows(self, x: Array, returned: Array) -> Array:
        if self.scale_layout == "swizzled":
            return unswizzle_scales(returned, len(x), x.shape[1] // MX_BLOCK)
        return self._turned(returned.T if self.scale_layout == "transposed" else returned)

    def compare(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        turn, x = self._turned, np.ascontiguousarray(self._turned(sample["x"].values))
        scales, amax = self._scales_along_rows(x, outputs[1]), rules.finite_amax(x)
        expected = rules.finite_scales(amax, self.element, self.scale_mode, scales)
        expected = rules.with_nonfinite_blocks(expected, x, self.element, self.policies.get("nonfinite", "nan"))

        def holds_nan() -> Array:
            return np.asarray(np.isnan(rules.blocks_of(x)).any(axis=2))

        def ulps_above_threshold() -> Array:
            return np.asarray((amax - 1.75 * spacing(amax, E8M0)) / spacing(amax, FP32))

        regions: Regions = {
            "just-above-rceil-threshold": lambda: turn((ulps_above_threshold() > 0) & (ulps_above_threshold() <= 128)),
            "maximum-rounds-up-in-bf16": lambda: turn(rounded(amax, BF16) >= 2 * spacing(amax, E8M0)),
            "maximum-rounds-past-float32": lambda: turn(
                (scales == E8M0.nan_code) & rules.rounds_past_float32(amax, self.element)
            ),
            "nan-block": lambda: turn(holds_nan()),
        }
        largest = Operand.of(turn(np.abs(rules.blocks_of(x)).max(axis=2)), self.source)
        pair = Operand(turn(scales), E8M0), Operand(turn(expected), E8M0)
        yield exactly("scales", *pair, largest, unit=self._unit, regions=regions)

        # Under the NaN scale every element decodes to NaN, whatever its code.
        free = turn(rules.per_element(scales == E8M0.nan_code))
        codes = np.where(free, self.element.nan_code, turn(rules.element_codes(x, scales, self.element, self.policies)))
        regions = {
            "scale-code-0": lambda: turn(rules.per_element(scales == 0)),
            "nan-block": lambda: turn(rules.per_element(holds_nan())),
            "subnormal-result": lambda: turn(np.abs(rules.scaled(x, scales)) < self.element.min_normal),
            "software-e5m2": lambda: (
                self.element == E5M2 and ~differ(turn(software_e5m2(rules.scaled(x, scales))), got.values)
            ),
            "clipped-element": lambda: turn(np.abs(rules.scaled(x, scales)) > self.element.max),
        }
        got = Operand(np.where(free, codes, outputs[0]), self.element)
        yield exactly("elements", got, Operand(codes, self.element), sample["x"], regions=regions)

    def cause(self, observations: Sequence[Observation], observe: Observe | None) -> str | None:
        calls = [self._blocks(each) for each in observations]
        for policy in POLICIES["nonfinite"] if self.policies else ():
            other = replace(self, policies=self.policies | {"nonfinite": policy})
            if not any(each.wrong.any() for one in observations for each in other.compare(one.sample, one.outputs)):
                return f"follows the nonfinite policy {policy!r}, not {self.policies['nonfinite']!r}"
        known = MxDiagnosis(self.source, self.element, self.scale_mode, self.policies, calls).cause()
        misses = [miss for each in observations for miss in each.misses]
        only_nan_blocks = all((miss.regions["nan-block"]() | ~miss.wrong).all() for miss in misses)
        lost = np.concatenate([(call.element_counts & ~np.isnan(call.elements))[np.isnan(call.x)] for call in calls])
        return known or (
            "loses NaN: it decodes to a number" if only_nan_blocks and 2 * lost.sum() > lost.size else None
        )

    def _blocks(self, observation: Observation) -> Blocks:
        turn, (scales, elements) = self._turned, observation.comparisons
        counts = [turn(~np.broadcast_to(each.excused, each.wrong.shape)) for each in (scales, elements)]
        return Blocks(
            np.ascontiguousarray(turn(observation.sample["x"].values)),
            turn(scales.got.bits),
            turn(values_of(observation.outputs[0], self.element)),
            counts[0],
            counts[1] & rules.per_element(turn(scales.got.bits) != E8M0.nan_code),
            bool(scales.wrong.any()),
            bool(elements.wrong.any()),
        )


@dataclass(kw_only=True)
class MxDequantizeCheck(Check):
    """fn(data, scales) gives element times scale, rounded once to `target`."""

    kind = "mx-dequantize"
    tiled_operands = ("x", "scales")

    element: Format
    target: Format

    def directed(self, depth: str) -> Iterator[Sample]:
        yield cases.every_code_pair(self.element)
        for rows, blocks in ((1, 1), (3, 5), (129, 9)):
            yield cases.random_quantized(f"{rows} rows of {blocks} blocks", self.element, rows, blocks, 0)

    def generated(self) -> st.SearchStrategy[Sample]:
        sizes = st.integers(1, 140), st.integers(1, 6), st.integers(0, 2**16)
        return st.builds(cases.random_quantized, st.just("generated"), st.just(self.element), *sizes)

    def period(self, cols: int) -> Sample:
        rows, cols = self.accepts.period(cols)
        return cases.random_quantized("large", self.element, rows, cols // MX_BLOCK, 0)

    def from_values(self, values: Sequence[float]) -> Sample:
        """Each value heads a block, as the largest power-of-two element times a scale."""
        scales = encode(np.array(values)[:, None] / 2.0**self.element.emax, E8M0)
        codes = encode(np.array(values)[:, None] / values_of(scales, E8M0), self.element, "saturate")
        return cases.quantized("witness", self.element, np.pad(codes, ((0, 0), (0, MX_BLOCK - 1))), scales)

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.target, sample["x"].shape)]

    def compare(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        scale = rules.per_element(sample["scales"].values)
        regions: Regions = {
            "scale-outside-output-range": lambda: (scale > self.target.max) | (scale < self.target.min_positive)
        }
        expected = Operand.of(sample["x"].values * scale, self.target)
        yield exactly("values", Operand(outputs[0], self.target), expected, sample["x"], regions=regions)

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        row, block = position[0], position[1] // MX_BLOCK
        if sample["scales"].bits.size > 1:
            codes, scales = (rules.blocks_of(sample["x"].bits)[[row], block], sample["scales"].bits[[row]][:, [block]])
            yield cases.quantized(sample.name, self.element, codes, scales)
