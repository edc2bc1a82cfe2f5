"""Any quantiser. The scales are judged first, then the elements against the scales that were returned."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance import scaling as scalings
from conformance.catalogue.quantize import NAN_BLOCK
from conformance.engine import array_check
from conformance.engine.accepts import Accepts
from conformance.engine.array_check import ArrayCheck
from conformance.engine.check import Options, Returned, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs
from conformance.engine.samples import Operand, Pool, Sample
from conformance.engine.shapes import Space
from conformance.formats import Format, stored_format
from conformance.ops.quantize import layouts, sweep
from conformance.ops.quantize.contract import Contract, Inputs
from conformance.ops.quantize.diagnosis import Diagnosis, Stage
from conformance.ops.quantize.float_scales import MultiplierContract, RowwiseContract, SourceQuotientContract
from conformance.ops.quantize.mx import MxContract
from conformance.ops.quantize.quantized import Elements, Quantized
from conformance.reference.compiled import Array
from conformance.reference.hfp8 import Rowwise
from conformance.scaling import Scaling
from conformance.sizes import Shape

_CONTRACTS: dict[str, type[Contract]] = {
    **dict.fromkeys(scalings.SCALE_MODES, MxContract),
    scalings.MULTIPLIER: MultiplierContract,
    scalings.POWER_OF_TWO_MULTIPLIER: MultiplierContract,
    scalings.SOURCE_QUOTIENT: SourceQuotientContract,
    scalings.ROWWISE_MULTIPLIER: RowwiseContract,
}
FLOAT8_TENSOR = replace(scalings.ROW, rule=scalings.SOURCE_QUOTIENT)
FBGEMM_ROWWISE = replace(scalings.ROW, rule=scalings.ROWWISE_MULTIPLIER, layout=layouts.IN_ROWS)


@dataclass(kw_only=True)
class QuantizeCheck(ArrayCheck):
    """`column_major` says, for data and scales, which strides the subject promises."""

    kind = "quantize"
    former_kinds = ("mx-cast", "float8-cast", "float8-tensor", "fp8-rowwise")

    source: Format
    element: Format
    scaling: Scaling
    column_major: tuple[bool, bool] | None = None

    def __post_init__(self) -> None:
        self.accepts = self.accepts.needing(*(span or 1 for span in self.scaling.block))

    def options(self) -> dict[str, Any]:
        return {
            "source": self.source.name,
            "element": self.element.name,
            "scaling": self.scaling.options(),
            "column_major": list(self.column_major) if self.column_major else None,
            **self.accepts.options(),
        }

    @classmethod
    def from_options(cls, options: Options) -> "QuantizeCheck":
        return cls(
            source=stored_format(options["source"]),
            element=stored_format(options["element"]),
            scaling=Scaling.from_options(options["scaling"]),
            column_major=tuple(options["column_major"]) if options.get("column_major") else None,
            accepts=Accepts.from_options(options),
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
        return array_check.QUICK if depth in ("brief", "quick") else array_check.FULL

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
        return {key: (value,) for key, value in self.policies.items() if key == "padding"} | self.contract.freedoms(
            self.accepts
        )

    def losses(self, terms: Terms) -> list[str]:
        return self.contract.losses({key: value for key, value in terms.policies.items() if key not in terms.required})

    def policy_sample(self) -> Sample:
        return self._inputs.policy_sample()

    def returns(self, sample: Sample) -> list[Returned]:
        return self._layout.returns(sample["x"].shape)

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        x = sample["x"]
        scales, elements = self._stages(x, *self._layout.unpack(x.shape, outputs), terms)
        yield from (scales, *self._layout.rest(x.shape, outputs, terms.policies), elements)

    def screen(self, pool: Pool, sample: Sample, outputs: Outputs, terms: Terms) -> list[Comparison] | None:
        shape = sample["x"].shape
        whole = self._layout.unpack(shape, outputs)
        if (own := sweep.pooled_outputs(pool, self.scaling, *whole)) is None:
            return None
        stages, rest = (
            list(self._stages(pool.sample["x"], *own, terms)),
            self._layout.rest(shape, outputs, terms.policies),
        )
        scales, elements = (
            Comparison.all_right(stage.layer, stage.got.with_bits(bits))
            for stage, bits in zip(stages, whole[::-1], strict=True)
        )
        cleared = [scales, *rest, elements]
        return None if any(each.wrong.any() for each in (*stages, *cleared[1:-1])) else cleared

    def _stages(self, x: Operand, codes: Array, scales: Array, terms: Terms) -> Iterator[Comparison]:
        contract = self.contract
        returned = Operand(codes, self.element), Operand(scales, self.scaling.scale_format)
        call = Quantized(x.values, *returned, self.source, self.element, self.scaling, terms.policies)

        amax, right = Operand.of(call.amax, self.source), contract.right_scales(call)
        wrong, unit = contract.wrong_scales(call, right), self.scaling.block_in(x.shape)
        yield Comparison("scales", wrong, call.scales, right, amax, unit, contract.scale_regions, call)

        right, free = Operand(contract.encode(call, contract.scaled(call)), self.element), contract.free_codes(call)
        # A free code is no part of the result, so it is kept out of the digest too.
        got = Operand(np.where(free, right.bits, codes), self.element)
        facts = Elements(lambda: contract.scaled(call), got, self.element, contract.cast, call)
        wrong = contract.wrong_codes(call, right) & ~free
        yield Comparison(contract.elements_layer, wrong, got, right, x, regions=contract.element_regions, facts=facts)

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        if departure := self._other_policy(observations, terms):
            return departure
        if all(miss.layer == layouts.PADDING for each in observations for miss in each.misses):
            return "leaves stale bytes in the padding of its scales, which cuBLAS reads"
        scales, elements, contract = [], [], self.contract
        for observation in observations:
            first, *between, last = observation.comparisons
            call = first.facts
            assert isinstance(call, Quantized)
            if any(each.wrong.any() for each in between):
                return None
            scales.append(Stage.of(call, first, contract.unsure_scales(call)))
            elements.append(Stage.of(call, last, contract.free_codes(call)))
        diagnosis = Diagnosis(contract, scales, elements)
        if known := diagnosis.cause():
            return known
        if all(each.misses_only_in(NAN_BLOCK) for each in observations) and diagnosis.loses_nan():
            return "loses NaN: it decodes to a number"
        return None

    def _other_policy(self, observations: Sequence[Observation], terms: Terms) -> str | None:
        for key, candidates in self.freedoms().items():
            for policy in candidates:
                other = replace(terms, policies={**terms.policies, key: policy})
                comparisons = (each for one in observations for each in self.compare(one.sample, one.outputs, other))
                if not any(each.wrong.any() for each in comparisons):
                    return f"follows the {key} policy {policy!r}, not {terms.policies[key]!r}"
        return None
