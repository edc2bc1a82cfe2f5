"""Explains a quantiser's failure: by another policy, by a known fault, or by measuring."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.catalogue import POLICIES
from conformance.catalogue.quantize import NAN_BLOCK
from conformance.core.formats import BF16, FP16, Format
from conformance.core.sizes import Shape
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs, Terms
from conformance.engine.diagnose.experiments import REPEATED_FAILURE, Description, Laboratory
from conformance.engine.guards import JUNK_BYTE, NAN_BYTE
from conformance.engine.samples import PLAIN, Operand, Sample, seeded
from conformance.ops.quantize import layouts
from conformance.ops.quantize.diagnose.known_faults import Diagnosis, Stage
from conformance.ops.quantize.diagnose.measure import Measurement, call_of
from conformance.ops.quantize.inputs import sweep
from conformance.ops.quantize.inputs.tensors import matrix
from conformance.ops.quantize.result import GLOBAL_SCALE, Quantized
from conformance.ops.quantize.rules import limits
from conformance.ops.quantize.rules.contract import Contract
from conformance.ops.quantize.rules.float_scale import FloatScaleContract
from conformance.ops.quantize.rules.float_scale_bounds import GIVEN
from conformance.ops.shared.arrays import ArrayDiagnoser
from conformance.reference.rounding import rounded

Choice = dict[str, str]
# These excuse whatever a kernel does there, so they are offered only after the fault has been named.
_DROPPED: tuple[Choice, ...] = (
    {"nan": "dropped"},
    {"inf": "dropped"},
    {"nan": "dropped", "inf": "dropped"},
)


@dataclass(frozen=True)
class QuantizeDiagnoser(ArrayDiagnoser):
    contract: Contract
    compare: Callable[[Sample, Outputs, Terms], Iterable[Comparison]]

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        failing = [each for each in observations if each.misses]
        if observe and all(each.sample["x"].bits.ndim > 2 for each in failing):
            return "is wrong only on 3-D inputs, whose leading axes should all count as rows"
        if all(miss.layer == layouts.PADDING for each in failing for miss in each.misses):
            codes = np.unique(np.concatenate([miss.got.bits[miss.wrong] for each in failing for miss in each.misses]))
            # Fresh memory holds two kinds of junk in turn.
            is_filled = len(codes) == 1 and codes[0] not in (JUNK_BYTE, NAN_BYTE)
            how = f"puts the code {codes[0]}, and not 0," if is_filled else "leaves stale bytes"
            return _with_keywords(f"{how} in the padding of its scales, which cuBLAS reads", {"padding": "any"})
        judged = [each for each in observations if isinstance(each.comparisons[0].facts, Quantized)]
        narrow_global_scale = _narrow_global_scale(observations)
        if not narrow_global_scale and (other_policy := self._other_policy(judged, terms)):
            return other_policy
        known = narrow_global_scale or self._known_fault(judged)
        if known and "NaN" in known and self.contract.scaling.is_mx:
            # For other scales, `_other_policy` has offered the policies for Inf and NaN already.
            passing = (choice for choice in _DROPPED if self._all_pass(judged, terms, {**terms.policies, **choice}))
            return _with_keywords(known, next(passing, {}))
        for name, fmt in (("bf16", BF16), ("fp16", FP16)):
            if (not known or name in known) and self._passes_computing_in(fmt, judged, terms):
                return _with_keywords(
                    known or f"works out its scale or its quotients in {name}", {"computes_in": fmt.name}
                )
        return known

    def _passes_computing_in(self, fmt: Format, judged: Sequence[Observation], terms: Terms) -> bool:
        """The other policies are found again, since a floor that was measured without it may be off."""
        if not isinstance(self.contract, FloatScaleContract) or "computes_in" in terms.policies:
            return False
        named = {key: value for key, value in terms.policies.items() if key in terms.required}
        measured = self.contract.measure([call_of(each) for each in judged], named | {"computes_in": fmt.name})
        return any(
            self._all_pass(judged, terms, policies)
            for policies in ({**terms.policies, "computes_in": fmt.name}, named | measured)
        )

    def _known_fault(self, judged: Sequence[Observation]) -> str | None:
        contract, scales, elements = self.contract, [], []
        for observation in judged:
            of_scales, *between, of_elements = observation.comparisons
            if any(comparison.wrong.any() for comparison in between):
                return None
            call = call_of(observation)
            scales.append(Stage.of(call, of_scales, contract.unsure_scales(call)))
            elements.append(Stage.of(call, of_elements, contract.unsure_codes(call)))
        diagnosis = Diagnosis(contract, scales, elements)
        if known := diagnosis.cause():
            return known
        if all(each.misses_only_in(NAN_BLOCK) for each in judged) and diagnosis.loses_nan():
            return "loses NaN: it decodes to a number"
        return None

    def _all_pass(self, observations: Sequence[Observation], terms: Terms, policies: Mapping[str, str]) -> bool:
        for observation in sorted(observations, key=lambda each: not each.misses):
            comparisons = self.compare(observation.sample, observation.outputs, replace(terms, policies=policies))
            if any(comparison.wrong.any() for comparison in comparisons):
                return False
        return True

    def _other_policy(self, judged: Sequence[Observation], terms: Terms) -> str | None:
        """Looks for other policies under which every output is right, lossy ones included."""
        held, chosen = terms.policies, self.contract.candidates(self.accepts.finite_only)
        alternatives = [{**held, key: policy} for key in chosen for policy in POLICIES[key]]
        # Only a static scale is kept as named, since the outputs cannot show that it was given.
        static = {key: value for key, value in held.items() if value == GIVEN or key == "computes_in"}
        measured = self.contract.measure([call_of(each) for each in judged], static, lossy=True)
        alternatives.append({key: held[key] for key in (*chosen, "padding") if key in held} | measured)
        for policies in alternatives:
            changed = {key: policies.get(key) for key in {**policies, **held} if policies.get(key) != held.get(key)}
            if changed and self._all_pass(judged, terms, policies):
                return _departures(changed, terms)
        return None

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterator[Sample]:
        """Ordinary values show a scale that is misplaced. A block that was seen to go wrong shows any other fault."""
        source, scaling = self.contract.source, self.contract.scaling
        yield Sample("trial", {"x": Operand(sweep.ordinary(source, scaling, shape, seeded(shape, seed)), source)})
        x, miss = matrix(failing[-1].sample["x"]), failing[-1].misses[0]
        if miss.wrong.ndim == 2 and miss.inputs is not None:
            spans, position = scaling.block_in(x.shape), miss.position(miss.plainest_miss(miss.wrong))
            top, left = (at // span * span for at, span in zip(position, spans, strict=True))
            block = x.bits[top : top + spans[0], left : left + spans[1]]
            tiled = block[np.ix_(*(np.arange(size) % own for size, own in zip(shape, block.shape, strict=True)))]
            if tiled.size < block.size:
                # Cutting the block must not lose its maximum, or the fault would seem to depend on the size.
                tiled.flat[0] = block.flat[np.abs(x.with_bits(block).values).argmax()]
            yield Sample(REPEATED_FAILURE, {"x": Operand(tiled, source)})

    def describe(self, lab: Laboratory) -> Description | None:
        return Measurement(lab, self.contract).describe()

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        if sample["x"].bits.ndim > 2:
            return iter([sample.with_operands(x=matrix(sample["x"]))])
        return super().smaller(sample, position)

    def pieces(self, observation: Observation) -> Iterator[tuple[Sample, Outputs]]:
        """The rows of the first wrong block, where they can be judged alone."""
        scaling, sample, miss = self.contract.scaling, observation.sample, observation.misses[0]
        height, call = scaling.block[0], call_of(observation)
        if height is None or scaling.outer or scaling.layout != "linear" or miss.wrong.ndim != 2:
            return
        band = miss.position(miss.plainest_miss(miss.wrong))[0] // height
        rows, x = slice(band * height, (band + 1) * height), matrix(sample["x"])
        piece = sample.with_operands(x=x.with_bits(x.bits[rows]).laid_out(PLAIN))
        if "margin" in sample.operands:
            piece = piece.with_operands(margin=sample["margin"].with_bits(sample["margin"].bits[rows]))
        name = f"{sample.name}, from row {rows.start:,}"
        yield replace(piece, name=name), [call.codes.bits[rows], call.scales.bits[[band]]]


def _narrow_global_scale(observations: Sequence[Observation]) -> str | None:
    outers = [each for one in observations for each in one.comparisons if each.layer == GLOBAL_SCALE]
    for name, fmt in (("bf16", BF16), ("fp16", FP16)):
        narrow = all(np.array_equal(rounded(each.got.values, fmt), each.got.values, True) for each in outers)
        if narrow and sum(each.count for each in outers) > 1:
            return f"keeps its global scale in {name}"
    return None


def _departures(changed: Mapping[str, str | None], terms: Terms) -> str:
    """Says which policies the kernel follows instead, and how to accept them."""
    named = {key: value for key, value in changed.items() if key in terms.required}
    lossy = {key: value for key, value in changed.items() if value and _is_lossy(key, value)}
    shown = named or lossy or dict([next(iter(changed.items()))])
    phrases = ", and ".join(_departure(key, value, terms) for key, value in shown.items())
    return _with_keywords(phrases, {key: value for key, value in (lossy | shown).items() if value})


def _is_lossy(key: str, value: str) -> bool:
    """Whether a check finds this policy only when it is named."""
    if key in limits.FLOORS:
        return float(value) > limits.HIGHEST_FLOOR
    return key == "amax_cap" or value == "dropped" or "skip" in value or (key, value) == ("scale", "multiplier")


def _departure(key: str, found: str | None, terms: Terms) -> str:
    if found and key not in terms.required:
        if key in limits.FLOORS:
            return f"keeps its {key.partition('_')[0]} at {found} or more, which wipes out small data"
        if key == "amax_cap":
            return f"caps a block's maximum at {found}, which clips larger values"
        if found == "dropped":
            return f"turns {'NaN' if key == 'nan' else 'Inf'} into a number"
        if (key, found) == ("scale", "multiplier"):
            return "returns the reciprocal of each scale, where a scaled GEMM takes the scale itself"
    return f"follows the {key} policy {found!r}, not {terms.policies.get(key)!r}"


def _with_keywords(cause: str, policies: Mapping[str, str]) -> str:
    keywords = [f'{key}="{value}"' if key in POLICIES else f"{key}={value}" for key, value in policies.items()]
    return f"{cause}. If that is intended, pass {', '.join(keywords)}" if keywords else cause
