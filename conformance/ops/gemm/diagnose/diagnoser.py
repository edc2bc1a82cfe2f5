"""Explains the failure of a single product: by a known fault, by a flag that would allow it, or by measuring."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.catalogue.gemm import BFLOAT16_CODES, LOST_TAIL
from conformance.core.formats import FP16, FP32
from conformance.core.sizes import Shape, ceil_div
from conformance.engine.comparison import Observation, Observe, Outputs, Terms
from conformance.engine.diagnose.experiments import Description, Laboratory
from conformance.engine.diagnose.shrink import windows
from conformance.engine.parts import Diagnoser
from conformance.engine.samples import Data, Sample
from conformance.ops.gemm.diagnose import known_faults, mistakes
from conformance.ops.gemm.diagnose.known_faults import GemmDiagnosis, Product
from conformance.ops.gemm.diagnose.measure import Bench, Undo
from conformance.ops.gemm.inputs.single import GemmInputs
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.large_results import fits_in_memory
from conformance.ops.gemm.judge.regions import Facts
from conformance.ops.gemm.judge.result import Result
from conformance.ops.gemm.judge.statistics import suspects
from conformance.ops.gemm.spec import GemmSpec, K, M, N
from conformance.ops.shared.narrow_sums import FP16_SUM, NARROW_PARTIALS, NO_PROMOTION
from conformance.reference.gemm import crossing
from conformance.reference.rounding import encode, values_of
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import round_output

# Fewer outputs than this can all round an error away, so they get several sets of values.
_ENOUGH_OUTPUTS, _FEW_OUTPUTS_TRIALS = 16, 4
# cuBLASLt reads the 128x128 scales of each block of columns from a multiple of 4 scales, that is of 512 terms.
_CUBLAS_K_MULTIPLE = 512


@dataclass(frozen=True)
class GemmDiagnoser(Diagnoser):
    spec: GemmSpec
    inputs: GemmInputs

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        def accumulator_probes() -> list[Product]:
            """Results on which each narrow accumulator leaves its own wrong bits."""
            if observe is None or self.inputs.accepts.shapes:
                return []
            builder = self.inputs.builder.in_whole_blocks
            samples = [builder.sample("dense", (16, 16, k), layouts=builder.plain_layouts) for k in (512, 2048)]
            found = [self._product(observe(sample)) for sample in samples]
            return [replace(each, wrong=each.got != round_output(each.gemm.exact, self.spec.out)) for each in found]

        if all(one.misses_only_in(BFLOAT16_CODES) for one in observations):
            return "writes bfloat16 codes into a float16 result"
        if any(one.misses and one.partly_excused for one in observations):
            return None  # two faults in one output
        products = [self._product(one) for one in observations if one.comparisons[0].facts and not one.partly_excused]
        if not any(product.wrong.any() for product in products):
            return None
        if self.spec.out.narrow and self._all_pass(observations, saturates=False):
            return 'lets an fp8 result overflow to NaN or Inf. If that is intended, pass overflow="nonfinite"'
        if cause := GemmDiagnosis(self.spec.allowance, products, accumulator_probes).cause():
            keyword = self._keyword_for(cause, observations)
            return f"{cause}. If that is intended, pass {keyword}" if keyword else cause
        if self._reads_padded_scales(observations, observe):
            return (
                "is wrong from column 128 on, and only where K does not fill a multiple of 4 blocks, as if each "
                "column of scale_b were padded to 4 scales, which cuBLASLt expects. If that is intended, pass "
                f"multiple_of=(1, 1, {_CUBLAS_K_MULTIPLE})"
            )
        return self._cause_beside_a_lost_tail(observations, observe, terms)

    def _cause_beside_a_lost_tail(
        self, observations: Sequence[Observation], observe: Observe | None, terms: Terms
    ) -> str | None:
        """cuBLAS loses the end of K at a few shapes, which would keep any other fault from being named."""
        others = [one for one in observations if one.misses and not one.misses_only_in(LOST_TAIL)]
        if not 0 < len(others) < sum(1 for one in observations if one.misses):
            return None
        cause = self.cause(others, observe, terms)
        # No keyword would be enough.
        return cause and f"{cause.partition('. If that')[0]}, and at some shapes leaves out the last K mod 64 terms"

    def _product(self, observation: Observation) -> Product:
        """The result of one call. Of a large result, it is the part that was found wrong."""
        chosen = (observation.misses or observation.comparisons)[0]
        assert isinstance(chosen.facts, Facts)
        result = chosen.facts.result
        same = [
            each for each in observation.comparisons if isinstance(each.facts, Facts) and each.facts.result is result
        ]
        wrong = np.logical_or.reduce([each.wrong for each in same])
        origin = (
            (self.spec.coded(observation.sample).codes, chosen.part.rows, chosen.part.cols) if chosen.part else None
        )
        return Product(result.gemm, result.values, result.data, wrong, origin)

    def _keyword_for(self, cause: str, observations: Sequence[Observation]) -> str:
        """The keyword that allows this very behaviour, if the outputs pass under it."""
        spec = self.spec
        # The start of each cause, whether its keyword acts on this GEMM, the keyword, and what it allows.
        freedoms: list[tuple[str, bool, str, dict[str, Any]]] = [
            (NO_PROMOTION.behaviour, not spec.blocks.length, NO_PROMOTION.keyword, {"promotion": None}),
            (mistakes.TF32_OPERANDS, spec.a == FP32, "tf32=True", {"tf32": True}),
            (known_faults.LATE_ADDEND, True, "late_bias=True", {"rounds_product": True}),
            (NARROW_PARTIALS.behaviour, spec.out.bits == 16, NARROW_PARTIALS.keyword, {"output_partials": True}),
            (FP16_SUM.behaviour, spec.a == spec.out == FP16, FP16_SUM.keyword, {"fp16_accumulation": True}),
        ]
        for phrase, acts, keyword, change in freedoms:
            if cause.startswith(phrase) and acts and self._all_pass(observations, **change):
                return keyword
        return ""

    def _reads_padded_scales(self, observations: Sequence[Observation], observe: Observe | None) -> bool:
        """Whether only the first block of columns is right, and only where K's blocks would need padding."""
        is_square = self.spec.rows_per_scale("scale_b") == self.spec.blocks.length == 128
        if observe is None or not is_square or self.inputs.accepts.shapes:
            return False
        builder = self.inputs.builder.in_whole_blocks
        shapes = [self.inputs.accepts.fit(128, 256, k) for k in (384, 512, 640, 1024)]
        fresh = [observe(builder.sample("normal", shape, layouts=builder.plain_layouts)) for shape in shapes]
        failing = [each for each in (*observations, *fresh) if each.misses]
        return (
            all(each.misses for each in fresh if _is_misread_by_cublas(each.sample))
            and all(_is_misread_by_cublas(each.sample) for each in failing)
            and not any(miss.wrong_in_whole[..., :128].any() for each in failing for miss in each.misses)
        )

    def _all_pass(self, observations: Sequence[Observation], **change: Any) -> bool:
        """Whether the wrong results pass once the allowance has been changed like this."""
        facts = [miss.facts for observation in observations for miss in observation.misses]
        results = [each.result for each in facts if isinstance(each, Facts)]
        results.sort(key=lambda result: result.gemm.a.size * result.codes.shape[1])
        allowance = replace(self.spec.allowance, **change)
        return len(results) == len(facts) and all(_passes_under(allowance, result) for result in results)

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterator[Sample]:
        m, n, k = shape
        for salt in range(seed, seed + (1 if m * n >= _ENOUGH_OUTPUTS else _FEW_OUTPUTS_TRIALS)):
            # Each repeats its pool in another order, since a wrong index can land on an equal row by chance.
            for number, fill in enumerate(("sparse", "normal")):
                yield self.inputs.repeated(self.inputs.pool(fill, k, turn), m, n, 2 * salt + number)

    def describe(self, lab: Laboratory) -> Description | None:
        # Whatever is judged here is judged whole, so large inputs are left out.
        failing = [each for each in lab.failing if fits_in_memory(*each.sample.shape)]
        shapes = [shape for shape in [*lab.shapes(3), *lab.shapes(1, least=256)] if fits_in_memory(*shape)]
        fresh = [lab.observe(sample) for seed, shape in enumerate(shapes) for sample in lab.trials(shape, 20 + seed)]
        if not any(each.misses for each in fresh):
            return None
        for shape in dict.fromkeys([*lab.shapes(1, least=256), lab.base]):
            for clause, undo in Bench(lab, next(lab.trials(shape)), self.spec.gemm, self.spec.out).findings():
                if all(self._explains(undo, each) for each in fresh):
                    return Description(clause, sum(self._explains(undo, each) for each in failing), len(failing))
        return None

    def _explains(self, undo: Undo, observation: Observation) -> bool:
        spec = self.spec
        gemm, got = undo(spec.gemm(observation.sample), values_of(observation.outputs[0], spec.out))
        return not next(judge(Result(gemm, spec.allowance, encode(got, spec.out), Data.DIRECTED))).wrong.any()

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        shape, accepts = sample.shape, self.inputs.accepts
        # Whole blocks first, since the kernel may refuse the rest.
        for steps in dict.fromkeys([accepts.in_whole_blocks.multiples(3), accepts.multiples(3)]):
            crops = [(axis, window) for axis in (M, N) for window in windows(shape[axis], position[axis], steps[axis])]
            crops += [(K, window) for window in _parts_of_k(shape[K], steps[K])]
            for axis, window in crops:
                if smaller := self.cropped(sample, axis, window):
                    yield smaller

    def cropped(self, sample: Sample, axis: int, window: slice) -> Sample | None:
        """The sample cut to a window along M, N or K. None if that would start inside a block."""
        spec = self.spec
        block = (spec.rows_per_scale("scale_a"), spec.rows_per_scale("scale_b"), spec.blocks.length or 1)[axis]
        if window.start % block:
            return None
        smaller = spec.selected(
            sample, [np.arange(window.start, window.stop) if each == axis else None for each in (M, N, K)]
        )
        return replace(smaller, data=Data.DIRECTED) if axis == K and sample.data is Data.EXACT_IF_WHOLE else smaller

    def pieces(self, observation: Observation) -> Iterator[tuple[Sample, Outputs]]:
        sample, (output,), miss = observation.sample, observation.outputs, observation.misses[0]
        assert isinstance(miss.facts, Facts)
        one_output = tuple(np.array(miss.plainest_miss(miss.wrong))[:, None])
        everything = tuple(map(np.arange, miss.wrong.shape))
        for index in (one_output, suspects(miss.facts.gemm, miss.got.values), everything):
            rows, cols = miss.in_whole(index)
            if len(rows) * len(cols) < output.size:
                piece = self.spec.selected(sample, (rows, cols, None))
                yield replace(piece, name=f"part of {sample.name}"), [crossing(output, rows, cols)]


def _passes_under(allowance: Allowance, result: Result) -> bool:
    # The dense probe is not exact under narrower sums, and would not have been run.
    data = Data.DIRECTED if result.data is Data.EXACT_IF_WHOLE else result.data
    return not any(comparison.wrong.any() for comparison in judge(replace(result, allowance=allowance, data=data)))


def _is_misread_by_cublas(sample: Sample) -> bool:
    _, n, k = sample.shape
    return n > 128 and ceil_div(k, 128) * 128 % _CUBLAS_K_MULTIPLE != 0


def _parts_of_k(k: int, step: int) -> list[slice]:
    """The six shortest heads and tails of K, cut at a few likely places."""
    cuts = dict.fromkeys(cut // step * step for cut in (k - step, k // 2, k // 64 * 64, k // 8, step))
    parts = [part for cut in cuts if 0 < cut < k for part in (slice(cut, k), slice(0, cut))]
    return sorted(parts, key=lambda part: part.stop - part.start)[:6]
