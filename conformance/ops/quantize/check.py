"""Any quantiser. The scales are judged first, then the elements against the scales that were returned."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from hypothesis import strategies as st

from conformance.catalogue import POLICIES
from conformance.catalogue.quantize import NAN_BLOCK
from conformance.core import scaling as scalings
from conformance.core.formats import E8M0, FP32, Format, stored_format
from conformance.core.scaling import Scaling
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.check import Options, Returned, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs
from conformance.engine.diagnose.experiments import Description, Laboratory
from conformance.engine.samples import Operand, Pool, Sample, seeded
from conformance.engine.shapes import Space
from conformance.ops.quantize import layouts
from conformance.ops.quantize.diagnose.known_faults import Diagnosis, Stage
from conformance.ops.quantize.diagnose.measure import Measurement
from conformance.ops.quantize.inputs import sweep
from conformance.ops.quantize.result import Elements, Quantized
from conformance.ops.quantize.rules import limits
from conformance.ops.quantize.rules.contract import Contract, Inputs
from conformance.ops.quantize.rules.e8m0 import MxContract
from conformance.ops.quantize.rules.float_scale import BandedContract
from conformance.ops.quantize.rules.float_scale_bounds import GIVEN
from conformance.ops.quantize.rules.libraries import MultiplierContract, RowwiseContract, SourceQuotientContract
from conformance.ops.shared import arrays
from conformance.ops.shared.arrays import ArrayCheck
from conformance.reference.compiled import Array
from conformance.reference.hfp8 import Rowwise
from conformance.reference.rounding import encode, rounded, values_of

_CONTRACTS: dict[str, type[Contract]] = {
    **dict.fromkeys((*scalings.MX_MODES, scalings.ANY_MX_MODE), MxContract),
    scalings.FOUND: BandedContract,
    scalings.MULTIPLIER: MultiplierContract,
    scalings.POWER_OF_TWO_MULTIPLIER: MultiplierContract,
    scalings.SOURCE_QUOTIENT: SourceQuotientContract,
    scalings.ROWWISE_MULTIPLIER: RowwiseContract,
}
FLOAT8_TENSOR = replace(scalings.ROW, rule=scalings.SOURCE_QUOTIENT)
FBGEMM_ROWWISE = replace(scalings.ROW, rule=scalings.ROWWISE_MULTIPLIER, layout=layouts.IN_ROWS)


@dataclass(kw_only=True)
class QuantizeCheck(ArrayCheck):
    """`column_major` says, for data and scales, which strides the subject promises.

    With `float_scales`, e8m0 scales come as the float32 values that they stand for.
    """

    kind = "quantize"
    former_kinds = ("mx-cast", "float8-cast", "float8-tensor", "fp8-rowwise")

    source: Format
    element: Format
    scaling: Scaling
    column_major: tuple[bool, bool] | None = None
    float_scales: bool = False

    def __post_init__(self) -> None:
        self.accepts = self.accepts.needing(*(span or 1 for span in self.scaling.block))

    def options(self) -> dict[str, Any]:
        return {
            "source": self.source.name,
            "element": self.element.name,
            "scaling": self.scaling.options(),
            "column_major": list(self.column_major) if self.column_major else None,
            **self.accepts.options(),
            **({"float_scales": True} if self.float_scales else {}),
        }

    @classmethod
    def from_options(cls, options: Options, **more: Any) -> "QuantizeCheck":
        return cls(
            source=stored_format(options["source"]),
            element=stored_format(options["element"]),
            scaling=Scaling.from_options(options["scaling"]),
            column_major=tuple(options["column_major"]) if options.get("column_major") else None,
            float_scales=options.get("float_scales", False),
            accepts=Accepts.from_options(options),
            **more,
        )

    @classmethod
    def from_version_1(cls, kind: str, options: Options) -> "QuantizeCheck":
        if kind == "mx-cast":
            element, scaling = (
                options["element"],
                scalings.mx(options["scale_mode"], options["axis"], options["scale_layout"]),
            )
        elif kind == "float8-cast":
            element, scaling = options["target"], scalings.dynamic(options["axis"], options["power_of_two"])
        elif kind == "float8-tensor":
            element, scaling = options["target"], FLOAT8_TENSOR
        else:
            element, scaling = Rowwise.of(options["forward"]).element.name, FBGEMM_ROWWISE
        return cls.from_options({**options, "element": element, "scaling": scaling.options()})

    @property
    def contract(self) -> Contract:
        return _CONTRACTS[self.scaling.rule](self.source, self.element, self.scaling)

    @property
    def _inputs(self) -> Inputs:
        """Directed values are made of whole blocks. The sweep brings the ragged ones."""
        return self.contract.inputs(self.accepts.also(*(span or 1 for span in self.scaling.block)))

    @property
    def _layout(self) -> layouts.Linear:
        return layouts.LAYOUTS[self.scaling.layout](self.element, self.scaling, self.column_major)

    def directed(self, depth: str) -> Iterable[Sample]:
        return self._inputs.directed(depth)

    def generated(self) -> st.SearchStrategy[Sample]:
        return self._inputs.generated()

    def space(self, depth: str) -> Space:
        return arrays.QUICK if depth in ("brief", "quick") else arrays.FULL

    def coverage_hint(self) -> str:
        whole_blocks = not self.accepts.ragged and any((span or 1) > 1 for span in self.scaling.block)
        return " ragged=True adds partial last blocks." if whole_blocks else ""

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        if shape[1] == 1 and self.scaling.block[1] is None and not self.accepts.shapes:
            return  # torchao 0.18 refuses to scale one column per row
        yield sweep.sample(self.source, self.scaling, shape, self.swept_layout(turn))

    @property
    def runs_down(self) -> bool:
        return self.scaling.runs_down

    def period(self, cols: int) -> Sample:
        return self._inputs.period(cols)

    def from_values(self, values: Sequence[float]) -> Sample:
        return self._inputs.from_values(values)

    def freedoms(self) -> dict[str, tuple[str, ...]]:
        padding = {"padding": POLICIES["padding"]} if "padding" in self.policies else {}
        return self.contract.freedoms(self.accepts) | padding

    def policy_samples(self) -> Iterable[Sample]:
        return self._inputs.policy_samples()

    def measured_policies(self, calls: Sequence[tuple[Sample, Outputs]], named: Mapping[str, str]) -> dict[str, str]:
        quantized = [self._call(sample, *self._unpacked(sample, outputs), {}) for sample, outputs in calls]
        return self.contract.measure(quantized, named)

    def losses(self, terms: Terms) -> list[str]:
        return self.contract.losses({key: value for key, value in terms.policies.items() if key not in terms.required})

    def returns(self, sample: Sample) -> list[Returned]:
        returned = self._layout.returns(sample["x"].shape)
        if self.float_scales:
            returned[1] = replace(returned[1], fmt=FP32)
        return returned

    def _unpacked(self, sample: Sample, outputs: Outputs) -> tuple[Array, Array, float | None]:
        """The codes as a matrix, the scales' bits with one entry per block, and the global scale."""
        codes, scales = self._layout.unpack(matrix(sample["x"]).shape, outputs)
        return codes, encode(values_of(scales, FP32), E8M0) if self.float_scales else scales, None

    def _rest(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        """What the outputs hold beside the two stages."""
        yield from self._layout.rest(matrix(sample["x"]).shape, outputs, terms.policies)
        if self.float_scales:
            got = Operand(outputs[1], FP32)
            nearest = Operand.of(rounded(got.values, E8M0), FP32)
            # Zero is what the bits of the smallest scale make in a float32 exponent, and Inf those of NaN.
            wrong = np.isfinite(got.values) & (got.values != 0) & (got.bits != nearest.bits)
            yield Comparison("scales", wrong, got, nearest, note="an MX scale is a power of two", counted=False)

    def _call(
        self, sample: Sample, codes: Array, scales: Array, outer: float | None, policies: Mapping[str, str]
    ) -> Quantized:
        returned = Operand(codes, self.element), Operand(scales, self.scaling.scale_format)
        x, slack = matrix(sample["x"]).values, sample.scalars.get("slack", 0.0)
        return Quantized(x, *returned, self.source, self.element, self.scaling, policies, outer, slack)

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        *scales, elements = self._stages(sample, self._call(sample, *self._unpacked(sample, outputs), terms.policies))
        yield from (*scales, *self._rest(sample, outputs, terms), elements)

    def screen(self, pool: Pool, sample: Sample, outputs: Outputs, terms: Terms) -> list[Comparison] | None:
        codes, scales, outer = self._unpacked(sample, outputs)
        if (own := sweep.pooled_outputs(pool, self.scaling, codes, scales)) is None:
            return None
        first, *between, last = self._stages(pool.sample, self._call(pool.sample, *own, outer, terms.policies))
        between += self._rest(sample, outputs, terms)
        if any(each.wrong.any() for each in (first, *between, last)):
            return None
        cleared = [
            Comparison.all_right(each.layer, each.got.with_bits(bits))
            for each, bits in ((first, scales), (last, codes))
        ]
        return [cleared[0], *between, cleared[1]]

    def _stages(self, sample: Sample, call: Quantized) -> Iterator[Comparison]:
        """The scales come first, and the elements last."""
        contract, x = self.contract, matrix(sample["x"])
        amax, right = Operand.of(call.amax, self.source), contract.right_scales(call)
        wrong, unit = contract.wrong_scales(call, right), self.scaling.block_in(x.shape)
        yield Comparison(
            "scales", wrong, call.scales, right, amax, unit, contract.scale_regions, call, aside=call.spoiler
        )

        right, free = Operand(contract.encode(call, contract.scaled(call)), self.element), contract.free_codes(call)
        # A free code is no part of the result, so it is kept out of the digest too.
        got = Operand(np.where(free, right.bits, call.codes.bits), self.element)
        facts = Elements(lambda: contract.scaled(call), got, self.element, contract.cast, call)
        wrong = contract.wrong_codes(call, right) & ~free
        yield Comparison(
            contract.elements_layer,
            wrong,
            got,
            right,
            x,
            regions=contract.element_regions,
            facts=facts,
            aside=call.spoiler_of_element,
        )

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        if all(miss.layer == layouts.PADDING for each in observations for miss in each.misses):
            return "leaves stale bytes in the padding of its scales, which cuBLAS reads"
        judged = [each for each in observations if isinstance(each.comparisons[0].facts, Quantized)]
        calls = [cast(Quantized, each.comparisons[0].facts) for each in judged]
        if departure := self._other_policy(judged, calls, terms):
            return departure
        if any(each.wrong.any() for one in judged for each in one.comparisons[1:-1]):
            return None
        pairs, contract = list(zip(calls, judged, strict=True)), self.contract
        scales = [Stage.of(call, one.comparisons[0], contract.unsure_scales(call)) for call, one in pairs]
        elements = [Stage.of(call, one.comparisons[-1], contract.unsure_codes(call)) for call, one in pairs]
        diagnosis = Diagnosis(contract, scales, elements)
        if known := diagnosis.cause():
            return known
        if all(each.misses_only_in(NAN_BLOCK) for each in judged) and diagnosis.loses_nan():
            return "loses NaN: it decodes to a number"
        return None

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterator[Sample]:
        """Ordinary values show a scale that is misplaced. A block that was seen to go wrong shows any other fault."""
        yield Sample(
            "trial", {"x": Operand(sweep.ordinary(self.source, self.scaling, shape, seeded(shape, seed)), self.source)}
        )
        x, miss = matrix(failing[-1].sample["x"]), failing[-1].misses[0]
        if miss.wrong.ndim == 2 and miss.inputs is not None:
            spans = self.scaling.block_in(x.shape)
            top, left = (
                at // span * span for at, span in zip(miss.position(miss.plainest_miss(miss.wrong)), spans, strict=True)
            )
            block = x.bits[top : top + spans[0], left : left + spans[1]]
            tiled = block[np.ix_(*(np.arange(size) % own for size, own in zip(shape, block.shape, strict=True)))]
            yield Sample("trial", {"x": Operand(tiled, self.source)})

    def describe(self, lab: Laboratory) -> Description | None:
        return Measurement(lab, self.contract).describe()

    def _other_policy(self, observations: Sequence[Observation], calls: list[Quantized], terms: Terms) -> str | None:
        held, freedoms = terms.policies, self.freedoms()
        others = [{**held, key: policy} for key, candidates in freedoms.items() for policy in candidates]
        # Measured afresh, with no policy named, and no floor or cap too much to be one.
        given = {key: value for key, value in held.items() if value == GIVEN}
        others.append({key: held[key] for key in freedoms} | self.contract.measure(calls, given, any_size=True))
        failing_first = sorted(observations, key=lambda each: not each.misses)
        for other in others:
            changed = [key for key in {**other, **held} if other.get(key) != held.get(key)]
            changed = [key for key in changed if key in terms.required] or changed[:1]
            comparisons = (
                each
                for one in failing_first
                for each in self.compare(one.sample, one.outputs, replace(terms, policies=other))
            )
            if changed and not any(each.wrong.any() for each in comparisons):
                phrases = [
                    limits.departure(key, other.get(key), held.get(key), key in terms.required) for key in changed
                ]
                return ", and ".join(phrases)
        return None


def matrix(x: Operand) -> Operand:
    """Leading axes count as rows."""
    return x if x.bits.ndim == 2 else x.with_bits(x.bits.reshape(-1, x.shape[-1]))
